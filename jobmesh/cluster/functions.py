"""Pickles a function again only if it may have changed, and sends one that is used again as a blob."""

import functools
import marshal
import pickle
import types
from collections.abc import Iterable, KeysView, Mapping, Sequence
from itertools import filterfalse, repeat
from typing import TYPE_CHECKING, Any

from jobmesh.cluster.blobs import Blob
from jobmesh.cluster.packing import Packer
from jobmesh.cluster.relay import log_levels
from jobmesh.cluster.script import CACHED, PER_PROCESS, CallerPickler, nested_code
from jobmesh.protocols.calls.main_globals import ATOMS

if TYPE_CHECKING:
    from jobmesh.cluster.batches import Route

REMEMBERED = 256
ALWAYS_INLINE_BYTES, FIRST_INLINE_BYTES = 200, 4096
_FUNCTION_ATTRIBUTES = ("__code__", "__defaults__", "__kwdefaults__")
_PLAIN = (types.FunctionType, types.BuiltinFunctionType, type, CACHED)
_FIXED = {*ATOMS, *PER_PROCESS, CACHED, types.FunctionType, types.ModuleType, range}


class Snapshot:
    """What the pickle of functions and classes by value depends on: the objects that they name, and what those hold."""

    def __init__(self, pickler: CallerPickler) -> None:
        self._attributes: list[tuple[object, str, object]] = []
        self._entries: list[tuple[Mapping[Any, object], Any, object]] = []
        self._sizes: list[tuple[Mapping[Any, object], int]] = []
        self._undefined: list[tuple[KeysView[str], set[str]]] = []
        self._mutable: list[object] = []
        for function, named in pickler.functions:
            self._add_function(function, named)
        for table in pickler.tables:
            self._add_table(table)
            # Descriptors, and what Python's own machinery keeps under names like these, stay as they are.
            self._add_contents(
                value
                for name, value in table.items()
                if not (str(name).endswith("__") or name == "_abc_impl" or hasattr(type(value), "__get__"))
            )
        self._contents = self._pickle_contents()

    def _add_function(self, function: types.FunctionType, named: dict[str, object]) -> None:
        scope = function.__globals__
        self._attributes += [(function, name, getattr(function, name)) for name in _FUNCTION_ATTRIBUTES]
        self._entries += [(scope, name, value) for name, value in named.items()]
        if undefined := {name for code in nested_code(function.__code__) for name in code.co_names} - scope.keys():
            self._undefined.append((scope.keys(), undefined))
        captured = [_contents(cell) for cell in function.__closure__ or ()]
        self._attributes += zip(function.__closure__ or (), repeat("cell_contents"), captured)
        self._add_contents([*named.values(), function.__defaults__, *captured])
        for table in (vars(function), *filter(None, [function.__kwdefaults__])):
            self._add_table(table)
            self._add_contents(table.values())

    def _add_table(self, table: Mapping[Any, object]) -> None:
        self._sizes.append((table, len(table)))
        self._entries += [(table, key, value) for key, value in table.items()]

    def _add_contents(self, values: Iterable[object]) -> None:
        self._mutable += filterfalse(_is_fixed, values)

    def _pickle_contents(self) -> bytes | None:
        """A plain pickle of them is far cheaper than a function's by value."""
        try:
            return pickle.dumps(self._mutable, 5)
        except Exception:
            return None

    def holds(self) -> bool:
        try:
            for owner, name, value in self._attributes:
                if getattr(owner, name) is not value:
                    return False
            for table, key, value in self._entries:
                if table[key] is not value:
                    return False
        except (KeyError, ValueError):  # A variable has no value.
            return False
        for table, size in self._sizes:
            if len(table) != size:
                return False
        for defined, names in self._undefined:
            if not defined.isdisjoint(names):
                return False
        return not self._mutable or (self._contents is not None and self._pickle_contents() == self._contents)


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _is_fixed(value: Any) -> bool:
    """Functions and classes that go by value are checked apart from this."""
    kind = type(value)
    if kind in (tuple, frozenset):
        return all(map(_is_fixed, value))
    if kind is types.BuiltinFunctionType:
        return value.__self__ is None or isinstance(value.__self__, types.ModuleType | type)
    return kind in _FIXED or isinstance(value, type)


def is_plain(function: object) -> bool:
    return type(function) in _PLAIN and _is_fixed(function)


def _is_stateless(function: Any) -> bool:
    """Whether a worker may keep it from call to call. What a plain function captures counts as its module's state."""
    if type(function) is functools.partial:
        return _is_fixed((function.func, function.args, *function.keywords.values()))
    return _is_fixed(function)


class Head:
    """A function as a payload names it."""

    def __init__(self, value: bytes | int, blobs: Sequence[Blob], snapshot: Snapshot | None) -> None:
        self.value, self.blobs, self.snapshot = value, tuple(blobs), snapshot
        self.routes: dict[int, Route] = {}  # by profile
        self.numbers = tuple(blob.number for blob in blobs)


class Heads:
    def __init__(self, packer: Packer) -> None:
        self._packer = packer
        self._by_function: dict[object, Head] = {}
        self._seen: dict[int, None] = {}  # hashes of those that have gone inline

    def forget(self) -> None:
        self._by_function.clear()

    def known(self, function: object, companions: tuple[object, ...]) -> Head | None:
        head = self._by_function.get((function, companions)) if type(function) in _PLAIN else None
        return head if head is not None and head.snapshot is not None and head.snapshot.holds() else None

    def make(self, function: object, for_many: bool, companions: tuple[object, ...]) -> Head:
        pickler = self._packer.new_pickler()
        parts = (*function.args, *function.keywords.values()) if type(function) is functools.partial else ()
        parcel, blobs = self._packer.pack(pickler, (function, *companions), parts)
        packed = marshal.dumps((parcel, _is_stateless(function), log_levels()), 2)
        repeated = for_many or hash(packed) in self._seen
        # One that is made anew for each call, or is large, is not worth keeping alive.
        remembered = repeated and not blobs and is_plain(function)
        value: bytes | int = packed
        if len(packed) > (ALWAYS_INLINE_BYTES if repeated else FIRST_INLINE_BYTES):
            blobs = (*blobs, self._packer.blobs.put([packed]))
            value = blobs[-1].number
        head = Head(value, blobs, Snapshot(pickler) if remembered else None)
        for table in (self._seen, self._by_function):
            if len(table) >= REMEMBERED:
                table.clear()
        self._seen[hash(packed)] = None
        if remembered:
            self._by_function[function, companions] = head
        return head
