"""Finds the versions of the script's variables that a call must see.

A call may reach a variable that it does not name: through `eval`, or through an object that an earlier call has
left in its worker. So every variable that has ever been sent is compared for every call, unless that costs more
than its `Access` is worth. A worker hides those from the call.
"""

import sys
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from itertools import islice
from types import ModuleType
from typing import Any, NamedTuple

from jobmesh.cluster.script import assignments
from jobmesh.cluster.script.packer import Packer
from jobmesh.cluster.script.reader import VersionReader
from jobmesh.cluster.script.variables import Access, Dependencies, Scope, ScopedName, Variable, Version
from jobmesh.cluster.script.watch import SMALL_BYTES, ValueWatch
from jobmesh.frontend.futures.blobs import Blob
from jobmesh.protocols.calls.pickler import OutOfRoom
from jobmesh.protocols.calls.script_state import FUNCTION, SCOPE, Key, ScriptState
from jobmesh.protocols.errors import JobmeshError

RECENT_SCOPES = 32  # that no global leads to, such as classes that are defined in functions
LOCAL_FUNCTIONS, LOCAL_BYTES = 64, 2**28  # that a worker keeps, with what they capture
_NOTEBOOKS_OWN = {"In", "Out", "get_ipython", "exit", "quit", "open"}


class ScriptDescription(NamedTuple):
    """The script, for one call."""

    state: ScriptState
    versions: dict[ScopedName, Version]
    needs: list[Dependencies]  # of all that a worker may load
    blobs: list[Blob]
    compared: list[ValueWatch]  # the description is true until one of these sees a change
    uncompared: list[ValueWatch]  # of large values, which are let go of when they are replaced


