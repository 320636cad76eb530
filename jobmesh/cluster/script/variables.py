"""The script's variables, the scopes that hold them, and the versions of them that calls carry."""

import enum
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, count, islice, repeat
from operator import is_
from typing import Any

from jobmesh.cluster.script.bytecode import CodeSummary
from jobmesh.cluster.script.functions import is_stateless
from jobmesh.cluster.script.watch import SMALL_BYTES, ValueWatch
from jobmesh.frontend.futures.blobs import Blob
from jobmesh.protocols.calls.pickler import sent_classes
from jobmesh.protocols.calls.script_state import FUNCTION, MAIN, Pickled

MOST_EARLIER = 8  # versions of one variable that a worker keeps for calls that were submitted before the latest


class Scope:
    def __init__(self, number: int, table: Mapping[str, Any], cls: type | None = None) -> None:
        self.number, self.table, self.cls = number, table, cls
        self.is_local = isinstance(table, weakref.WeakValueDictionary)  # It holds a local function alone.
        self.variables: dict[str, Variable] = {}


ScopedName = tuple[Scope, str]
# What a pickle needs in a worker: variables, and for its code and the modules that it holds, their imports.
Uses = dict[ScopedName | CodeSummary | str, None]


class Scopes:
    """For any thread. A scope other than `__main__` is forgotten once no version that is still in use needs it."""

    def __init__(self) -> None:
        self.main = Scope(MAIN, vars(sys.modules["__main__"]))
        self.classes: set[type] = set()  # that go by value; kept alive, since results may hold their instances
        self._by_id: weakref.WeakValueDictionary[int, Scope] = weakref.WeakValueDictionary()
        self._by_id[id(self.main.table)] = self.main
        self._numbers = count(-1, -1)  # A class has its id.
        self._lock = threading.Lock()

    def in_use(self) -> list[Scope]:
        with self._lock:
            return list(self._by_id.values())

    def of_local_function(self, function: object) -> Scope:
        return Scope(next(self._numbers), weakref.WeakValueDictionary({FUNCTION: function}))

    def of_globals(self, table: dict[str, Any]) -> Scope:
        if table is self.main.table:
            return self.main
        with self._lock:
            return self._by_id.get(id(table)) or self._by_id.setdefault(id(table), Scope(next(self._numbers), table))

    def of_class(self, cls: type) -> Scope:
        if scope := self._by_id.get(id(cls)):
            return scope
        with self._lock:
            self.classes.add(cls)
            sent_classes[id(cls)] = cls
            return self._by_id.setdefault(id(cls), Scope(id(cls), vars(cls), cls))

    def global_name(self, function: Any) -> ScopedName | None:
        """The global that holds it: where its `def` has put it, or for one that may have state, any of the script's."""
        name = getattr(function, "__qualname__", "")
        if self.main.table.get(name) is function:
            return self.main, name
        table = getattr(function, "__globals__", {})
        if table.get(name) is function:
            return self.of_globals(table), name
        if not getattr(function, "__closure__", None) and is_stateless(function):
            return None
        script = dict(self.main.table)
        holders = compress(script, map(is_, script.values(), repeat(function)))
        return next(((self.main, name) for name in holders), None)


class Access(enum.IntEnum):
    """How a call may come to use a variable, which decides how much is spent on keeping that current."""

    OTHER = enum.auto()  # only through `eval`, so it is kept current only if that takes no pickling
    PASSED_ON = enum.auto()  # through code that an earlier call has handed to something; kept current if small
    KEPT = enum.auto()  # through code that an earlier call may have left in a variable
    NAMED = enum.auto()  # The call fails without it.


class Dependencies:
    """`Uses`, sorted by kind."""

    def __init__(self, uses: Uses) -> None:
        self.names: list[ScopedName] = [use for use in uses if isinstance(use, tuple)]
        self.code = [use for use in uses if isinstance(use, CodeSummary)]
        self.modules = [use for use in uses if isinstance(use, str)]


@dataclass(eq=False)
class Version:
    """It holds none of the caller's objects, and lives for as long as a call may ask for it."""

    number: int
    pickled: Pickled | None  # None if the variable is not defined
    blobs: Sequence[Blob]
    needs: Dependencies
    size: int = 0  # with its sources
    has_instances: bool = False
    sources: list["Version"] = field(default_factory=list)  # of other variables, whose objects it shares
    is_function: bool = False
    function: Callable[[], object] = lambda: None  # a weak reference to the value, if that is one
    is_cache: bool = False
    is_first: bool = False
    module: str = ""  # that the script has imported it from
    definition: int = 0  # for a top-level `def` or `class`, the number of the first version that was this very object
    earlier: tuple[int, ...] = ()

    @property
    def is_large(self) -> bool:
        return self.size > SMALL_BYTES


Objects = dict[int, tuple[Version, int, object]]  # by id: a version, an index in the memo of its pickle, and the object


@dataclass(eq=False)
class Snapshot:
    """A variable's value at one time."""

    version: Version
    watch: ValueWatch
    identity: int = 0  # the value's id; the watch keeps it alive
    objects: Objects = field(default_factory=dict)  # the mutable ones in it

    def is_compared(self, access: Access) -> bool:
        if access is Access.OTHER and not self.version.definition:
            return not self.watch.size
        return access >= Access.KEPT or self.watch.size <= SMALL_BYTES

    @property
    def is_large(self) -> bool:
        return self.watch.size > SMALL_BYTES or self.version.is_large


class Variable:
    def __init__(self, scope: Scope, name: str) -> None:
        self.scope, self.name = scope, name
        self.latest: Snapshot | None = None
        self.last_named: Snapshot | None = None  # by a call; it may have been changed and changed back since
        self.version_count = 0
        self.module = ""  # that the script had imported its last value from
        self.is_given_up = False  # it would not pickle, or was large, and is left alone until a call names it
        self.access = Access.OTHER if scope.cls is None else Access.PASSED_ON  # of calls that do not name it
        self.compared_in = 0  # the tracker's round
        self.is_unchanged = False  # since `latest`, in that round
        self._versions: weakref.WeakValueDictionary[int, Version] = weakref.WeakValueDictionary()

    def add(self, snapshot: Snapshot, is_named: bool) -> None:
        self.latest, self.is_given_up = snapshot, False
        if is_named:
            self.last_named = snapshot
        version = snapshot.version
        version.is_first = not self.version_count
        version.earlier = tuple(islice(self._versions, MOST_EARLIER))
        if not version.is_large:
            self._versions[version.number] = version
        self.version_count += 1

    def drop_replaced_values(self) -> None:
        """Only large ones, which this would otherwise keep alive."""
        if self.latest and self.latest.is_large and not self.latest.watch.has_same_objects():
            self.latest, self.is_given_up = None, True
        if self.last_named and self.last_named.is_large and not self.last_named.watch.has_same_objects():
            self.last_named = None
