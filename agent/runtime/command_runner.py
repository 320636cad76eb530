"""Runs a lane of commands on a keeper.

Commands queue on the keeper itself. One that needs the disk first waits here until it is first in the lane.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from twisted.internet.defer import Deferred, succeed
from twisted.python.failure import Failure

from jobmesh.agent.core.model import READER_BEHIND, STAGING, Attempt, AttemptEnd, Lane
from jobmesh.agent.keeper.launch import why_unstartable
from jobmesh.agent.runtime.command_builder import CommandBuilder
from jobmesh.agent.runtime.keeper_pool import KeeperFrame, KeeperPool, ReadDelays
from jobmesh.protocols.files.presence import kernel_id
from jobmesh.protocols.messages.staging import Staging
from jobmesh.protocols.messages.tasks import BROKEN, Command

if TYPE_CHECKING:
    from jobmesh.agent.staging.stage import Stage

_KEEPER_LOST = AttemptEnd(BROKEN, -9, reason="the process that kept it was killed, or could not be started")


class CommandRunner:
    def __init__(self, lane: Lane, builder: CommandBuilder, pool: KeeperPool, delays: ReadDelays) -> None:
        self._lane, self._builder, self._pool, self._delays = lane, builder, pool, delays
        self._supervisor, self._now = builder.job.supervisor, builder.job.reactor.seconds
        self._spent = self._waits_for_disk = False
        self._tickets: list[int] = []  # of the attempts that the keeper has
        self._held: deque[Attempt] = deque()  # the rest
        self._stage: Stage | None = None
        self._staged_command: Deferred[AttemptEnd] | None = None  # while it runs
        self._early: list[Callable[[], None]] = []  # input and signals for a first attempt that waits for the disk
        self._keeper = pool.take()
        self._keeper.listener = self._heard
        self._keeper.set_profile(builder.keeper_profile)

    def start(self, attempts: list[Attempt]) -> None:
        held, builder = self._held, self._builder
        held += attempts
        ready: list[tuple[Attempt, Command | str]] = []
        while held and self._stage is None and not self._waits_for_disk:
            lacks_programs = builder.lacks_programs(held[0])
            try:
                command = Command.unpack(held[0].payload)
                staged = command.staging is not None and self._needs_staging(held[0], command, command.staging)
            except Exception as error:  # The payload is its submitter's, and may be anything.
                ready.append((held.popleft(), why_unstartable(error)))
                continue
            if not staged and not lacks_programs:
                ready.append((held.popleft(), command))
            elif ready or self._tickets:
                break
            elif lacks_programs:
                self._wait_for_disk(builder.find_programs)
            elif not builder.has_staging_code:
                self._wait_for_disk(builder.import_staging)
            else:
                self._begin_stage(held.popleft(), command)
        if ready:
            self._run(ready)

    def _wait_for_disk(self, work: Callable[[], None]) -> None:
        def done(failure: Failure | None) -> None:
            self._waits_for_disk = False
            if self._held and not self._spent:
                self._supervisor.held(self._lane, STAGING, False, self._now())
                if failure is not None:
                    self._run([(self._held.popleft(), why_unstartable(failure.value))])
                self.start([])

        self._waits_for_disk = True
        self._supervisor.held(self._lane, STAGING, True, self._now())
        self._builder.job.on_disk(work).addBoth(done)

    def _run(self, commands: Sequence[tuple[Attempt, Command | str]]) -> None:
        """In the place of a command may stand why it cannot start. The keeper reports that in its turn."""
        first = self._keeper.issue(len(commands))
        self._tickets += range(first, first + len(commands))
        tasks: list[tuple[object, ...]] = []
        for ticket, (attempt, command) in enumerate(commands, first):
            try:
                if isinstance(command, str):
                    tasks.append((ticket, command))
                else:
                    tasks.append(self._builder.task(ticket, attempt, command, self._lane))
            except Exception as error:  # as in `start`
                tasks.append((ticket, why_unstartable(error)))
        self._keeper.send("run", tasks)
        while self._early:
            self._early.pop(0)()

    def _is_at_home(self, staging: Staging, cwd: bytes) -> bool:
        """On the caller's own node and in the caller's directory, nothing is copied."""
        return cwd == staging.origin and self._lane.family.session.reach == "local" and staging.kernel == kernel_id()

    def _needs_staging(self, attempt: Attempt, command: Command, staging: Staging) -> bool:
        cwd = self._builder.cwd(attempt, command, self._lane)
        if staging.outputs or staging.fault:
            return True
        return not self._is_at_home(staging, cwd) and bool(staging.inputs or cwd != self._builder.made_cwd)

    def _begin_stage(self, attempt: Attempt, command: Command) -> None:
        from jobmesh.agent.staging.stage import Stage

        staging, cwd = command.staging, self._builder.cwd(attempt, command, self._lane)
        assert staging is not None

        def launch() -> Deferred[AttemptEnd]:
            if self._spent:
                return succeed(_KEEPER_LOST)
            if staging.make_cwd and not staging.scratch:
                self._builder.made_cwd = cwd
            self._supervisor.held(self._lane, STAGING, False, self._now())
            self._run([(attempt, command)])
            self._staged_command = Deferred()
            return self._staged_command

        def staged(ending: AttemptEnd) -> None:
            self._stage = None
            self._early.clear()
            self._ended(self._now(), ending)

        def failed(failure: Failure) -> None:
            staged(AttemptEnd(BROKEN, 126, reason=why_unstartable(failure.value)))

        self._supervisor.held(self._lane, STAGING, True, self._now())
        self._stage = Stage(self._builder.job, self._lane, attempt, staging, cwd, self._is_at_home(staging, cwd))
        Deferred.fromCoroutine(self._stage.run(launch)).addCallbacks(staged, failed)

    def take_back(self) -> int:
        count = 0 if self._stage else self._keeper.take_back()
        del self._tickets[len(self._tickets) - count :]
        count += len(self._held)
        if self._held and self._stage is None:
            self._early.clear()
        self._held.clear()
        return count

    def stop(self, grace: float) -> None:
        if self._stage is not None:
            self._stage.stop()
        if self._tickets:
            self._keeper.send("stop", self._tickets[-1], grace)

    def signal(self, number: int, below: str) -> None:
        if self._tickets:
            self._keeper.send("signal", self._tickets[0], number, below)
        elif self._stage is None:
            self._early.append(partial(self.signal, number, below))

    def write(self, data: bytes) -> None:
        if self._tickets:
            self._keeper.send("input", self._tickets[0], data)
        else:
            self._early.append(partial(self.write, data))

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
            self._pool.give_back(self._keeper)

    def _heard(self, frames: list[KeeperFrame] | None) -> None:
        supervisor, lane, now = self._supervisor, self._lane, self._now()
        if frames is None:
            self._keeper_lost(now)
            return
        for frame in frames:
            if frame[0] == "ended":
                _, end, self._spent = frame
                del self._tickets[0]
                self._ended(now, AttemptEnd(*end))
            elif frame[0] == "output":
                _, stream, data = frame
                supervisor.output(lane, stream, data, now)
            elif frame[0] == "held":
                _, is_held, seconds_ago = frame
                supervisor.held(lane, READER_BEHIND, is_held, now - seconds_ago)
            else:
                supervisor.consumed(lane)
        if not self._held:
            self._delays.consider(self._keeper, lane)

    def _ended(self, now: float, end: AttemptEnd) -> None:
        if self._staged_command is not None:
            command, self._staged_command = self._staged_command, None
            self._supervisor.held(self._lane, STAGING, True, now)
            command.callback(end)
            return
        self._supervisor.ended(self._lane, now, end, spent=self._spent)
        if self._held and not self._spent:
            self.start([])

    def _keeper_lost(self, now: float) -> None:
        self._spent = True
        self._tickets.clear()
        if not self._lane.attempts:
            self._supervisor.runner_lost(self._lane)
        elif self._stage is None or self._staged_command is not None:
            self._ended(now, _KEEPER_LOST._replace(seconds=now - (self._lane.attempts[0].started or now)))
