"""The jobs that the storm meets: one of each kind at a time, each checked against what a serial run would give."""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.processes import BIN

# Every line is one atomic append, so the recorder's order is the order in which attempts ran.
BEAT = """#!/bin/bash
for ((beat = 0; beat < $2; beat++)); do
    echo "$1 ${JOBMESH_ATTEMPT:--} $$" >> "${0%/*}/recorder"
    read -t 0.1 <> "${0%/*}/silence"
done
true
"""

THIRD_LOSS = "its node went down 3 times"

MARIOFILE = r"""
DEFAULT: all.txt

[part]
(\d+)\.part:
    echo begun > ${TARGET}
    %(beat)s %(name)s-${MATCH.group(1)} 4
    seq ${MATCH.group(1)} >> ${TARGET}

[join]
all\.txt: %(parts)s
    %(beat)s %(name)s-0 1
    cat ${SOURCES} > ${TARGET}
"""

PROGRAM = """
import subprocess, sys
from jobmesh import Cluster

address, beat, name, count = sys.argv[1:]

def call(number, data):
    subprocess.run(["env", "-u", "JOBMESH_ATTEMPT", beat, f"{name}-{number}", "4"], check=True)
    return data[::-1]

inputs = [b"%d," % number * 20_000 for number in range(1, int(count) + 1)]
with Cluster.connect(address) as cluster:
    group = cluster.group(limit_per_node=1)
    futures = [group.submit(call, number, data) for number, data in enumerate(inputs, 1)]
    assert [future.result() for future in futures] == [data[::-1] for data in inputs]
"""


class GivenUp(Exception):
    """Three nodes went down under one task, which then fails, as the guarantees say. In a long storm some do."""


class Jobs:
    """Each method runs a job in a folder of its own, and returns the names that its tasks have in the recorder."""

    def __init__(self, folder, prefix, address, size):
        self._folder, self._prefix, self._address, self._size = folder, prefix, address, size
        self._beat = folder / "beat"
        self._beat.write_text(BEAT)
        self._beat.chmod(0o755)
        self.given_up = set()  # the names of those jobs
        self.kinds = [self.detached, self.staged, self.piped, self.built, self.called]

    def run(self, kind, round):
        folder = self._folder / f"{kind.__name__}{round}"
        folder.mkdir()
        try:
            numbers = kind(folder, range(1, self._size + 1))
        except GivenUp:
            self.given_up.add(folder.name)
            numbers = []
        shutil.rmtree(folder, ignore_errors=True)  # A node that has been away may be cleaning up too.
        return {f"{folder.name}-{number}" for number in numbers}

    def _client(self, folder, *command, input=b"", statuses=(0,)):
        """A client waits for a controller that it has lost, but not for one that it has never reached."""
        while True:
            done = subprocess.run([*self._prefix, *command], cwd=folder, input=input, capture_output=True, timeout=900)
            if done.returncode not in statuses and THIRD_LOSS.encode() in done.stderr:
                raise GivenUp
            if not (done.returncode and b"cannot reach the controller" in done.stderr):
                assert done.returncode in statuses and b"Traceback" not in done.stderr, done.stderr.decode()[-3000:]
                return done.stdout

    def _jobmesh(self, folder, verb, *arguments, **options):
        return self._client(folder, BIN / "jobmesh", verb, "--controller", self._address, *arguments, **options)

    def detached(self, folder, numbers):
        numbers = range(1, 4 * len(numbers) + 1)
        command = f"{self._beat} {folder.name}-{{}} $(({{}} % 50 ? 2 : 30)); echo task {{}}"
        job = self._jobmesh(folder, "run", "--detach", "-j2", command, ":::", *map(str, numbers)).decode().strip()
        while True:
            self._jobmesh(folder, "wait", job, statuses=(0, 1))
            tasks = json.loads(self._jobmesh(folder, "show", job, "--json"))["tasks"]
            if not (failed := [task for task in tasks if task["state"] != "succeeded"]):
                break
            assert all(THIRD_LOSS in task["why"] for task in failed), failed
            self._jobmesh(folder, "retry", job)
        assert [task["task"] for task in tasks] == list(numbers)
        assert all([attempt["state"] for attempt in task["attempts"]].count("succeeded") == 1 for task in tasks)
        assert self._jobmesh(folder, "logs", job) == b"".join(b"task %d\n" % number for number in numbers)
        return numbers

    def staged(self, folder, numbers):
        inputs = {number: random.Random(number).randbytes(40_000) for number in numbers}
        for number, data in inputs.items():
            (folder / f"{number}.in").write_bytes(data)
        command = f"cat {{}} > {{.}}.out; {self._beat} {folder.name}-{{.}} 4; cat {{}} >> {{.}}.out"
        options = ["-j1", "--workdir", folder / "node" / "{#}", "--trc", "{.}.out"]
        self._jobmesh(folder, "run", *options, command, ":::", *(f"{number}.in" for number in numbers))
        assert all((folder / f"{number}.out").read_bytes() == data * 2 for number, data in inputs.items())
        return numbers

    def piped(self, folder, numbers):
        data = b"".join(b"line %d\n" % number for number in range(4000 * len(numbers)))
        command = f"tr a-z A-Z; {self._beat} {folder.name}-{{#}} 4"
        assert self._jobmesh(folder, "run", "-j1", "-k", "--pipe", "-N4000", command, input=data) == data.upper()
        return numbers

    def built(self, folder, numbers):
        parts = " ".join(f"{number}.part" for number in numbers)
        Path(folder, "mario.ini").write_text(MARIOFILE % {"beat": self._beat, "name": folder.name, "parts": parts})
        self._jobmesh(folder, "make", "-j4")
        wanted = [line for number in numbers for line in ("begun", *map(str, range(1, number + 1)))]
        assert (folder / "all.txt").read_text().split() == wanted
        return [0, *numbers]

    def called(self, folder, numbers):
        self._client(folder, sys.executable, "-c", PROGRAM, self._address, self._beat, folder.name, str(len(numbers)))
        return numbers
