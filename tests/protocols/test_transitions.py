import pytest

from jobmesh.protocols.transitions import IllegalTransition, State, Transitions


class Door(State):
    SHUT = "shut"
    OPEN = "open"


DOOR = Transitions({Door.SHUT: {"push": Door.OPEN}, Door.OPEN: {"push": Door.OPEN, "pull": Door.SHUT}})


def test_a_table_gives_the_next_state():
    assert DOOR[Door.SHUT, "push"] is Door.OPEN
    assert DOOR[Door.OPEN, "pull"] is Door.SHUT


def test_an_event_that_the_table_lacks_raises_and_is_named():
    with pytest.raises(IllegalTransition, match=r"'pull' cannot happen in Door\.SHUT"):
        DOOR[Door.SHUT, "pull"]
