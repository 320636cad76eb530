"""A header is what the calls of one function share: the function, and the script as it stands."""

import logging
import marshal
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

from jobmesh.cluster.call import CallSpec
from jobmesh.cluster.modules.worker_config import WorkerConfig, WorkerConfigs
from jobmesh.cluster.script.functions import CACHED, CallParts, is_constant, is_stateless, take_apart
from jobmesh.cluster.script.packer import Arguments, Packer
from jobmesh.cluster.script.tracker import ScriptDescription, ScriptTracker
from jobmesh.cluster.script.variables import Dependencies, Uses, Version
from jobmesh.cluster.script.watch import ValueWatch
from jobmesh.frontend.futures.blobs import Blob
from jobmesh.protocols.calls import rebuild
from jobmesh.protocols.calls.script_state import SCOPE, Key, Pickled

REMEMBERED = 256
MOST_USES = 128
ALWAYS_INLINE_BYTES, FIRST_INLINE_BYTES = 200, 4096  # A larger header is a blob: once it is used again, or at once.


@dataclass(eq=False)
class CallHeader:
    value: bytes | int
    blobs: Sequence[Blob]
    config: WorkerConfig
    versions: Sequence[Version]  # Workers keep their copies of these for as long as they live.
    specs: dict[int, CallSpec] = field(default_factory=dict)  # by profile


@dataclass(eq=False)
class _Remembered:
    header: CallHeader
    compared: list[ValueWatch]
    uncompared: list[ValueWatch]
    function: object
    watch: ValueWatch | None = None  # made only when the header is wanted again


class PackedFunction(NamedTuple):
    """A function, and the arguments that all its calls begin with."""

    target: Key | list[Pickled]  # the variable that holds it, or a list of its pickle
    bound: tuple[Pickled, bool] | None  # the arguments, and whether calls may share one copy of them
    uses: Uses
    blobs: Sequence[Blob]


class Headers:
    """For any number of threads."""

    def __init__(self, packer: Packer, calls_per_worker: int | None) -> None:
        self._packer, self._level_mark = packer, -id(self)
        self._lock = threading.RLock()
        self._remembered: dict[int, dict[tuple[object, ...], _Remembered]] = {}  # by the function's id, then by uses
        self._tracker = ScriptTracker(packer, self._remembered.clear)
        self._configs = WorkerConfigs(packer.blobs, calls_per_worker, self._remembered.clear)
        self._pickler = packer.new_pickler()
        self._seen: weakref.WeakSet[FunctionType] = weakref.WeakSet()

    def close(self) -> None:
        """Lets go of the script's values and their blobs now, where cycles would keep them until a collection."""
        with self._lock:
            self._remembered.clear()
            self._tracker.close()
            self._configs.close()

    def take_apart(self, function: object, args: tuple[object, ...], kwargs: dict[str, object]) -> CallParts:
        """A lambda that is made anew for each call would need a header each, and so goes as an argument if it can."""
        function, args, kwargs = take_apart(function, args, kwargs)
        if type(function) is FunctionType and "<" in function.__qualname__ and function not in self._seen:
            self._seen.add(function)
            if is_stateless(function):
                return rebuild.call, (function, *args), kwargs
        return function, args, kwargs

    def current(self, function: object, uses: Uses) -> CallHeader:
        """For a call whose arguments have these `uses`."""
        key = tuple(uses)
        with self._lock:
            if _have_levels_changed(self._level_mark) or not self._configs.is_current():
                self._remembered.clear()
            elif header := self._recall(function, key):
                return header
            packed = self.pack_function(function)
            header, description = self.make(packed, uses, FIRST_INLINE_BYTES)
            self._remember(function, key, header, description)
            return header

    def _recall(self, function: object, key: tuple[object, ...]) -> CallHeader | None:
        known = self._remembered.get(id(function), {}).get(key)
        if known is None:
            return None
        if known.watch is not None:
            return known.header if known.watch.is_unchanged(self._pickler) else None
        watch = ValueWatch.of_all(known.compared, known.uncompared, self._pickler)
        if watch is None:
            return None
        known.watch, known.header = watch, self._as_blob(known.header, ALWAYS_INLINE_BYTES)
        return known.header

    def _remember(
        self, function: object, key: tuple[object, ...], header: CallHeader, description: ScriptDescription
    ) -> None:
        identity, remembered = id(function), self._remembered
        if len(remembered) >= REMEMBERED or len(remembered.get(identity, ())) >= REMEMBERED:
            remembered.clear()
        known = _Remembered(header, description.compared, description.uncompared, function)
        if type(function) is FunctionType or type(function) is CACHED:
            known.function = weakref.ref(function, lambda _: remembered.pop(identity, None))
        remembered.setdefault(identity, {})[key] = known

    def pack_function(self, function: object, args: tuple[object, ...] = ()) -> PackedFunction:
        function, args, kwargs = take_apart(function, args, {})
        uses: Uses = {}
        blobs: Sequence[Blob] = ()
        target: Key | list[Pickled]
        with self._lock:
            if type(function) in (FunctionType, CACHED) and self._pickler.goes_by_value(function):
                scope, name = self._tracker.name_of(function)
                uses[scope, SCOPE] = uses[scope, name] = None
                target = scope.number, name
            else:
                pickled, blobs = self._packer.arguments((function, None), uses)
                target = [pickled]
        bound = None
        if args or kwargs:
            pickled, more = self._packer.arguments((*args, kwargs or None), uses)
            bound = pickled, is_constant((args, *kwargs.values()))
            blobs = *blobs, *more
        return PackedFunction(target, bound, uses, blobs)

    def make(
        self,
        packed: PackedFunction,
        uses: Uses,
        inline_bytes: int,
        base: tuple[CallHeader, ScriptDescription] | None = None,
    ) -> tuple[CallHeader, ScriptDescription]:
        with self._lock:
            base_header, base_description = base or (None, None)
            description = self._tracker.describe(Dependencies({**packed.uses, **uses}), base_description)
            config = self._configs.review(_imports(description))
            if base_header is not None:
                config = base_header.config
            value = _marshal(packed, description, [blob.number for blob in config.later_modules])
            blobs = tuple(dict.fromkeys((*packed.blobs, *description.blobs, *config.later_modules)))
            header = CallHeader(value, blobs, config, list(description.versions.values()))
            return self._as_blob(header, inline_bytes), description

    def _as_blob(self, header: CallHeader, inline_bytes: int) -> CallHeader:
        if isinstance(header.value, int) or len(header.value) <= inline_bytes:
            return header
        blob = self._packer.blobs.put([header.value])
        return CallHeader(blob.number, (*header.blobs, blob), header.config, header.versions)

    def set_initializer(self, function: object, args: tuple[object, ...]) -> None:
        packed = self.pack_function(function, args)
        description = self._tracker.describe(Dependencies(packed.uses), is_initializer=True)
        value = _marshal(packed, description, [])
        self._configs.set_initializer(value, (*packed.blobs, *description.blobs), _imports(description))


