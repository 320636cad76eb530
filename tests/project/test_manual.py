"""The manual as a whole, and the examples of the README and of the pages on meshes and queues."""

import gzip
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemons import Agent, ask, detach
from tests.support.dashboard import until_exists
from tests.support.docs import PAGES, blocks, example, not_run, sources_of_tests
from tests.support.processes import BIN, ROOT, free_port, is_alive, jobmesh, kill, lines, needs, wait_until
from tests.support.programs import write


def bash(script, **options):
    done = subprocess.run(["bash", "-ec", script], stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("page", PAGES)
def test_every_example_is_run_by_a_test(page):
    assert not_run(page, sources_of_tests()) == []


def test_an_example_that_no_test_asks_for_is_found():
    others = 'PAGE = "docs/mesh.md"\nexample(PAGE, "sh", "jobmesh init")\nlen(examples(PAGE, "sh"))'
    assert not_run("docs/mesh.md", [others]) == [text for _, text in blocks("docs/mesh.md")[1:]] != []


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if f"]({page})" not in (ROOT / "README.md").read_text()] == ["README.md"]


def test_links_lead_somewhere():
    for page in [ROOT / page for page in PAGES]:
        text = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (page, anchor)


def test_the_readmes_first_screen():
    """With this virtualenv in the place of the two that it would make, and one test in the place of all."""
    needs("make")
    shutil.copytree(ROOT, "clone", symlinks=True, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "dist"))
    for venv in (Path("clone/.venv-demo"), Path("clone/.venv-test")):
        write(venv / "ready", "")
        (venv / "bin").symlink_to(BIN)
    settings = {"TEST_PROCESSES": "0", "ARGS": "tests/project/test_manual.py -k lists_every_page", "MAKEFLAGS": ""}
    settings |= {"PIP_TARGET": os.path.abspath("installed"), "PIP_NO_DEPS": "1", "PIP_NO_BUILD_ISOLATION": "0"}
    printed = bash(example("README.md", "sh", "make demo"), cwd="clone", env={**os.environ, **settings})
    assert "gave their output once" in printed and " 1 passed" in printed and os.path.exists("installed/bin/jobmesh")


def test_the_readme_on_commands(tmp_path):
    write("a.log", "text")
    bash(example("README.md", "sh", "gzip -k"))
    assert gzip.decompress(Path("a.log.gz").read_bytes()) == b"text"
    write("fit", "#!/bin/sh\necho fitted $1")
    os.chmod("fit", 0o755)
    init, start, run = example("README.md", "sh", "agent://a").splitlines()
    bash(init)
    agent = Agent(tmp_path / "log", [*shlex.split(start, comments=True)[3:], "--listen", "tcp:0:interface=127.0.0.1"])
    try:
        assert bash(re.sub("agent://[ab]", agent.url, run)) == "fitted data/*\n"
    finally:
        agent.stop()


def test_the_readme_on_ssh_hosts(sshd):
    for name in ("host1", "host2"):
        sshd.host(name)
    for number in range(1, 4):
        Path(f"input_{number}.txt").write_text("line\n" * number)
    counts = bash(example("README.md", "sh", "--transfer"))
    assert sorted(counts.splitlines()) == [f"{n} input_{n}.txt" for n in range(1, 4)]


def test_the_readme_on_functions_batch_scripts_and_mariofiles():
    program = example("README.md", "python", "cluster.map")
    assert subprocess.check_output([sys.executable, "-c", program]) == b"332833500\n"
    bash(example("README.md", "sh", "jobmesh submit"))
    assert lines("all.txt") == [f"part {number}" for number in range(1, 5)]
    Path("notes.txt").write_text("notes")
    bash(example("README.md", "sh", "mario.ini"))
    assert gzip.decompress(Path("notes.txt.gz").read_bytes()) == b"notes"


def test_the_readme_on_recipes():
    write("nodes/count.py", example("docs/recipes.md", "python", "class Count("))
    write("master/count.py", example("docs/recipes.md", "python", "class count("))
    for name in ("one.log", "two.log"):
        write(name, "ERROR a\nfine\n")
    assert "total = 2" in bash("exec 2>&1\n" + example("README.md", "sh", "logs.map"))


def test_a_queue_that_stays_up():
    printed = bash(example("docs/queue.md", "sh", "--detach"))
    assert printed.startswith("1 failed\n") and printed.endswith("checking /etc\nchecking missing\n")


def test_setting_up_a_mesh(tmp_path):
    bash(example("docs/mesh.md", "sh", "jobmesh init"))
    agent = Agent(tmp_path / "log", shlex.split(example("docs/mesh.md", "sh", "twistd").replace("7811", "0"))[3:])
    try:
        table = bash(example("docs/mesh.md", "sh", "nodes check").replace("agent://a", agent.url))
        assert sorted(row.split()[0] for row in table.splitlines()[1:]) == ["a", "local"]
    finally:
        agent.stop()
    assert "_jobmesh" in bash(example("docs/mesh.md", "sh", "completion") + "complete -p jobmesh")


def test_deploying_upgrading_and_renewing(home):
    agent_port, controller_port = free_port(), free_port()

    def on_loopback(script):
        script = re.sub(r"tcp:\d+", r"\g<0>:interface=127.0.0.1", re.sub(r"\b(head|a):(?=78)", "127.0.0.1:", script))
        return bash(script.replace("7811", str(agent_port)).replace(":7810", f":{controller_port}"))

    def states():
        return {node["name"]: node["state"] for node in ask("nodes")}

    try:
        on_loopback(example("docs/deployment.md", "sh", "--join"))
        wait_until(lambda: states() == {"a": "up", "b": "up"})
        job = detach(f"{until_exists('go')}; echo $JOBMESH_ATTEMPT", ":::", "x")
        wait_until(lambda: ask("jobs")[0]["running"])
        old = (home / "agent.pem").read_bytes(), lines("a.pid")
        bash(example("docs/deployment.md", "sh", "--renew"))
        bash(example("docs/deployment.md", "sh", "jobmesh down"))
        wait_until(lambda: states() == {"a": "up", "b": "up"})
        Path("go").touch()
        on_loopback(example("docs/deployment.md", "sh", "nodes drain"))
        wait_until(lambda: states() == {"a": "up", "b": "up"})
        assert jobmesh("logs", "-f", job).stdout == "1 x\n"
        assert (home / "agent.pem").read_bytes() != old[0] and lines("a.pid") != old[1]
    finally:
        for pid in [int(pid) for name in ("a.pid", "b.pid") for pid in lines(name)]:
            kill(pid, signal.SIGTERM)
            wait_until(lambda pid=pid: not is_alive(pid))
