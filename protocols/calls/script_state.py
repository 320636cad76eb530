"""The caller's script, as a call describes it to a worker. All of it travels as marshalled tuples.

A scope is a set of variables: the globals of `__main__`, the attributes of a class that goes by value, the globals of
some other function that does, or a local function alone. Each value that the caller gives a variable is a version
of it, with a number that no other version has. A worker that has that number keeps its copy as calls have left it.
"""

from typing import Any, NamedTuple

MAIN = 0  # the scope of `__main__`
SCOPE = ""  # the name of the variable whose value is the scope itself: a class, or a dictionary of globals
FUNCTION = "function"  # the one variable of a local function's scope
ABSENT = object()  # the value of a variable that is not defined

Key = tuple[int, str]  # a scope's number, and a name
# A count of pickles, of which the last is the value; their pieces; and their buffers. A number stands for a blob.
SplitPickle = tuple[int, tuple[bytes | int, ...], tuple[int, ...]]
Pickled = bytes | SplitPickle


def inline_size(pickled: Pickled) -> int:
    if isinstance(pickled, bytes):
        return len(pickled)
    return sum(len(piece) for piece in pickled[1] if isinstance(piece, bytes))


class PackedVersion(NamedTuple):
    pickled: Pickled | None  # None if the variable is not defined
    is_first: bool  # the caller has not been seen to change the variable
    earlier: tuple[int, ...]  # versions before it that a call may yet ask for
    module: str  # from which the script has imported it under the same name, if any


class ScriptState(NamedTuple):
    latest: int  # the highest number that any version had at the time
    current: dict[Key, int]  # every variable that the caller vouches for, with the number of its version
    versions: dict[int, tuple[Any, ...]]  # each a `PackedVersion`: those that are named or changed, and their sources
    named: list[Key]  # what the call needs, in the order of loading
    changed: list[Key]  # others that have changed at some time, with what they need, likewise
    scopes: set[int]  # that are still in use
    assignable: list[tuple[Key, tuple[str, ...]]]  # what the call may assign, each with the `def`s that could do so
    definitions: dict[str, int]  # for each such `def` so far, a number that changes when it is defined anew
    caches: dict[Key, int]  # for each `lru_cache` that the call names, a number that changes with all that it uses
    is_reflective: bool  # the call looks through the script's globals, so those in `changed` are all that it may find
