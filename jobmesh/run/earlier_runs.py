"""Keeps a resumed run from starting a task that an earlier run may still have running.

A run that has a log or results keeps a record of itself in JOBMESH_HOME, and removes it once its tasks have ended. A
record that is left says where those tasks were, and until when they can have run. docs/protocols.md has the format.
"""

import fcntl
import json
import os
import threading
import time
from contextlib import suppress
from typing import TypedDict, cast

from jobmesh.controller.client import embed
from jobmesh.frontend.notices import say
from jobmesh.frontend.tables import duration
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.heartbeats import HOLD_SECONDS, patience_for
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.agent_messages import has_orphan_reaper
from jobmesh.protocols.net.addresses import home, make_home
from jobmesh.run.nodes import is_local
from jobmesh.run.options import RunOptions

FORMAT_VERSION = 1
HEARTBEAT_SECONDS = 1.0  # between a run's signs of life, which are its record's time of change
MISSED_HEARTBEATS = 4  # after which a run counts as dead, where its lock cannot be seen
CLOCK_SKEW_SECONDS = 600.0  # that another host's clock may be behind
KEPT_SECONDS = 30 * 24 * 3600.0


class RunFacts(TypedDict, total=False):
    """Each line of a record has some of these."""

    format: int
    host: str
    pid: int
    started: float
    log: str
    results: str
    words: str
    directory: str
    ssh: str
    node_timeout: float | None
    no_requeue: bool
    locked: bool
    nodes: dict[str, str]  # how each is reached, by its spelling
    controller: str
    job: int


class RunRecord:
    def __init__(self, options: RunOptions) -> None:
        self.has_tasks = False  # that may still be running
        self._nodes: set[str] = set()
        self._identity = os.urandom(16).hex()  # of its controller, if it has its own
        self._descriptors: tuple[int, ...] = ()  # The lock lasts as long as any process has this open.
        self._options, self._folder = options, os.path.join(home(), "runs")
        self._path = os.path.join(self._folder, self._identity)
        self._facts: RunFacts = {
            "format": FORMAT_VERSION,
            "host": os.uname().nodename,
            "pid": os.getpid(),
            "started": time.time(),
            "log": os.path.realpath(options.joblog) if options.joblog not in ("", "-") else "",
            "results": os.path.realpath(options.results) if options.results else "",
            "words": os.fsdecode(b" ".join(options.words))[:10_000],
            "directory": os.getcwd(),
            "ssh": options.ssh,
            "node_timeout": options.node_timeout,
            "no_requeue": options.no_requeue,
        }
        try:
            self._create()
        except (JobmeshError, OSError) as error:
            if not is_local(options):
                _complain(error)

    def _create(self) -> None:
        make_home(home())
        os.makedirs(self._folder, exist_ok=True)
        descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        with suppress(OSError):  # Not every file system has locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            self._facts["locked"] = True
        os.write(descriptor, json.dumps(self._facts).encode() + b"\n")
        self._descriptors = (descriptor,)
        threading.Thread(target=_touch_forever, args=[descriptor], daemon=True).start()

    def close(self) -> None:
        if not self.has_tasks:
            _remove(self._path)

    def added_to(self, settings: embed.Settings) -> embed.Settings:
        """Has the run's own controller hold the record's lock, and note the nodes that it uses."""
        return settings._replace(identity=self._identity, held_open=self._descriptors, on_node_used=self._note_node)

    def _note_node(self, spelling: str, reach: str) -> None:
        if spelling not in self._nodes:
            self._nodes.add(spelling)
            # The agent on this machine holds the lock, which is all that a later run needs to know of it.
            self._note({} if reach == "local" else {"nodes": {spelling: reach}})

    def note_job(self, job: int) -> None:
        """For a standing controller, before the first task is added."""
        self._note({"controller": self._options.controller or os.environ["JOBMESH_CONTROLLER"], "job": job})

    def _note(self, facts: RunFacts) -> None:
        self.has_tasks = True
        try:
            for descriptor in self._descriptors:
                os.write(descriptor, json.dumps(facts).encode() + b"\n")
        except OSError as error:
            _complain(error)

    def wait_for_others(self) -> None:
        """A resumed run waits for those with the same log or results. Every run removes very old records."""
        for path in self._others():
            with suppress(FileNotFoundError):  # That run has ended in order.
                if time.time() - os.stat(path).st_mtime > KEPT_SECONDS and not _is_locked(path):
                    _remove(path)
                elif self._options.resume and self._shares(facts := _read(path)):
                    self._wait_for(path, facts)

    def _others(self) -> list[str]:
        with suppress(OSError):
            return [os.path.join(self._folder, name) for name in os.listdir(self._folder) if name != self._identity]
        return []

    def _shares(self, other: RunFacts, kinds: tuple[str, ...] = ("log", "results")) -> bool:
        return any(self._facts.get(kind) and self._facts.get(kind) == other.get(kind) for kind in kinds)

    def _wait_for(self, path: str, facts: RunFacts) -> None:
        if facts["format"] > FORMAT_VERSION:
            raise JobmeshError(f"the record {path} of an earlier run needs a newer jobmesh: upgrade this one")
        if _is_alive(path, facts):
            # Runs with other commands may share a folder of results. Of two that wait, the later gives way.
            if not self._shares(facts, ("log", "words")) or facts["started"] > self._facts["started"]:
                return
            say(f"waiting for the earlier run to end, which is process {facts['pid']} on {facts['host']}")
            while _is_alive(path, facts):
                time.sleep(0.05)
        facts = _read(path)
        if facts.get("job"):
            _wait_for_job(path, facts)
        elif facts["nodes"]:
            _wait_for_nodes(path, facts)
        _remove(path)


