"""Makes a new version of a variable from its present value."""

import abc
import enum
import inspect
import logging
import sys
import threading
import types
import weakref
from collections.abc import Callable, Container
from typing import Any

from jobmesh.cluster.script.functions import CACHED
from jobmesh.cluster.script.packer import Packer
from jobmesh.cluster.script.pickler import ScriptPickler
from jobmesh.cluster.script.variables import Dependencies, Objects, Scope, Snapshot, Variable, Version
from jobmesh.cluster.script.watch import ValueWatch
from jobmesh.protocols.calls import ATOMS, generic_models, rebuild
from jobmesh.protocols.calls.pickler import CallOnLoad, Memo
from jobmesh.protocols.calls.script_state import ABSENT, MAIN, SCOPE, inline_size

Check = Callable[[Variable], bool]
_FUNCTIONS = (types.FunctionType, CACHED, classmethod, staticmethod, property)
_MODULE_NAMES = ("__name__", "__package__", "__path__", "__file__")
_PYTHONS_CACHES = {"__slotnames__", "__annotations_cache__"}
_ABC_REGISTRY = "_abc_impl"
_WITHOUT_IDENTITY = (type, enum.Enum, logging.Logger, tuple, types.ModuleType, types.BuiltinFunctionType)


class _Registrations:
    """Its pickle changes whenever a class is registered with an abstract one."""

    def __reduce__(self) -> tuple[object, ...]:
        return int, (abc.get_cache_token(),)


class _NotingPickler(ScriptPickler):
    def dump(self, value: object) -> None:
        super().dump(value)
        self.noted: Memo = self.memo.copy()


class _SharingPickler(_NotingPickler):
    shared: Objects

    def persistent_id(self, value: object) -> tuple[int, int] | None:
        if id(value) not in self.shared:
            return None
        version, index, _ = self.shared[id(value)]
        return version.number, index


