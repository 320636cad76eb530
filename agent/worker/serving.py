"""Runs calls one after another."""

import _socket
import ctypes
import marshal
import mmap
import os
import pickle
import posix
import sys
from collections import deque
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any, NoReturn

from jobmesh.agent.keeper.frames import FrameReader, frame, take_ticket
from jobmesh.agent.worker import logs, outcomes
from jobmesh.agent.worker.loader import FunctionLoader
from jobmesh.agent.worker.modules import ModuleFinder
from jobmesh.agent.worker.unpacking import Unpacker
from jobmesh.agent.worker.usage import UsageMeter
from jobmesh.protocols import calls
from jobmesh.protocols.calls import ATOMS, BASE, BUFFER_HEADER_BYTES, ELASTIC, END, LENGTH_BYTES, TASK, Piece, rebuild
from jobmesh.protocols.calls.script_state import Pickled

if TYPE_CHECKING:
    from jobmesh.agent.worker.format1_calls import Format1Loader

# Not those of `messages.tasks` and `files.spool`, whose imports would cost each worker a tenth of its start and memory.
INLINE_BYTES, PIECE_BYTES = 2**16, 2**18


class _NumberVariable:
    """A number in the environment that changes with each call. `os.environ` would leak each value."""

    def __init__(self, name: bytes) -> None:
        self._name, self._start = name, len(name) + 1
        self._entry = ctypes.create_string_buffer(name + b"=0", self._start + 24)
        self._view = memoryview(self._entry).cast("B")
        ctypes.CDLL(None).putenv(self._entry)
        self.set(0)

    def set(self, number: int) -> None:
        posix.environ[self._name] = digits = b"%d" % number  # which is what `os.environ` reads
        self._view[self._start : self._start + len(digits) + 1] = digits + b"\0"


