"""Limits just past their edges, as users meet them, in processes whose memory and CPU time are capped.

Those of MarioFiles and of `run`'s input are tried in the same way beside their parsers.
"""

import os
import subprocess
import sys

import pytest

from tests.support.processes import BIN, needs

MIB = 2**20
READ = "from jobmesh.recipes import {0}; {0}({1!r})"
CALL = "import jobmesh\nwith jobmesh.Cluster(slots=1) as cluster: cluster.{}.result()"


def refusal(*command, memory=512 * MIB):
    needs("prlimit")
    done = subprocess.run(["prlimit", f"--data={memory}", "--cpu=20", *command], capture_output=True, text=True)
    assert done.returncode > 0
    return done.stderr.splitlines()


@pytest.fixture(autouse=True)
def files():
    with open("big", "w") as file:
        print("#!/bin/sh", file=file)
    os.truncate("big", 16 * MIB + 1)
    with open("hosts", "w") as file:
        file.writelines(f"agent://127.0.0.1:{port}\n" for port in range(1, 1002))
    for level in range(34):
        with open(f"level{level}", "w") as file:
            print(f"ClusterName = c\nSubClusters = [level{level + 1}]", file=file)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("submit --array 0-10000000 --wrap true", "limit of 10,000,000"),
        ("submit big", "16 MiB"),
        ("run --slf hosts true ::: 1", "at most 1000"),
    ],
)
def test_through_the_command(arguments, named):
    (message,) = refusal(BIN / "jobmesh", *arguments.split())
    assert named in message


@pytest.mark.parametrize(
    ("program", "named"),
    [
        (READ.format("Parset", "big"), "limit of 16 MiB"),
        (READ.format("ClusterDesc", "big"), "limit of 16 MiB"),
        (READ.format("ClusterDesc", "level0"), "limit of 32"),
    ],
)
def test_through_the_library(program, named):
    assert named in refusal(sys.executable, "-c", program)[-1]


@pytest.mark.parametrize("work", ["submit(len, bytes(2**31 + 1))", "submit(bytes, 2**31 + 1)"])
def test_a_call_or_a_result_is_refused_with_no_room_for_a_copy(work):
    assert "limit of 2 GiB" in refusal(sys.executable, "-c", CALL.format(work), memory=2560 * MIB)[-1]
