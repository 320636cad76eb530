"""What was acknowledged is never lost, and damage is never passed over."""

import os
import queue
import resource
import shutil
import signal
import sqlite3
import subprocess
import threading

import pytest
from twisted.internet.task import Clock

from jobmesh.controller.api.handlers import timeline
from jobmesh.controller.client import embed
from jobmesh.controller.core.model import Job
from jobmesh.controller.storage.blob_files import BlobFiles, fingerprinted
from jobmesh.controller.storage.database import Database
from jobmesh.controller.storage.journal import START_NEWS_SECONDS, Journal
from jobmesh.controller.storage.store import TransientStore
from jobmesh.frontend.staging import Stager
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.tasks import Command, JobSpec, Profile
from jobmesh.protocols.system.work_thread import WorkThread
from tests.support.daemons import ask, detach
from tests.support.namespaces import as_root
from tests.support.processes import jobmesh, missing, start_jobmesh, wait_until
from tests.support.programs import write


def submit(client, payload=b"true"):
    job = client.open(JobSpec(name="sample"), follow=False)
    job.add(1, job.define(Profile()), Command(payload).pack())
    job.seal()
    return job.wait_until_stored()


@pytest.fixture
def acknowledged(mesh):
    """The jobs that a controller had acknowledged when it was killed in the middle of submissions."""
    controller, ids = mesh.controller(), []

    def keep_submitting():
        try:
            while True:
                ids.append(submit(client))
        except JobmeshError:
            pass

    with embed.connect("home") as client:
        thread = threading.Thread(target=keep_submitting)
        thread.start()
        wait_until(lambda: len(ids) > 30)
        controller.kill()
    thread.join()
    return ids


def test_acknowledged_jobs_survive_a_kill(acknowledged):
    jobmesh("up", "-S", ":")
    jobmesh("wait", *map(str, acknowledged))


