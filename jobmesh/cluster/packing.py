"""Turns functions and arguments into parcels, as `jobmesh.protocols.calls` describes them."""

import opcode
import pickle
import sys
import types
from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from typing import Any

from jobmesh.cluster.blobs import Blob, Blobs
from jobmesh.protocols.calls import main_globals
from jobmesh.protocols.calls.main_globals import ATOMS
from jobmesh.protocols.calls.pickler import SEPARATE_BYTES, Overflow, Pickler, Piece, check_size, sent_classes
from jobmesh.protocols.tasks import INLINE_BYTES

Parcel = Any
_NUMBERS = ATOMS - {str, bytes}
_IMPORT_NAME = opcode.opmap["IMPORT_NAME"]
_TINY_BYTES = 256
MOST_SET_ASIDE = 32


class _WorkersMain:
    def __reduce__(self) -> tuple[Any, ...]:
        return main_globals.namespace, ()


class CallerPickler(Pickler):
    """Gives the functions of `__main__` their one namespace, and takes note of what it pickles by value."""

    def __init__(self, classes: set[type], imports: set[str]) -> None:
        super().__init__()
        self.functions: list[tuple[types.FunctionType, dict[str, object]]] = []  # each with the globals that it names
        self.classes: list[type] = []
        self.set_aside: dict[type, None] | None = None  # if given, classes are put here and named by token alone
        self._classes, self._imports = classes, imports

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value in self._classes and self._sets_aside(value):
            return main_globals.known_class, (id(value),)
        reduced = super().reducer_override(value)
        if reduced is NotImplemented:
            managers = sys.modules.get("multiprocessing.managers")
            return _proxy_with_key(value) if managers and isinstance(value, managers.BaseProxy) else reduced
        if type(value) is types.CodeType:
            for code in nested_code(value):
                if _IMPORT_NAME in code.co_code[::2]:
                    self._imports.update(name.partition(".")[0] for name in code.co_names)
        elif len(reduced) == 6:
            return self._reduce_class(value, reduced) if isinstance(value, type) else self._reduce_code(value, reduced)
        return reduced

    def _sets_aside(self, cls: type) -> bool:
        if self.set_aside is not None and len(self.set_aside) < MOST_SET_ASIDE:
            self.set_aside[cls] = None
        return self.set_aside is not None and cls in self.set_aside

    def _reduce_class(self, cls: type, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
        make, arguments, state, _, _, fill = reduced
        self._classes.add(cls)
        if self._sets_aside(cls):
            return main_globals.known_class, (id(cls),)
        self.classes.append(cls)
        sent_classes[id(cls)] = cls
        return main_globals.make_class, (id(cls), make, arguments), (fill, state), None, None, main_globals.fill_class

    def _reduce_code(self, function: types.FunctionType, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
        make, (code, _, *arguments), (attributes, slots), _, _, fill = reduced
        self.functions.append((function, slots["__globals__"]))
        if function.__globals__ is not getattr(sys.modules.get("__main__"), "__dict__", None):
            return reduced
        state = fill, (attributes, {**slots, "__globals__": {}}), slots["__globals__"]
        return make, (code, _WorkersMain(), *arguments), state, None, None, main_globals.fill_function


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from nested_code(constant)


def _proxy_with_key(proxy: Any) -> tuple[Any, ...]:
    """A pool's children inherit the key to a `multiprocessing.Manager`. Workers must be told it."""
    rebuild, (*arguments, keywords) = proxy.__reduce__()
    return rebuild, (*arguments, {**keywords, "authkey": bytes(proxy._authkey)})


class Packer:
    """For any number of threads."""

    def __init__(self, blobs: Blobs) -> None:
        self.blobs = blobs
        self.imports: set[str] = set()  # that code which was pickled may make when it runs
        self._classes: set[type] = set()  # kept alive, since results may hold their instances
        self._idle: list[CallerPickler] = []

    def new_pickler(self) -> CallerPickler:
        return CallerPickler(self._classes, self.imports)

    def arguments(self, values: tuple[Any, ...], classes: dict[type, None]) -> tuple[Parcel, Sequence[Blob]]:
        """The last value is the dictionary of keyword arguments, or None.

        Classes that go by value are added to `classes`, and must be sent with the function.
        """
        for value in values:
            if type(value) not in _NUMBERS and (type(value) not in ATOMS or len(value) > _TINY_BYTES):
                break
        else:
            if len(values) < _TINY_BYTES:
                return pickle.dumps(values, 5), ()
        try:
            pickler = self._idle.pop()
        except IndexError:
            pickler = self.new_pickler()
        pickler.set_aside = classes
        try:
            return self.pack(pickler, values, [*values[:-1], *(values[-1] or {}).values()])
        finally:
            pickler.functions.clear()
            pickler.classes.clear()
            self._idle.append(pickler)

    def pack(self, pickler: Pickler, whole: object, parts: Sequence[object] = ()) -> tuple[Parcel, Sequence[Blob]]:
        """Large `parts` of the whole are pickled ahead of it, so that their bytes do not depend on the rest."""
        try:
            pickles, buffers = pickler.split(whole, room=INLINE_BYTES)
            if not buffers:
                return b"".join(pickles[0]), ()
        except Overflow:
            pickles, buffers = pickler.split(*[part for part in parts if _is_large(pickler, part)], whole)
        check_size("call", buffers, *pickles)
        blobs: list[Blob] = []

        def put(pieces: Sequence[Piece]) -> int:
            blobs.append(self.blobs.put(pieces))
            return blobs[-1].number

        stream: list[bytes | int] = []
        room = INLINE_BYTES
        for pieces in chain.from_iterable(map(_runs, pickles)):
            if (size := sum(map(len, pieces))) <= max(room, _TINY_BYTES):
                room -= size
                stream.append(b"".join(pieces))
            else:
                stream.append(put(pieces))
        return (len(pickles), tuple(stream), tuple(put([buffer]) for buffer in buffers)), blobs


def _is_large(pickler: Pickler, value: object) -> bool:
    try:
        pickler.split(value, room=INLINE_BYTES)
    except Overflow:
        return True
    return False


def _runs(pieces: list[Piece]) -> Iterator[list[Piece]]:
    """A long string stands alone, since other calls may share it and nothing else."""
    for separate, group in groupby(pieces, lambda piece: len(piece) >= SEPARATE_BYTES):
        run = list(group)
        yield from [[piece] for piece in run] if separate else [run]
