"""Users' programs, run as scripts."""

import subprocess
import sys
import textwrap
from pathlib import Path


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(textwrap.dedent(text))


def run_program(text, *arguments, status=0, path="program.py", prefix=(), **options):
    write(path, text)
    command = [*prefix, sys.executable, path, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == status, done.stderr
    return done


ONE_WORKER = """
import functools, importlib, sys
from jobmesh import Cluster, JobmeshError, Pool
sys.dont_write_bytecode = True
cluster = Cluster(1)
def run(*call):
    return cluster.submit(*call).result()
def write(path, text):
    with open(path, "w") as file:
        file.write(text)
"""


def script(text, *arguments, **options):
    return run_program(ONE_WORKER + textwrap.dedent(text), *arguments, **options)
