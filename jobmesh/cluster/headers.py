"""A head is what the calls of one function share: the function, and the script as it stands."""

import marshal
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

from jobmesh.cluster.modules.worker_config import Plan, Plans
from jobmesh.cluster.script.callables import Parts, take_apart
from jobmesh.cluster.script.constants import is_constant, is_stateless
from jobmesh.cluster.script.packer import Packer
from jobmesh.cluster.script.pickler import CACHED, Uses
from jobmesh.cluster.script.tracker import Description, Tracker
from jobmesh.cluster.script.variables import Needs, Version
from jobmesh.cluster.script.watch import Watch
from jobmesh.frontend.futures.blobs import Blob
from jobmesh.frontend.futures.relay import LevelWatch, log_levels
from jobmesh.protocols.calls import rebuild
from jobmesh.protocols.calls.script_state import SCOPE, Parcel

if TYPE_CHECKING:
    from jobmesh.cluster.submit_chunk import Route

REMEMBERED = 256
MOST_USES = 128
ALWAYS_INLINE_BYTES, FIRST_INLINE_BYTES = 200, 4096


class Head:
    def __init__(self, value: bytes | int, blobs: Sequence[Blob], plan: Plan, versions: Sequence[Version]) -> None:
        self.value, self.blobs, self.plan = value, tuple(dict.fromkeys(blobs)), plan
        self.numbers = tuple(blob.number for blob in self.blobs)
        self.versions = versions  # Workers keep their copies of these for as long as they live.
        self.routes: dict[int, Route] = {}  # by profile


class _Remembered:
    def __init__(self, head: Head, description: Description, function: object) -> None:
        self.head, self.function = head, function
        self.watch: Watch | None = None  # made only once it is wanted again
        self.compared, self.uncompared = description.compared, description.uncompared


class Callee(NamedTuple):
    """A function, and the arguments that all its calls begin with."""

    target: object  # a variable's key; or in a list, a parcel
    bound: object  # None; or a parcel of the arguments, and whether calls may share them
    uses: Uses
    blobs: Sequence[Blob]


