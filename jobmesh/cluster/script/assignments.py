"""What the code that a call needs may do to a worker's variables."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from jobmesh.cluster.script.variables import Dependencies, ScopedName, Version
from jobmesh.protocols.calls.script_state import SCOPE


def assignable(own: Dependencies, named: Mapping[ScopedName, Version]) -> dict[ScopedName, set[ScopedName]]:
    """The variables that the call may assign, each with the top-level `def`s through which it could.

    `own` is what the call's function and arguments need by themselves.
    """
    attributes = defaultdict(list)
    for scope, word in named:
        if scope.cls is not None:
            attributes[word].append((scope, word))
    assigners: dict[ScopedName, list[ScopedName]] = {}
    for user, needs in [(None, own), *((name, version.needs) for name, version in named.items())]:
        for code in needs.code:
            targets = [(scope, word) for scope, word in needs.names if word in code.assigned] if code.assigned else []
            targets += [name for word in code.assigned_attributes for name in attributes.get(word, ())]
            for target in targets:
                assigners.setdefault(target, []).extend([user] if user else [])
    if not assigners:
        return {}
    users = defaultdict(list)
    for user, version in named.items():
        for name in version.needs.names:
            users[name].append(user)
    return {
        target: {name for name in _reaching(starts, users) if named[name].definition}
        for target, starts in assigners.items()
    }


def _reaching(starts: list[ScopedName], users: Mapping[ScopedName, list[ScopedName]]) -> set[ScopedName]:
    found = set(starts)
    while starts:
        new = set(users.get(starts.pop(), ())) - found
        found |= new
        starts += new
    return found


def may_be_kept(own: Dependencies, named: Mapping[ScopedName, Version]) -> Iterator[ScopedName]:
    """What later calls could reach without naming it, through code that this one leaves in a variable."""
    for (scope, word), version in named.items():
        if word == SCOPE and scope.cls is not None:
            yield scope, word
        elif version.needs.code and not version.is_function:
            yield from version.needs.names
    for needs in (own, *(version.needs for version in named.values())):
        for code in needs.code:
            for scope, word in needs.names:
                if word in code.deferred or (word in code.passed_on and named[scope, word].is_function):
                    yield scope, word
