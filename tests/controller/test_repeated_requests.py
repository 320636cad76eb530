"""Requests to a standing controller that repeat or undo earlier ones."""

from types import SimpleNamespace

import pytest

from jobmesh.controller.client import embed
from jobmesh.controller.daemon import Controller
from jobmesh.controller.settings import Settings
from jobmesh.controller.storage.store import TransientStore
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.tasks import Command, JobSpec, Profile
from tests.controller.test_standing import states
from tests.simulation.world import Process, World
from tests.support.daemons import ask, detach
from tests.support.processes import free_port, jobmesh, wait_until


def test_a_node_that_was_never_reached_can_be_removed_and_added_again(mesh):
    url = f"agent://127.0.0.1:{(port := free_port())}"
    jobmesh("up", "-S", url)
    jobmesh("nodes", "remove", url)
    mesh.agent("a", port=port)
    jobmesh("nodes", "add", url)
    wait_until(lambda: [node["state"] for node in ask("nodes")] == ["up"])


def test_a_job_that_finished_while_it_was_held_runs_when_it_is_retried(tmp_path):
    job = detach("until test -e go; do sleep 0.05; done; test -e", ":::", "mended")
    wait_until(lambda: states(job) == ["running"])
    with embed.connect("home") as client:
        client.ask(requests.HoldJob(int(job)))
    (tmp_path / "go").touch()
    jobmesh("wait", job, status=1)
    (tmp_path / "mended").touch()
    jobmesh("retry", job)
    jobmesh("wait", job, timeout=20)


def test_many_retries_at_once_give_each_round_one_result():
    with embed.connect("home", start=True) as client:
        job = client.open(JobSpec(held=True))
        profile = job.define(Profile())
        job.add(0, profile, Command(b"true").pack())
        job.add(1, profile, Command(b"true").pack(), after=[0])
        job.cancel([0])
        for _ in range(20):
            client.ask_later(requests.RetryJob(job.token))
        client.ask(requests.RetryJob(job.token))
        job.seal()
        story = []
        for event in client.events():
            if isinstance(event, c.Finished):
                break
            if isinstance(event, c.Restarted):
                story.append("again")
            elif isinstance(event, c.Ended):
                story += [result.outcome for result in event.results if result.task == 1]
    assert len(story) > 1 and story == ["skipped", *["again", "skipped"] * (len(story) // 2)]


class SlowDisk(TransientStore):
    """Looks a token up only when it is told to."""

    def __init__(self):
        super().__init__()
        self.lookups = []

    def recall(self, query, then, failed):
        self.lookups.append(then)


def hold(job, held):
    return c.Ask(int(held), requests.HoldJob.wire_name, {"job": job, "held": held})


@pytest.fixture
def stalled():
    """A controller with a job, and a link on which a request to hold it waits behind a look-up."""
    controller = Controller(Process(World(0)), Settings(), SlowDisk())
    link = SimpleNamespace(send=lambda messages: None, certified_role=None)
    session = controller.clients.welcome(link, c.ClientGreeting("client", 1))
    job = controller.core.open_job(1, "known", JobSpec())
    session.received([hold("unknown", True), hold(job.id, True)])
    return SimpleNamespace(controller=controller, link=link, session=session, job=job)


@pytest.mark.parametrize("loss_was_noticed", [True, False])
def test_what_came_by_a_clients_older_link_does_not_undo_what_came_by_its_newer(stalled, loss_was_noticed):
    if loss_was_noticed:
        stalled.session.lost(stalled.link)
    newer = stalled.controller.clients.welcome(stalled.link, c.ClientGreeting("client", 2))
    newer.received([hold(1, True), hold(1, False)])
    stalled.controller.store.lookups.pop()(None)
    assert not stalled.job.held


@pytest.mark.parametrize("other", [None, c.ClientGreeting("client", 0), c.ClientGreeting("another", 2)])
def test_the_last_requests_of_a_client_that_has_hung_up_are_served(stalled, other):
    stalled.session.lost(stalled.link)
    stalled.controller.clients.welcome(stalled.link, other)
    stalled.controller.store.lookups.pop()(None)
    assert stalled.job.held
