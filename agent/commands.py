"""Runs a lane of commands on a keeper."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jobmesh.agent.model import NEVER, Attempt, Family, Lane
from jobmesh.agent.programs import with_programs
from jobmesh.agent.surroundings import directory, fill_blanks, lane_environment
from jobmesh.protocols.tasks import BROKEN, EXITED, NOTES, OUT_OF_MEMORY, STDERR, Command

if TYPE_CHECKING:
    from jobmesh.agent.workshop import ProcessWorkshop


class _Shared:
    """Worked out once per family."""

    def __init__(self, family: Family, env: dict[bytes, bytes]) -> None:
        profile = family.profile
        self.cwd = directory(family)
        self.keeper_profile = (
            {**env, b"PWD": self.cwd},
            profile.shell,
            profile.umask,
            profile.memory,
            profile.sweep,
        )
        self.blank_env = [(name, value) for name, value in profile.env if b"\0" in value]


class CommandRunner:
    def __init__(self, workshop: "ProcessWorkshop", lane: Lane) -> None:
        self._workshop, self._core, self._lane = workshop, workshop.core, lane
        family = lane.family
        if family.shared is None:
            env = workshop.environment(family)
            if family.profile.programs:
                env = with_programs(env, family.profile.programs, workshop.blob_folder(family))
            family.shared = _Shared(family, env)
        self._shared: _Shared = family.shared
        self._env = lane_environment(lane)
        self._spent = False
        self._tickets: list[int] = []  # of the lane's attempts
        self._keeper = workshop.keepers.take()
        self._keeper.listener = self._heard
        self._keeper.set_profile(self._shared.keeper_profile)
        if not family.movable:
            self._keeper.set_lease(NEVER)

    def start(self, attempts: list[Attempt]) -> None:
        first = self._keeper.issue(len(attempts))
        self._tickets += range(first, first + len(attempts))
        self._keeper.send("run", [self._task(ticket, attempt) for ticket, attempt in enumerate(attempts, first)])

    def _task(self, ticket: int, attempt: Attempt) -> tuple[Any, ...]:
        command = Command.unpack(attempt.payload)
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
            cwd = env[b"PWD"] = directory(attempt.family, self._fill(command.cwd, attempt))
        for name, value in (*self._shared.blank_env, *command.env):
            env[name] = self._fill(value, attempt)
        redirects = [(number, self._fill(path, attempt), append) for number, path, append in command.redirects]
        stdin = command.live_stdin or command.stdin
        if type(stdin) is int:
            redirects.append((0, self._workshop.blob_path(attempt.family, stdin), False))
            stdin = None
        return ticket, line, env, cwd, redirects, NOTES if command.notes else STDERR, stdin, command.product

    def _fill(self, text: bytes, attempt: Attempt) -> bytes:
        if b"\0" not in text:
            return text
        return fill_blanks(text, attempt, self._lane, self._workshop.blob_folder(attempt.family))

    def take_back(self) -> int:
        count = self._keeper.take_back()
        del self._tickets[len(self._tickets) - count :]
        return count

    def stop(self, grace: float) -> None:
        self._keeper.send("stop", self._tickets[-1], grace)

    def signal(self, number: int, below: str = "") -> None:
        self._keeper.send("signal", self._tickets[0], number, below)

    def write(self, data: bytes) -> None:
        self._keeper.send("input", self._tickets[0], data)

    def lease(self, until: float) -> None:
        self._keeper.set_lease(until)

    def pause(self, paused: bool) -> None:
        self._keeper.pause(paused)

    def release(self) -> None:
        if self._spent:
            self._keeper.close()
        else:
            self._workshop.keepers.give_back(self._keeper)

    def _heard(self, frames: list[tuple[Any, ...]] | None) -> None:
        core, lane, now = self._core, self._lane, self._workshop.act()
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
                core.ended(lane, now, outcome, code, seconds, cpu_seconds, peak, reason, spent=self._spent)
            elif frame[0] == "output":
                core.output(lane, frame[2], frame[3], now)
            else:
                core.consumed(lane)
        self._workshop.naps.consider(self._keeper, lane)

    def _keeper_lost(self, now: float) -> None:
        self._spent = True
        if not self._lane.attempts:
            self._core.runner_lost(self._lane)
            return
        seconds = now - (self._lane.attempts[0].started or now)
        reason = "the process that kept it was killed, or could not be started"
        self._core.ended(self._lane, now, BROKEN, -9, seconds, reason=reason, spent=True)