class VersionReader:
    """Two variables that share an object share it in a worker too: the later version refers to the earlier one's."""

    def __init__(self, packer: Packer) -> None:
        self.latest = 0  # of the versions' numbers
        self._packer = packer
        self._pickler = packer.new_pickler()
        self._holders: weakref.WeakSet[Variable] = weakref.WeakSet()  # of mutable objects

    def read(self, variable: Variable, room: int, is_unchanged: Check) -> Snapshot:
        """Raises what pickling raises, and OutOfRoom if the value needs more room."""
        self.latest += 1
        scope, name, watch = variable.scope, variable.name, ValueWatch()
        if name == SCOPE:
            return Snapshot(self._read_scope(scope, watch), watch)
        value = scope.table[name] if scope.is_local else watch.add_entry(scope.table, name)
        if value is ABSENT:
            return self.read_as_undefined(variable)
        if type(value) is threading.local:
            return Snapshot(self._pickle(CallOnLoad(threading.local, ())), watch)
        if scope.cls is not None and name == _ABC_REGISTRY:
            return Snapshot(self._read_registry(scope.cls, watch), watch)
        if scope.cls is not None and name.endswith("__") and type(value) not in _FUNCTIONS:
            return Snapshot(self._pickle(value), watch)  # Python's own tables, which stay as they are
        module = self._exporter(variable, value)
        try:
            snapshot = self._read_value(variable, value, watch, module, room, is_unchanged)
        except Exception:
            if not module or hasattr(value, "__dict__") or isinstance(value, Container):  # It may have been changed.
                raise
            watch = ValueWatch()
            watch.add_entry(scope.table, name)
            snapshot = Snapshot(self._pickle(CallOnLoad(rebuild.module_variable, (module, name))), watch)
        else:
            snapshot.version.module = module
        variable.module = module
        return snapshot

    def read_as_undefined(self, variable: Variable) -> Snapshot:
        watch = ValueWatch()
        watch.add_entry(variable.scope.table, variable.name)
        return Snapshot(Version(self.latest, None, (), Dependencies({})), watch)

    def _read_value(
        self, variable: Variable, value: object, watch: ValueWatch, module: str, room: int, is_unchanged: Check
    ) -> Snapshot:
        watch.add_contents(value, self._pickler)
        watch.start(self._pickler, room)
        if room < sys.maxsize:
            self._packer.new_pickler().split(value, room=room)
        pickler = _NotingPickler(self._packer.scopes, self._packer.has_other_hosts)
        version, objects = self._pickle_noting_objects(pickler, value)
        if shared := self._held_elsewhere(variable, objects, is_unchanged):
            version, objects = self._pickle_sharing(value, shared, version)
        if module:  # Others may share the module's object, and not the parts of the copy.
            objects = {id(value): (version, 0, value)}
        version.is_function = type(value) in _FUNCTIONS
        version.is_cache = type(value) is CACHED
        if type(value) in (types.FunctionType, CACHED):
            version.function = weakref.ref(value)
        if variable.scope.number == MAIN and _is_definition(variable.name, value, objects):
            before = variable.latest
            version.definition = before.version.definition if before and before.identity == id(value) else 0
            version.definition = version.definition or version.number
        if variable.scope.is_local:
            objects = {}
        elif objects:
            self._holders.add(variable)
        return Snapshot(version, watch, id(value), objects)

    def _pickle(self, value: object, pickler: ScriptPickler | None = None) -> Version:
        pickler = pickler or self._packer.new_pickler()
        pickled, blobs = self._packer.pack(pickler, value)
        size = inline_size(pickled) + sum(blob.size for blob in blobs)
        return Version(self.latest, pickled, blobs, Dependencies(pickler.uses), size, pickler.has_instances)

    def _pickle_noting_objects(self, pickler: _NotingPickler, value: object) -> tuple[Version, Objects]:
        version = self._pickle(value, pickler)
        memo = pickler.noted
        kinds = {kind for kind in {type(found) for _, found in memo.values()} if self._has_identity(kind)}
        return version, {
            identity: (version, index, found)
            for identity, (index, found) in memo.items()
            if type(found) in kinds
            and (type(found) not in (types.FunctionType, CACHED) or pickler.goes_by_value(found))
        }

    def _has_identity(self, kind: type) -> bool:
        """Whether a program could tell one such object from an equal one."""
        if issubclass(kind, _WITHOUT_IDENTITY) or kind.__module__ in ("typing", "dataclasses"):
            return False
        if kind in self._packer.scopes.classes or kind is types.CellType or kind.__dictoffset__:
            return True
        return kind.__hash__ in (None, object.__hash__) and kind is not types.MappingProxyType

    def _held_elsewhere(self, variable: Variable, objects: Objects, is_unchanged: Check) -> Objects:
        shared: Objects = {}
        for other in list(self._holders) if objects else ():
            if other is variable or not other.latest or other.latest.objects.keys().isdisjoint(objects.keys()):
                continue
            if is_unchanged(other):
                theirs = other.latest.objects
                shared.update((identity, theirs[identity]) for identity in theirs.keys() & objects.keys())
        return shared

    def _pickle_sharing(self, value: object, shared: Objects, alone: Version) -> tuple[Version, Objects]:
        pickler = _SharingPickler(self._packer.scopes, self._packer.has_other_hosts)
        pickler.shared = shared
        version, objects = self._pickle_noting_objects(pickler, value)
        sources = {source: None for source, _, _ in shared.values()}
        version.sources = list({**sources, **{inner: None for source in sources for inner in source.sources}})
        version.needs = alone.needs
        for source in version.sources:
            version.needs.names += [(scope, word) for scope, word in source.needs.names if word == SCOPE]
            version.has_instances |= source.has_instances
        version.size += sum(source.size for source in sources)
        return version, {**objects, **shared}

    def _exporter(self, variable: Variable, value: object) -> str:
        """The module from which the script has imported a mutable object under its own name, if any."""
        if variable.scope.number != MAIN or (variable.version_count and not variable.module):
            return ""
        if type(value) in ATOMS or type(value) in _FUNCTIONS or not self._has_identity(type(value)):
            return ""
        for name, module in list(sys.modules.items()):
            table = vars(module) if type(module) is types.ModuleType else {}
            if table.get(variable.name) is value and table is not variable.scope.table and name != "builtins":
                return name
        return ""

    def _read_scope(self, scope: Scope, watch: ValueWatch) -> Version:
        cls = scope.cls
        if cls is None:
            entries = {name: scope.table[name] for name in _MODULE_NAMES if name in scope.table}
            return self._pickle(CallOnLoad(rebuild.make_globals, (entries if scope.number != MAIN else {},)))
        watch.add_keys(scope.table)
        make, arguments, (attributes, _), *_ = self._pickler.class_parts(cls)
        if isinstance(cls, enum.EnumMeta):
            make, arguments = rebuild.make_enum, (type(cls), cls.__name__, cls.__bases__, cls.__module__, _members(cls))
        parents = [*cls.__mro__[1:], *inspect.getmro(type(cls))]
        parents = [parent for parent in parents if parent.__module__ != "builtins"]
        made = CallOnLoad(rebuild.make_class, (scope.number, make, arguments, parents))
        if subscript := generic_models.subscript(cls):
            made = CallOnLoad(generic_models.cached, (made, *subscript))
        version = self._pickle(made)
        # cloudpickle leaves out one that is the same as its base's, which may yet change.
        repeated = [name for name in scope.table if name[0] != "_" and any(hasattr(b, name) for b in cls.__bases__)]
        if isinstance(cls, enum.EnumMeta):
            repeated = []
        names = {**attributes, **dict.fromkeys(repeated), **scope.variables}
        version.needs.names += [(scope, name) for name in names if name != SCOPE and name not in _PYTHONS_CACHES]
        return version

    def _read_registry(self, cls: type, watch: ValueWatch) -> Version:
        watch.add_contents(_Registrations(), self._pickler)
        watch.start(self._pickler)
        attributes, _ = self._pickler.class_parts(cls)[2]
        return self._pickle(CallOnLoad(rebuild.register_subclasses, (cls, attributes[_ABC_REGISTRY])))


def _members(cls: Any) -> dict[str, tuple[object, object, dict[str, object]]]:
    """Aliases too."""
    arguments_of = getattr(cls._member_type_, "__getnewargs__", lambda _: ())
    return {
        name: (
            member._value_,
            arguments_of(member),
            {key: value for key, value in vars(member).items() if not key.endswith("_")},
        )
        for name, member in cls.__members__.items()
    }


def _is_definition(name: str, value: object, objects: Objects) -> bool:
    """Whether a `def` or `class` statement has made it under that name, with any decorators."""
    if not callable(value):
        return False
    inside = [found for _, _, found in objects.values() if type(found) is types.FunctionType]
    return any(getattr(found, "__qualname__", None) == name for found in (value, *inside))
