"""Peers of different versions. The later one is this source, with a field and a message more in each direction."""

import pytest
from twisted.internet.task import Clock
from twisted.internet.testing import StringTransport
from twisted.protocols import amp

from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.capabilities import FIRST_VERSION, Capabilities, own_field_counts
from jobmesh.protocols.messages.census import Census
from jobmesh.protocols.messages.codec import Misfit, classes, codes, pack, to_row, unpack
from jobmesh.protocols.messages.tasks import Command, JobSpec, Profile
from jobmesh.protocols.net.boxes import StreamReader
from jobmesh.protocols.net.link import Link
from tests.protocols.test_link import FACTS, Pair


def sent_to(field_counts, *messages):
    """The link, and the rows that it has written for a peer that knows so much."""
    pair = Pair()
    link = pair.far.link
    link.peer = Capabilities(field_counts)
    link.send(list(messages))
    stream = b"".join(box[b"data"] for box in amp.parseString(pair.far.transport.value()))
    return link, StreamReader().feed(stream)


def test_equal_peers_look_into_no_message(monkeypatch):
    monkeypatch.delattr(Capabilities, "trim")
    pair = Pair()
    pair.far.link.send([prepare := m.Prepare(1, 0, Profile(niceness=3))])
    pair.pump()
    assert pair.near.messages == [prepare] and type(pair.near.messages[0].profile) is Profile


def test_fields_that_the_peer_lacks_are_left_off_at_their_defaults_and_if_they_are_hints():
    _, rows = sent_to(FIRST_VERSION, m.Prepare(1, 0, Profile()), c.Answer(1, {"a": [Profile()]}, "why", "not found"))
    assert rows == [(4, (1, 0, Profile()[:29])), (62, (1, {"a": (Profile()[:29],)}, "why"))]


@pytest.mark.parametrize(
    ("field_counts", "message", "lacked"),
    [
        (FIRST_VERSION, m.Prepare(1, 0, Profile(niceness=3)), "the field Profile.niceness"),
        (FIRST_VERSION, m.TimeLimit([], 1.0), "the message TimeLimit"),
        (FIRST_VERSION, c.Submit("t", 0, to_row(c.Open(JobSpec()))), "the message Open"),
        ([(codes[m.Stored], 0)], m.Stored(1), "the field Stored.report"),
    ],
)
def test_what_would_lose_its_meaning_is_not_sent_and_ends_the_link(field_counts, message, lacked):
    link, rows = sent_to(field_counts, message)
    assert not rows and not link.open and f"it does not know {lacked}" in link.reason


def test_a_sender_can_ask_what_its_peer_supports():
    first, latest = Capabilities(FIRST_VERSION), Capabilities(own_field_counts())
    assert first.supports(m.Stop) and first.supports(Profile, "bypass") and latest.supports(Profile, "niceness")
    assert not first.supports(m.TimeLimit) and not first.supports(Profile, "free_memory")


def test_each_record_inside_a_message_has_a_code_so_that_it_can_grow():
    def records_in(annotation):
        if hasattr(annotation, "_fields"):
            yield annotation
        for inner in getattr(annotation, "__annotations__", {}).values() or getattr(annotation, "__args__", ()):
            yield from records_in(inner)

    inside = {record for code, cls in classes.items() if code < 70 for record in records_in(cls)}
    assert Profile in inside and inside <= codes.keys()


def test_the_first_version_gets_a_greeting_and_a_hello_no_longer_than_it_takes():
    facts = FACTS._replace(census=Census("place", 1, 2.0, (1,)))
    Link(Clock(), "agent", facts, None, dialling=True).makeConnection(transport := StringTransport())
    (hello,) = amp.parseString(transport.value())
    assert len(hello) <= 8 and len(unpack(hello[b"greeting"])) == 13
    assert unpack(hello[b"greeting"]) + unpack(hello[b"more"]) == facts


def test_a_payload_may_have_later_fields_only_if_they_ask_for_nothing():
    command = Command(b"true")
    assert Command.unpack(pack((*command, None))) == command
    with pytest.raises(Misfit, match="only a later jobmesh knows"):
        Command.unpack(pack((*command, False)))
