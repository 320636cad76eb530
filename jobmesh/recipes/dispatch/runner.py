"""Runs a recipe's jobs, logs what they say, and fills in their results."""

import contextlib
import functools
import io
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent import futures
from typing import TYPE_CHECKING, cast

from jobmesh.frontend.caller import node_directory
from jobmesh.frontend.futures.options import TaskOptions, word
from jobmesh.frontend.lines import LineSplitter
from jobmesh.protocols.errors import JobmeshError, error_context
from jobmesh.protocols.messages.tasks import CANCELLED, NOTES, STDERR, STDOUT, Command
from jobmesh.protocols.system.signals import describe_exit
from jobmesh.recipes import current_step
from jobmesh.recipes.dispatch.hosts import Destination, Hosts
from jobmesh.recipes.dispatch.node_commands import NodeCommand, prepare
from jobmesh.recipes.jobs import NOT_RUN, ComputeJob
from jobmesh.recipes.node import messages

if TYPE_CHECKING:
    from jobmesh.frontend.futures.job import MeshJob
    from jobmesh.frontend.futures.process import Process, ProcessResult

UNREACHABLE = 255
LINE_BYTES = 2**16
_LEVELS = {STDOUT: logging.INFO, STDERR: logging.WARNING}


def _checked_options(job: ComputeJob) -> TaskOptions:
    """Those that do not depend on its node. Raises ValueError or TypeError for a job that makes no sense."""
    if job.host is not None and not (isinstance(job.host, str) and re.fullmatch(r"[^\s,@-][^\s,]*", job.host)):
        raise ValueError(f"its host must be a name or None, not {job.host!r}")
    if not isinstance(job.command, str) or not job.command.strip() or "\0" in job.command:
        raise ValueError(f"its command must be text, not {job.command!r}")
    if isinstance(job.arguments, str | bytes | Mapping) or not isinstance(job.arguments, Iterable):
        raise ValueError("its arguments must be a list")
    if bad := [name for name, n in job.resources.items() if name != "memory" and not str(n).isdecimal()]:
        raise ValueError(f"its resource {bad[0]} must be a whole number")
    counts = {name: int(count) for name, count in job.resources.items() if name not in ("cores", "memory")}
    return TaskOptions().changed(memory=job.resources.get("memory"), resources=counts, requeue=job.requeue)


class _JobListener:
    """Logs what one job says, as it says it, and fills in its results."""

    def __init__(self, number: int, job: ComputeJob, logger: logging.Logger, call_id: str) -> None:
        self.number, self.job, self._logger = number, job, logger
        job.results, job.node = {"returncode": NOT_RUN}, ""
        with error_context(f"job {number}", ValueError, TypeError):
            self.options = _checked_options(job)
        level, lock_name = logger.getEffectiveLevel(), call_id and f"{call_id}-{number}"
        try:
            self.request = messages.request(list(job.arguments), level, job.host is None, lock_name)
        except Exception as error:
            raise JobmeshError(f"job {number}: its arguments cannot be pickled: {error}") from None
        self._begin_attempt()

    def _begin_attempt(self) -> None:
        self._host = self.job.host or f"job {self.number}"
        self._reader: messages.MessageReader | None = messages.MessageReader()
        self._lines = {stream: LineSplitter(LINE_BYTES) for stream in _LEVELS}
        self._status, self._outputs = 0, messages.pack({})

    def log(self, level: int, text: str) -> None:
        self._logger.log(level, "[%s] %s", self._host, text, extra={"host": self._host})

    def on_output(self, stream: int, data: bytes) -> None:
        if stream == NOTES:
            self._read_messages(data)
        elif stream in _LEVELS:
            self._log_lines(stream, self._lines[stream].feed(data))
        else:
            self.log(logging.WARNING, f"job {self.number} starts again: {data.decode(errors='replace')}")
            self._begin_attempt()

    def _log_lines(self, stream: int, lines: bytes) -> None:
        for line in io.BytesIO(lines):
            self.log(_LEVELS[stream], line.decode(errors="replace").rstrip())

    def _read_messages(self, data: bytes) -> None:
        try:
            found = self._reader.feed(data) if self._reader else []
        except (ValueError, EOFError, TypeError):
            self._reader, self._status, found = None, 1, []
            self.log(logging.ERROR, f"job {self.number} wrote to descriptor 3, which is for its outputs and its log")
        for kind, *fields in found:
            if kind == messages.HOST:
                (self._host,) = fields
            elif kind == messages.OUTPUTS:
                self._status, self._outputs = fields
            elif self._logger.isEnabledFor((record := logging.makeLogRecord(*fields)).levelno):
                vars(record).update(name=self._logger.name, host=self._host, msg=f"[{self._host}] {record.msg}")
                self._logger.handle(record)

    def on_ended(self, result: "ProcessResult") -> None:
        self.job.node = result.node
        self._host = self.job.host or result.node or self._host
        for stream, splitter in self._lines.items():
            self._log_lines(stream, splitter.flush())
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
            self.log(logging.ERROR, f"job {self.number} failed: {reason or describe_exit(code)}")