class Heads:
    """For any number of threads."""

    def __init__(self, packer: Packer, calls_per_worker: int | None) -> None:
        self._packer, self._levels = packer, LevelWatch()
        self._lock = threading.RLock()
        self._remembered: dict[int, dict[tuple[object, ...], _Remembered]] = {}  # by the function's id, then by uses
        self._tracker = Tracker(packer, self._remembered.clear)
        self._plans = Plans(packer.blobs, calls_per_worker, self._remembered.clear)
        self._pickler = packer.new_pickler()
        self._met: weakref.WeakSet[FunctionType] = weakref.WeakSet()

    def close(self) -> None:
        """Lets go of the script's values and their blobs now, where cycles would keep them until a collection."""
        with self._lock:
            self._remembered.clear()
            self._tracker.close()
            self._plans.close()

    def take_apart(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Parts:
        """A lambda that is made anew for each call would need a head each, and so goes as an argument if it can."""
        function, args, kwargs = take_apart(function, args, kwargs)
        if type(function) is FunctionType and "<" in function.__qualname__ and function not in self._met:
            self._met.add(function)
            if is_stateless(function):
                return rebuild.call, (function, *args), kwargs
        return function, args, kwargs

    def current(self, function: Any, uses: Uses) -> Head:
        """For a call whose arguments have these `uses`."""
        key = tuple(uses)
        with self._lock:
            if self._levels.has_changed() or not self._plans.is_current():
                self._remembered.clear()
            elif head := self._recall(function, key):
                return head
            callee = self._callee(function)
            head, description = self.make(callee, uses, FIRST_INLINE_BYTES)
            self._remember(function, key, head, description)
            return head

    def _recall(self, function: object, key: tuple[object, ...]) -> Head | None:
        known = self._remembered.get(id(function), {}).get(key)
        if known is None:
            return None
        if known.watch is not None:
            return known.head if known.watch.holds(self._pickler) else None
        watch = Watch.of_all(known.compared, known.uncompared, self._pickler)
        if watch is None:
            return None
        known.watch, known.head = watch, self._as_blob(known.head, ALWAYS_INLINE_BYTES)
        return known.head

    def _remember(self, function: Any, key: tuple[object, ...], head: Head, description: Description) -> None:
        identity, remembered = id(function), self._remembered
        if len(remembered) >= REMEMBERED or len(remembered.get(identity, ())) >= REMEMBERED:
            remembered.clear()
        known = _Remembered(head, description, function)
        if type(function) is FunctionType or type(function) is CACHED:
            known.function = weakref.ref(function, lambda _: remembered.pop(identity, None))
        remembered.setdefault(identity, {})[key] = known

    def _callee(self, function: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None) -> Callee:
        uses: Uses = {}
        blobs: Sequence[Blob] = ()
        target: object
        if type(function) in (FunctionType, CACHED) and self._pickler.goes_by_value(function):
            scope, name = self._tracker.name_of(function)
            uses[scope, SCOPE] = uses[scope, name] = None
            target = scope.number, name
        else:
            parcel, blobs = self._packer.arguments((function, None), uses)
            target = [parcel]
        bound = None
        if args or kwargs:
            parcel, more = self._packer.arguments((*args, kwargs or None), uses)
            bound, blobs = (parcel, is_constant((args, *(kwargs or {}).values()))), (*blobs, *more)
        return Callee(target, bound, uses, blobs)

    def make(
        self, callee: Callee, uses: Uses, inline_bytes: int, base: tuple[Head, Description] | None = None
    ) -> tuple[Head, Description]:
        with self._lock:
            description = self._tracker.describe(Needs({**callee.uses, **uses}), base and base[1])
            plan = self._plans.review(_imports(description))
            plan = base[0].plan if base else plan
            value = _marshal(callee, description, [blob.number for blob in plan.later_modules])
            blobs = *callee.blobs, *description.blobs, *plan.later_modules
            head = Head(value, blobs, plan, list(description.versions.values()))
            return self._as_blob(head, inline_bytes), description

    def _as_blob(self, head: Head, inline_bytes: int) -> Head:
        if isinstance(head.value, int) or len(head.value) <= inline_bytes:
            return head
        blob = self._packer.blobs.put([head.value])
        return Head(blob.number, (*head.blobs, blob), head.plan, head.versions)

    def callee(self, function: Any) -> Callee:
        with self._lock:
            return self._callee(*take_apart(function, (), {}))

    def set_initializer(self, function: Any, args: tuple[Any, ...]) -> None:
        callee = self._callee(*take_apart(function, args, {}))
        description = self._tracker.describe(Needs(callee.uses), is_initializer=True)
        value = _marshal(callee, description, [])
        self._plans.set_initializer(value, (*callee.blobs, *description.blobs), _imports(description))


class Series:
    """Many calls of one function, which all see the script as it stood when this was made."""

    def __init__(self, heads: Heads, packer: Packer, function: object) -> None:
        self._heads, self._pack = heads, packer.arguments
        self._function, self._callee = function, heads.callee(function)  # A local function's state goes with it.
        self._first = self._latest = heads.make(self._callee, {}, ALWAYS_INLINE_BYTES)
        self.head = self._first[0]  # serves the last call that was packed, and all before it in its `round`
        self.round = 0
        self._uses: Uses = {}

    def pack(self, values: tuple[Any, ...]) -> tuple[Parcel, Sequence[Blob]]:
        """The last value is the dictionary of keyword arguments, or None."""
        uses, known = self._uses, len(self._uses)
        try:
            packed = self._pack(values, uses, self._latest[1].versions)
            if len(uses) > known:
                base = self._latest
                if known > MOST_USES:  # Or else arguments that each have a class of their own would add up.
                    base, uses = self._first, {}
                    packed = self._pack(values, uses, base[1].versions)
                self._latest = self._heads.make(self._callee, uses, ALWAYS_INLINE_BYTES, base)
                self.round += uses is not self._uses
                self.head, self._uses = self._latest[0], uses
        except Exception:
            while len(self._uses) > known:
                self._uses.popitem()
            raise
        return packed


def _marshal(callee: Callee, description: Description, modules: list[int]) -> bytes:
    fields: Any = callee.target, callee.bound, tuple(description.state), _submodules(description), modules, log_levels()
    return marshal.dumps(fields, 2)


def _imports(description: Description) -> set[str]:
    return {name for needs in description.needs for code in needs.code for name in code.imports}


def _submodules(description: Description) -> list[str]:
    """After `import a.b`, code that says `a.b` names only `a`."""
    packages = {name for needs in description.needs for name in needs.modules}
    words = {word for needs in description.needs for code in needs.code for word in code.words} if packages else set()

    def below(package: str) -> Iterator[str]:
        for word in words.intersection(getattr(sys.modules.get(package), "__dict__", ())):
            if (name := f"{package}.{word}") in sys.modules:
                yield name
                yield from below(name)

    return sorted(name for package in packages for name in below(package))
