"""What a pipeline has done, so that a rerun skips each step whose inputs are what they were.

Steps form a chain: one that runs again makes all later ones run again, since they may depend on files that
it wrote on other hosts.
"""

import hashlib
import os
import pickle
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

from jobmesh.protocols.errors import JobmeshError, error_context
from jobmesh.protocols.files.presence import Presence, PresenceWatch, take_alone
from jobmesh.protocols.files.text_files import MAX_FILE_BYTES
from jobmesh.recipes.resume import data_stamps
from jobmesh.recipes.resume.state_file import StateFile

_EXISTS = "exists"  # the stamp of a file that a step made

# What a step depends on besides its inputs. State files hold these tuples.
SettingKind = Literal["setting", "task setting"]
Key = (
    tuple[Literal["code"], str, str]  # the file, and the recipe's name in it
    | tuple[Literal["script"], str]  # the path
    | tuple[SettingKind, str | None, str | None]  # the section and the key, each None for all
    | tuple[Literal["data"], str, str]  # the host, which is empty for this machine, and the path
)
Change = tuple[str, str]  # the stamps before and after a step
_Changes = dict[str | Key, Change]  # by path or key
_Entry = tuple[int, tuple[object, ...], _Changes]  # in the file: a step's position, its record, and what it changed
_Name = TypeVar("_Name")


class StepRecord(NamedTuple):
    name: str
    inputs: dict[str, str]  # a digest of each
    files: dict[str, str]  # a stamp of each file that it names on this machine
    outputs: bytes  # empty until it has succeeded
    used: dict[Key, str]  # the stamps of its other dependencies
    altered: set[Key]  # the data among them that it has changed in place
    has_ended: bool  # False if its run may have been killed

    @property
    def files_read(self) -> list[str]:
        return [path for path, stamp in self.files.items() if stamp != _EXISTS]


class StepCall(NamedTuple):
    """A step as this run asks for it. The fields are those of `StepRecord`."""

    name: str
    inputs: dict[str, str]
    files: dict[str, str]  # as they are before it runs
    declared: set[str]  # the files that are declared as data, and so are never its products

    def unfinished(self, has_ended: bool) -> StepRecord:
        return StepRecord(self.name, self.inputs, {}, b"", {}, set(), has_ended)


class DependencyStamps(NamedTuple):
    """A step's dependencies at its end."""

    used: dict[Key, str]
    changed: dict[Key, Change]


def _pickle(value: object) -> bytes:
    try:
        return pickle.dumps(value, 5)
    except (pickle.PicklingError, AttributeError):
        import cloudpickle  # type: ignore[import-untyped]

        data: bytes = cloudpickle.dumps(value, 5)
        return data


def digest(value: object) -> str:
    """The same in every run for equal values, whatever the order of their sets and dictionaries."""
    parts: object
    if isinstance(value, str | bytes | int | float | None):
        parts = value
    elif isinstance(value, Mapping):
        parts = "mapping", sorted(digest(pair) for pair in value.items())
    elif isinstance(value, set | frozenset):
        parts = "set", sorted(map(digest, value))
    elif isinstance(value, list | tuple):
        parts = "list", [digest(item) for item in value]
    elif isinstance(value, type) or callable(value) or not getattr(value, "__dict__", None):
        parts = "pickle", hashlib.sha256(_pickle(value)).digest()
    else:
        reduced = value.__reduce_ex__(4)
        parts = (
            type(value).__qualname__,
            [digest([*part] if isinstance(part, Iterator) else part) for part in reduced[1:]],
        )
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def paths_in(value: object) -> Iterator[str]:
    """Each piece of text in it that could name a file."""
    if isinstance(value, str | os.PathLike):
        if 0 < len(path := os.fsdecode(value)) < 4096 and "\0" not in path:
            yield os.path.abspath(path)
    elif isinstance(value, Mapping | list | tuple | set | frozenset):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from paths_in(item)