@pytest.mark.parametrize("name", ["journal.db", "journal.db-wal"])
def test_damage_is_refused_or_harmless(acknowledged, home, tmp_path, monkeypatch, name):
    def cut(data):
        return data[:-8192]

    def zero_the_tail(data):
        return data[:-8192] + bytes(8192)

    def zero_the_middle(data):
        return data[: len(data) // 2] + bytes(8192) + data[len(data) // 2 + 8192 :]

    for damage in (cut, zero_the_tail, zero_the_middle, lambda data: b""):
        copy = tmp_path / damage.__name__
        shutil.copytree(home, copy, ignore=shutil.ignore_patterns("*.sock"))
        (copy / name).write_bytes(damage((copy / name).read_bytes()))
        monkeypatch.setenv("JOBMESH_HOME", str(copy))
        started = jobmesh("up", status=None)
        if started.returncode:
            assert "is damaged" in started.stderr and str(copy) in started.stderr
        else:
            assert {job["id"] for job in ask("jobs") if job["total"] == 1} >= set(acknowledged)
            jobmesh("down")


def test_a_command_that_the_disk_has_changed_does_not_run(home):
    jobmesh("up")
    with embed.connect("home") as client:
        job = client.open(JobSpec(held=True), follow=False)
        job.add(1, job.define(Profile()), Command(b"touch intended").pack())
        job.seal()
        job.wait_until_stored()
    jobmesh("down")
    (path := home / "journal.db").write_bytes(path.read_bytes().replace(b"intended", b"extended"))
    assert "is damaged" in jobmesh("up", status=255).stderr


@pytest.mark.parametrize("restart", [False, True])
def test_a_stored_script_that_is_damaged_or_gone_fails_every_task(home, restart):
    write("script.sh", "#!/bin/sh\ntouch ran\necho the rest\n")
    damages = [
        lambda path: os.truncate(path, len("#!/bin/sh\ntouch ran\n")),
        lambda path: path.write_bytes(path.read_bytes().replace(b"rest", b"best")),
        os.unlink,
    ]
    jobs = [jobmesh("submit", "--parsable", "--hold", "-a", "1-40", "script.sh").stdout.strip() for _ in damages]
    if restart:
        jobmesh("down")
        jobmesh("up")
    for job, damage in zip(jobs, damages, strict=True):
        (path,) = [path for path in home.glob(f"jobs/{job}.*") if path.read_bytes().endswith(b"the rest\n")]
        damage(path)
        jobmesh("release", job)
        jobmesh("wait", job, status=None)
        assert [str(path) in task["why"] for task in ask("show", job)["tasks"]] == [True] * 40
    assert not os.path.exists("ran")


def test_a_large_stored_input_that_is_damaged_fails_its_task(mesh, home, tmp_path):
    mesh.controller("-S", mesh.agent().url)
    (tmp_path / "input").write_bytes(bytes(2**23))
    with embed.connect("home") as client:
        job = client.open(JobSpec(held=True), follow=False)
        command, blobs = Stager(job).stage(1, Command(b"true", cwd=os.fsencode(tmp_path / "node")), [b"input"])
        job.add(1, job.define(Profile()), command.pack(), blobs)
        job.seal()
        job.wait_until_stored()
    os.truncate(home / "jobs/1.1", 2**22)
    os.mkdir("node")
    jobmesh("release", "1")
    jobmesh("wait", "1", status=None)
    assert "has been cut short" in ask("show", 1)["tasks"][0]["why"]
    assert os.listdir("node") == []


@pytest.mark.parametrize("parts", [[b""], [b"abc"], [b"ab", b"c", b"defg"]])
def test_a_blob_is_resumed_at_any_byte(parts):
    blobs, whole = BlobFiles("{}.{}".format), b""
    for part in parts:
        blobs.write(1, step := c.Put(2, len(whole), part))
        blobs.note(1, fingerprinted(step))
        whole += part
    for offset in range(len(whole) + 1):
        held, pieces = whole[:offset], list(blobs.pieces(1, 2, offset))
        for piece in pieces:
            assert (piece.offset, piece.last) == (len(held), piece is pieces[-1])
            held += piece.data
        assert pieces and held == whole


def test_a_fetch_is_answered_though_its_job_finishes_before_the_blob_is_read():
    blobs = BlobFiles("{}.{}".format)
    blobs.write(1, edit := c.Put(2, 0, b"abc"))
    blobs.note(1, fingerprinted(edit))
    pieces = blobs.pieces(1, 2, 0)
    blobs.let_go(1)
    assert [piece.data for piece in pieces] == [b"abc"]


@pytest.mark.parametrize("offset", [-1, 4])
def test_an_embedded_controller_refuses_a_fetch_from_outside_the_blob(offset):
    store = TransientStore()
    store.submit(1, "token", 0, c.Put(2, 0, b"abc"), print)
    with pytest.raises(JobmeshError, match="has no byte"):
        list(store.blob(1, 2, offset))


def test_a_journal_from_a_later_version_is_left_alone(home):
    jobmesh("up")
    jobmesh("down")
    with sqlite3.connect(home / "journal.db") as database:
        assert database.execute("PRAGMA user_version").fetchone() == (2,)
        database.execute("PRAGMA user_version = 3")
    database.close()
    assert "needs a newer jobmesh" in jobmesh("up", status=255).stderr


def test_what_is_no_journal_is_refused_and_left_alone(home):
    other = sqlite3.connect(path := home / "journal.db")
    other.executescript("CREATE TABLE theirs (value)")
    other.close()
    for content in (path.read_bytes(), b"some text\r\n" * 100):
        path.write_bytes(content)
        with pytest.raises(JobmeshError, match="is damaged"):
            Journal(str(home))
        assert path.read_bytes() == content


def test_an_old_sqlite_is_named(home, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 7, 17))
    with pytest.raises(JobmeshError, match=r"needs 3\.15 or later"):
        Journal(str(home))


def test_garbage_in_the_lock_and_the_tally_does_no_harm(home):
    (home / "controller.lock").write_text("5")
    (home / "journal.tally").write_bytes(b"\xff not a number")
    assert detach("true", ":::", "a") == "1"


def test_more_jobs_end_at_once_than_there_are_descriptors(mesh):
    controller = mesh.controller(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128)))
    with embed.connect("home") as client:
        jobs = [client.open(JobSpec(), follow=False) for _ in range(200)]
        jobs[-1].wait_until_stored()
        controller.signal(signal.SIGSTOP)
        for job in jobs:
            job.cancel()
        jobs[-1].wait_until_stored()
        controller.signal(signal.SIGCONT)
        wait_until(lambda: all(job["ended"] for job in client.ask(requests.ListJobs())))
    assert "cannot store" not in controller.log


