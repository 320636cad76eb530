"""The namespaces whose variables go to workers."""

import sys
import threading
import weakref
from itertools import compress, count, repeat
from operator import is_
from typing import Any

from jobmesh.cluster.script.functions import is_stateless
from jobmesh.cluster.script.variables import Scope, ScopedName
from jobmesh.protocols.calls.pickler import sent_classes
from jobmesh.protocols.calls.script_state import FUNCTION, MAIN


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