class PipelineState:
    def __init__(self, folder: str, afresh: bool = False, read_only: bool = False) -> None:
        self._folder, self._read_only = os.path.realpath(folder), read_only
        self.path = os.path.join(self._folder, "statefile")
        self._lock = None if read_only else self._take_lock()
        self.done = 0  # steps that this run has passed
        self._file = StateFile[_Entry](self.path)
        self._steps: list[StepRecord] = []
        try:
            for entry in () if afresh else self._file.read():
                self._apply(*entry)
        except JobmeshError:
            self.close()
            raise

    def _take_lock(self) -> Presence:
        with error_context(f"cannot keep the pipeline's state in {self._folder}", OSError):
            os.makedirs(self._folder, exist_ok=True)
            lock = take_alone(os.fsencode(f"{self.path}.lock-"), PresenceWatch())
        if lock is None:
            raise JobmeshError(f"cannot lock {self.path}: this pipeline is running already")
        return lock

    def close(self) -> None:
        if self._lock is not None:
            self._lock.remove()
            self._lock = None

    def _apply(self, position: int, row: tuple[object, ...], changed: _Changes) -> None:
        del self._steps[position:]
        self.accept(changed.items())
        if len(row) < len(StepRecord._fields):  # Format 2 has only the first four.
            row = (*row, {}, set(), True)
        self._steps.append(StepRecord._make(row))

    def accept(self, changed: Iterable[tuple[str | Key, Change]]) -> None:
        """What a step has itself changed or deleted is no reason to run an earlier one again."""
        for name, change in changed:
            for step in self._steps:
                if isinstance(name, str):
                    _restamp(step.files, name, *change)
                else:
                    _restamp(step.used, name, *change)

    def _record(self, step: StepRecord, changed: _Changes, save: bool = True) -> None:
        entry = self.done, tuple(step), changed
        self._apply(*entry)
        if self._read_only or not save:
            return
        if self._file.can_append():
            self._file.append(entry)
        else:
            self._file.replace((position, tuple(step), {}) for position, step in enumerate(self._steps))

    def stamp(self, path: str) -> str:
        """Small files count by their contents; large ones, and those in a directory, by size and time."""
        return data_stamps.stamp(path, MAX_FILE_BYTES, digest, _EXISTS, left_out=self._folder)

    def why_run(self, call: StepCall) -> str | None:
        """None if the next step is done already, and empty if it has never been."""
        if self.done >= len(self._steps) or not self._steps[self.done].outputs:
            return ""
        step, inputs = self.next_step, call.inputs
        if step.name != call.name:
            return f"the last run had {step.name} here"
        if changed := [key for key in {**step.inputs, **inputs} if step.inputs.get(key) != inputs.get(key)]:
            return f"its input {changed[0]} has changed"
        for path, stamp in step.files.items():
            if not os.path.exists(path):
                return f"{path} is gone"
            if stamp != _EXISTS and stamp != (call.files.get(path) or self.stamp(path)):
                return f"{path} has changed"
        return None

    def skip(self) -> dict[str, Any]:
        """Returns the next step's saved outputs."""
        step = self.next_step
        try:
            outputs: dict[str, Any] = pickle.loads(step.outputs)
        except Exception as error:
            raise JobmeshError(f"cannot load the outputs of {step.name} ({error}): --restart runs it again") from None
        self.done += 1
        return outputs

    def was_begun(self, call: StepCall) -> bool:
        """Whether the last run stopped in the middle of this very step."""
        rest = [(step.name, step.inputs, step.outputs) for step in self._steps[self.done :]]
        return rest == [(call.name, call.inputs, b"")]

    @property
    def next_step(self) -> StepRecord:
        return self._steps[self.done]

    def working_data(self) -> dict[Key, str]:
        """What the steps so far have changed in place, with its stamps."""
        return {key: step.used[key] for step in self._steps[: self.done] for key in step.altered if key in step.used}

    def in_doubt(self) -> set[Key]:
        """The working data, if the last run was killed in a step that may have been changing it."""
        return set() if self._steps[-1].has_ended else {key for step in self._steps for key in step.altered}

    def begin(self, call: StepCall, resumable: bool) -> None:
        """From now on, what the next step and the later ones once wrote may be half overwritten."""
        nothing_to_forget = 0 < self.done == len(self._steps) and not self.working_data()
        self._record(call.unfinished(has_ended=False), {}, save=resumable or not nothing_to_forget)

    def fail(self, call: StepCall, stamps: DependencyStamps) -> None:
        self._record(call.unfinished(has_ended=True), dict(stamps.changed.items()))

    def finish(self, call: StepCall, outputs: object, stamps: DependencyStamps) -> StepRecord:
        files = {path: _EXISTS for path in paths_in(outputs) if os.path.exists(path)}
        changed: _Changes = dict(stamps.changed.items())
        for path, before in call.files.items():
            after = self.stamp(path)
            if after:
                files[path] = after if after == before or path in call.declared else _EXISTS
            if after != before:
                changed[path] = before, after
        try:
            pickled = _pickle(outputs)
        except Exception as error:
            raise JobmeshError(f"the outputs of {call.name} cannot be saved: {error}") from None
        altered = {key for key in stamps.used if key in stamps.changed}
        step = StepRecord(call.name, call.inputs, files, pickled, stamps.used, altered, has_ended=True)
        self._record(step, changed)
        self.done += 1
        return step


def _restamp(stamps: dict[_Name, str], name: _Name, before: str, after: str) -> None:
    if not after:
        stamps.pop(name, None)
    elif stamps.get(name) == before:
        stamps[name] = after
