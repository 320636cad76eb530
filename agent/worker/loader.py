"""Turns what the caller sent back into functions and arguments."""

import io
import marshal
import mmap
import os
import pickle
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from jobmesh.agent.worker import logs
from jobmesh.protocols.calls import main_globals
from jobmesh.protocols.calls.pickler import Overflow, Pickler, Piece

KEPT_FUNCTIONS = 32
MAPPED_BYTES = 2**25  # each map holds a descriptor, so a call can afford only a few


class _Function(NamedTuple):
    parcel: Any
    kept: (
        tuple[Any, ...] | None
    )  # with its companions; None for an object with state, of which each call gets a new copy
    bindings: dict[str, object]
    levels: logs.Levels


class Loader:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._functions: dict[bytes | int, _Function] = {}  # least recently used first
        self._head: bytes | int | None = None
        self._current: _Function

    def read(self, piece: bytes | int) -> Piece:
        """What is written to the result stays in this process."""
        if isinstance(piece, bytes):
            return piece
        with open(f"{self._folder}/{piece}", "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size >= MAPPED_BYTES:
                return memoryview(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY))
            data = bytearray(size)
            file.readinto(data)
            return data

    def load(self, parcel: Any) -> Any:
        if type(parcel) is bytes:
            return pickle.loads(parcel)
        count, pieces, buffers = parcel
        stream = io.BytesIO(b"".join(map(self.read, pieces)))
        unpickler = pickle.Unpickler(stream, buffers=map(self.read, buffers))
        return [unpickler.load() for _ in range(count)][-1]

    def function(self, head: bytes | int) -> Callable[..., Any]:
        if head != self._head or main_globals.arrivals:
            self._select(head)
        function = self._current
        loaded: Callable[..., Any]
        loaded, *main_globals.companions = function.kept or self.load(function.parcel)
        return loaded

    def _select(self, head: bytes | int) -> None:
        self._head = None
        main_globals.arrivals.clear()
        function = self._functions.pop(head, None)
        if function is None:
            parcel, keep, levels = marshal.loads(self.read(head))
            function = _Function(parcel, self.load(parcel) if keep else None, dict(main_globals.arrivals), levels)
            main_globals.arrivals.clear()
        self._functions[head] = function
        if len(self._functions) > KEPT_FUNCTIONS:
            del self._functions[next(iter(self._functions))]
        main_globals.bind(function.bindings)
        logs.adopt_levels(function.levels)
        self._head, self._current = head, function

    def initialize(self, parcel: Any) -> None:
        """Runs the initializer, and protects what it changes in `__main__` from the caller's values."""
        initializer, *arguments = self.load(parcel)
        present = main_globals.namespace()
        before = {name: (value, _fingerprint(value)) for name, value in main_globals.arrivals.items()}
        classes = {cls: _fingerprint(cls) for cls in main_globals.tokens}
        names = set(present)
        initializer(*arguments)
        main_globals.initialized_names.update(set(present) - names)
        for name, (value, fingerprint) in before.items():
            if present.get(name) is not value or not _is_unchanged(value, fingerprint):
                main_globals.initialized_names.add(name)
        for cls, fingerprint in classes.items():
            if not _is_unchanged(cls, fingerprint):
                main_globals.initialized_classes.add(cls)


class _StatePickler(Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType) and value.__globals__ is main_globals.namespace():
            return int, (id(value),)  # Its globals are looked at one by one.
        return super().reducer_override(value)


def _is_unchanged(value: object, fingerprint: bytes) -> bool:
    """Of what cannot be pickled, such as a `threading.local`, there is no telling."""
    return bool(fingerprint) and _fingerprint(value, len(fingerprint)) == fingerprint


def _fingerprint(value: object, room: int = 2**62) -> bytes:
    """Empty if it has outgrown the room, as by a loaded model, or can no longer be pickled."""
    try:
        (pieces,), buffers = _StatePickler().split(value, room=room)
    except (Exception, Overflow):
        return b""
    return b"".join(pieces + buffers) if sum(map(len, buffers)) <= room else b""