class ScriptTracker:
    """For one thread at a time."""

    def __init__(self, packer: Packer, on_change: Callable[[], object]) -> None:
        self._main, self._scopes, self._on_change = packer.scopes.main, packer.scopes, on_change
        self._reader, self._pickler = VersionReader(packer), packer.new_pickler()
        self._round = 0  # counts the calls of `describe`
        self._found: dict[ScopedName, Version] = {}  # in this round
        self._unsendable: dict[ScopedName, BaseException] | None = None  # in this round, if it is the initializer's
        self._recent: dict[Scope, None] = {}
        self._initializers_scopes: set[Scope] = set()
        self._locals: weakref.WeakKeyDictionary[Any, Scope] = weakref.WeakKeyDictionary()  # least recently used first
        self._definitions: set[str] = set()  # of functions that may assign something

    def close(self) -> None:
        for scope in (*self._scopes.in_use(), *self._locals.values()):
            scope.variables.clear()

    def name_of(self, function: Any) -> ScopedName:
        """The variable that holds a function which goes by value. A local function is given one of its own."""
        if name := self._scopes.global_name(function):
            return name
        scope = self._locals.pop(function) if function in self._locals else self._scopes.of_local_function(function)
        self._locals[function] = scope
        return scope, FUNCTION

    def describe(
        self, own: Dependencies, base: ScriptDescription | None = None, is_initializer: bool = False
    ) -> ScriptDescription:
        """What is in `base` is taken as it was then."""
        self._round += 1
        self._found = dict(base.versions) if base else {}
        self._unsendable = {} if is_initializer else None
        try:
            named = self._versions(self._walk(own.names, Access.NAMED))
            assignable = assignments.assignable(own, named)
            if is_initializer:
                self._note_initializer(named, assignable)
            access = Access.KEPT if is_initializer or assignable else Access.PASSED_ON
            self._widen_access(assignments.may_be_kept(own, named), access)
            searched = self._walk(self._searched(own, named), Access.PASSED_ON)
            reached, kept = self._compare_the_rest(named)
            changed = self._worth_sending(searched, named, kept)
            return self._description(own, named, changed, assignable, [*named, *reached, *kept], bool(searched))
        finally:
            self._found, self._unsendable = {}, None

    def _note_initializer(self, named: dict[ScopedName, Version], assignable: Container[ScopedName]) -> None:
        """It may give the worker a value of its own for a global that cannot be sent, such as a connection."""
        for name, error in (self._unsendable or {}).items():
            if name not in assignable:
                raise error
        self._widen_access(named, Access.PASSED_ON)
        self._initializers_scopes.update(scope for scope, _ in named if not scope.is_local)

    def _widen_access(self, names: Iterable[ScopedName], access: Access) -> None:
        for variable in map(_variable, names):
            if variable.access < access:
                variable.access = access
                self._on_change()

    def _worth_sending(
        self, searched: list[ScopedName], named: Container[ScopedName], kept: Container[ScopedName]
    ) -> dict[ScopedName, Version]:
        """Of what the call does not name: what it may search for, and what a worker may have in another version."""
        roots = [*searched, *(name for name in self._found if _variable(name).version_count > 1)]
        versions = self._versions(self._walk([name for name in roots if name not in named], None))
        return {
            name: version
            for name, version in versions.items()
            if name not in named and (name in kept or not version.is_large)
        }

    def _searched(self, own: Dependencies, named: dict[ScopedName, Version]) -> list[ScopedName]:
        """The globals that the call may find without naming them."""
        code = [code for needs in (own, *(version.needs for version in named.values())) for code in needs.code]
        if any("globals" in part.globals for part in code):
            wanted: type = object
        elif any("__subclasses__" in part.words for part in code):
            wanted = type
        else:
            return []
        return [
            (self._main, word)
            for word, value in list(self._main.table.items())
            if isinstance(value, wanted)
            and not word.startswith("_")
            and word not in _NOTEBOOKS_OWN
            and not isinstance(value, ModuleType)
        ]

    def _compare_the_rest(self, named: dict[ScopedName, Version]) -> tuple[list[ScopedName], set[ScopedName]]:
        """Returns all that it has come across, and those among them that are compared however large they are."""
        reached = self._walk(_names_in([self._main, *self._initializers_scopes]), Access.OTHER)
        for scope in {scope for scope, _ in named} - {scope for scope, _ in reached}:
            if not scope.is_local:
                self._recent.pop(scope, None)
                self._recent[scope] = None
        for scope in list(self._recent)[:-RECENT_SCOPES]:
            del self._recent[scope]
        reached += self._walk(_names_in(self._recent), Access.OTHER)
        reached += self._walk_from(reached, Access.PASSED_ON)
        return reached, set(self._walk_from(reached, Access.KEPT))

    def _walk_from(self, names: list[ScopedName], access: Access) -> list[ScopedName]:
        return self._walk([name for name in names if _variable(name).access is access], access)

    def _description(
        self,
        own: Dependencies,
        named: dict[ScopedName, Version],
        changed: dict[ScopedName, Version],
        assignable: dict[ScopedName, set[ScopedName]],
        reached: list[ScopedName],
        is_reflective: bool,
    ) -> ScriptDescription:
        found = self._found
        sent = [*named.values(), *changed.values()]
        sent += [source for version in sent for source in version.sources]
        self._definitions.update(word for names in assignable.values() for _, word in names)
        definitions = {word: found.get((self._main, word)) for word in self._definitions}
        scopes = [*self._scopes.in_use(), *(scope for scope, _ in found)]
        state = ScriptState(
            self._reader.latest,
            {_key(name): version.number for name, version in found.items()},
            {version.number: (version.pickled, version.is_first, version.earlier, version.module) for version in sent},
            _loading_order(named),
            _loading_order(changed),
            {*(scope.number for scope in scopes), *self._local_functions()},
            [(_key(name), tuple(word for _, word in assigners)) for name, assigners in assignable.items()],
            {word: version.definition for word, version in definitions.items() if version and version.definition},
            {_key(name): self._fingerprint(name) for name, version in named.items() if version.is_cache},
            is_reflective,
        )
        globals_watch = ValueWatch()
        if is_reflective:
            globals_watch.add_keys(self._main.table)
        latest = {name: snapshot for name in reached if (snapshot := _variable(name).latest)}
        return ScriptDescription(
            state,
            found,
            [own, *(version.needs for version in sent)],
            [blob for version in sent for blob in version.blobs],
            [globals_watch, *(snapshot.watch for name, snapshot in latest.items() if name in found)],
            [snapshot.watch for name, snapshot in latest.items() if name not in found and snapshot.is_large],
        )

    def _fingerprint(self, name: ScopedName) -> int:
        """Changes with the version of anything that the variable leads to."""
        return hash(frozenset(self._found[used].number for used in self._walk([name], None)))

    def _local_functions(self) -> Iterator[int]:
        room = LOCAL_BYTES
        for scope in islice(reversed(list(self._locals.values())), LOCAL_FUNCTIONS):
            variable = scope.variables.get(FUNCTION)
            room -= variable.latest.version.size if variable and variable.latest else 0
            if room >= 0:
                yield scope.number

    def _versions(self, names: list[ScopedName]) -> dict[ScopedName, Version]:
        return {name: self._found[name] for name in names if name in self._found}

    def _walk(self, roots: Iterable[ScopedName], access: Access | None) -> list[ScopedName]:
        """All that they lead to, each after what it needs. With no `access`, only what has been found is followed."""
        order: list[ScopedName] = []
        seen: set[ScopedName] = set()
        stack: list[tuple[ScopedName | None, Iterator[ScopedName]]] = [(None, iter(roots))]
        while stack:
            user, needed = stack[-1]
            for name in needed:
                if name not in seen:
                    seen.add(name)
                    version = self._found.get(name) or (access and self._find(name, access, user))
                    stack.append((name, iter(version.needs.names if version else ())))
                    break
            else:
                stack.pop()
                if user is not None:
                    order.append(user)
        return order

    def _find(self, name: ScopedName, access: Access, user: ScopedName | None) -> Version | None:
        scope, word = name
        variable = scope.variables.get(word) or scope.variables.setdefault(word, Variable(scope, word))
        if access < Access.KEPT and (
            variable.is_given_up or (variable.latest and not variable.latest.is_compared(access))
        ):
            variable.drop_replaced_values()
            return None
        if not self._is_unchanged(variable):
            if variable.version_count or not scope.is_local:
                self._on_change()
            room = SMALL_BYTES if access < Access.KEPT else sys.maxsize
            try:
                snapshot = self._reader.read(variable, room, self._is_unchanged)
            except (Exception, OutOfRoom) as error:
                if access is not Access.NAMED:
                    variable.is_given_up = True
                    variable.drop_replaced_values()
                    return None
                if self._unsendable is None or scope.is_local or word == SCOPE:
                    raise _explained(error, name, user) from error.__cause__
                self._unsendable[name] = _explained(error, name, user)
                snapshot = self._reader.read_as_undefined(variable)
            variable.add(snapshot, access is Access.NAMED)
        assert variable.latest is not None
        variable.is_unchanged, variable.is_given_up = True, False
        if access is Access.NAMED:
            variable.last_named = variable.latest
        self._found[name] = variable.latest.version
        return variable.latest.version

    def _is_unchanged(self, variable: Variable) -> bool:
        if variable.compared_in != self._round:
            variable.compared_in = self._round
            latest, named = variable.latest, variable.last_named
            variable.is_unchanged = latest is not None and latest.watch.is_unchanged(self._pickler)
            if not variable.is_unchanged and named and named is not latest and named.watch.is_unchanged(self._pickler):
                self._on_change()
                variable.latest, variable.is_unchanged = named, True
        return variable.is_unchanged