def _complain(error: Exception) -> None:
    say(f"a later --resume cannot wait for this run's tasks, since its record cannot be written: {error}")


def _touch_forever(descriptor: int) -> None:
    while True:
        with suppress(OSError):
            os.utime(descriptor, (time.time(), time.time()))  # by our clock, and not by a file server's
        time.sleep(HEARTBEAT_SECONDS)


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


def _read(path: str) -> RunFacts:
    facts: RunFacts = {"nodes": {}}
    with open(path, "rb") as file, suppress(ValueError, TypeError):  # A crash may have cut the last line short.
        for line in file:
            more = cast(RunFacts, dict(json.loads(line)))
            facts["nodes"].update(more.pop("nodes", {}))
            facts.update(more)
    return facts


def _is_locked(path: str) -> bool:
    with open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


def _is_alive(path: str, facts: RunFacts) -> bool:
    if _is_locked(path):
        return True
    if facts["host"] == os.uname().nodename and facts.get("locked"):
        return False
    # On some shared file systems a lock does not reach other hosts.
    before = _last_heartbeat(path)
    time.sleep(MISSED_HEARTBEATS * HEARTBEAT_SECONDS)
    return _last_heartbeat(path) != before


def _last_heartbeat(path: str) -> float:
    with open(path, "rb") as file:  # which makes NFS look again
        return os.fstat(file.fileno()).st_mtime


def _wait_for_job(path: str, facts: RunFacts) -> None:
    job = facts["job"]
    try:
        with embed.connect(facts["controller"], own_process=True) as client:
            client.on_notice = say
            if job in [view["id"] for view in client.ask(requests.ListJobs(finished=0))]:
                say(f"waiting for the earlier run's job {job}, which runs on; `jobmesh cancel {job}` ends it")
                client.ask(requests.WaitForJob(job))
    except JobmeshError as error:
        raise JobmeshError(
            f"the earlier run's job {job} may still be running: {error}. If you know that it is not, delete {path}"
        ) from None


def _wait_for_nodes(path: str, facts: RunFacts) -> None:
    """Has the nodes kill what they hold. Those that do not confirm it have suspended it when their lease is over."""
    death = _last_heartbeat(path) + 2 * HEARTBEAT_SECONDS
    skew = 0.0 if facts["host"] == os.uname().nodename else CLOCK_SKEW_SECONDS

    def moment(seconds_after_death: float) -> float:
        left = min(death + skew - time.time(), 2 * HEARTBEAT_SECONDS) + seconds_after_death
        return time.monotonic() + left

    dialled = [spelling for spelling, reach in facts["nodes"].items() if has_orphan_reaper(reach)]
    lease_end = moment(facts["node_timeout"] or patience_for(death - facts["started"]))
    # A task that must not run twice is never suspended, and is killed only when its agent gives up.
    is_held = bool(facts["no_requeue"] and dialled)
    end = max(lease_end, moment(HOLD_SECONDS)) if is_held else lease_end
    if end <= time.monotonic():
        return
    advice = f". If you know that they have, delete {path}" if is_held else ""
    say(
        f"waiting for the earlier run's tasks on {', '.join(facts['nodes'])} to end: until that is confirmed, "
        f"or for {duration(end - time.monotonic())}{advice}"
    )
    while dialled and (left := end - time.monotonic()) > 0 and os.path.exists(path):
        name, seconds = os.path.basename(path), min(left, 60.0)
        if embed.dismiss_nodes(name, facts["ssh"], dialled, facts["directory"], seconds):
            break
        time.sleep(max(0.0, min(HEARTBEAT_SECONDS, end - time.monotonic())))
    if len(dialled) < len(facts["nodes"]):
        time.sleep(max(0.0, lease_end - time.monotonic()))
