"""Tells whether a value is still the same object, with the same contents."""

import collections
import hashlib
import sys
import threading
import types
import weakref
from collections.abc import Iterable, KeysView, Mapping
from typing import Any, Protocol

from jobmesh.cluster.script.functions import CACHED, DISPATCHING, is_constant, is_exported
from jobmesh.protocols.calls import ATOMS, Piece
from jobmesh.protocols.calls.pickler import LOCKS, OutOfRoom
from jobmesh.protocols.calls.script_state import ABSENT

SMALL_BYTES = 16 * 1024  # of a pickle that is cheap enough to make again for every call
KEPT_BYTES = 2**24  # of a pickle that is kept, since comparing is quicker than hashing
_TUPLE_FIELD = type(collections.namedtuple("Pair", "first").first)  # type: ignore[attr-defined]
_UNCHANGING = {*ATOMS, *LOCKS, threading.local, types.ModuleType, range, object, _TUPLE_FIELD}
_FUNCTION_PARTS = ("__code__", "__defaults__", "__kwdefaults__")


class ContentsPickler(Protocol):
    def goes_by_value(self, function: object) -> bool: ...

    def contents(self, value: object, room: int) -> list[Piece]: ...


class ValueWatch:
    """Functions are taken apart, and their parts compared by identity. Other mutable values are pickled again."""

    def __init__(self) -> None:
        self._entries: list[tuple[Mapping[Any, object], Any, object]] = []
        self._attributes: list[tuple[object, str, object]] = []
        self._key_sets: list[tuple[KeysView[Any], set[Any]]] = []
        self._mutable: list[object] = []
        self._contents = b""
        self.size = 0  # of the pickle of the mutable values

    def add_entry(self, table: Mapping[Any, object], key: Any) -> Any:
        value = table.get(key, ABSENT)
        self._entries.append((table, key, value))
        return value

    def add_keys(self, table: Mapping[Any, object]) -> None:
        self._key_sets.append((table.keys(), set(table)))

    def add_contents(self, value: Any, pickler: ContentsPickler) -> None:
        values, seen = [value], set()
        while values:
            value = values.pop()
            if type(value) not in _UNCHANGING and id(value) not in seen:
                seen.add(id(value))
                values += self._add_parts(value, pickler)

    def _add_parts(self, value: Any, pickler: ContentsPickler) -> Iterable[object]:
        """Returns the values inside it."""
        kind = type(value)
        if kind is tuple or kind is frozenset:
            return value  # type: ignore[no-any-return]
        if kind is classmethod or kind is staticmethod:
            return [value.__func__]
        if kind is property:
            return value.fget, value.fset, value.fdel
        if (kind is types.FunctionType or kind is CACHED) and pickler.goes_by_value(value):
            return [value.__wrapped__] if kind is CACHED else self._add_function(value)
        if kind is types.FunctionType or kind is CACHED or isinstance(value, type):
            if value.__module__ != "__main__" and is_exported(value):  # After a reload, it must go by value.
                self.add_entry(vars(sys.modules[value.__module__]), value.__qualname__.partition(".")[0])
        elif not is_constant(value):
            self._mutable.append(value)
        return ()

    def _add_function(self, function: Any) -> list[object]:
        if function.__code__ is DISPATCHING:
            return self._add_table(function.registry)
        owner = weakref.proxy(function)  # A local function must be free to go, with what it has captured.
        self._attributes += [(owner, name, getattr(function, name)) for name in _FUNCTION_PARTS]
        inside = [function.__defaults__, *self._add_table(vars(function))]
        if function.__kwdefaults__:
            inside += self._add_table(function.__kwdefaults__)
        for cell in function.__closure__ or ():
            try:
                inside.append(cell.cell_contents)
                self._attributes.append((cell, "cell_contents", inside[-1]))
            except ValueError:  # The variable has no value yet.
                self._mutable.append(cell)
        return inside

    def _add_table(self, table: Mapping[Any, object]) -> list[object]:
        self.add_keys(table)
        return [self.add_entry(table, key) for key in list(table)]

    @classmethod
    def of_all(
        cls, whole: list["ValueWatch"], by_identity: list["ValueWatch"], pickler: ContentsPickler
    ) -> "ValueWatch | None":
        """One that does their work in one pass. None if one of them has seen a change."""
        joined = cls()
        for watch in (*whole, *by_identity):
            joined._entries += watch._entries
        for watch in whole:
            joined._attributes += watch._attributes
            joined._key_sets += watch._key_sets
            joined._mutable += watch._mutable
        if not joined.has_same_objects():
            return None
        try:
            joined.start(pickler, sum(watch.size for watch in whole) * 2)
        except (Exception, OutOfRoom):
            return None
        return joined if all(watch.is_unchanged(pickler) for watch in whole) else None

    def start(self, pickler: ContentsPickler, room: int = sys.maxsize) -> None:
        """Takes note of the contents. Raises if they will not pickle, and OutOfRoom if they need more room."""
        if self._mutable:
            self._contents, self.size = self._fingerprint(pickler, room)

    def _fingerprint(self, pickler: ContentsPickler, room: int) -> tuple[bytes, int]:
        pieces = pickler.contents(self._mutable, room)
        size = sum(map(len, pieces))
        if size <= KEPT_BYTES:
            return b"".join(pieces), size
        digest = hashlib.sha256()
        for piece in pieces:
            digest.update(piece)
        return digest.digest(), size

    def has_same_objects(self) -> bool:
        for table, key, value in self._entries:  # noqa: SIM110 (a generator would double the time)
            if table.get(key, ABSENT) is not value:
                return False
        return True

    def is_unchanged(self, pickler: ContentsPickler) -> bool:
        try:
            if not self.has_same_objects():
                return False
            for owner, name, value in self._attributes:
                if getattr(owner, name) is not value:
                    return False
            for keys, known in self._key_sets:
                if keys != known:
                    return False
            return not self._mutable or self._fingerprint(pickler, self.size)[0] == self._contents
        except (Exception, OutOfRoom):  # A captured variable is unset, or a value has grown or will not pickle.
            return False
