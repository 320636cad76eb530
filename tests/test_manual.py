"""The examples of the pages on meshes and queues, and the links of every page."""

import gzip
import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.support.daemons import Agent
from tests.support.docs import example
from tests.support.processes import ROOT, jobmesh, lines


def test_a_queue_that_stays_up():
    done = subprocess.run(["bash", "-ec", example("docs/queue.md", "sh", "--detach")], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("1 failed\n") and done.stdout.endswith("checking /etc\nchecking missing\n")


def test_setting_up_a_mesh(tmp_path):
    subprocess.run(example("docs/mesh.md", "sh", "init"), shell=True, check=True, capture_output=True)
    agent = Agent(tmp_path / "log", shlex.split(example("docs/mesh.md", "sh", "twistd").replace("7811", "0"))[3:])
    try:
        assert jobmesh("run", "-S", agent.url, "echo $JOBMESH_NODE", ":::", "x").stdout == "a x\n"
    finally:
        agent.stop()


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        text = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (page, anchor)


def run_example(containing):
    return subprocess.run(
        ["bash", "-ec", example("README.md", "sh", containing)], capture_output=True, text=True, check=True
    )


def test_the_readme_on_ssh_hosts(sshd):
    for name in ("host1", "host2"):
        sshd.host(name)
    for number in range(1, 4):
        Path(f"input_{number}.txt").write_text("line\n" * number)
    assert sorted(run_example("--transfer").stdout.splitlines()) == [f"{n} input_{n}.txt" for n in range(1, 4)]


def test_the_readme_on_functions_batch_scripts_and_mariofiles():
    assert (
        subprocess.check_output([sys.executable, "-c", example("README.md", "python", "cluster.map")]) == b"332833500\n"
    )
    run_example("jobmesh submit")
    assert lines("all.txt") == [f"part {number}" for number in range(1, 5)]
    Path("notes.txt").write_text("notes")
    run_example("mario.ini")
    assert gzip.decompress(Path("notes.txt.gz").read_bytes()) == b"notes"
