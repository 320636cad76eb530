"""Runs one line of shell text with GNU parallel and with `jobmesh run`, for comparison."""

import os
import re
import subprocess
from typing import NamedTuple

from tests.support.processes import missing, needs

FILES = {"letters": "a\nb\nc\n", "digits": "1\n2\n", "table": "name,size\nx y,1\nz.txt, 22\n", "empty": ""}
# A start and a duration, as the job log and the tables of --results have them.
_TIMES = re.compile(rb'\d{10}\.\d{3}(\s*|,|, "JobRuntime": )\d+\.\d{3}')


class Outcome(NamedTuple):
    status: int
    stdout: bytes
    files: dict[str, bytes]


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): _TIMES.sub(b"TIMES", path.read_bytes()) for path in files}


def outcome(program, line, folder):
    """In the line, `P` stands for the program."""
    folder.mkdir()
    for name, text in FILES.items():
        (folder / name).write_text(text)
    done = subprocess.run(
        ["bash", "-c", f'set -o pipefail; P() {{ {program} "$@"; }}\n{line}'],
        cwd=folder,
        env={**os.environ, "PARALLEL_HOME": os.environ["JOBMESH_HOME"]},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=120,
    )
    assert b"Traceback" not in done.stderr, done.stderr.decode()
    print(program, done.stderr.decode(errors="replace"))
    return Outcome(done.returncode, _TIMES.sub(b"TIMES", done.stdout), contents(folder))


def assert_same(line, folder):
    needs("parallel")
    if "--csv" in line and subprocess.run(["perl", "-MText::CSV", "-e1"], capture_output=True).returncode:
        missing("Perl's Text::CSV")
    theirs = outcome("parallel", line, folder / "theirs")
    assert outcome("jobmesh run", line, folder / "ours") == theirs, line
    return theirs
