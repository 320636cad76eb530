"""How the client takes a job's feed, with no controller."""

from types import SimpleNamespace

from jobmesh.controller.client.client import Client
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.codec import pack, to_row
from jobmesh.protocols.messages.tasks import JobSpec


def test_pieces_that_overlap_give_each_event_once():
    """A job that is followed twice is sent twice, and the two may be cut at different places."""
    client = Client(lambda call: call())
    client.connection = SimpleNamespace(send=lambda messages: None)
    job = client.open(JobSpec())
    events = [c.Restarted(1, task, "why") for task in range(3)]
    feed = b"".join(pack(to_row(event)) for event in events)
    pieces = [c.Feed(1, start, feed[start:end]) for start, end in [(0, 5), (8, 12), (0, 3), (3, None)]]
    client.received([c.Accepted(job.token, 1, 1), *pieces])
    assert client.next_events(timeout=0) == events
