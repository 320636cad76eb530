"""Runs a lane of commands on a keeper.

Commands queue on the keeper itself. One that has files to stage waits here until it is first in the lane.
"""

import os
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from twisted.internet.defer import Deferred, succeed

from jobmesh.agent.core.model import NEVER, READER_BEHIND, STAGING, Attempt, Family, Lane
from jobmesh.agent.keeper.launch import why_unstartable
from jobmesh.agent.resources import gpu_limits
from jobmesh.agent.runtime.environment import directory, fill_blanks, lane_environment
from jobmesh.agent.runtime.job_programs import with_programs
from jobmesh.protocols.files.presence import kernel_id
from jobmesh.protocols.files.staging import Staging
from jobmesh.protocols.messages.tasks import BROKEN, EXITED, NOTES, OUT_OF_MEMORY, STDERR, Command

if TYPE_CHECKING:
    from jobmesh.agent.runtime.runtime import ProcessRuntime
    from jobmesh.agent.staging.stage import Ending, Stage

_KEEPER_LOST = "the process that kept it was killed, or could not be started"


class _Shared:
    """Worked out once per family."""

    def __init__(self, family: Family, env: dict[bytes, bytes]) -> None:
        profile = family.profile
        self.cwd = directory(family)
        self.made_cwd = b""
        self.keeper_profile = (
            {**env, b"PWD": self.cwd},
            profile.shell,
            profile.umask,
            profile.memory,
            profile.sweep,
            profile.overflow,
            profile.bypass,
            profile.limits,
            profile.niceness,
        )
        self.blank_env = [(name, value) for name, value in profile.env if b"\0" in value]


