"""Finds the versions of the script's variables that a call must see.

A call may reach a variable that it does not name: through `eval`, or through an object that an earlier call has
left in its worker. So every variable that has ever been sent is compared for every call, unless that is costly. A
worker hides those from the call.
"""

import enum
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from jobmesh.cluster.blobs import Blob
from jobmesh.cluster.packing import Packer
from jobmesh.cluster.script import assignments
from jobmesh.cluster.script.reader import Reader
from jobmesh.cluster.script.scopes import Name, Scope
from jobmesh.cluster.script.variables import Needs, Variable, Version
from jobmesh.cluster.script.watch import SMALL_BYTES, Watch
from jobmesh.protocols.calls.pickler import Overflow
from jobmesh.protocols.calls.script_state import FUNCTION, SCOPE, ScriptState
from jobmesh.protocols.errors import JobmeshError

RECENT_SCOPES = 32  # that no global leads to, such as classes that are defined in functions
LOCAL_FUNCTIONS, LOCAL_BYTES = 64, 2**28  # that a worker keeps, with what they capture


class _Reach(enum.Enum):
    NAMED = enum.auto()  # by the call, which fails without it
    KEPT = enum.auto()  # by code that may have stayed in a worker
    OTHER = enum.auto()  # worth having only if it is small


class Description(NamedTuple):
    """The script, for one call."""

    state: ScriptState
    versions: dict[Name, Version]
    needs: list[Needs]  # of all that a worker may load
    blobs: list[Blob]
    compared: list[Watch]  # while all of these hold, it is still true
    uncompared: list[Watch]  # of large values, which are let go of when they are replaced


