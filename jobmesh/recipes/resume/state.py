"""What a pipeline has done, so that a rerun skips each step whose inputs are what they were.

Steps form a chain: one that runs again makes all later ones run again, since they may depend on files that
it wrote on other hosts.
"""

import hashlib
import os
import pickle
import stat
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.files.presence import Presence, Watch, take_alone
from jobmesh.protocols.files.text_files import MAX_FILE_BYTES
from jobmesh.recipes.resume.data_stamps import listing
from jobmesh.recipes.resume.state_file import StateFile

_EXISTS = "exists"  # the stamp of a file that a step made

Key = tuple[Any, ...]  # of something in a step's `Footprint`
Changed = dict[Any, tuple[str, str]]  # the stamps before and after a step, by path or key


class Step(NamedTuple):
    name: str
    inputs: dict[str, str]  # a digest of each
    files: dict[str, str]  # a stamp of each file that it names on this machine
    outputs: bytes  # empty until it has succeeded
    used: dict[Key, str]  # the stamps of its footprint
    altered: set[Key]  # the data among them that it has changed in place
    has_ended: bool  # False if its run may have been killed

    @property
    def files_read(self) -> list[str]:
        return [path for path, stamp in self.files.items() if stamp != _EXISTS]


class Usage(NamedTuple):
    """What a step's `Footprint` says at its end."""

    used: dict[Key, str]
    altered: set[Key]
    changed: Changed


def _unfinished(name: str, inputs: dict[str, str], has_ended: bool) -> Step:
    return Step(name, inputs, {}, b"", {}, set(), has_ended)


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


class State:
    def __init__(self, folder: str, afresh: bool = False, read_only: bool = False) -> None:
        self._folder, self._read_only = os.path.realpath(folder), read_only
        self.path = os.path.join(self._folder, "statefile")
        self._lock = None if read_only else self._take_lock()
        self.done = 0  # steps that this run has passed
        self._file, self._steps = StateFile(self.path), list[Step]()
        try:
            for entry in () if afresh else self._file.read():
                self._apply(*entry)
        except JobmeshError:
            self.close()
            raise

    def _take_lock(self) -> Presence:
        try:
            os.makedirs(self._folder, exist_ok=True)
            lock = take_alone(os.fsencode(f"{self.path}.lock-"), Watch())
        except OSError as error:
            raise JobmeshError(f"cannot keep the pipeline's state in {self._folder}: {error.strerror}") from None
        if lock is None:
            raise JobmeshError(f"cannot lock {self.path}: this pipeline is running already")
        return lock

    def close(self) -> None:
        if self._lock is not None:
            self._lock.remove()
            self._lock = None

    def _apply(self, place: int, row: tuple[Any, ...], changed: Changed) -> None:
        del self._steps[place:]
        self.accept(changed)
        self._steps.append(Step._make(row if len(row) == len(Step._fields) else (*row, {}, set(), True)))

    def accept(self, changed: Changed) -> None:
        """What a step has itself changed or deleted is no reason to run an earlier one again."""
        for path, (before, after) in changed.items():
            for earlier in [stamps for step in self._steps for stamps in (step.files, step.used) if path in stamps]:
                if not after:
                    del earlier[path]
                elif earlier[path] == before:
                    earlier[path] = after

    def _record(self, step: Step, changed: Changed, save: bool = True) -> None:
        entry = self.done, tuple(step), changed
        self._apply(*entry)
        if self._read_only or not save:
            return
        if self._file.can_append():
            self._file.append(entry)
        else:
            self._file.replace((place, tuple(step), {}) for place, step in enumerate(self._steps))

    def stamp(self, path: str) -> str:
        """Small files count by their contents; large ones, and those in a directory, by size and time."""
        try:
            status = os.stat(path)
            if stat.S_ISDIR(status.st_mode):
                return digest(sorted(listing(path, self._folder)))
            if not stat.S_ISREG(status.st_mode):
                return _EXISTS
            if status.st_size > MAX_FILE_BYTES:
                return f"{status.st_size} {status.st_mtime_ns}"
            with open(path, "rb") as file:
                return hashlib.sha256(file.read()).hexdigest()
        except OSError:
            return ""

    def why_run(self, name: str, inputs: dict[str, str], files: dict[str, str]) -> str | None:
        """None if the next step is done already, and empty if it has never been."""
        if self.done >= len(self._steps) or not self._steps[self.done].outputs:
            return ""
        step = self._steps[self.done]
        if step.name != name:
            return f"the last run had {step.name} here"
        if changed := [key for key in {**step.inputs, **inputs} if step.inputs.get(key) != inputs.get(key)]:
            return f"its input {changed[0]} has changed"
        for path, stamp in step.files.items():
            if not os.path.exists(path):
                return f"{path} is gone"
            if stamp != _EXISTS and stamp != (files.get(path) or self.stamp(path)):
                return f"{path} has changed"
        return None

    def skip(self) -> dict[str, Any]:
        """Returns the next step's saved outputs."""
        step = self._steps[self.done]
        try:
            outputs: dict[str, Any] = pickle.loads(step.outputs)
        except Exception as error:
            raise JobmeshError(f"cannot load the outputs of {step.name} ({error}): --restart runs it again") from None
        self.done += 1
        return outputs

    def was_begun(self, name: str, inputs: dict[str, str]) -> bool:
        """Whether the last run stopped in the middle of this very step."""
        return [(step.name, step.inputs, step.outputs) for step in self._steps[self.done :]] == [(name, inputs, b"")]

    @property
    def next_step(self) -> Step:
        return self._steps[self.done]

    def working_data(self) -> dict[Key, str]:
        """What the steps so far have changed in place, with its stamps."""
        return {key: step.used[key] for step in self._steps[: self.done] for key in step.altered if key in step.used}

    def in_doubt(self) -> set[Key]:
        """The working data, if the last run was killed in a step that may have been changing it."""
        return set() if self._steps[-1].has_ended else {key for step in self._steps for key in step.altered}

    def begin(self, name: str, inputs: dict[str, str], resumable: bool) -> None:
        """From now on, what the next step and the later ones once wrote may be half overwritten."""
        nothing_to_forget = 0 < self.done == len(self._steps) and not self.working_data()
        self._record(_unfinished(name, inputs, has_ended=False), {}, save=resumable or not nothing_to_forget)

    def fail(self, name: str, inputs: dict[str, str], changed: Changed) -> None:
        self._record(_unfinished(name, inputs, has_ended=True), changed)

    def finish(
        self,
        name: str,
        inputs: dict[str, str],
        before: dict[str, str],
        declared: Collection[str],
        outputs: Any,
        usage: Usage,
    ) -> Step:
        """`before` stamps the files that its inputs named as it began. Those `declared` as files are never products."""
        after = {path: self.stamp(path) for path in before}
        files = {path: _EXISTS for path in paths_in(outputs) if os.path.exists(path)}
        for path, stamp in after.items():
            if stamp:
                files[path] = stamp if stamp == before[path] or path in declared else _EXISTS
        try:
            step = Step(name, inputs, files, _pickle(outputs), usage.used, usage.altered, has_ended=True)
        except Exception as error:
            raise JobmeshError(f"the outputs of {name} cannot be saved: {error}") from None
        changed = {path: (before[path], stamp) for path, stamp in after.items() if stamp != before[path]}
        self._record(step, usage.changed | changed)
        self.done += 1
        return step