class Worker:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._channel = _socket.socket(fileno=calls.FRAMES_FD)
        # Each result takes most of a kilobyte of it, however small, and they gather while the agent does not read.
        self._channel.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF, 2**20)
        self._tickets = _socket.socket(fileno=calls.TICKETS_FD)
        self._buffer = mmap.mmap(calls.BUFFER_FD, BUFFER_HEADER_BYTES + calls.BUFFER_BYTES)
        self._words = memoryview(self._buffer)[:BUFFER_HEADER_BYTES].cast("q")
        self._unpacker, self._usage = Unpacker(folder), UsageMeter()
        self._loader: FunctionLoader | Format1Loader
        self._directory = b""
        self._task, self._attempt = _NumberVariable(b"JOBMESH_TASK_ID"), _NumberVariable(b"JOBMESH_ATTEMPT")
        self._calls_left = -1
        self._refusal = ""
        self._watches_directory = False  # It is a fallback, and the agent is to know once a call has left a file there.
        self._forked = False
        os.register_at_fork(after_in_child=self._note_fork)

    def _note_fork(self) -> None:
        self._forked = True

    def prepare(self, settings: bytes, callers_machine: bool, lacks_directory: bool) -> None:
        version, config_blob, required_directory = marshal.loads(settings)
        if version not in (1, calls.FORMAT):
            advice = "the caller has another version of jobmesh than this node: install the same on both"
            self._give_up(f"its Python worker could not start: {advice}")
        config = marshal.loads(self._unpacker.read(config_blob))
        sys.modules["__main__"], sys.argv = rebuild.main, config["argv"]
        finder = ModuleFinder(f"{self._folder}/modules-{config_blob}", callers_machine)
        if version == 1:
            from jobmesh.agent.worker import format1_calls

            self._loader, modules = format1_calls.Format1Loader(self._unpacker), format1_calls.describe_modules(config)
        else:
            self._loader, modules = FunctionLoader(self._unpacker, finder), config["modules"]
            sys.dont_write_bytecode = not config["writes_bytecode"]
        finder.add(*modules)
        logs.forward(config["logs_configured"])
        self._calls_left = config["calls_per_worker"] or -1
        if required_directory and lacks_directory:
            self._refusal = f"{os.environ['JOBMESH_NODE']} has no directory {required_directory}, which cwd= names"
        elif config["initializer"] is not None:
            try:
                self._loader.initialize(config)
            except BaseException as error:
                self._give_up(f"the initializer failed:\n{outcomes.describe(error).rstrip()}", is_initializers=True)
        self._directory, self._watches_directory = _directory(), lacks_directory
        _flush()
        self._channel.sendall(frame("ready", self._usage.since_last(float("inf"))[0]))

    def _give_up(self, reason: str, is_initializers: bool = False) -> NoReturn:
        _flush()
        self._channel.sendall(frame("unfit", reason, is_initializers))
        os._exit(1)

    def serve(self) -> None:
        reader, ticket = FrameReader(), None
        queue: deque[tuple[int, int, int, bytes]] = deque()
        while data := self._channel.recv(2**16):
            for _, tasks in reader.feed(data):
                queue.extend(tasks)
            while queue:
                if ticket is None and (ticket := take_ticket(self._tickets)) is None:
                    queue.clear()  # Tickets are written before their tasks, so these were taken back.
                    break
                its_ticket, task, attempt, payload = queue.popleft()
                if its_ticket == ticket:
                    ticket = None
                    self._run(task, attempt, payload)

    def _run(self, task: int, attempt: int, payload: bytes) -> None:
        began = monotonic()
        self._task.set(task)
        self._attempt.set(attempt)
        mode, header, pickled = marshal.loads(payload)
        if mode == calls.SINGLE:
            reason, value = self._call(header, pickled)
            if type(value) is list:
                self._stream(value)
                value = b""
        elif attempt == 1:
            reason, value = self._run_chunk(task, mode, header, pickled, began)
        else:
            reason, value = "", b""  # Only the caller knows which of the items are still to be run.
        self._calls_left -= 1
        _flush()
        if self._watches_directory:
            self._tell_of_files()
        seconds = monotonic() - began
        usage = self._usage.since_last(seconds)
        self._channel.sendall(frame("ended", 1 if reason else 0, seconds, *usage, reason, value, not self._calls_left))
        if not self._calls_left:
            os._exit(0)

    def _tell_of_files(self) -> None:
        with suppress(OSError):
            if os.listdir(self._directory):
                self._watches_directory = False
                self._channel.sendall(frame("left files"))

    def _call(self, header: bytes | int, pickled: Pickled) -> tuple[str, bytes | list[Piece]]:
        """Returns what it raised, if anything, and the record: as bytes if it is small."""
        reason, function = "", None
        try:
            if self._refusal:
                raise FileNotFoundError(self._refusal)
            if _directory() != self._directory:  # The last call has left it.
                os.chdir(self._directory)
            loaded = self._loader.function(header)
            *arguments, keywords = pickle.loads(pickled) if type(pickled) is bytes else self._unpacker.load(pickled)
            function = loaded
            result: Any = function(*arguments, **keywords) if keywords else function(*arguments)
            if self._forked:
                os._exit(0)
            if type(result) in ATOMS and (type(result) not in (str, bytes) or len(result) < INLINE_BYTES // 4):
                return "", pickle.dumps(result, 5)
            pieces = outcomes.returned(result)
        except BaseException as error:
            if self._forked:  # A child of the function has come back here, and must not answer for its parent.
                os._exit(error.code if isinstance(error, SystemExit) and type(error.code) is int else 1)
            reason, pieces = outcomes.raised(error, function is None and isinstance(error, ImportError))
        return reason, b"".join(pieces) if sum(map(len, pieces)) <= INLINE_BYTES else pieces

    def _run_chunk(
        self, task: int, mode: int, header: bytes | int, items: list[Pickled], began: float
    ) -> tuple[str, bytes]:
        """Returns what the first item to raise has raised, and the end of the value."""
        buffer, words, call = self._buffer, self._words, self._call
        elastic, numbered = mode != calls.FIXED_CHUNK, mode == calls.NUMBERED_CHUNK
        deadline = began + calls.CHUNK_BUDGET_SECONDS if elastic else float("inf")
        words[TASK] = -1
        words[ELASTIC], words[BASE], words[END], words[TASK] = elastic, 0, 0, task
        capacity = len(buffer)
        sent, at, reason = 0, BUFFER_HEADER_BYTES, ""
        for number, pickled in enumerate(items, task):
            if numbered:
                self._task.set(number)
            raised, record = call(header, pickled)
            reason = reason or raised
            if type(record) is bytes and (end := at + LENGTH_BYTES + len(record)) <= capacity:
                buffer[at:end] = len(record).to_bytes(LENGTH_BYTES, "little") + record
                at = end
            else:
                pieces: list[Piece] = record if isinstance(record, list) else [record]
                length = sum(map(len, pieces)).to_bytes(LENGTH_BYTES, "little")
                sent += self._stream([buffer[BUFFER_HEADER_BYTES:at], length, *pieces])
                words[BASE], at = sent, BUFFER_HEADER_BYTES
            words[END] = sent + at - BUFFER_HEADER_BYTES
            if monotonic() > deadline:
                break
        if at - BUFFER_HEADER_BYTES <= INLINE_BYTES:
            return reason, buffer[BUFFER_HEADER_BYTES:at]
        self._stream([buffer[BUFFER_HEADER_BYTES:at]])
        return reason, b""

    def _stream(self, pieces: list[Piece]) -> int:
        for piece in pieces:
            view = memoryview(piece)
            for start in range(0, len(view), PIECE_BYTES):
                self._channel.sendall(frame("value", view[start : start + PIECE_BYTES]))
        return sum(map(len, pieces))


def _directory() -> bytes:
    try:
        return os.getcwdb()
    except FileNotFoundError:
        return b""


def _flush() -> None:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except (AttributeError, OSError, ValueError):  # The function has replaced or closed them.
        pass


def _take_over_output() -> None:
    """The agent reads these pipes itself, and so can pass a call's output on ahead of its result."""
    for ours, standard, name in ((calls.STDOUT_FD, 1, "stdout"), (calls.STDERR_FD, 2, "stderr")):
        os.dup2(ours, standard)
        os.close(ours)
        stream = open(standard, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    for descriptor in (calls.FRAMES_FD, calls.TICKETS_FD, calls.BUFFER_FD, calls.LOG_FD):
        os.set_inheritable(descriptor, False)


def main() -> NoReturn:
    folder, settings, callers_machine, lacks_directory = sys.argv[1:]
    _take_over_output()
    bytes(8 * PIECE_BYTES)  # Having freed this, glibc keeps the memory of each piece of a result for the next.
    worker = Worker(folder)
    worker.prepare(bytes.fromhex(settings), bool(callers_machine), bool(lacks_directory))
    worker.serve()
    os._exit(0)
