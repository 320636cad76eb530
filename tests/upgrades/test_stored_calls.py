"""Python calls that a release has left queued in a journal must run in every later version.

`python -m tests.upgrades.test_stored_calls` adds this version's sample to tests/stored/calls.
Never change an older one.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest

from jobmesh import __version__
from tests.support.daemons import ask
from tests.support.processes import ROOT, jobmesh
from tests.upgrades.test_stored_state import anonymous

STORED = ROOT / "tests/stored/calls"
PYTHON = sys.implementation.cache_tag
PROGRAM = """
import functools, os, sys
import helper
from jobmesh import Cluster
from jobmesh.protocols.messages.requests import HoldJob

MODEL, TABLE, SCALE, CALLS = None, {}, 1, 0

class Point:
    origin = None
    def __init__(self, x):
        self.x = x
    def show(self, label):
        print(label, self.x * SCALE, self.origin)

def load(name):
    global MODEL
    MODEL, TABLE["k"], Point.origin = name, "v", 0

@functools.cache
def twice(number):
    return helper.double(number)

def score(point, ballast=b""):
    global CALLS
    CALLS += 1
    print("score", MODEL, TABLE, twice(point.x) * SCALE, CALLS, len(ballast))

def closure(captured):
    return lambda step=1: print("closure", captured + step)

cluster = Cluster.connect(initializer=load, initargs=["model"])
job = cluster._job.session.job
job._client.ask(HoldJob(job.wait_until_stored()))
sys.path[:] = []
os.environ.clear(), os.chdir("/")
cluster.submit(score, Point(1))
SCALE = 10
cluster.submit(score, Point(2), bytes(100_000))
cluster.submit(Point(3).show, "method")
cluster.submit(closure(4))
cluster.map(functools.partial(print, "map"), range(3), chunksize=3)
job.seal()
job.wait_until_stored()
os._exit(0)
"""


def write_sample():
    os.environ["JOBMESH_HOME"] = "home"
    Path("helper.py").write_text("def double(number):\n    return 2 * number\n")
    jobmesh("up", "-S", "1/:")
    subprocess.run([sys.executable, "-B", "-c", PROGRAM], check=True)
    jobmesh("down")


@pytest.mark.parametrize("sample", sorted(path.name for path in STORED.glob("*.tar.gz")))
def test_queued_calls(sample, home):
    if not sample.endswith(f"-{PYTHON}.tar.gz"):
        pytest.skip("its bytecode is that of another Python")
    subprocess.run(["tar", "--no-same-owner", "-xf", STORED / sample], check=True)
    shutil.copytree("home", home, dirs_exist_ok=True)
    jobmesh("up", "-S", "1/:")
    jobmesh("release", "1")
    assert sorted(jobmesh("logs", "-f", "1").stdout.splitlines()) == [
        "closure 5",
        *("map 0", "map 1", "map 2"),
        "method 30 0",
        "score model {'k': 'v'} 2 1 0",
        "score model {'k': 'v'} 40 2 100000",
    ]
    jobmesh("wait", "1", status=None)
    assert [task["state"] for task in ask("show", 1)["tasks"]] == ["succeeded"] * 5


if __name__ == "__main__":
    STORED.mkdir(exist_ok=True)
    path = STORED / f"{__version__}-{PYTHON}.tar.gz"
    with tempfile.TemporaryDirectory() as folder, tarfile.open(path, "x:gz") as archive:
        os.chdir(folder)
        write_sample()
        archive.add("home", filter=anonymous)
