"""Submitting batch jobs, and asking after them as Slurm's users do.

Where they can, these call the command in this process: to start it anew costs far more than what it does.
"""

import io
import re
from contextlib import redirect_stdout

from jobmesh.batch import submit as sbatch
from jobmesh.batch.shims import install
from tests.support.processes import jobmesh

GATE = "until [ -e go ]; do sleep 0.02; done"


def _printed(main, arguments):
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), write_through=True)) as output:
        assert main(list(map(str, arguments))) == 0
    return output.buffer.getvalue().decode()


def submit(*arguments, **options):
    """Returns the job's id."""
    if options:
        return jobmesh("submit", "--parsable", *arguments, **options).stdout.strip()
    return _printed(sbatch.main, ["--parsable", *arguments]).strip()


def shim(name, *arguments):
    return _printed(install.main, ["--call", name, *arguments])


def states(*jobs):
    return dict(re.findall(r"(.*)\|(\w+)", shim("sacct", "-nPX", "-o", "JobID,State", "-j", ",".join(jobs))))
