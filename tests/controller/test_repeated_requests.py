"""Orders to a standing controller that repeat or undo earlier ones."""

from jobmesh.controller.client import embed
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.tasks import Command, JobSpec, Profile
from tests.controller.test_standing import states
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
