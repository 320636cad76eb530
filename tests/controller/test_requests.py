"""Requests and answers are what they are declared to be, and each kind of failure is told apart without its words."""

from typing import get_type_hints

import msgpack
import pytest
from twisted.logger import Logger

from jobmesh.controller.api import dispatch
from jobmesh.controller.client import embed
from jobmesh.protocols.errors import JobmeshError, NotFound, Unsupported
from jobmesh.protocols.messages import requests, views
from jobmesh.protocols.messages.tasks import JobSpec
from tests.support.daemons import detach
from tests.support.processes import jobmesh


def like(wire_name, answer_type=object):
    """A request as another version might declare it."""
    return type("Other", (requests.Request,), {"wire_name": wire_name, "answer_type": answer_type})


def test_each_request_has_a_handler_that_returns_its_answer():
    dispatch.load_all_handlers()
    returned = {kind: get_type_hints(handler)["return"] for kind, handler in dispatch.HANDLERS.items()}
    assert returned == {kind: kind.answer_type for kind in requests.BY_NAME.values()}


def test_errors_keep_their_class_across_a_link():
    job = int(detach("true", ":::", "x"))
    with embed.connect("home") as client:
        for request, kind, words in [
            (requests.ShowJob(job + 1), NotFound, "there is no job"),
            (requests.HoldJob(job + 1), NotFound, "there is no job"),
            (requests.ShowTask(job, 7), NotFound, "has no task 7"),
            (requests.DrainNodes(["absent"]), NotFound, "there is no node absent"),
            (requests.SignalTasks(job, "WINK"), JobmeshError, "there is no signal"),
            (like("levitate")(), Unsupported, "does not know how to 'levitate': install the same"),
            (like("hold")(job=job, gently=True), Unsupported, "does not know the field 'gently' of 'hold'"),
        ]:
            with pytest.raises(JobmeshError, match=words) as caught:
                client.ask(request)
            assert type(caught.value) is kind


def test_an_answer_may_have_more_keys_than_the_client_knows_but_no_fewer():
    with embed.connect("home", start=True) as client:
        assert client.ask(like("info", views.About)())["standing"]
        with pytest.raises(JobmeshError, match=r"answer is malformed: about\.pid is missing"):
            client.ask(like("about", views.ControllerInfo)())
        with pytest.raises(JobmeshError, match="answer is malformed: about is dict, where str is needed"):
            client.ask(like("about", str)())


def test_the_results_in_a_feed_have_the_fields_that_a_client_of_the_first_release_can_read(home):
    job = detach("true", ":::", "x")
    jobmesh("wait", job)
    with open(home / f"jobs/{job}.feed", "rb") as feed:
        ((_, results),) = [fields for code, fields in msgpack.Unpacker(feed) if code == 72]
    assert [len(result) for result in results] == [11]


def test_a_fault_in_a_handler_stops_the_controller(monkeypatch):
    def hold(job, held):
        raise AssertionError("half done")

    logged = []
    monkeypatch.setattr("jobmesh.controller.daemon._log", Logger(observer=logged.append))
    with embed.embed(embed.Settings(embed.parse_nodes("1/:"))) as client:
        monkeypatch.setattr(client.connection.controller.core, "hold", hold)
        job = client.open(JobSpec())
        for request in (requests.HoldJob(job.token), requests.ListNodes()):
            with pytest.raises(JobmeshError, match=r"the controller has failed.*half done"):
                client.ask(request)
    assert [event["log_failure"].type for event in logged if "log_failure" in event] == [AssertionError]