class CommandRunner:
    def __init__(self, runtime: "ProcessRuntime", lane: Lane) -> None:
        self._runtime, self._core, self._lane = runtime, runtime.core, lane
        family = lane.family
        if family.shared is None:
            env = runtime.environment(family)
            if family.profile.programs:
                env = with_programs(env, family.profile.programs, runtime.blob_folder(family))
            if family.profile.overflow:
                runtime.fork_server.remove_at_exit(os.fsdecode(family.profile.overflow))  # in case the caller is killed
            family.shared = _Shared(family, env)
        self._shared: _Shared = family.shared
        self._env = lane_environment(lane)
        self._spent = False
        self._tickets: list[int] = []  # of the attempts that the keeper has
        self._held: deque[Attempt] = deque()  # the rest
        self._stage: Stage | None = None
        self._staged_command: Deferred[Ending] | None = None  # while it runs
        self._early_input: list[bytes] = []
        self._keeper = runtime.keepers.take()
        self._keeper.listener = self._heard
        self._keeper.set_profile(self._shared.keeper_profile)
        if not family.movable:
            self._keeper.set_lease(NEVER)

    def start(self, attempts: list[Attempt]) -> None:
        held, ready = self._held, list[tuple[Attempt, Command | str]]()
        held += attempts
        while held and self._stage is None:
            try:
                command = Command.unpack(held[0].payload)
                staged = command.staging is not None and self._has_chores(held[0], command)
            except Exception as error:
                ready.append((held.popleft(), why_unstartable(error)))
                continue
            if not staged:
                ready.append((held.popleft(), command))
            elif ready or self._tickets:
                break
            else:
                self._begin_stage(held.popleft(), command)
        if ready:
            self._run(ready)

    def _run(self, commands: Sequence[tuple[Attempt, Command | str]]) -> None:
        """In the place of a command may stand why it cannot start. The keeper reports that in its turn."""
        first = self._keeper.issue(len(commands))
        self._tickets += range(first, first + len(commands))
        tasks: list[tuple[Any, ...]] = []
        for ticket, (attempt, command) in enumerate(commands, first):
            try:
                tasks.append((ticket, command) if isinstance(command, str) else self._task(ticket, attempt, command))
            except Exception as error:
                tasks.append((ticket, why_unstartable(error)))
        self._keeper.send("run", tasks)

    def _cwd(self, attempt: Attempt, command: Command) -> bytes:
        if command.cwd is None:
            return self._shared.cwd
        cwd = self._fill(command.cwd, attempt)
        if cwd == b"~" or cwd.startswith(b"~/"):
            return directory(attempt.family, cwd)
        return os.path.join(self._shared.cwd, cwd).removesuffix(b"/.") or b"/"

    def _is_at_home(self, staging: Staging, cwd: bytes) -> bool:
        """On the caller's own node and in the caller's directory, nothing is copied."""
        return cwd == staging.origin and self._lane.family.session.reach == "local" and staging.kernel == kernel_id()

    def _has_chores(self, attempt: Attempt, command: Command) -> bool:
        staging, cwd = Staging(*command.staging or ()), self._cwd(attempt, command)
        if staging.outputs or staging.fault:
            return True
        return not self._is_at_home(staging, cwd) and bool(staging.inputs or cwd != self._shared.made_cwd)

    def _begin_stage(self, attempt: Attempt, command: Command) -> None:
        from jobmesh.agent.staging.stage import Ending, Stage

        staging, cwd = Staging(*command.staging or ()), self._cwd(attempt, command)

        def launch() -> Deferred[Ending]:
            if self._spent:
                return succeed(Ending(BROKEN, -9, reason=_KEEPER_LOST))
            if staging.make_cwd and not staging.scratch:
                self._shared.made_cwd = cwd
            self._core.held(self._lane, STAGING, False, self._runtime.act())
            self._run([(attempt, command)])
            while self._early_input:
                self.write(self._early_input.pop(0))
            self._staged_command = Deferred()
            return self._staged_command

        def staged(ending: Ending) -> None:
            self._stage = None
            self._early_input.clear()
            self._ended(self._runtime.act(), *ending)

        def failed(failure: Any) -> None:
            staged(Ending(BROKEN, 126, reason=why_unstartable(failure.value)))

        self._core.held(self._lane, STAGING, True, self._runtime.reactor.seconds())
        self._stage = Stage(self._runtime, self._lane, attempt, staging, cwd, self._is_at_home(staging, cwd))
        Deferred.fromCoroutine(self._stage.run(launch)).addCallbacks(staged, failed)

    def _task(self, ticket: int, attempt: Attempt, command: Command) -> tuple[Any, ...]:
        env = {
            b"JOBMESH_TASK_ID": b"%d" % attempt.task,
            b"JOBMESH_ATTEMPT": b"%d" % attempt.number,
            **self._env,
        }
        line: bytes | Sequence[bytes] = command.line
        if isinstance(line, bytes):
            line = self._fill(line, attempt)
        elif b"\0" in b"".join(line):
            line = [self._fill(word, attempt) for word in line]
        cwd = self._shared.cwd
        if command.cwd is not None:
            cwd = env[b"PWD"] = self._cwd(attempt, command)
        for name, value in (*self._shared.blank_env, *command.env):
            env[name] = self._fill(value, attempt)
        if command.env:
            gpu_limits.confine(env, whole=False)
        redirects = [(number, self._fill(path, attempt), append) for number, path, append in command.redirects]
        stdin = command.live_stdin or command.stdin
        if type(stdin) is int:
            stdin = os.fsdecode(self._runtime.blob_path(attempt.family, stdin))
        return ticket, line, env, cwd, redirects, NOTES if command.notes else STDERR, stdin, command.product

    def _fill(self, text: bytes, attempt: Attempt) -> bytes:
        if b"\0" not in text:
            return text
        return fill_blanks(text, attempt, self._lane, self._runtime.blob_folder(attempt.family))

    def take_back(self) -> int:
        count = 0 if self._stage else self._keeper.take_back()
        del self._tickets[len(self._tickets) - count :]
        count += len(self._held)
        self._held.clear()
        return count

    def stop(self, grace: float) -> None:
        if self._stage is not None:
            self._stage.stop()
        if self._tickets:
            self._keeper.send("stop", self._tickets[-1], grace)

    def signal(self, number: int, below: str = "") -> None:
        if self._tickets:
            self._keeper.send("signal", self._tickets[0], number, below)

    def write(self, data: bytes) -> None:
        if self._tickets:
            self._keeper.send("input", self._tickets[0], data)
        else:
            self._early_input.append(data)

    def lease(self, until: float) -> None:
        self._keeper.set_lease(until)

    def pause(self, paused: bool) -> None:
        self._keeper.pause(paused)
        if self._stage is not None and not paused:
            self._stage.resume()

    def release(self) -> None:
        if self._spent:
            self._keeper.close()
        else:
            self._runtime.keepers.give_back(self._keeper)

    def _heard(self, frames: list[tuple[Any, ...]] | None) -> None:
        core, lane, now = self._core, self._lane, self._runtime.act()
        if frames is None:
            self._keeper_lost(now)
            return
        for frame in frames:
            if frame[0] == "ended":
                _, _, code, seconds, cpu_seconds, peak, reason, out_of_memory, self._spent = frame
                outcome = BROKEN if reason else EXITED
                if out_of_memory:
                    limit = lane.family.profile.memory
                    outcome, reason = (
                        OUT_OF_MEMORY,
                        f"it used {peak >> 20} MiB of its {limit >> 20} MiB of memory",
                    )
                del self._tickets[0]
                self._ended(now, outcome, code, seconds, cpu_seconds, peak, reason)
            elif frame[0] == "output":
                core.output(lane, frame[2], frame[3], now)
            elif frame[0] == "held":
                core.held(lane, READER_BEHIND, frame[1], now - frame[2])
            else:
                core.consumed(lane)
        if not self._held:
            self._runtime.naps.consider(self._keeper, lane)

    def _ended(
        self, now: float, outcome: str, code: int, seconds: float, cpu_seconds: float, peak: int, reason: str
    ) -> None:
        if self._staged_command is not None:
            from jobmesh.agent.staging.stage import Ending

            command, self._staged_command = self._staged_command, None
            self._core.held(self._lane, STAGING, True, now)
            command.callback(Ending(outcome, code, seconds, cpu_seconds, peak, reason))
            return
        self._core.ended(self._lane, now, outcome, code, seconds, cpu_seconds, peak, reason, spent=self._spent)
        if self._held and not self._spent:
            self.start([])

    def _keeper_lost(self, now: float) -> None:
        self._spent = True
        self._tickets.clear()
        if not self._lane.attempts:
            self._core.runner_lost(self._lane)
        elif self._stage is None or self._staged_command is not None:
            self._ended(now, BROKEN, -9, now - (self._lane.attempts[0].started or now), 0.0, 0, _KEEPER_LOST)
