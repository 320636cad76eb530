"""Compute jobs, and sending them to their hosts."""

import contextlib
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent import futures
from typing import TYPE_CHECKING, Any, NoReturn

from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.tasks import CANCELLED, NOTES, STDERR, STDOUT
from jobmesh.protocols.system.signals import describe_signal
from jobmesh.recipes import current_step
from jobmesh.recipes.dispatch import node_commands
from jobmesh.recipes.dispatch.hosts import Hosts, Place
from jobmesh.recipes.node import messages

if TYPE_CHECKING:
    from jobmesh.cluster import Cluster, Process, ProcessResult
    from jobmesh.cluster.executor import MeshExecutor

NOT_RUN = 123456  # LOFAR's return code for a job that has not run
UNREACHABLE = 255
LINE_BYTES = 2**16
_LEVELS = {STDOUT: logging.INFO, STDERR: logging.WARNING}


class ComputeJob:
    """A command for one host, or for any if `host` is None. Its script's `run` is called with the arguments."""

    def __init__(
        self,
        host: str | None,
        command: str,
        arguments: Iterable[Any] = (),
        resources: Mapping[str, Any] | None = None,
        *,
        requeue: bool = True,
    ) -> None:
        self.host, self.command, self.arguments = host, command, arguments
        self.resources, self.requeue = dict(resources or {}), requeue
        self.results: dict[str, Any] = {"returncode": NOT_RUN}
        self.node = ""  # where it ran

    def __repr__(self) -> str:
        return f"<ComputeJob on {self.host or 'any host'}: {self.command}>"


class NoResult(KeyError):
    """A dry run has come to where the recipe needs what a job would have sent."""


class _DryResults(dict[str, Any]):
    def __missing__(self, key: str) -> NoReturn:
        raise NoResult(key)


def pretend(jobs: Sequence[ComputeJob], logger: logging.Logger) -> None:
    for job in jobs:
        logger.info("[%s] would run %s with %.1000r", job.host or "any", job.command, job.arguments)
        job.results = _DryResults(returncode=0, job_duration=0.0)


def _memory_problem(memory: object) -> str:
    from jobmesh.frontend.futures.options import Options

    try:
        Options().changed(None, memory=memory)
    except (ValueError, TypeError) as error:
        return str(error)
    return ""


class _Watcher:
    """Logs what one job says, as it says it, and fills in its results."""

    def __init__(self, number: int, job: ComputeJob, logger: logging.Logger, series: str) -> None:
        self.number, self.job, self._logger = number, job, logger
        job.results, job.node = {"returncode": NOT_RUN}, ""
        self.request = self._checked_request(series and f"{series}-{number}")
        self._begin()

    def _checked_request(self, claim: str) -> bytes:
        job, problem = self.job, ""
        if job.host is not None and not (isinstance(job.host, str) and re.fullmatch(r"[^\s,@-][^\s,]*", job.host)):
            problem = f"its host must be a name or None, not {job.host!r}"
        elif not isinstance(job.command, str) or not job.command.strip() or "\0" in job.command:
            problem = f"its command must be text, not {job.command!r}"
        elif isinstance(job.arguments, str | bytes | Mapping) or not isinstance(job.arguments, Iterable):
            problem = "its arguments must be a list"
        elif bad := [name for name, n in job.resources.items() if name != "memory" and not str(n).isdecimal()]:
            problem = f"its resource {bad[0]} must be a whole number"
        elif not (problem := _memory_problem(job.resources.get("memory"))):
            try:
                return messages.request(list(job.arguments), self._logger.getEffectiveLevel(), job.host is None, claim)
            except Exception as error:
                problem = f"its arguments cannot be pickled: {error}"
        raise JobmeshError(f"job {self.number}: {problem}")

    def _begin(self) -> None:
        self._host = self.job.host or f"job {self.number}"
        self._reader: messages.NoteReader | None = messages.NoteReader()
        self._unfinished = dict.fromkeys(_LEVELS, b"")
        self._status, self._outputs = 0, messages.pack({})

    def log(self, level: int, text: str) -> None:
        self._logger.log(level, "[%s] %s", self._host, text, extra={"host": self._host})

    def heard(self, stream: int, data: bytes) -> None:
        if stream == NOTES:
            self._noted(data)
        elif stream in _LEVELS:
            *lines, rest = (self._unfinished[stream] + data).split(b"\n")
            if len(rest) > LINE_BYTES:
                lines, rest = [*lines, rest], b""
            self._unfinished[stream] = rest
            for line in lines:
                self.log(_LEVELS[stream], line.decode(errors="replace").rstrip())
        else:
            self.log(logging.WARNING, f"job {self.number} starts again: {data.decode(errors='replace')}")
            self._begin()

    def _noted(self, data: bytes) -> None:
        try:
            found: list[Any] = self._reader.feed(data) if self._reader else []
        except (ValueError, EOFError, TypeError):
            self._reader, self._status, found = None, 1, []
            self.log(logging.ERROR, f"job {self.number} wrote to descriptor 3, which is for its outputs and its log")
        for kind, *fields in found:
            if kind == messages.HOST:
                self._host = fields[0]
            elif kind == messages.OUTPUTS:
                self._status, self._outputs = fields
            elif self._logger.isEnabledFor(fields[0]["levelno"]):
                marks = {"name": self._logger.name, "host": self._host, "msg": f"[{self._host}] {fields[0]['msg']}"}
                self._logger.handle(logging.makeLogRecord({**fields[0], **marks}))

    def ended(self, result: "ProcessResult") -> None:
        self.job.node, self._host = result.node, self.job.host or result.node or self._host
        for stream in [stream for stream, rest in self._unfinished.items() if rest]:
            self.heard(stream, b"\n")
        # A script that forgets to exit with what `run` returned has failed all the same.
        code, reason = result.returncode or self._status, result.reason
        try:
            self.job.results.update(messages.unpack(self._outputs))
        except Exception as error:
            code, reason = code or 1, f"its outputs cannot be loaded: {type(error).__name__}: {error}"
        self.finish(code, reason, result.seconds, quietly=result.outcome == CANCELLED)

    def finish(self, code: int, reason: str = "", seconds: float = 0.0, quietly: bool = False) -> None:
        self.job.results.update(returncode=code, job_duration=seconds)
        if code and not quietly:
            how = f"exit status {code}" if code > 0 else describe_signal(-code)
            self.log(logging.ERROR, f"job {self.number} failed: {reason or how}")