def _variable(name: ScopedName) -> Variable:
    scope, word = name
    return scope.variables[word]


def _key(name: ScopedName) -> Key:
    scope, word = name
    return scope.number, word


def _names_in(scopes: Iterable[Scope]) -> list[ScopedName]:
    return [(scope, word) for scope in scopes for word in scope.variables]


def _loading_order(versions: dict[ScopedName, Version]) -> list[Key]:
    """Empty classes first, and their instances last, since loading one may run any of the script's code."""
    names = sorted(versions, key=lambda name: (name[1] != SCOPE, versions[name].has_instances))
    return list(map(_key, names))


def _explained(error: BaseException, name: ScopedName, user: ScopedName | None) -> BaseException:
    """A pool would not have pickled a global or a class attribute, so the error must name it."""
    scope, word = name
    if scope.is_local or word == SCOPE or isinstance(error, JobmeshError):
        return error
    if scope.cls is not None:
        subject = f"the class attribute {scope.cls.__qualname__}.{word}"
    else:
        function = user and user[0].table.get(user[1])
        subject = f"{getattr(function, '__qualname__', 'the call')} uses the global {word}, which"
    return TypeError(
        f"{subject} cannot be sent to a worker ({error}): "
        "make it in an initializer, or in a module that the function imports"
    )