class CallSeries:
    """Many calls of one function, which all see the script as it stood when this was made."""

    def __init__(self, headers: Headers, packer: Packer, function: object) -> None:
        self._headers, self._pack = headers, packer.arguments
        self._function = function  # kept alive, since a local function's state goes with it
        self._packed = headers.pack_function(function)
        # The header serves the last call that was packed, and all before it in its `generation`.
        self._first = self.header, self._description = headers.make(self._packed, {}, ALWAYS_INLINE_BYTES)
        self.generation = 0
        self._uses: Uses = {}

    def pack(self, values: Arguments) -> tuple[Pickled, Sequence[Blob]]:
        known = len(self._uses)
        try:
            packed = self._pack(values, self._uses, self._description.versions)
            if len(self._uses) == known:
                return packed
            if known <= MOST_USES:
                self._renew_header(self._uses, (self.header, self._description))
                return packed
            # Arguments that each have a class of their own would add up, so start again from the first header.
            uses: Uses = {}
            _, description = self._first
            packed = self._pack(values, uses, description.versions)
            self._renew_header(uses, self._first)
            self.generation += 1
            return packed
        except Exception:
            while len(self._uses) > known:
                self._uses.popitem()
            raise

    def _renew_header(self, uses: Uses, base: tuple[CallHeader, ScriptDescription]) -> None:
        self.header, self._description = self._headers.make(self._packed, uses, ALWAYS_INLINE_BYTES, base)
        self._uses = uses


def _marshal(packed: PackedFunction, description: ScriptDescription, modules: list[int]) -> bytes:
    state: tuple[Any, ...] = tuple(description.state)
    return marshal.dumps((packed.target, packed.bound, state, _submodules(description), modules, _log_levels()), 2)


def _have_levels_changed(mark: int) -> bool:
    """Since this was last asked. Setting any level empties the root logger's cache, and takes the mark from it.

    No public name tells of a change, and reading every logger's level would cost more than a call.
    """
    if mark in getattr(logging.root, "_cache", ()):
        return False
    logging.root.isEnabledFor(mark)
    return True


def _log_levels() -> tuple[tuple[str, int], ...]:
    loggers = list(logging.root.manager.loggerDict.items())
    named = [(name, logger.level) for name, logger in loggers if isinstance(logger, logging.Logger) and logger.level]
    return ("", logging.root.level), *named


def _imports(description: ScriptDescription) -> set[str]:
    return {name for needs in description.needs for code in needs.code for name in code.imports}


def _submodules(description: ScriptDescription) -> list[str]:
    """After `import a.b`, code that says `a.b` names only `a`."""
    packages = {name for needs in description.needs for name in needs.modules}
    words = {word for needs in description.needs for code in needs.code for word in code.words} if packages else set()

    def below(package: str) -> Iterator[str]:
        for word in words.intersection(getattr(sys.modules.get(package), "__dict__", ())):
            if (name := f"{package}.{word}") in sys.modules:
                yield name
                yield from below(name)

    return sorted(name for package in packages for name in below(package))
