"""The agent's core alone, for what takes hours or thousands of slots."""

import pytest

from jobmesh.agent.capacity import Capacity
from jobmesh.agent.core import AgentCore
from jobmesh.agent.dispatcher import MOST_OPENED
from jobmesh.protocols import messages as m
from jobmesh.protocols.tasks import Profile


class World:
    """The workshop, every runner and the controller."""

    def __init__(self, tasks, standing=False, **profile):
        self.started, self.stopped = [], []
        self.start, self.stop = self.started.extend, self.stopped.append
        self.core = AgentCore(Capacity(tasks, 0, {}, []), self, lambda: "token")
        self.session = self.core.engage(self, m.Engage("c", standing, "a", tasks, 0, "agent"), 0.0)
        rows = [(number, 1, b"", ()) for number in range(tasks)]
        for message in (m.Resume((), 0.0, 7.0), m.Prepare(1, 0, Profile(**profile)), m.Assign(1, 0, True, rows)):
            self.core.received(self.session, message, 0.0)
        self.core.flush(0.0)

    def prepare(self, attempt):
        return True

    def runner(self, lane):
        return self

    def take_back(self):
        return 0

    def ignore(self, *_):
        pass

    send = resumed = lease = pause = ignore


@pytest.mark.parametrize(
    ("standing", "closed", "requeue", "seconds"),
    [(False, False, True, 3600), (False, True, True, 7), (False, True, False, 3600), (True, True, True, 24 * 3600)],
)
def test_how_long_attempts_are_kept_for_a_controller_that_has_gone(standing, closed, requeue, seconds):
    world = World(1, standing, requeue=requeue)
    world.core.unlinked(world.session, closed, 0.0)
    world.core.flush(seconds - 1)
    assert not world.stopped and world.core.wake_at == seconds
    world.core.flush(seconds)
    assert world.stopped == [0]  # KILL, with no TERM first


def test_thousands_of_slots_are_filled_over_many_turns():
    world = World(4096)
    assert len(world.started) == MOST_OPENED
    while world.core.wake_at == 0.0:
        world.core.flush(0.0)
    assert len(world.started) == 4096
