"""Runs the calls that version 0.1.0 has queued in a journal, as it would have.

Such a header is (a pickle of the function and its companions, whether to keep it loaded, log levels).
"""

import marshal
import types
from collections.abc import Callable
from typing import Any

from jobmesh.agent.worker import logs
from jobmesh.agent.worker.unpacking import Unpacker
from jobmesh.protocols.calls import main_globals, rebuild
from jobmesh.protocols.calls.pickler import OutOfRoom, Pickler
from jobmesh.protocols.calls.script_state import Pickled
from jobmesh.protocols.calls.sources import Sources


def describe_modules(config: dict[str, Any]) -> tuple[Sources, list[str], list[str]]:
    sources = {path: text for files in config["modules"].values() for path, text in files.items()}
    return sources, config["path"], config["own_path"]


class Format1Loader:
    def __init__(self, unpacker: Unpacker) -> None:
        self._unpacker = unpacker
        self._header: bytes | int | None = None
        self._pickled: Pickled = b""
        self._kept: list[Any] | None = None

    def function(self, header: bytes | int) -> Callable[..., Any]:
        if header != self._header:
            self._header = None
            self._pickled, keep, levels = marshal.loads(self._unpacker.read(header))
            self._kept = self._unpacker.load(self._pickled) if keep else None
            logs.adopt_levels(levels)
            self._header = header
        function: Callable[..., Any]
        function, *main_globals.companions = self._kept or self._unpacker.load(self._pickled)
        return function

    def initialize(self, config: dict[str, Any]) -> None:
        """What it changes is protected from the values that later functions bring."""
        logs.adopt_levels(config["levels"])
        initializer, *arguments = self._unpacker.load(config["initializer"])
        present = main_globals.namespace()
        before = {name: (value, _contents(value)) for name, value in present.items()}
        classes = {cls: _contents(cls) for cls in rebuild.class_numbers}
        initializer(*arguments)
        for name, value in present.items():
            if name not in before or value is not before[name][0] or _has_changed(*before[name]):
                main_globals.initialized_names.add(name)
        main_globals.initialized_classes.update(cls for cls in classes if _has_changed(cls, classes[cls]))


class _ContentsPickler(Pickler):
    def reducer_override(self, value: object) -> object:
        if isinstance(value, types.FunctionType) and value.__globals__ is main_globals.namespace():
            return int, (id(value),)  # Its globals are looked at one by one.
        return super().reducer_override(value)


def _has_changed(value: object, contents: bytes) -> bool:
    return not contents or _contents(value, len(contents)) != contents


def _contents(value: object, room: int = 2**62) -> bytes:
    """Empty if it has outgrown the room, as by a loaded model, or cannot be pickled."""
    try:
        return b"".join(_ContentsPickler().contents(value, room))
    except (Exception, OutOfRoom):
        return b""