class _Batch:
    """The jobs of one call that go to one cluster."""

    def __init__(self, group: "Cluster") -> None:
        self._group = group
        self._blobs: dict[bytes, int] = {}  # by the launcher that each holds

    def start(self, watcher: _Watcher, command: node_commands.NodeCommand, place: Place, requeue: bool) -> "Process":
        from jobmesh.cluster import Template

        job, resources, env = watcher.job, dict(watcher.job.resources), None
        if (blob := self._blobs.get(command.launcher)) is None:
            blob = self._blobs[command.launcher] = self._group.share(command.launcher)
        view: MeshExecutor = self._group
        if resources:
            cores, memory = int(resources.pop("cores", 0)), resources.pop("memory", None)
            env = {"OMP_NUM_THREADS": str(cores)} if cores else None
            counts = {name: int(count) for name, count in resources.items()}
            view = view.options(cpus=min(cores, place.slots or cores) or 1, memory=memory, resources=counts)
        words = [*command.line(blob), b"%d" % watcher.number, b"jobmesh", b"%d" % messages.NOTES_DESCRIPTOR]
        request, watcher.request = watcher.request, b""
        return view.spawn(
            Template(words, (blob,)),
            stdin=request,
            listener=watcher.heard,
            node=place.node,
            cwd=place.workdir,
            env=env,
            requeue=requeue and job.requeue,
        )


def run_jobs(jobs: Sequence[ComputeJob], hosts: Hosts, logger: logging.Logger, max_per_node: int, series: str) -> None:
    """Returns when all have ended. An exception, such as Ctrl-C, stops them first, and keeps finished results.

    If there is a `series`, each job waits for any job that has its place in that series and still runs on its node.
    """
    by_host: dict[str | None, list[_Watcher]] = {}
    for watcher in [_Watcher(number, job, logger, series) for number, job in enumerate(jobs)]:
        by_host.setdefault(watcher.job.host, []).append(watcher)
    commands = node_commands.prepare({job.command for job in jobs})
    if footprint := current_step.footprint():
        footprint.note_jobs(jobs, commands)
    running: dict[Any, _Watcher] = {}
    batches: dict[Cluster, _Batch] = {}
    try:
        with contextlib.ExitStack() as groups:
            try:
                for host, place in hosts.locate(by_host):
                    for watcher in by_host[host]:
                        if isinstance(place, str):
                            watcher.finish(UNREACHABLE, place)
                            continue
                        if place.cluster not in batches:
                            group = place.cluster.group(name=logger.name, limit_per_node=max_per_node)
                            batches[place.cluster] = _Batch(groups.enter_context(group))
                        batch, command = batches[place.cluster], commands[watcher.job.command]
                        running[batch.start(watcher, command, place, hosts.options.requeue)] = watcher
                for done in futures.as_completed(list(running)):
                    running.pop(done).ended(done.result())
            except Exception:
                for process in running:
                    process.terminate()
                raise
    finally:
        for process, watcher in running.items():
            if process.done() and not process.cancelled() and not process.exception():
                watcher.ended(process.result())
