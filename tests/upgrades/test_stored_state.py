"""State that a release has written must open, whole, in every later version.

`python -m tests.upgrades.test_stored_state` adds this version's sample to tests/stored. Never change an older one.
"""

import datetime
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from jobmesh import __version__
from jobmesh.controller.client import embed
from jobmesh.controller.storage import database, migrations
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.tasks import Command, JobSpec, Profile
from jobmesh.protocols.net import credentials
from tests.support.daemons import Mesh, ask
from tests.support.processes import ROOT, jobmesh, lines

STORED = ROOT / "tests/stored"
MARIOFILE = "out:\n    echo %s > ${TARGET}\n"
PIPELINE = """
import sys
from jobmesh.recipes import BaseRecipe, Pipeline, ingredient, run_recipe

class Step(BaseRecipe):
    inputs = {"word": ingredient.StringField()}
    outputs = {"loud": ingredient.StringField()}

    def go(self):
        print("ran", self.inputs["word"])
        self.outputs["loud"] = self.inputs["word"].upper()
        return 0

class Line(Pipeline):
    def pipeline_logic(self):
        for word in sys.argv[1:]:
            print(self.run_task(Step, word=word, runtime_directory="/", working_directory="/")["loud"])

run_recipe(Line, {"runtime_directory": "."})
"""


def pipeline(*words):
    return subprocess.check_output([sys.executable, "pipeline.py", *words], text=True).splitlines()


def write_sample():
    os.environ["JOBMESH_HOME"] = "home"
    os.mkdir("home")
    century = datetime.timedelta(days=36500)
    authority = credentials.issue("authority", lifetime=century)
    for role in ("client", "agent"):
        Path(f"home/{role}.pem").write_bytes(credentials.issue(role, authority, century).to_pem())
    with embed.connect("home", start=True) as client:
        for name, held in (("finished", False), ("queued", True)):
            job = client.open(JobSpec(name, "run", held=held), follow=False)
            profile = job.define(Profile(cwd=b"/", retries=1))
            blob = job.put(b"from a blob\n")
            job.add(1, profile, Command([b"cat"], stdin=blob).pack(), [blob])
            job.add(2, profile, Command(b"echo attempt $JOBMESH_ATTEMPT >&2; exit 3").pack(), after=[1])
            job.seal()
            job.wait_until_stored()
        client.ask(requests.WaitForJob(1))
    jobmesh("down")
    Path("mario.ini").write_text(MARIOFILE % "first")
    jobmesh("make")
    Path("pipeline.py").write_text(PIPELINE)
    pipeline("one")


def anonymous(member):
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return None if member.name.endswith((".log", ".sock")) else member


@pytest.fixture(params=sorted(path.name for path in STORED.glob("*.tar.gz")))
def sample(request, home):
    subprocess.run(["tar", "--no-same-owner", "-xf", STORED / request.param], check=True)
    shutil.copytree("home", home, dirs_exist_ok=True)


def test_the_journal(sample):
    jobmesh("up")
    assert [(job["name"], job["state"]) for job in ask("jobs")] == [("finished", "failed"), ("queued", "held")]
    assert [node["name"] for node in ask("nodes")] == ["local"]
    jobmesh("down")
    jobmesh("up")
    jobmesh("release", "2")
    for job in "12":
        logs = jobmesh("logs", "-f", job)
        assert (logs.stdout, logs.stderr.splitlines()[-1]) == ("from a blob\n", "attempt 2")
        assert [[attempt["code"] for attempt in task["attempts"]] for task in ask("show", job)["tasks"]] == [
            [0],
            [3, 3],
        ]


def test_a_migration_that_fails_changes_nothing(sample, home, monkeypatch):
    def contents():
        with closing(sqlite3.connect(home / "journal.db")) as sql:
            return sql.execute("PRAGMA user_version").fetchone(), list(sql.iterdump())

    def fail(sql):
        raise sqlite3.OperationalError("database or disk is full")

    before, later = contents(), database.FORMAT_VERSION + 1
    monkeypatch.setattr(database, "FORMAT_VERSION", later)
    monkeypatch.setitem(migrations._MIGRATIONS, later, fail)
    with pytest.raises(JobmeshError, match="disk is full"):
        database.Database(str(home / "journal.db"))
    assert contents() == before


def test_credentials(sample, tmp_path):
    mesh = Mesh(tmp_path)
    try:
        assert jobmesh("run", "-S", mesh.agent().url, "echo", ":::", "a").stdout == "a\n"
    finally:
        mesh.stop()


def test_build_records(sample):
    """A target without its record would be adopted as it is."""
    Path("mario.ini").write_text(MARIOFILE % "second")
    assert "command" in jobmesh("make", "--explain", stderr=subprocess.STDOUT).stdout
    assert lines("out") == ["second"]


def test_pipeline_state(sample):
    assert pipeline("one", "two") == ["ONE", "ran two", "TWO"]


if __name__ == "__main__":
    STORED.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(STORED / f"{__version__}.tar.gz", "x:gz") as archive:
        os.chdir(folder)
        write_sample()
        archive.add(".", filter=anonymous)