def _start(
    group: "MeshJob", listener: _JobListener, command: NodeCommand, blob: int, destination: Destination, requeue: bool
) -> "Process":
    """`blob` holds the command's launcher."""
    cores = int(listener.job.resources.get("cores", 0))
    cpus = min(cores, destination.slots or cores) or 1
    options = listener.options.changed(cpus=cpus, nodes=destination.node, requeue=requeue and listener.options.requeue)
    words = [*command.line(blob), b"%d" % listener.number, b"jobmesh", b"%d" % messages.DESCRIPTOR]
    env = ((b"OMP_NUM_THREADS", b"%d" % cores),) if cores else ()
    cwd = None if destination.workdir is None else word(node_directory(destination.workdir))
    request, listener.request = listener.request, b""  # It may be large, and need not outlive its sending.
    task = Command(words, env, cwd, request, notes=True)
    return group.spawn(task, options, shared=[blob], listener=listener.on_output)


def run_jobs(jobs: Sequence[ComputeJob], hosts: Hosts, logger: logging.Logger, max_per_node: int, call_id: str) -> None:
    """Returns when all have ended. An exception, such as Ctrl-C, stops them first, and keeps finished results.

    `call_id` is the same in each run of a pipeline, or empty. A job waits while its node still runs the job that had
    the same id and number.
    """
    by_host: dict[str | None, list[_JobListener]] = {}
    for listener in [_JobListener(number, job, logger, call_id) for number, job in enumerate(jobs)]:
        by_host.setdefault(listener.job.host, []).append(listener)
    commands = prepare({job.command for job in jobs})
    current_step.recorder().note_jobs(jobs, {text: command.script for text, command in commands.items()})
    running: dict[Process, _JobListener] = {}
    requeue = not hosts.options.no_requeue
    share = functools.cache(lambda group, launcher: group.share(launcher))
    try:
        with contextlib.ExitStack() as stack:
            group_for = functools.cache(lambda cluster: stack.enter_context(cluster.group(logger.name, max_per_node)))
            try:
                for host, destination in hosts.locate(by_host):
                    for listener in by_host[host]:
                        if isinstance(destination, str):
                            listener.finish(UNREACHABLE, destination)
                            continue
                        group, command = group_for(destination.cluster), commands[listener.job.command]
                        blob = share(group, command.launcher)
                        running[_start(group, listener, command, blob, destination, requeue)] = listener
                for done in futures.as_completed(list(running)):
                    running.pop(cast("Process", done)).on_ended(done.result())
            except Exception:
                for process in running:
                    process.terminate()
                raise
    finally:
        for process, listener in running.items():
            if process.done() and not process.cancelled() and not process.exception():
                listener.on_ended(process.result())
