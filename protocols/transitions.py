"""A state machine as one table. docs/architecture.md's diagrams are drawn from these tables."""

from collections.abc import Mapping
from enum import Enum
from typing import NoReturn, TypeVar


class State(Enum):
    """The base of each machine's states."""

    __hash__ = object.__hash__  # Enum's own is written in Python, and would slow every transition.


_State = TypeVar("_State", bound=State)
_Event = TypeVar("_Event", bound=str)


class IllegalTransition(AssertionError):
    """A broken invariant of ours, never a peer's fault."""


class Transitions(dict[tuple[_State, _Event], _State]):
    """`table[state, event]` is the next state. The first state of the table is the one in which things begin."""

    def __init__(self, rows: Mapping[_State, Mapping[_Event, _State]]) -> None:
        super().__init__({(state, event): after for state, row in rows.items() for event, after in row.items()})

    def __missing__(self, key: tuple[_State, _Event]) -> NoReturn:
        state, event = key
        raise IllegalTransition(f"{event!r} cannot happen in {state}")
