"""Lets the framework tell the running step of a pipeline what its recipe uses."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from jobmesh.recipes.jobs import ComputeJob


class UsageRecorder:
    """This one records nothing. A step's `StepDependencies` overrides each method."""

    def note_setting(self, config: object, section: str | None, key: str | None) -> None: ...

    def note_data_map(self, places: Iterable[tuple[str, str]]) -> None: ...

    def note_jobs(self, jobs: Sequence[ComputeJob], scripts: Mapping[str, str | None]) -> None: ...


NOT_RECORDING = UsageRecorder()
_current: ContextVar[UsageRecorder] = ContextVar("recorder")
_running = [NOT_RECORDING]  # for the threads that a recipe starts, which inherit no context


def recorder() -> UsageRecorder:
    return _current.get(_running[-1])


@contextmanager
def recording(into: UsageRecorder) -> Iterator[None]:
    """`NOT_RECORDING` is for this thread alone: the recipe's others go on being recorded."""
    token = _current.set(into)
    if into is not NOT_RECORDING:
        _running.append(into)
    try:
        yield
    finally:
        _current.reset(token)
        if into is not NOT_RECORDING:
            _running.remove(into)
