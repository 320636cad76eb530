"""`jobmesh exec`, which is srun."""

import os
import select
import shlex
import signal
import stat
import threading
from contextlib import ExitStack

from jobmesh.batch.environment import later
from jobmesh.batch.options import SRUN, Options, ranked, srun_variables
from jobmesh.batch.request import PATIENT_SECONDS, STEP_BLOB, Request, Work
from jobmesh.batch.steps import terminal
from jobmesh.batch.usage import parse_command
from jobmesh.batch.variables import INSIDE_JOB, step_variables
from jobmesh.controller.client.client import Client, JobHandle
from jobmesh.frontend.interrupts import Interrupts
from jobmesh.frontend.notices import USAGE_STATUS, say
from jobmesh.frontend.streams import write_all
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.agent_messages import Consumed, Output
from jobmesh.protocols.messages.tasks import BROKEN, EXITED, Result

INPUT_BYTES = 2**18
REPEAT_SECONDS = 0.5
_FOR_THE_STEP = (
    "output",
    "error",
    "input",
    "open-mode",
    "label",
    "unbuffered",
    "kill-on-bad-exit",
    "gpus-per-task",
    "pty",
)


class Feeder:
    """Passes stdin on, a piece at a time. A piece may be lost on the way, so it is repeated until it is consumed."""

    def __init__(self, job: JobHandle) -> None:
        self._job = job
        self._changed = threading.Condition()
        self._consumed = 0
        self.failure = ""

    def heard(self, consumed: int = 0) -> None:
        with self._changed:
            self._consumed = consumed if consumed < 0 else max(self._consumed, consumed)
            self._changed.notify()

    def feed(self) -> None:
        offset = 0
        while self._consumed >= 0:
            try:
                data = os.read(0, INPUT_BYTES)
            except BlockingIOError:
                select.select([0], [], [])
                continue
            except OSError as error:
                if not os.isatty(0):  # A terminal cannot be read from the background, which is no fault.
                    self.failure = f"cannot read stdin: {error.strerror}"
                    self._job.cancel()
                    return
                data = b""
            with self._changed:
                while self._consumed == offset:
                    self._job.write(0, offset, data)
                    self._changed.wait(REPEAT_SECONDS)
            offset += len(data)


def main(arguments: list[str]) -> int:
    options, command = parse_command(arguments)
    if not command:
        return 0
    if (srun := os.environ.get(INSIDE_JOB)) and os.path.exists(srun):
        os.execv(srun, [srun, *arguments])
    options = ranked(srun_variables(os.environ), options)
    request = Request(options, SRUN, os.path.basename(command[0]))
    if "pty" in options and not os.isatty(0):
        del options["pty"]
        request.tell("--pty has no effect, since stdin is not a terminal")
    streams = options.get("input", "all") == "all" and _has_input()
    with request.connect() as client:
        profile = request.fit(client)
        if "test-only" in options:
            say(request.describe())
            return 0
        job = request.send(client, profile, _work(request, options, command), live_stdin=streams)
        interrupts = Interrupts(job)
        try:
            with ExitStack() as while_it_runs:
                result, reason = _follow(client, job, request, Feeder(job) if streams else None, while_it_runs)
        except (JobmeshError, BrokenPipeError) as error:
            if isinstance(error, JobmeshError):
                say(str(error))
            interrupts.stop(USAGE_STATUS if isinstance(error, JobmeshError) else 141)
            if job.id and not client.failure:
                client.ask("cancel", job=job.id)
            return interrupts.status
        if reason not in ("", EXITED) and not interrupts.status:
            say(f"job {job.id}: {reason}")
        return interrupts.status or _status(result)


def _has_input() -> bool:
    given = os.fstat(0)
    return not (stat.S_ISCHR(given.st_mode) and given.st_rdev == os.stat(os.devnull).st_rdev)


def _work(request: Request, options: Options, command: list[str]) -> Work:
    if request.shape.tasks == 1 and options.keys().isdisjoint({"label", "pty"}) and not request.warning:
        request.as_one_step()
        return Work(command, shlex.join(command), step_variables(0, 1, 0, later("NODE")), has_steps=False)
    request.redirects = []
    passed = [f"--{name}" + (options[name] and f"={options[name]}") for name in _FOR_THE_STEP if name in options]
    line = [later(STEP_BLOB), f"--ntasks={request.shape.tasks}", *passed, "--", *command]
    return Work(line, shlex.join(command), terminal.size_variables() if "pty" in options else {})


def _follow(
    client: Client, job: JobHandle, request: Request, feeder: Feeder | None, while_it_runs: ExitStack
) -> tuple[Result | None, str]:
    """Returns the result, and how the job has ended."""
    job.wait_until_stored()
    if feeder:
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)
        threading.Thread(target=feeder.feed, daemon=True).start()
    patience: float | None = PATIENT_SECONDS
    result = None
    while True:
        events = client.next_events(patience)
        if patience and not events:
            request.tell_if_queued(client, job.id)
        patience = None
        for event in events:
            if isinstance(event, Output):
                write_all(event.stream, event.data)
            elif feeder and isinstance(event, Consumed):
                feeder.heard(event.offset)
            elif feeder and isinstance(event, c.Started):
                feeder.heard()
                if "pty" in request.options:  # Until now, Ctrl-C was for the wait.
                    while_it_runs.enter_context(terminal.raw_keys())
            elif isinstance(event, c.Notice):
                request.tell(event.text)
            elif isinstance(event, c.Restarted):
                say(f"the command starts again, and so does its output: {event.reason}")
            elif isinstance(event, c.Refused):
                raise JobmeshError(event.reason)
            elif isinstance(event, c.Ended):
                result = event.results[0]
            elif isinstance(event, c.Finished):
                if feeder and feeder.failure:
                    raise JobmeshError(feeder.failure)
                return result, event.reason or ((result.reason or result.outcome) if result else "")


def _status(result: Result | None) -> int:
    if result is None or not result.node:
        return 1
    status = result.code if result.code >= 0 else 128 - result.code
    return status if result.outcome in (EXITED, BROKEN) else status or 128 + signal.SIGTERM
