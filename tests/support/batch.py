"""Submitting batch jobs, and asking after them as Slurm's users do."""

import re

from tests.support.processes import jobmesh

GATE = "until [ -e go ]; do sleep 0.02; done"


def submit(*arguments, **options):
    """Returns the job's id."""
    return jobmesh("submit", "--parsable", *arguments, **options).stdout.strip()


def shim(name, *arguments):
    return jobmesh("shims", "--call", name, *arguments).stdout


def states(*jobs):
    return dict(re.findall(r"(.*)\|(\w+)", shim("sacct", "-nPX", "-o", "JobID,State", "-j", ",".join(jobs))))
