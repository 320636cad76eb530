"""Pickles a function again only if it may have changed, and sends one that is used again as a blob."""

import functools
import marshal
import types
from collections.abc import Collection, Sequence
from typing import Any

from jobmesh.cluster.blobs import Blob
from jobmesh.cluster.packing import Packer, nested_code
from jobmesh.cluster.relay import log_levels
from jobmesh.protocols.calls.main_globals import ATOMS

REMEMBERED = 256
ALWAYS_INLINE_BYTES, FIRST_INLINE_BYTES = 200, 4096
_MISSING = object()
_PLAIN = (types.FunctionType, types.BuiltinFunctionType, type)


class _Snapshot:
    """All that the pickle of a function by value depends on, given that none of it is mutable."""

    def __init__(self, function: types.FunctionType, named: dict[str, object]) -> None:
        self._function, self._code, self._defaults = function, function.__code__, function.__defaults__
        self._keyword_defaults, self._attributes = dict(function.__kwdefaults__ or {}), dict(vars(function))
        undefined = {name for code in nested_code(self._code) for name in code.co_names} - function.__globals__.keys()
        self._globals = [*named.items(), *((name, _MISSING) for name in undefined)]
        self._cells = [(cell, _contents(cell)) for cell in function.__closure__ or ()]
        values = *named.values(), self._defaults, *self._keyword_defaults.values(), *self._attributes.values()
        self.reliable = _is_fixed(values) and all(_is_fixed(value) for _, value in self._cells)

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


def _same(now: dict[str, object], before: dict[str, object]) -> bool:
    return len(now) == len(before) and all(now.get(name, _MISSING) is value for name, value in before.items())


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

    def __init__(self, packed: bytes, blobs: Sequence[Blob], snapshots: list[_Snapshot]) -> None:
        self.value: bytes | int = packed
        self.blobs, self.snapshots = tuple(blobs), snapshots
        self.numbers = tuple(blob.number for blob in blobs)
        self.inline_bytes = len(packed)


class Heads:
    def __init__(self, packer: Packer) -> None:
        self._packer = packer
        self._by_function: dict[object, Head] = {}
        self._seen: dict[int, None] = {}  # hashes of those that have gone inline

    def forget(self) -> None:
        self._by_function.clear()

    def known(self, function: object) -> Head | None:
        head = self._by_function.get(function) if type(function) in _PLAIN else None
        if head is not None:
            for snapshot in head.snapshots:
                if not snapshot.holds():
                    return None
            if head.inline_bytes > ALWAYS_INLINE_BYTES:
                head = self._by_function[function] = self._as_blob(head)
        return head

    def make(self, function: object, for_many: bool, classes: Collection[type]) -> Head:
        pickler = self._packer.new_pickler()
        parts = (*function.args, *function.keywords.values()) if type(function) is functools.partial else ()
        parcel, blobs = self._packer.pack(pickler, (function, *classes), parts)
        packed = marshal.dumps((parcel, _is_stateless(function), log_levels()), 2)
        head = Head(packed, blobs, [_Snapshot(*entry) for entry in pickler.functions])
        if len(packed) > (ALWAYS_INLINE_BYTES if for_many or hash(packed) in self._seen else FIRST_INLINE_BYTES):
            head = self._as_blob(head)
        for table in (self._seen, self._by_function):
            if len(table) >= REMEMBERED:
                table.clear()
        self._seen[hash(packed)] = None
        fixed = type(function) in _PLAIN and _is_fixed(function) and not pickler.has_class
        if fixed and not blobs and all(snapshot.reliable for snapshot in head.snapshots):
            self._by_function[function] = head
        return head

    def _as_blob(self, head: Head) -> Head:
        assert isinstance(head.value, bytes)
        blob = self._packer.blobs.put([head.value])
        shared = Head(b"", (*head.blobs, blob), head.snapshots)
        shared.value = blob.number
        return shared
