"""The package as users get it: built, and installed far from the checkout."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemons import Agent
from tests.support.docs import example
from tests.support.processes import BIN, ROOT, needs


def copy_checkout(to):
    """Without what earlier builds have left, which could hide a file that the build forgets."""
    shutil.copytree(
        ROOT, to, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    )


@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job_works_once_installed(source, tmp_path, monkeypatch):
    needs("git", "gzip")
    copy_checkout(tmp_path / "source")
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", "dist", "source"], check=True, capture_output=True)
        (requirement,) = Path("dist").resolve().glob("*.whl")
    else:
        commit = "git init -q && git add -A && git -c user.name=test -c user.email=test@localhost commit -qm test"
        subprocess.run(commit, shell=True, check=True, cwd="source")
        requirement = f"git+file://{tmp_path}/source"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "venv"], check=True)
    pip = [sys.executable, "-m", "pip", "--python", "venv/bin/python", "install", "--quiet", "--no-compile"]
    subprocess.run([*pip, requirement], check=True)
    shutil.rmtree("source")
    monkeypatch.setenv("PATH", f"{tmp_path}/venv/bin:/usr/bin:/bin")

    Path("data").mkdir()
    for name in ("a.log", "b.log", "data/1", "data/2"):
        Path(name).write_text(name)
    Path("fit").write_text('#!/bin/sh\necho fitted "$1"\n')
    Path("fit").chmod(0o755)
    subprocess.run("jobmesh run gzip -k ::: *.log && jobmesh init", shell=True, check=True)
    assert os.path.exists("a.log.gz") and os.path.exists("b.log.gz")
    assets = Path("venv").glob("lib/*/site-packages/jobmesh/controller/dashboard/static/**/*")
    assert {"index.html", "app.js", "uplot.js", "LICENSES.txt"} <= {path.name for path in assets}
    assert os.access(next(Path("venv").glob("lib/*/site-packages/jobmesh/controller/nodes/ssh/ssh_hop")), os.X_OK)
    options = ["--slots", "8", "--listen", "tcp:0:interface=127.0.0.1"]
    agents = [Agent(tmp_path / name, ["agent", "--name", name, *options], bin=tmp_path / "venv/bin") for name in "ab"]
    try:

        def here(text):
            return (
                text.replace("agent://a", "A_URL").replace("agent://b", agents[1].url).replace("A_URL", agents[0].url)
            )

        run = here(example("README.md", "sh", "agent://a").splitlines()[-1])
        assert sorted(subprocess.check_output(run, shell=True, text=True).splitlines()) == [
            "fitted data/1",
            "fitted data/2",
        ]
        program = here(example("README.md", "python", "cluster.spawn"))
        assert subprocess.check_output(["python", "-c", program], text=True) == "0 fitted data/1\n\n"
    finally:
        for agent in agents:
            agent.stop()


def test_the_demo():
    done = subprocess.run([sys.executable, ROOT / "examples/demo.py"], capture_output=True, text=True, check=True)
    assert "lost b: its agent was killed" in done.stderr and "All 16 tasks gave their output once" in done.stdout


def test_the_long_forms_of_the_fault_tests_start():
    """With few seeds, and with pytest only setting its tests out."""
    lines = example("CONTRIBUTING.md", "sh", "JOBMESH_CHAOS").replace(".venv-test/bin", str(BIN)).replace("10000", "2")
    environment = {**os.environ, "PYTEST_ADDOPTS": "--collect-only -p no:cacheprovider"}
    printed = subprocess.check_output(["sh", "-ec", lines], cwd=ROOT, env=environment, text=True)
    assert "2 seeds passed" in printed and "test_no_task_is_lost" in printed and "outlives_bad_orders" in printed


@pytest.mark.parametrize(("unit", "ready"), [("agent", "offers"), ("controller", "is serving")])
def test_the_systemd_units_start_what_they_say(mesh, tmp_path, unit, ready):
    text = (ROOT / f"examples/systemd/jobmesh-{unit}.service").read_text()
    program, *arguments = shlex.split(text.partition("ExecStart=")[2].splitlines()[0])
    assert [Path(program).name, *arguments[:2]] == ["twistd", "-n", "--pidfile="] and (BIN / "twistd").exists()
    arguments = ["tcp:0:interface=127.0.0.1" if word.startswith("tcp:") else word for word in arguments[2:]]
    mesh.daemons.append(Agent(tmp_path / "log", arguments))
    mesh.daemons[-1].logged(ready)
