"""A keeper runs tasks one after another, and answers for every process that they make.

It passes their output on, suspends them when their lease runs out, and kills them when its agent is gone.
It never blocks on the agent, which may be frozen.

Frames in:  profile, memory, run, lease, stop, signal, input.
Frames out: output, held, consumed, ended.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import os
import select
from time import monotonic

from jobmesh.agent.keeper import linux, process_marks, process_tree
from jobmesh.agent.keeper.frames import FrameReader, frame, take_ticket
from jobmesh.agent.keeper.launch import Launcher, LaunchError, enter_directory, why_unstartable
from jobmesh.agent.keeper.output_file_guard import LOOK_AGAIN_SECONDS, OutputGuard
from jobmesh.agent.keeper.pipes import READ_BYTES, Pipes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from jobmesh.agent.keeper.frames import Frame

NEVER = float("inf")
_EXITED, _BROKEN, _OUT_OF_MEMORY = "exited", "broken", "out of memory"  # as in the task model
MEMORY_CHECK_SECONDS = 0.2
# A task that ends within this time has its output and its status sent in one write.
FIRST_OUTPUT_SECONDS, FIRST_OUTPUT_BYTES = 0.005, 2**16


class RunningTask:
    def __init__(self, ticket: int, pid: int, pipes: Pipes, guard: OutputGuard | None) -> None:
        self.ticket, self.pid, self.pipes, self.guard = ticket, pid, pipes, guard
        self.started = monotonic()
        self.code: int | None = None
        self.cpu_seconds, self.peak_memory = 0.0, 0
        self.kill_at = NEVER
        self.check_memory_at = NEVER
        self.stopped = self.has_made_output = False
        self.out_of_memory = ""  # the reason, if it was killed for that
        self.look_at = NEVER  # for a declared output that has yet to appear


class Keeper:
    def __init__(self, control: int, tickets: int, alive_pipe: int, passed: list[int]) -> None:
        linux.become_subreaper(b"jobmesh-keeper")
        process_marks.take_over()
        self._control, self._alive_pipe, self._passed = control, alive_pipe, passed
        self._tickets = _socket.socket(fileno=tickets)
        self._exits = linux.child_exits()
        self._null = os.open(os.devnull, os.O_RDONLY)
        self._poll = select.poll()
        self._poll.register(control, select.POLLIN)
        self._poll.register(self._exits, select.POLLIN)
        self._frames = FrameReader()
        self._queue: dict[int, Frame] = {}
        self._ticket_taken: int | None = None  # Its task may still be on its way.
        self._stopped_early: int | None = None  # the ticket of a task that was stopped before it started
        self._task: RunningTask | None = None
        self._lease = NEVER
        self._suspended: list[int] | None = None
        self._outbox = bytearray()
        self._send_at = NEVER
        self._congested = False  # The agent has yet to take some of the outbox.
        self._retired = False  # A task has left processes in the background, so this keeper runs no other.
        self._handlers: dict[str, Callable[..., None]] = {
            "profile": self._set_profile,
            "memory": self._limit_memory,
            "run": self._enqueue,
            "lease": self._renew,
            "stop": self._stop,
            "signal": self._signal,
            "input": self._input,
        }
        os.set_blocking(control, False)

    def serve(self) -> None:
        try:
            while not self._retired or self._outbox:
                self._turn()
        except (EOFError, ConnectionError):
            pass
        finally:
            if not self._retired:
                self._kill_all()
                if self._task is not None and self._task.guard is not None:
                    self._task.guard.end(succeeded=False)
        if self._retired:
            self._serve_background()

    def _turn(self) -> None:
        if self._outbox and not self._congested and (self._task is None or monotonic() >= self._send_at):
            self._send()
            if self._retired:
                return
        if self._task is None and not self._congested and self._start_next():
            return
        wake_at = self._watch(self._task) if self._task else NEVER
        timeout = None if wake_at == NEVER else min(60.0, max(0.0, wake_at - monotonic())) * 1000
        task = self._task
        for descriptor, events in self._poll.poll(timeout):
            if task is not self._task:
                task = None  # The next one's pipes may have the same numbers.
            if descriptor == self._exits:
                os.read(descriptor, 1024)
                self._reap()
            elif descriptor == self._control:
                if events & select.POLLOUT:
                    self._send()
                if events & ~select.POLLOUT:
                    self._receive()
            elif task is not None:
                task.pipes.handle(descriptor)
                if len(self._outbox) >= FIRST_OUTPUT_BYTES:
                    self._send_at = 0.0

    def _watch(self, task: RunningTask) -> float:
        """Does what is due, and returns when to look again."""
        now = monotonic()
        if now >= task.kill_at or task.pipes.fault:
            self._finish(task, kill=True)
            return 0.0
        if now >= task.look_at:
            task.look_at = NEVER
            self._reap()
            return 0.0
        if now >= self._lease and self._suspended is None:
            self._suspended = process_tree.suspend_tree()
            if task.guard is not None:
                task.guard.suspended()
        if now >= task.pipes.reader_waits.report_at:
            task.pipes.reader_waits.report()
        if now >= task.check_memory_at:
            task.check_memory_at = now + MEMORY_CHECK_SECONDS
            if process_tree.tree_memory(exact=False) > self._memory:
                self._kill_if_over(task, process_tree.tree_memory(exact=True))
                return 0.0
        return min(
            task.kill_at,
            task.look_at,
            task.pipes.reader_waits.report_at,
            task.check_memory_at,
            self._lease if self._suspended is None else NEVER,
            self._send_at if self._outbox and not self._congested else NEVER,
        )

    def _kill_if_over(self, task: RunningTask, used: int) -> None:
        try:
            self._receive()  # A worker may have begun a call whose higher limit is still on its way.
        except BlockingIOError:
            pass
        if task is self._task and 0 < self._memory < used:
            task.peak_memory = used
            task.out_of_memory = f"it used {used >> 20} MiB of its {self._memory >> 20} MiB of memory"
            self._finish(task, kill=True)

    # Talking to the agent.

    def _receive(self) -> None:
        data = os.read(self._control, READ_BYTES)
        if not data:
            raise EOFError
        for name, *fields in self._frames.feed(data):
            self._handlers[name](*fields)

    def _send(self) -> None:
        try:
            del self._outbox[: os.write(self._control, self._outbox)]
        except BlockingIOError:
            pass
        if self._congested != bool(self._outbox):
            self._congested = not self._congested
            self._poll.modify(self._control, select.POLLIN | (select.POLLOUT if self._congested else 0))
            if self._task is not None:
                self._task.pipes.listen(not self._congested)

    def _set_profile(
        self, launcher: Frame, memory: int, sweep: bool, overflow: bytes = b"", bypass: bool = False
    ) -> None:
        self._launcher = Launcher(*launcher)
        self._memory, self._sweep, self._overflow_folder, self._bypass = memory, sweep, overflow, bypass

    def _limit_memory(self, memory: int) -> None:
        self._memory = memory
        if self._task is not None:
            self._task.check_memory_at = monotonic() + MEMORY_CHECK_SECONDS / 4 if memory else NEVER

    def _enqueue(self, tasks: list[Frame]) -> None:
        for task in tasks:
            self._queue[task[0]] = task

    def _renew(self, lease: float) -> None:
        self._lease = lease
        if self._suspended is not None and lease > monotonic():
            for pid in reversed(self._suspended):  # children first, so that no shell sees a stopped job
                process_tree.send_signal(pid, _signal.SIGCONT)
            self._suspended = None
            if self._task is not None and self._task.guard is not None:
                self._task.guard.resumed()

    def _stop(self, ticket: int, grace: float) -> None:
        task = self._task
        if task is None or task.ticket != ticket:
            self._stopped_early = ticket
        # A suspended task may have a successor by now, whose files its clean-up would harm.
        elif grace == 0 or self._suspended is not None:
            self._finish(task, kill=True)
        else:
            if not task.stopped:
                task.stopped = True
                process_tree.signal_tree(_signal.SIGTERM)
            task.kill_at = min(task.kill_at, monotonic() + grace)

    def _signal(self, ticket: int, number: int, below: str) -> None:
        if self._task is None:
            self._start_next()
        if self._task is not None and self._task.ticket == ticket and self._task.code is None:
            for pid in process_tree.descendants_of_named(below) if below else [self._task.pid]:
                process_tree.send_signal(pid, number)

    def _input(self, ticket: int, data: bytes) -> None:
        if self._task is None:
            self._start_next()
        if self._task is not None and self._task.ticket == ticket:
            self._task.pipes.add_input(data)

    # Running a task.

    def _start_next(self) -> bool:
        is_stopped = self._ticket_taken is not None and self._ticket_taken == self._stopped_early
        if not self._queue or self._retired or (monotonic() >= self._lease and not is_stopped):
            return False
        if self._ticket_taken is None:
            self._ticket_taken = take_ticket(self._tickets)
            if self._ticket_taken is None:  # Tickets are written before their tasks, so these were taken back.
                self._queue.clear()
                return False
        if self._ticket_taken not in self._queue:
            return False
        ticket, *fields = self._queue.pop(self._ticket_taken)
        self._ticket_taken = None
        guard = pipes = None
        try:
            if len(fields) == 1:
                raise LaunchError(fields[0])  # The agent could not make a command of it.
            line, env, cwd, redirects, streams, stdin, declared_output = fields
            guard = None if declared_output is None else OutputGuard(*declared_output)
            if ticket == self._stopped_early:
                raise LaunchError("it was stopped before it could start", -_signal.SIGKILL)
            pipes = Pipes(self._poll, self._outbox, streams, stdin, self._overflow_folder, self._bypass)
            descriptors = {0: self._null, **pipes.far_ends, **dict(enumerate(self._passed, streams + 1))}
            enter_directory(cwd)
            if guard is not None:
                guard.begin()
            pid = self._launcher.launch(line, env, descriptors, redirects)
        except Exception as error:
            failure = error if isinstance(error, LaunchError) else LaunchError(why_unstartable(error))
            if pipes is not None:
                pipes.close()
            if guard is not None:
                guard.end(succeeded=False)
            self._outbox += frame("ended", (_BROKEN, failure.code, 0.0, 0.0, 0, failure.reason), False)
            return True
        task = self._task = RunningTask(ticket, pid, pipes, guard)
        self._send_at = task.started + FIRST_OUTPUT_SECONDS
        self._limit_memory(self._memory)
        return True

    def _collect(self, block: bool = False) -> bool:
        """Waits for the children that have ended, and returns whether any is left."""
        task = self._task
        try:
            while True:
                pid, status, usage = os.wait4(-1, 0 if block else os.WNOHANG)
                if not pid:
                    return True
                block = False
                if task is not None:
                    task.cpu_seconds += usage.ru_utime + usage.ru_stime
                    task.peak_memory = max(task.peak_memory, usage.ru_maxrss * 1024)
                    if pid == task.pid:
                        task.code = os.waitstatus_to_exitcode(status)
        except ChildProcessError:
            return False

    def _reap(self) -> None:
        """Finishes the task if its first process has ended. One that was stopped ends with its last process."""
        task, has_children = self._task, self._collect()
        if task is None or task.code is None or (task.stopped and has_children):
            return
        sweep = self._sweep
        if task.guard is not None and not task.stopped:
            now = monotonic()
            if task.code:
                sweep = True  # What it left in the background may still be writing the output.
            elif now >= self._lease or task.guard.is_awaited(now):  # Past the lease the file may be a successor's.
                task.look_at = now + LOOK_AGAIN_SECONDS
                return
            else:
                task.has_made_output = True
        self._retired = has_children and not sweep
        self._finish(task, kill=has_children and sweep)

    def _kill_all(self) -> None:
        process_tree.signal_tree(_signal.SIGKILL)
        while self._collect(block=True):
            process_tree.signal_tree(_signal.SIGKILL)
        self._suspended = None

    def _finish(self, task: RunningTask, kill: bool) -> None:
        if kill:
            self._kill_all()
        self._task = None
        if self._congested:
            task.pipes.listen(True)
        task.pipes.read_the_rest()
        task.pipes.close(keep_outputs=self._retired)
        if self._retired:
            self._background_pipes = list(task.pipes.outputs)
            process_marks.let_go()
            os.close(self._alive_pipe)
        usage = monotonic() - task.started, task.cpu_seconds, task.peak_memory
        reason = (task.guard.end(task.has_made_output) if task.guard else "") or task.pipes.fault
        outcome = _BROKEN if reason else _EXITED
        if task.out_of_memory:
            outcome, reason = _OUT_OF_MEMORY, task.out_of_memory
        self._outbox += frame("ended", (outcome, task.code, *usage, reason), self._retired)

    def _serve_background(self) -> None:
        """Stays with what a task left in the background, so that it meets no closed pipe."""
        os.chdir("/")
        self._poll.unregister(self._control)
        for pipe in self._background_pipes:
            self._poll.register(pipe, select.POLLIN)
        while self._collect():
            for descriptor, _ in self._poll.poll():
                if not os.read(descriptor, READ_BYTES):
                    self._poll.unregister(descriptor)
