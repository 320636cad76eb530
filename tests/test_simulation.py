"""The guarantees, under simulated faults. CONTRIBUTING.md says how to run more seeds."""

import pytest

from jobmesh.agent.core import AgentCore
from jobmesh.agent.reporter import Reporter
from jobmesh.controller.roster import Roster
from tests.simulation import standing
from tests.simulation.scenario import simulate


@pytest.mark.parametrize("first", range(0, 600, 200))
def test_the_guarantees_hold(first):
    for seed in range(first, first + 200):
        simulate(seed)


def count_the_lease_from_the_echo(original):
    return lambda core, session, echo, now: original(core, session, echo._replace(stamp=now + 1.5), now)


def take_a_closed_link_for_death(original):
    return lambda roster, node, reason, dead, now, blame=True: original(roster, node, reason, True, now, blame)


def drop_output_that_was_in_flight(original):
    def resume(reporter, attempt, offsets):
        for stream in (attempt.streams or {}).values():
            stream.spool.close()
        attempt.streams = None
        original(reporter, attempt, offsets)

    return resume


def send_before_the_commit(original):
    return lambda peer, message: peer.end.send([message])


def wake_replaced_attempts(original):
    def resume(core, session, message, now):
        replaced = [(*key, ()) for key in session.attempts if key not in {row[:2] for row in message.kept}]
        original(core, session, message._replace(kept=[*message.kept, *replaced]), now)

    return resume


@pytest.mark.parametrize(
    ("where", "name", "bug", "complaint"),
    [
        (AgentCore, "_echo", count_the_lease_from_the_echo, "two attempts of one task run at once"),
        (Roster, "unlinked", take_a_closed_link_for_death, "thrown away"),
        (Reporter, "resume", drop_output_that_was_in_flight, "the output of"),
        (standing.Peer, "send", send_before_the_commit, "ran twice"),
        (AgentCore, "_resume", wake_replaced_attempts, "a replaced attempt"),
    ],
    ids=lambda value: value.__name__ if callable(value) else "",
)
def test_a_planted_bug_is_caught(monkeypatch, where, name, bug, complaint):
    monkeypatch.setattr(where, name, bug(getattr(where, name)))
    for seed in range(600):
        try:
            simulate(seed)
        except AssertionError as error:
            if complaint in str(error):
                return
    pytest.fail("the simulation did not notice")
