"""The caller's script in a worker: brings its variables to the versions that a call asks for."""

import contextlib
import weakref
from typing import Any

from jobmesh.agent.worker import imported
from jobmesh.agent.worker.unpacking import Unpacker
from jobmesh.protocols.calls import rebuild
from jobmesh.protocols.calls.script_state import ABSENT, MAIN, SCOPE, Key, PackedVersion, ScriptState

_NONE = ScriptState(0, {}, {}, [], [], set(), [], {}, {}, False)


class VersionCopy:
    """One version of a variable, as calls have left it."""

    def __init__(
        self, number: int, version: PackedVersion, value: object, memo: Any, sources: list["VersionCopy"]
    ) -> None:
        self.number, self.is_first, self.earlier = number, version.is_first, version.earlier
        self.is_imported = bool(version.module)  # All its versions are one object, so it is true only while shown.
        self.value = value  # up to date only while another copy, or none, is in its place
        self.unassigned = value  # what it is without the assignments of calls
        self.assigned_through: dict[str, int] = {}  # the `def`s of the call that last assigned it, as they were then
        self._memo, self._sources = memo, sources
        self._objects: dict[int, object] | None = None

    def object_at(self, index: int) -> object:
        if self.is_imported:
            return self.unassigned
        if self._objects is None:
            self._objects = self._memo.copy()
        return self._objects[index]