class Tracker:
    """For one thread at a time."""

    def __init__(self, packer: Packer, on_change: Callable[[], object]) -> None:
        self._main, self._scopes, self._on_change = packer.scopes.main, packer.scopes, on_change
        self._reader, self._pickler = Reader(packer, self._is_unchanged), packer.new_pickler()
        self._round = 0
        self._found: dict[Name, Version] = {}  # in this round
        self._recent: dict[Scope, None] = {}
        self._initializers_scopes: set[Scope] = set()
        self._locals: weakref.WeakKeyDictionary[Any, Scope] = weakref.WeakKeyDictionary()  # least recently used first
        self._definitions: set[str] = set()  # of functions that may assign something

    def name_of(self, function: Any) -> Name:
        """The variable that holds a function which goes by value. A local function is given one of its own."""
        if name := self._scopes.global_name(function):
            return name
        scope = self._locals.pop(function) if function in self._locals else self._scopes.of_local_function(function)
        self._locals[function] = scope
        return scope, FUNCTION

    def describe(self, own: Needs, base: Description | None = None) -> Description:
        """What is in `base` is taken as it was then."""
        return self._describe(own, base, None)

    def describe_initializer(self, own: Needs, imported: Iterable[str]) -> Description:
        """It may change the globals that were `imported` from a module through that module, without naming them."""
        return self._describe(own, None, [(self._main, word) for word in imported])

    def _describe(self, own: Needs, base: Description | None, imported: list[Name] | None) -> Description:
        is_initializer = imported is not None
        self._round += 1
        self._found = dict(base.versions) if base else {}
        try:
            named = self._versions(self._walk(own.names, _Reach.NAMED))
            assignable = assignments.assignable(own, named)
            if is_initializer or assignable:
                for name in assignments.may_be_kept(own, named):
                    _variable(name).may_be_kept = True
            if is_initializer:
                self._initializers_scopes.update(scope for scope, _ in named if not scope.is_local)
            self._walk(imported or (), _Reach.OTHER)
            reached = self._compare_the_rest(named)
            kept = self._walk([name for name in reached if _variable(name).may_be_kept], _Reach.KEPT)
            roots = [*(imported or ()), *(name for name in self._found if _variable(name).version_count > 1)]
            changed = self._versions(self._walk([name for name in roots if name not in named], None))
            for name in [name for name, version in changed.items() if version.is_large and name not in kept]:
                del changed[name]
            changed = {name: version for name, version in changed.items() if name not in named}
            return self._description(own, named, changed, assignable, [*named, *reached, *kept])
        finally:
            self._found = {}

    def _compare_the_rest(self, named: dict[Name, Version]) -> list[Name]:
        reached = self._walk(_names_in([self._main, *self._initializers_scopes]), _Reach.OTHER)
        for scope in {scope for scope, _ in named} - {scope for scope, _ in reached}:
            if not scope.is_local:
                self._recent.pop(scope, None)
                self._recent[scope] = None
        for scope in list(self._recent)[:-RECENT_SCOPES]:
            del self._recent[scope]
        return reached + self._walk(_names_in(self._recent), _Reach.OTHER)

    def _description(
        self,
        own: Needs,
        named: dict[Name, Version],
        changed: dict[Name, Version],
        assignable: dict[Name, set[Name]],
        reached: list[Name],
    ) -> Description:
        found = self._found
        sent = [*named.values(), *changed.values()]
        sent += [source for version in sent for source in version.sources]
        self._definitions.update(word for names in assignable.values() for _, word in names)
        definitions = {word: found.get((self._main, word)) for word in self._definitions}
        state = ScriptState(
            self._reader.latest,
            {(scope.number, word): version.number for (scope, word), version in found.items()},
            {version.number: (version.parcel, version.is_first, version.earlier) for version in sent},
            _loading_order(named),
            _loading_order(changed),
            {scope.number for scope, _ in found} | set(self._local_functions()),
            [((scope.number, word), tuple(name for _, name in names)) for (scope, word), names in assignable.items()],
            {word: version.definition for word, version in definitions.items() if version and version.definition},
        )
        latest = {name: _variable(name).latest for name in reached}
        return Description(
            state,
            found,
            [own, *(version.needs for version in sent)],
            [blob for version in sent for blob in version.blobs],
            [reading.watch for name, reading in latest.items() if reading and name in found],
            [reading.watch for name, reading in latest.items() if reading and name not in found and reading.is_costly],
        )

    def _local_functions(self) -> Iterator[int]:
        room = LOCAL_BYTES
        for scope in islice(reversed(list(self._locals.values())), LOCAL_FUNCTIONS):
            variable = scope.variables.get(FUNCTION)
            room -= variable.latest.version.size if variable and variable.latest else 0
            if room >= 0:
                yield scope.number

    def _versions(self, names: list[Name]) -> dict[Name, Version]:
        return {name: self._found[name] for name in names if name in self._found}

    def _walk(self, roots: Iterable[Name], reach: _Reach | None) -> list[Name]:
        """All that they lead to, each after what it needs. With no `reach`, only what has been found is followed."""
        order: list[Name] = []
        seen: set[Name] = set()
        stack: list[tuple[Name | None, Iterator[Name]]] = [(None, iter(roots))]
        while stack:
            user, needed = stack[-1]
            for name in needed:
                if name not in seen:
                    seen.add(name)
                    version = self._found.get(name) or (reach and self._find(name, reach, user))
                    stack.append((name, iter(version.needs.names if version else ())))
                    break
            else:
                stack.pop()
                if user is not None:
                    order.append(user)
        return order

    def _find(self, name: Name, reach: _Reach, user: Name | None) -> Version | None:
        scope, word = name
        variable = scope.variables.get(word) or scope.variables.setdefault(word, Variable(scope, word))
        if reach is _Reach.OTHER and (variable.is_given_up or (variable.latest and variable.latest.is_costly)):
            variable.let_go()
            return None
        if not self._is_unchanged(variable):
            if variable.version_count or not scope.is_local:
                self._on_change()
            try:
                reading = self._reader.read(variable, SMALL_BYTES if reach is _Reach.OTHER else sys.maxsize)
            except (Exception, Overflow) as error:
                if reach is _Reach.NAMED:
                    raise _explained(error, name, user) from error.__cause__
                variable.is_given_up = True
                variable.let_go()
                return None
            variable.add(reading, reach is _Reach.NAMED)
        assert variable.latest is not None
        variable.holds, variable.is_given_up = True, False
        if reach is _Reach.NAMED:
            variable.last_named = variable.latest
        self._found[name] = variable.latest.version
        return variable.latest.version

    def _is_unchanged(self, variable: Variable) -> bool:
        if variable.compared_in != self._round:
            variable.compared_in = self._round
            latest, named = variable.latest, variable.last_named
            variable.holds = latest is not None and latest.watch.holds(self._pickler)
            if not variable.holds and named and named is not latest and named.watch.holds(self._pickler):
                self._on_change()
                variable.latest, variable.holds = named, True
        return variable.holds


def _variable(name: Name) -> Variable:
    return name[0].variables[name[1]]


def _names_in(scopes: Iterable[Scope]) -> list[Name]:
    return [(scope, word) for scope in scopes for word in scope.variables]


def _loading_order(versions: dict[Name, Version]) -> list[tuple[int, str]]:
    """Empty classes first, and their instances last, since loading one may run any of the script's code."""
    names = sorted(versions, key=lambda name: (name[1] != SCOPE, versions[name].has_instances))
    return [(scope.number, word) for scope, word in names]


def _explained(error: BaseException, name: Name, user: Name | None) -> BaseException:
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
