"""A variable of the script, and the versions of it that calls carry."""

import enum
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice

from jobmesh.cluster.script.bytecode import Code
from jobmesh.cluster.script.pickler import Uses
from jobmesh.cluster.script.scopes import Name, Scope
from jobmesh.cluster.script.watch import SMALL_BYTES, Watch
from jobmesh.frontend.futures.blobs import Blob
from jobmesh.protocols.calls.script_state import Parcel

MOST_EARLIER = 8  # versions of one variable that a worker keeps for calls that were submitted before the latest


class Reach(enum.IntEnum):
    """How a call may come to use a variable, which decides how much is spent on keeping that current."""

    OTHER = enum.auto()  # only through `eval`, so it is kept current only if that takes no pickling
    PASSED_ON = enum.auto()  # through code that an earlier call has handed to something; kept current if small
    KEPT = enum.auto()  # through code that an earlier call may have left in a variable
    NAMED = enum.auto()  # The call fails without it.


class Needs:
    """`Uses`, sorted by kind."""

    def __init__(self, uses: Uses) -> None:
        self.names: list[Name] = [use for use in uses if isinstance(use, tuple)]
        self.code = [use for use in uses if isinstance(use, Code)]
        self.modules = [use for use in uses if isinstance(use, str)]


@dataclass(eq=False)
class Version:
    """It holds none of the caller's objects, and lives for as long as a call may ask for it."""

    number: int
    parcel: Parcel
    blobs: Sequence[Blob]
    needs: Needs
    sources: list["Version"] = field(default_factory=list)  # of other variables, whose objects it shares
    size: int = 0  # with its sources
    has_instances: bool = False
    is_function: bool = False
    function: Callable[[], object] | None = None  # a weak reference to it
    is_cache: bool = False
    is_first: bool = False
    module: str = ""  # that the script has imported it from
    definition: int = 0  # for a top-level `def` or `class`, the number of the first version that was this very object
    earlier: tuple[int, ...] = ()

    def is_of(self, function: object) -> bool:
        return self.function is not None and self.function() is function

    @property
    def is_large(self) -> bool:
        return self.size > SMALL_BYTES


Place = tuple[Version, int, object]  # a version, an index in the memo of its pickle, and the object that is there


@dataclass(eq=False)
class Reading:
    """A variable's value at one time."""

    version: Version
    watch: Watch
    identity: int  # the value's id; the watch keeps it alive
    objects: dict[int, Place]  # the mutable objects in it, by id

    def is_compared(self, reach: Reach) -> bool:
        if reach is Reach.OTHER and not self.version.definition:
            return not self.watch.size
        return reach >= Reach.KEPT or self.watch.size <= SMALL_BYTES

    @property
    def is_large(self) -> bool:
        return self.watch.size > SMALL_BYTES or self.version.is_large


class Variable:
    def __init__(self, scope: Scope, name: str) -> None:
        self.scope, self.name = scope, name
        self.latest: Reading | None = None
        self.last_named: Reading | None = None  # by a call; it may have been changed and changed back since
        self.version_count = 0
        self.module = ""  # that the script had imported its last value from
        self.is_given_up = False  # it would not pickle, or was large, and is left alone until a call names it
        self.reach = Reach.OTHER if scope.cls is None else Reach.PASSED_ON  # of calls that do not name it
        self.compared_in = 0  # the round
        self.holds = False  # whether `latest` was still true then
        self._versions: weakref.WeakValueDictionary[int, Version] = weakref.WeakValueDictionary()

    def add(self, reading: Reading, is_named: bool) -> None:
        self.latest, self.is_given_up = reading, False
        if is_named:
            self.last_named = reading
        version = reading.version
        version.is_first = not self.version_count
        version.earlier = tuple(islice(self._versions, MOST_EARLIER))
        if not version.is_large:
            self._versions[version.number] = version
        self.version_count += 1

    def let_go(self) -> None:
        """Of large values that the script has let go of."""
        if self.latest and self.latest.is_large and not self.latest.watch.has_same_objects():
            self.latest, self.is_given_up = None, True
        if self.last_named and self.last_named.is_large and not self.last_named.watch.has_same_objects():
            self.last_named = None
