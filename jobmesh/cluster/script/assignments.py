"""What the code that a call needs may do to a worker's variables."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from jobmesh.cluster.script.scopes import Name
from jobmesh.cluster.script.variables import Needs, Version
from jobmesh.protocols.calls.script_state import SCOPE


def assignable(own: Needs, named: Mapping[Name, Version]) -> dict[Name, set[Name]]:
    """The variables that the call may assign, each with the top-level `def`s through which it could.

    `own` is what the call's function and arguments need by themselves.
    """
    attributes = defaultdict(list)
    for name in named:
        if name[0].cls is not None:
            attributes[name[1]].append(name)
    assigners: dict[Name, list[Name]] = {}
    for user, needs in [(None, own), *((name, version.needs) for name, version in named.items())]:
        for code in needs.code:
            targets = [name for name in needs.names if name[1] in code.assigned] if code.assigned else []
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


def _reaching(starts: list[Name], users: Mapping[Name, list[Name]]) -> set[Name]:
    found = set(starts)
    while starts:
        new = set(users.get(starts.pop(), ())) - found
        found |= new
        starts += new
    return found


def may_be_kept(own: Needs, named: Mapping[Name, Version]) -> Iterator[Name]:
    """What later calls could reach without naming it, through code that this one leaves in a variable."""
    for name, version in named.items():
        if name[1] == SCOPE and name[0].cls is not None:
            yield name
        elif version.needs.code and not version.is_function:
            yield from version.needs.names
    for needs in (own, *(version.needs for version in named.values())):
        for code in needs.code:
            for name in needs.names:
                if name[1] in code.deferred or (name[1] in code.passed_on and named[name].is_function):
                    yield name