class _Hidden:
    """Stands for a class attribute, so that a base's does not show through."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, cls: type) -> object:
        raise NameError(
            f"the class attribute {cls.__name__}.{self._name} is large or will not pickle, "
            f"and so reaches only calls whose code names {cls.__name__}"
        )


class Variable:
    """The copies of one variable that this worker has."""

    def __init__(self, key: Key) -> None:
        scope, self._name = key
        self._scope = rebuild.scopes[scope]
        self._table = vars(self._scope) if isinstance(self._scope, type) else self._scope
        self.copies: dict[int, VersionCopy] = {}  # by number
        self.shown: VersionCopy | None = None  # the one that is in the script's namespace

    def get(self) -> object:
        return self._table.get(self._name, ABSENT)

    def set(self, value: object) -> None:
        if value is self.get():
            return
        if self._table is not self._scope:
            if value is ABSENT:
                delattr(self._scope, self._name)
            else:
                setattr(self._scope, self._name, value)
        elif value is ABSENT:
            del self._table[self._name]
        else:
            self._table[self._name] = value

    def show(self, copy: VersionCopy | None) -> None:
        """Given none, it hides the variable."""
        before = self.get()
        hidden = ABSENT if self._table is self._scope else _Hidden(self._name)
        self.set(copy.value if copy else hidden)
        if self.shown is not None:
            self.shown.value = before
            if copy is not None and copy.is_imported:
                self.copies.clear()
        self.shown = copy
        if copy is not None:
            copy.value = None
            self.copies[copy.number] = copy
            newest = self.copies[max(self.copies)]
            wanted = copy.number, newest.number, *newest.earlier
            self.copies = {number: kept for number, kept in self.copies.items() if number in wanted}


class WorkerScript:
    def __init__(self, unpacker: Unpacker) -> None:
        self._unpacker = unpacker
        self._state = _NONE
        self._variables: dict[Key, Variable] = {}
        self._scope_versions: dict[int, int] = {}  # A class's changes when it gains an attribute.
        self._copies: weakref.WeakValueDictionary[int, VersionCopy] = weakref.WeakValueDictionary()
        self._assignable: list[tuple[Variable, object, tuple[str, ...]]] = []  # each with its value before the calls
        self._assigned: set[Variable] = set()
        self._caches: dict[Key, int] = {}
        rebuild.scopes.make = self._make_scope

    def adopt(self, state: ScriptState) -> None:
        """Raises if something that the call names cannot be loaded."""
        self._note_assignments()
        self._state = state
        self._forget_unused_scopes()
        stale = self._stale_keys()
        for key in state.named:
            self._load(key)
        if state.is_reflective or stale.difference(state.named):
            for key in state.changed:
                # The call may have no use for it, so one that needs a library which this node lacks is only hidden.
                with contextlib.suppress(Exception):
                    self._load(key)
        for key in stale:
            if key[1] != SCOPE and (variable := self._variables[key]).shown is not self._wanted_copy(key):
                variable.show(self._wanted_copy(key))
        self._drop_assignments_of_redefined()
        self._clear_outdated_caches()
        self._assignable = [
            (self._variables[key], self._variables[key].get(), names) for key, names in state.assignable
        ]

    def keep_assignments(self) -> None:
        """What has been assigned so far, which is the initializer's work, is never dropped."""
        self._assignable = []
        for variable in self._variables.values():
            if variable.shown is not None:
                variable.shown.unassigned = variable.get()

    def _stale_keys(self) -> set[Key]:
        current, latest = self._state.current, self._state.latest
        stale = {
            (scope, SCOPE)
            for scope, number in self._scope_versions.items()
            if current.get((scope, SCOPE), number) != number
        }
        for key, variable in self._variables.items():
            scope, _ = key
            shown, wanted = variable.shown, current.get(key)
            if wanted is not None:
                if shown is None or shown.number != wanted:
                    stale.add(key)
            elif shown and (scope == MAIN or (scope, SCOPE) in current):
                is_new_since_submit = shown.number > latest and shown.is_first  # and so may be in use by a thread
                if not is_new_since_submit:
                    stale.add(key)
        return stale

    def _wanted_copy(self, key: Key) -> VersionCopy | None:
        return self._variables[key].copies.get(self._state.current.get(key, 0))

    def _load(self, key: Key) -> None:
        scope, name = key
        number = self._state.current[key]
        if name == SCOPE:
            rebuild.scope(scope)
            self._scope_versions[scope] = number
            return
        is_new = key not in self._variables
        variable = Variable(key) if is_new else self._variables[key]
        if variable.shown is None or variable.shown.number != number:
            copy = variable.copies.get(number) or self._copy(number)
            if copy.is_imported and number not in variable.copies:
                self._merge_into_module(name, copy, is_new)
            is_new_global = is_new and copy.is_first and scope == MAIN and not name.startswith("__")
            if is_new_global and variable.get() is not ABSENT:
                copy.value = copy.unassigned = variable.get()  # It was set through `globals()`.
            if callable(copy.value) and getattr(copy.value, "__qualname__", None) == name and scope == MAIN:
                rebuild.top_level[name] = copy.value
            variable.show(copy)
            self._variables[key] = variable

    def _copy(self, number: int) -> VersionCopy:
        if (copy := self._copies.get(number)) is not None:
            return copy
        version, sources = PackedVersion(*self._state.versions[number]), []

        def shared(source: int, index: int) -> object:
            sources.append(self._copy(source))
            return sources[-1].object_at(index)

        value, memo = ABSENT, None
        if version.pickled is not None:
            value, memo = self._unpacker.load_with_memo(version.pickled, shared)
        copy = self._copies[number] = VersionCopy(number, version, value, memo, sources)
        return copy

    def _merge_into_module(self, name: str, copy: VersionCopy, is_first: bool) -> None:
        version = PackedVersion(*self._state.versions[copy.number])
        assert version.pickled is not None
        callers, _ = self._unpacker.load_with_memo(version.pickled, lambda number, at: self._copy(number).object_at(at))
        copy.value = copy.unassigned = imported.merge(version.module, name, callers, is_first and copy.is_first)

    def _make_scope(self, scope: int) -> object:
        version = PackedVersion(*self._state.versions[self._state.current[scope, SCOPE]])
        assert version.pickled is not None
        made = rebuild.scopes[scope] = self._unpacker.load(version.pickled)
        return made

    def _forget_unused_scopes(self) -> None:
        """What has been loaded in them lives on for as long as something refers to it."""
        state = self._state
        unused = {
            scope for scope in self._scope_versions.keys() - state.scopes if self._scope_versions[scope] <= state.latest
        }
        unused.discard(MAIN)
        for scope in unused:
            del self._scope_versions[scope]
            if not isinstance(rebuild.scopes[scope], type):  # The caller may name a class again by the same number.
                del rebuild.scopes[scope]
        for key in [key for key in self._variables if key[0] in unused] if unused else ():
            self._assigned.discard(self._variables.pop(key))

    def _note_assignments(self) -> None:
        assignable, self._assignable = self._assignable, []
        for variable, before, names in assignable:
            if variable.shown is not None and variable.get() is not before:
                variable.shown.assigned_through = {name: self._state.definitions[name] for name in names}
                self._assigned.add(variable)

    def _clear_outdated_caches(self) -> None:
        """A caller's `cache_clear()` cannot be seen if its own cache is empty."""
        for key, number in self._state.caches.items():
            if self._caches.setdefault(key, number) != number:
                self._caches[key] = number
                if clear := getattr(self._variables[key].get(), "cache_clear", None):
                    clear()

    def _drop_assignments_of_redefined(self) -> None:
        definitions = self._state.definitions
        for variable in self._assigned:
            copy = variable.shown
            if copy and any(definitions.get(name, number) != number for name, number in copy.assigned_through.items()):
                variable.set(copy.unassigned)
                copy.assigned_through = {}
