"""The processes of one step: their input, output, signals and statuses."""

import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from jobmesh.frontend.lines import LineSplitter
from jobmesh.frontend.notices import say
from jobmesh.protocols.stop_grace import TIME_LIMIT_GRACE_SECONDS

_say = partial(say, program="srun")
_MOST_PIPED_BYTES = 2**20
_KEEPER = b"jobmesh-keeper\n"
IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_PASSED_ON = {
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGALRM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGURG, signal.SIGXCPU),
}


class StepProcesses:
    def __init__(self, count: int, label: bool, unbuffered: bool) -> None:
        self._count, self._label = count, label
        self._by_line = label or (count > 1 and not unbuffered)
        self._running: dict[int, int] = {}  # rank, by process id
        self._statuses: list[int] = []
        self._files: dict[str, int] = {}
        self._inputs: list[int] = []
        self._relays: list[threading.Thread] = []
        self._writing = threading.Lock()
        self._all_ended, self._while_any_runs = os.pipe()
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD, *_PASSED_ON})

    def start(self, command: list[str], env: dict[str, str], redirects: Sequence[tuple[int, str, bool]]) -> None:
        rank = len(self._running) + len(self._statuses)
        descriptors = {0: 0, 1: 1, 2: 2} | {redirect[0]: self._open(*redirect) for redirect in redirects}
        pipe_ends = []
        if descriptors[0] == 0 and (self._count > 1 or os.isatty(0)):  # Only the foreground may read a terminal.
            descriptors[0], feed = os.pipe()
            self._inputs.append(feed)
        for number in (1, 2) if self._by_line else ():
            prefix = b"%*d: " % (len(str(self._count - 1)), rank) if self._label else b""
            source, end = os.pipe()
            self._relays.append(_start_thread(self._relay, source, descriptors[number], prefix))
            descriptors[number] = end
            pipe_ends.append(end)
        try:
            pid = os.posix_spawnp(
                command[0],
                command,
                env,
                file_actions=[(os.POSIX_SPAWN_DUP2, ours, theirs) for theirs, ours in descriptors.items()],
                setpgroup=0,
                setsigmask=(),
                setsigdef=IGNORED_BY_PYTHON,
            )
            self._running[pid] = rank
        except OSError as error:
            self._statuses.append(report_failure_to_start(command, error))
        for end in filter(None, [descriptors[0], *pipe_ends]):
            os.close(end)

    def wait(self, seconds: float, all_or_none: bool) -> int:
        """Returns the highest status. With `all_or_none`, one failure kills the rest. 0 seconds is no limit."""
        if self._inputs:
            _start_thread(self._broadcast)
        deadline = time.monotonic() + (seconds or float("inf"))
        while self._running:
            if all_or_none and any(self._statuses):
                self._signal(signal.SIGKILL)
            elif time.monotonic() >= deadline:
                _say("the step has reached its time limit")
                self._signal(signal.SIGTERM if seconds else signal.SIGKILL)
                deadline, seconds = time.monotonic() + TIME_LIMIT_GRACE_SECONDS, 0
            got = signal.sigtimedwait({signal.SIGCHLD, *_PASSED_ON}, max(0, min(deadline - time.monotonic(), 3600)))
            if got and got.si_signo in _PASSED_ON and not _is_keeper(got.si_pid):
                self._signal(got.si_signo)
            self._reap()
        os.close(self._while_any_runs)
        for relay in self._relays:
            relay.join()
        return max(self._statuses)

    def _reap(self) -> None:
        while self._running and (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
            rank = self._running.pop(ended.si_pid, None)
            if rank is not None:
                os.killpg(ended.si_pid, signal.SIGKILL)  # what it left behind, while its number cannot be reused
            code = os.waitstatus_to_exitcode(os.waitpid(ended.si_pid, 0)[1])
            if rank is not None:
                self._statuses.append(code if code >= 0 else 128 - code)
                if code:
                    how = f"exited with status {code}" if code > 0 else signal.strsignal(-code)
                    _say(f"task {rank}: {how}")

    def _signal(self, number: int) -> None:
        for pid in self._running:
            os.killpg(pid, number)

    def _open(self, number: int, path: str, append: bool) -> int:
        """Each process reads its input from the start. A file for output is emptied once."""
        if number == 0:
            return os.open(path, os.O_RDONLY)
        if path not in self._files:
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if append else os.O_TRUNC)
            self._files[path] = os.open(path, flags, 0o666)
        return self._files[path]

    def _relay(self, source: int, target: int, prefix: bytes) -> None:
        at_line_start = True
        try:
            for piece in self._whole_lines(source, complete_last=bool(prefix)):
                labelled = prefix if at_line_start else b""
                labelled += piece[:-1].replace(b"\n", b"\n" + prefix) + piece[-1:]
                at_line_start = piece.endswith(b"\n")
                with self._writing:
                    while labelled:
                        labelled = labelled[os.write(target, labelled) :]
        except BrokenPipeError:
            pass
        except OSError as error:
            self._statuses.append(1)
            _say(f"cannot write the output: {error.strerror}")
        os.close(source)

    def _whole_lines(self, source: int, complete_last: bool) -> Iterator[bytes]:
        """Only a very long line is cut. A daemon that keeps the pipe open does not hold the step up."""
        waiting, splitter = select.poll(), LineSplitter(_MOST_PIPED_BYTES)
        for descriptor in (source, self._all_ended):
            waiting.register(descriptor, select.POLLIN)
        is_last_read = False
        while not is_last_read:
            is_last_read = self._all_ended in dict(waiting.poll())
            if source in dict(waiting.poll(0)):
                if not (data := os.read(source, _MOST_PIPED_BYTES)):
                    break
                if lines := splitter.feed(data):
                    yield lines
        if rest := splitter.flush():
            yield rest + b"\n" if complete_last else rest

    def _broadcast(self) -> None:
        listeners = set(self._inputs)
        while listeners and (data := os.read(0, _MOST_PIPED_BYTES)):
            for feed in list(listeners):
                try:
                    os.write(feed, data)
                except BrokenPipeError:
                    listeners.remove(feed)
        for feed in self._inputs:
            os.close(feed)


def report_failure_to_start(command: list[str], error: OSError) -> int:
    _say(f"cannot run {command[0]}: {error.strerror}")
    return 127 if isinstance(error, FileNotFoundError) else 126


def _start_thread(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def _is_keeper(pid: int) -> bool:
    """The keeper signals the processes itself, and they should not get a signal twice."""
    try:
        with open(f"/proc/{pid}/comm", "rb") as name:
            return name.read() == _KEEPER
    except OSError:
        return False