def test_forgetting_frees_the_disk(home):
    def size():
        return sum(path.stat().st_size for path in home.rglob("*") if path.is_file())

    job = detach("head -c 20000 /dev/zero; :", ":::", *["x" * 1000] * 500)
    jobmesh("wait", job)
    assert size() > 10_000_000
    jobmesh("forget", job)
    assert size() < 300_000


def test_output_past_a_file_size_limit_fails_its_task_alone(mesh, home):
    mesh.controller(
        "-S", mesh.agent().url, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2 * 10**6,) * 2)
    )
    done = jobmesh("run", "--controller", "home", "head /dev/zero -c", ":::", "9000000", status=1)
    assert all(part in done.stderr for part in (os.uname().nodename, str(home), "JOBMESH_HOME"))
    assert jobmesh("run", "--controller", "home", "echo", ":::", "a").stdout == "a\n"


@pytest.mark.parametrize("size", ["3000000", "90000000"])
def test_output_past_a_quota_fails_its_task_alone(mesh, home, tmp_path, size):
    """The disk has room, so only a write tells. The smaller output is all sent, with its result, before any commit."""
    write(
        "quota/sitecustomize.py",
        """
        import errno, os, pathlib
        pwrite = os.pwrite
        def within_quota(descriptor, data, offset):
            used = sum(path.stat().st_size for path in pathlib.Path(os.environ["JOBMESH_HOME"]).glob("jobs/*.*"))
            file = os.fstat(descriptor)
            room = 2_900_000 - used - offset + (file.st_size if file.st_nlink else 0)
            if room <= 0:
                raise OSError(errno.EDQUOT, "Disk quota exceeded")
            return pwrite(descriptor, data[:room], offset)
        os.pwrite = within_quota
        """,
    )
    controller = mesh.controller("-S", mesh.agent().url, env={**os.environ, "PYTHONPATH": str(tmp_path / "quota")})
    done = jobmesh("run", "--controller", "home", "head /dev/zero -c", ":::", size, status=1)
    assert all(part in done.stderr for part in (os.uname().nodename, str(home), "Disk quota exceeded"))
    assert jobmesh("run", "--controller", "home", "echo", ":::", "a").stdout == "a\n"
    assert "cannot store its journal" not in controller.log
    jobmesh("forget", "1")
    assert len(jobmesh("run", "--controller", "home", "head /dev/zero -c", ":::", "1000000").stdout) == 10**6


def test_no_submission_is_acknowledged_unless_it_is_stored(mesh):
    controller = mesh.controller(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**6,) * 2))
    ids = []
    with embed.connect("home") as client, pytest.raises(JobmeshError, match="JOBMESH_HOME"):
        for _ in range(100):
            ids.append(submit(client, b": " + b"x" * 50_000))
    assert {job["id"] for job in ask("jobs")} >= set(ids)
    controller.kill()
    jobmesh("up", "-S", ":")
    jobmesh("wait", *map(str, ids))


@pytest.fixture
def small_disk(tmp_path, monkeypatch):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], capture_output=True).returncode:
        missing("the right to mount a file system")
    monkeypatch.setenv("JOBMESH_HOME", str(disk / "home"))
    yield disk
    jobmesh("down", "--kill", status=None)
    subprocess.run(["umount", "-l", disk], check=True)


@as_root
def test_a_disk_that_something_else_fills_loses_nothing(small_disk):
    job = detach("until test -e go; do sleep 0.05; done; touch ended{}", ":::", *"abcd")
    wait_until(lambda: ask("jobs")[0]["running"])
    subprocess.run(["dd", "if=/dev/zero", f"of={small_disk}/filler", "bs=4k"], capture_output=True)
    assert "JOBMESH_HOME" in jobmesh("run", "--detach", "true", ":::", "a", status=255).stderr
    open("go", "w").close()
    wait_until(lambda: os.path.exists("endeda"))
    assert [found["id"] for found in ask("jobs")] == [int(job)]
    (small_disk / "filler").unlink()
    jobmesh("wait", job)
    assert [len(task["attempts"]) for task in ask("show", job)["tasks"]] == [1] * 4
    assert (
        "the disk is full" in jobmesh("run", "--controller", "home", "head /dev/zero -c", ":::", "20M", status=1).stderr
    )


