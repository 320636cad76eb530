"""MarioFiles for tests, and what builds do with them."""

import os
import textwrap
from pathlib import Path

from jobmesh.make.mariofile import reader
from jobmesh.make.planning.graph import Graph
from jobmesh.make.planning.plan import BuildPlan
from jobmesh.make.planning.rules import RuleSet
from jobmesh.make.records import store
from tests.support.processes import jobmesh


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def mariofile(text, path="mario.ini"):
    write({path: textwrap.dedent(text).lstrip("\n")})


def make(*arguments, **options):
    return jobmesh("make", *arguments, **options)


def refusal(*arguments):
    """The one line with which a build is refused."""
    done = make(*arguments, status=255)
    assert not done.stdout
    (line,) = done.stderr.splitlines()
    return line.removeprefix("jobmesh: ")


def reasons(*goals, file="mario.ini", force=()):
    """Each target that a build would make, with the reason."""
    rules = RuleSet(reader.read(file))
    graph = Graph(rules, store.peek(), goals or [rules.default_target()], force)
    return {target.name: target.reason for target in BuildPlan(graph, store.new_build_id()).targets}


def read(path):
    return Path(path).read_text()


def tree(top="."):
    """Every file but the records, with its content."""
    paths = [path.relative_to(top) for path in Path(top).rglob("*") if path.is_file()]
    return {str(path): (top / path).read_text() for path in paths if path.parts[0] not in (".jobmesh", "__pycache__")}


def set_aside():
    """The contents of the files that are set aside, other than those of failed attempts."""
    return sorted(text for name, text in tree().items() if ".jobmesh-2" in name)


def shift_time(path, seconds):
    time = os.stat(path).st_mtime_ns + seconds * 10**9
    os.utime(path, ns=(time, time))
