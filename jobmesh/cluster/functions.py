"""Pickles a function again only if it may have changed, and sends one that is used again as a blob."""

import functools
import marshal
import operator
import pickle
import types
from collections.abc import Mapping, Sequence
from typing import Any

from jobmesh.cluster.blobs import Blob
from jobmesh.cluster.packing import CallerPickler, Packer, nested_code
from jobmesh.cluster.relay import log_levels
from jobmesh.protocols.calls.main_globals import ATOMS

REMEMBERED = 256
ALWAYS_INLINE_BYTES, FIRST_INLINE_BYTES = 200, 4096
_MISSING = object()
_PLAIN = (types.FunctionType, types.BuiltinFunctionType, type)


class _FunctionSnapshot:
    """What the pickle of a function by value depends on: which objects it refers to."""

    def __init__(self, function: types.FunctionType, named: dict[str, object]) -> None:
        self._function, self._code, self._defaults = function, function.__code__, function.__defaults__
        self._keyword_defaults, self._attributes = dict(function.__kwdefaults__ or {}), dict(vars(function))
        undefined = {name for code in nested_code(self._code) for name in code.co_names} - function.__globals__.keys()
        self._globals = [*named.items(), *((name, _MISSING) for name in undefined)]
        self._cells = [(cell, _contents(cell)) for cell in function.__closure__ or ()]
        self.values = [*named.values(), self._defaults, *self._keyword_defaults.values(), *self._attributes.values()]
        self.values += [value for _, value in self._cells if value is not _MISSING]

    def holds(self) -> bool:
        function = self._function
        if function.__code__ is not self._code or function.__defaults__ is not self._defaults:
            return False
        for name, value in self._globals:
            if function.__globals__.get(name, _MISSING) is not value:
                return False
        for cell, value in self._cells:
            if _contents(cell) is not value:
                return False
        if (function.__kwdefaults__ or self._keyword_defaults) and not _same(
            function.__kwdefaults__ or {}, self._keyword_defaults
        ):
            return False
        return not (function.__dict__ or self._attributes) or _same(function.__dict__, self._attributes)


class _ClassSnapshot:
    def __init__(self, cls: type) -> None:
        self._cls, self._attributes = cls, dict(vars(cls))
        # Descriptors, and what Python's own machinery keeps under names like these, stay as they are.
        self.values = [
            value
            for name, value in self._attributes.items()
            if not (name.endswith("__") or name == "_abc_impl" or hasattr(type(value), "__get__"))
        ]

    def holds(self) -> bool:
        return _same(vars(self._cls), self._attributes)


class _ContentsSnapshot:
    """What is inside the mutable objects. A plain pickle of them is far cheaper than a function's by value."""

    def __init__(self, values: list[object]) -> None:
        self._values = values
        self._pickled = self._pickle()

    def _pickle(self) -> bytes | None:
        try:
            return pickle.dumps(self._values, 5)
        except Exception:
            return None

    def holds(self) -> bool:
        return self._pickled is not None and self._pickle() == self._pickled


Snapshot = _FunctionSnapshot | _ClassSnapshot | _ContentsSnapshot


def _snapshots(pickler: CallerPickler) -> list[Snapshot]:
    parts: list[_FunctionSnapshot | _ClassSnapshot] = [_FunctionSnapshot(*entry) for entry in pickler.functions]
    parts += map(_ClassSnapshot, pickler.classes)
    mutable = [value for part in parts for value in part.values if not _is_fixed(value)]
    return [*parts, *([_ContentsSnapshot(mutable)] if mutable else [])]


def _same(now: Mapping[str, object], before: dict[str, object]) -> bool:
    return list(now) == list(before) and all(map(operator.is_, now.values(), before.values()))


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _is_fixed(value: Any) -> bool:
    """Functions and classes that go by value are checked apart from this."""
    kind = type(value)
    if kind in (tuple, frozenset):
        return all(map(_is_fixed, value))
    if kind is types.BuiltinFunctionType:
        return value.__self__ is None or isinstance(value.__self__, types.ModuleType | type)
    return kind in ATOMS or kind in (types.FunctionType, types.ModuleType, range) or isinstance(value, type)


def _is_stateless(function: Any) -> bool:
    """Whether a worker may keep it from call to call. What a plain function captures counts as its module's state."""
    if type(function) is functools.partial:
        return _is_fixed((function.func, function.args, *function.keywords.values()))
    return _is_fixed(function)


class Head:
    """A function as a payload names it."""

    def __init__(self, value: bytes | int, blobs: Sequence[Blob], snapshots: list[Snapshot]) -> None:
        self.value, self.blobs, self.snapshots = value, tuple(blobs), snapshots
        self.numbers = tuple(blob.number for blob in blobs)


class Heads:
    def __init__(self, packer: Packer) -> None:
        self._packer = packer
        self._by_function: dict[object, Head] = {}
        self._seen: dict[int, None] = {}  # hashes of those that have gone inline

    def forget(self) -> None:
        self._by_function.clear()

    def known(self, function: object, classes: tuple[type, ...]) -> Head | None:
        head = self._by_function.get((function, classes)) if type(function) in _PLAIN else None
        if head is not None:
            for snapshot in head.snapshots:
                if not snapshot.holds():
                    return None
        return head

    def make(self, function: object, for_many: bool, classes: tuple[type, ...]) -> Head:
        pickler = self._packer.new_pickler()
        parts = (*function.args, *function.keywords.values()) if type(function) is functools.partial else ()
        parcel, blobs = self._packer.pack(pickler, (function, *classes), parts)
        packed = marshal.dumps((parcel, _is_stateless(function), log_levels()), 2)
        repeated = for_many or hash(packed) in self._seen
        # One that is made anew for each call, or is large, is not worth keeping alive.
        remembered = repeated and not blobs and type(function) in _PLAIN and _is_fixed(function)
        value: bytes | int = packed
        if len(packed) > (ALWAYS_INLINE_BYTES if repeated else FIRST_INLINE_BYTES):
            blobs = (*blobs, self._packer.blobs.put([packed]))
            value = blobs[-1].number
        head = Head(value, blobs, _snapshots(pickler) if remembered else [])
        for table in (self._seen, self._by_function):
            if len(table) >= REMEMBERED:
                table.clear()
        self._seen[hash(packed)] = None
        if remembered:
            self._by_function[function, classes] = head
        return head
