"""`jobmesh exec`, which is srun."""

import os
import shlex
import signal
import stat
import threading
from contextlib import ExitStack

from jobmesh.batch.job_builder import QUEUED_NOTICE_SECONDS, STEP_BLOB, JobBuilder, JobCommand
from jobmesh.batch.job_environment import filled_on_node
from jobmesh.batch.options import SRUN, overlaid, srun_variables
from jobmesh.batch.step_environment import INSIDE_JOB, step_variables
from jobmesh.batch.steps import terminal
from jobmesh.batch.usage import parse_command
from jobmesh.controller.client.client import Client, JobHandle
from jobmesh.frontend.follower import JobFollower
from jobmesh.frontend.interrupts import Interrupts
from jobmesh.frontend.notices import say
from jobmesh.frontend.streams import read_block, write_all
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.agent_messages import Consumed, Output
from jobmesh.protocols.messages.tasks import BROKEN, EXITED, Result

INPUT_BYTES = 2**18
REPEAT_SECONDS = 0.5
_FOR_THE_STEP = "output error input open-mode label unbuffered kill-on-bad-exit gpus-per-task pty"


class StdinForwarder:
    """Passes stdin on, a piece at a time. A piece may be lost on the way, so it is repeated until it is consumed."""

    def __init__(self, job: JobHandle) -> None:
        self._job = job
        self._changed = threading.Condition()
        self._consumed = 0
        self.failure = ""

    def acknowledge(self, consumed: int = 0) -> None:
        """`consumed` is negative once the end has been passed on. With no progress, the piece is repeated now."""
        with self._changed:
            self._consumed = consumed if consumed < 0 else max(self._consumed, consumed)
            self._changed.notify()

    def feed(self) -> None:
        offset = 0
        while self._consumed >= 0:
            try:
                data = read_block(0, "stdin", INPUT_BYTES)
            except JobmeshError as error:
                if not os.isatty(0):  # A terminal cannot be read from the background, which is no fault.
                    self.failure = str(error)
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
    options = overlaid(srun_variables(os.environ), options)
    builder = JobBuilder(options, SRUN, os.path.basename(command[0]))
    if "pty" in options and not os.isatty(0):
        del options["pty"]
        builder.tell("--pty has no effect, since stdin is not a terminal")
    live_stdin = options.get("input", "all") == "all" and _has_input()
    with builder.connect() as client:
        job = builder.submit(client, _job_command(builder, command)._replace(live_stdin=live_stdin))
        if job is None:
            return 0
        return CommandFollower(client, job, builder, StdinForwarder(job) if live_stdin else None).run()


def _has_input() -> bool:
    given = os.fstat(0)
    return not (stat.S_ISCHR(given.st_mode) and given.st_rdev == os.stat(os.devnull).st_rdev)


def _job_command(builder: JobBuilder, command: list[str]) -> JobCommand:
    options = builder.options
    if builder.resources.tasks == 1 and options.keys().isdisjoint({"label", "pty"}) and not builder.warning:
        variables = step_variables(0, 1, 0, filled_on_node("NODE"))
        return JobCommand(command, shlex.join(command), variables, has_steps=False)
    names = [name for name in _FOR_THE_STEP.split() if name in options]
    passed = [f"--{name}={options[name]}" if options[name] else f"--{name}" for name in names]
    line = [filled_on_node(STEP_BLOB), f"--ntasks={builder.resources.tasks}", *passed, "--", *command]
    return JobCommand(line, shlex.join(command), terminal.size_variables() if "pty" in options else {})


class CommandFollower(JobFollower):
    def __init__(self, client: Client, job: JobHandle, builder: JobBuilder, stdin: StdinForwarder | None) -> None:
        super().__init__(client, job, Interrupts(job))
        self._builder, self._stdin = builder, stdin
        self._while_it_runs = ExitStack()
        self._is_first_wait = True
        self._result: Result | None = None

    def run(self) -> int:
        """Returns the exit status."""
        try:
            self.job.wait_until_stored()
            if self._stdin:
                signal.signal(signal.SIGTTIN, signal.SIG_IGN)
                threading.Thread(target=self._stdin.feed, daemon=True).start()
            with self._while_it_runs:
                self.follow()
            if self._stdin and self._stdin.failure:
                raise JobmeshError(self._stdin.failure)
        except (JobmeshError, BrokenPipeError) as error:
            if isinstance(error, JobmeshError):
                say(str(error))
            self.interrupts.stop_for(error)
            if self.job.id and not self.client.failure:
                self.client.ask(requests.CancelTasks(self.job.id))
        return self.interrupts.status or self._conclude()

    def _conclude(self) -> int:
        assert self.finished is not None
        reason = self.finished.reason
        if self._result and not reason:
            reason = self._result.reason or self._result.outcome
        if reason not in ("", EXITED):
            say(f"job {self.job.id}: {reason}")
        return _status(self._result)

    def timeout(self) -> float | None:
        return QUEUED_NOTICE_SECONDS if self._is_first_wait else None

    def after_events(self, was_idle: bool) -> None:
        if self._is_first_wait and was_idle:
            self._builder.tell_if_queued(self.client, self.job.id)
        self._is_first_wait = False

    def on_output(self, event: Output) -> None:
        write_all(event.stream, event.data)

    def on_consumed(self, event: Consumed) -> None:
        if self._stdin:
            self._stdin.acknowledge(event.offset)

    def on_started(self, event: c.Started) -> None:
        if self._stdin:
            self._stdin.acknowledge()
            if "pty" in self._builder.options:  # Until now, Ctrl-C was for the wait.
                self._while_it_runs.enter_context(terminal.raw_keys())

    def on_notice(self, event: c.Notice) -> None:
        self._builder.tell(event.text)

    def on_restarted(self, event: c.Restarted) -> None:
        say(f"the command starts again, and so does its output: {event.reason}")

    def on_ended(self, event: c.Ended) -> None:
        self._result = event.results[0]


def _status(result: Result | None) -> int:
    if result is None or not result.node:
        return 1
    status = result.code if result.code >= 0 else 128 - result.code
    return status if result.outcome in (EXITED, BROKEN) else status or 128 + signal.SIGTERM
