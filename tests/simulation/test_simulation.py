"""The guarantees, under simulated faults. CONTRIBUTING.md says how to run more seeds."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from jobmesh.agent.core.core import AgentCore
from jobmesh.agent.core.reporter import Reporter
from jobmesh.controller.client.client import Client
from jobmesh.controller.core.node_registry import NodeRegistry
from jobmesh.controller.core.placement import Placer
from jobmesh.controller.core.scheduler import Scheduler
from jobmesh.controller.nodes.agent_links import AgentLink
from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.net.send_window import SendWindow
from tests.simulation.scenario import simulate

SEEDS = 400


@pytest.mark.parametrize("first", range(0, SEEDS, 100))
def test_the_guarantees_hold(first):
    for seed in range(first, first + 100):
        simulate(seed)


def test_a_seed_replays_alike_in_another_process():
    script = "from tests.simulation.scenario import simulate; print([simulate(seed) for seed in range(12)])"
    env = {**os.environ, "PYTHONHASHSEED": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    replayed = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, check=True)
    assert replayed.stdout == f"{[simulate(seed) for seed in range(12)]}\n"


def hold_the_lease_past_the_patience(original):
    return lambda core, session, echo, now: original(core, session, echo._replace(patience=echo.patience + 2), now)


def take_a_closed_link_for_death(original):
    return lambda registry, node, reason, dead, **rest: original(registry, node, reason, True, **rest)


def drop_output_that_was_in_flight(original):
    def resume(reporter, attempt, offsets):
        for stream in attempt.streams.values():
            stream.spool.close()
        attempt.streams = {}
        original(reporter, attempt, offsets)

    return resume


def send_before_the_commit(original):
    def take(peer):
        link, messages = original(peer)
        link.send(messages)
        return link, []

    return take


def wake_replaced_attempts(original):
    def resume(core, session, message, now):
        replaced = [(*key, ()) for key in session.attempts if key not in {row[:2] for row in message.kept}]
        original(core, session, message._replace(kept=[*message.kept, *replaced]), now)

    return resume


def send_no_stop_to_a_node_that_rejoins(original):
    def reconcile(registry, node, holding, now):
        original(registry, node, holding, now)
        node.peer._messages = [message for message in node.peer._messages if type(message) is not m.Stop]

    return reconcile


def give_up_a_no_requeue_task_on_a_silent_node(original):
    def displace(scheduler, task):
        if task.family.movable:
            original(scheduler, task)
        else:
            scheduler.lose(task, "its node is silent", blame=False)

    return displace


def grant_a_counter_once_too_often(original):
    return lambda *arguments: original(*arguments) + 1


def keep_no_counter_for_an_urgent_task(original):
    return lambda *_: False


def keep_no_window(original):
    def open_wide(window):
        original(window)
        window.room = 2**40

    return open_wide


def resend_no_steps(original):
    return lambda client: [message for message in original(client) if type(message) is not c.Submit]


@pytest.mark.parametrize(
    ("where", "name", "bug", "complaint"),
    [
        (AgentCore, "_echo", hold_the_lease_past_the_patience, "two attempts of one task run at once"),
        (NodeRegistry, "unlinked", take_a_closed_link_for_death, "thrown away"),
        (Reporter, "resume", drop_output_that_was_in_flight, "is not what it wrote"),
        (AgentLink, "take", send_before_the_commit, "sent before it was stored"),
        (AgentCore, "_resume", wake_replaced_attempts, "a replaced attempt"),
        (NodeRegistry, "_reconcile", send_no_stop_to_a_node_that_rejoins, "was cancelled, and has not stopped"),
        (Scheduler, "displace", give_up_a_no_requeue_task_on_a_silent_node, "given up without cause"),
        (Placer, "_counter_room", grant_a_counter_once_too_often, "is granted too often"),
        (Placer, "_has_claim", keep_no_counter_for_an_urgent_task, "priority"),
        (SendWindow, "__init__", keep_no_window, "suspended without cause"),
        (Client, "outstanding", resend_no_steps, "refused"),
    ],
    ids=lambda value: value.__name__ if callable(value) else "",
)
def test_a_planted_bug_is_caught(monkeypatch, where, name, bug, complaint):
    monkeypatch.setattr(where, name, bug(getattr(where, name)))
    for seed in range(SEEDS):
        try:
            simulate(seed)
        except AssertionError as error:
            if complaint in str(error):
                return
    pytest.fail("the simulation did not notice")