@as_root
def test_whoever_waits_for_a_full_disk_is_told_so(small_disk):
    jobmesh("up", "-S", "2/:")
    ending = detach("echo {}; until test -e go; do sleep 0.05; done", ":::", "a")
    endless, queued = detach("sleep", ":::", "600"), detach("true", ":::", "a")
    wait_until(lambda: jobmesh("logs", ending).stdout and ask("jobs")[1]["running"])
    early = start_jobmesh("wait", queued)
    subprocess.run(["dd", "if=/dev/zero", f"of={small_disk}/filler", "bs=4k"], capture_output=True)
    open("go", "w").close()
    wait_until(lambda: all("the queue is paused" in job["why"] for job in ask("jobs")))
    assert "the queue is paused" in ask("show", queued)["tasks"][0]["why"]
    late = [start_jobmesh(*words) for words in (["wait", ending], ["logs", "-f", ending], ["cancel", endless])]
    for command in (early, *late):
        assert str(small_disk) in command.stderr.readline()
    (small_disk / "filler").unlink()
    assert [(command.communicate()[0], command.returncode) for command in (early, *late)] == [
        (output, 0) for output in ("", "", "a\n", "")
    ]
    jobmesh("wait", endless, status=1)


def test_the_timeline_needs_no_extension_of_sqlite(home):
    """The JSON functions are optional before 3.38."""
    jobmesh("wait", detach("exit", ":::", "0", "3"), status=1)
    jobmesh("down")
    database = Database(str(home / "journal.db"))
    database.sql.set_authorizer(
        lambda action, _, name, *rest: action == sqlite3.SQLITE_FUNCTION and name.startswith("json")
    )
    stored = database.sql.execute("SELECT started, seconds FROM attempts ORDER BY task").fetchall()
    found = [tuple(attempt.values()) for attempt in timeline.ended(database, requests.GetTimeline(1, 0, 9))[0]]
    assert [attempt[:4] for attempt in found] == [(1, 1, "local", "succeeded"), (2, 1, "local", "failed")]
    assert [attempt[4:] for attempt in found] == [pytest.approx(times, rel=1e-13) for times in stored]
    assert timeline.ended(database, requests.GetTimeline(1, 5, 9)) == ([], 1)
    database.sql.close()


def test_a_start_shares_the_next_commit_or_soon_gets_its_own(home):
    clock, calls = Clock(), queue.SimpleQueue()
    journal, job = Journal(str(home)), Job(1, "token", JobSpec())
    journal.start(clock, lambda name: WorkThread(name, calls.put), journal.commit, print)

    def commits():
        calls.get(timeout=30)()
        assert journal.feed(1).committed == journal.feed(1).end
        return int((home / "journal.tally").read_text())

    for event in (c.Started(1, "a", [1]), c.Ended(1, [])):
        journal.publish(job, event)
        journal.commit()
    assert commits() == 1
    journal.publish(job, c.Started(1, "a", [2]))
    journal.commit()
    clock.advance(START_NEWS_SECONDS)
    assert commits() == 2
    journal.close()


def test_output_that_could_not_be_synced_is_sent_again_after_a_restart(mesh, tmp_path):
    """As on NFS past a quota: the write succeeds, the sync fails once, and the data is gone."""
    write(
        "faulty/sitecustomize.py",
        """
        import errno, os
        sync = os.fsync
        def fsync(descriptor):
            name = os.readlink(f"/proc/self/fd/{descriptor}")
            if name.endswith(".feed") and b"precious" in open(name, "rb").read():
                os.pwrite(descriptor, bytes(8), open(name, "rb").read().index(b"precious"))
                raise OSError(errno.EDQUOT, "Disk quota exceeded")
            sync(descriptor)
        os.fsync = fsync
        """,
    )
    controller = mesh.controller("-S", mesh.agent().url, env={**os.environ, "PYTHONPATH": str(tmp_path / "faulty")})
    job = detach("echo", ":::", "precious")
    controller.logged("Disk quota exceeded.*jobmesh down; jobmesh up")
    assert "quota" in jobmesh("run", "--detach", "true", ":::", "a", status=255).stderr
    assert ask("jobs")[0]["ended"] is None
    jobmesh("down")
    jobmesh("up")
    assert jobmesh("logs", "-f", job).stdout == "precious\n"
