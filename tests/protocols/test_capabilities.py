"""Peers of different versions. The later one is this source, with a field and a message more in each direction."""

import ast
import os
import shutil

import pytest
from twisted.internet.task import Clock
from twisted.internet.testing import StringTransport
from twisted.protocols import amp

from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.agent_messages import ProcessSnapshot
from jobmesh.protocols.messages.capabilities import FIRST_VERSION, Capabilities, own_field_counts
from jobmesh.protocols.messages.codec import BadMessage, classes, codes, pack, to_row, unpack
from jobmesh.protocols.messages.tasks import Command, JobSpec, Profile
from jobmesh.protocols.net.boxes import StreamReader
from jobmesh.protocols.net.link import Link
from tests.protocols.test_link import FACTS, Pair
from tests.support.processes import ROOT, jobmesh
from tests.support.programs import run_program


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
    counts = (*FIRST_VERSION, (codes[c.Answer], 3))
    _, rows = sent_to(counts, m.Prepare(1, 0, Profile()), c.Answer(1, {"a": [Profile()]}, "why", "not found"))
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
    facts = FACTS._replace(snapshot=ProcessSnapshot("place", 1, 2.0, (1,)))
    Link(Clock(), "agent", facts, None, dialling=True).makeConnection(transport := StringTransport())
    (hello,) = amp.parseString(transport.value())
    assert len(hello) <= 8 and len(unpack(hello[b"greeting"])) == 13
    assert unpack(hello[b"greeting"]) + unpack(hello[b"more"]) == facts


def test_a_payload_may_have_later_fields_only_if_they_ask_for_nothing():
    command = Command(b"true")
    assert Command.unpack(pack((*command, None))) == command
    with pytest.raises(BadMessage, match="only a later jobmesh knows"):
        Command.unpack(pack((*command, False)))


LATER_FIELDS = {
    "tasks": {"Profile": 'colour: str = ""', "Command": "scent: str | None = None"},
    "agent_messages": {"Facts": 'mood: str = "fine"', "Stored": "spare: int = 0", "Report": "load: float = 0.0"},
    "client_messages": {"Follow": "spare: int = 0", "Accepted": "spare: int = 0"},
}
LATER_MESSAGES = """
Ping = message(19)(NamedTuple("Ping", []))
Pong = message(39)(NamedTuple("Pong", []))
"""
LATER_LINK = """
import sys
from jobmesh.protocols.messages.agent_messages import Ping, Pong

take_greeting = Link._take_greeting

def take_greeting_and_tell(link, **introduction):
    take_greeting(link, **introduction)
    print("the peer has Ping and Pong:", link.peer.supports(Ping), link.peer.supports(Pong), file=sys.stderr)

Link._take_greeting = take_greeting_and_tell
"""
COLOURED_TASK = """
import sys
from jobmesh.controller.client import embed
from jobmesh.protocols.messages.client_messages import Ended, Notice
from jobmesh.protocols.messages.tasks import Command, JobSpec, Profile

with embed.embed(embed.Settings(embed.parse_nodes(sys.argv[1:]), open_ended=True)) as client:
    job = client.open(JobSpec())
    job.add(1, job.define(Profile(colour="red")), Command(b"true").pack())
    job.seal()
    for event in client.events():
        if type(event) is Ended:
            sys.exit(print("ran on", event.results[0].node))
        if type(event) is Notice and "colour" in event.text and len(sys.argv) == 2:
            sys.exit(print(event.text))
"""


@pytest.fixture(scope="module")
def later_source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("later")
    shutil.copytree(ROOT / "jobmesh", folder / "jobmesh", ignore=shutil.ignore_patterns("static"))
    for module, fields in LATER_FIELDS.items():
        path = folder / f"jobmesh/protocols/messages/{module}.py"
        tree = ast.parse(path.read_text() + (LATER_MESSAGES if module == "agent_messages" else ""))
        definitions = {getattr(node, "name", ""): node for node in tree.body}
        for name, field in fields.items():
            definitions[name].body += ast.parse(field).body
        path.write_text(ast.unparse(tree))
    with open(folder / "jobmesh/protocols/net/link.py", "a") as file:
        file.write(LATER_LINK)
    return folder


@pytest.fixture
def later(later_source, home):
    """The environment in which the later version runs."""
    return {**os.environ, "PYTHONPATH": str(later_source)}


def test_a_later_agent_serves_this_controller(mesh, later):
    agent = mesh.agent(env=later)
    assert jobmesh("run", "-S", agent.url, "echo", ":::", "a").stdout == "a\n"
    agent.logged("the peer has Ping and Pong: False False")


def test_a_later_controller_uses_this_agent_but_for_a_task_that_needs_the_later_field(mesh, later):
    ours, theirs = mesh.agent("ours"), mesh.agent("theirs", env=later)
    done = jobmesh("run", "-S", ours.url, "echo", ":::", "a", env=later)
    assert done.stdout == "a\n" and "the peer has Ping and Pong: False False" in done.stderr
    assert "upgrade jobmesh on ours" in run_program(COLOURED_TASK, ours.url, env=later).stdout
    done = run_program(COLOURED_TASK, ours.url, theirs.url, env=later)
    assert done.stdout == "ran on theirs\n" and "the peer has Ping and Pong: True True" in done.stderr


@pytest.mark.parametrize("later_side", ["client", "controller"])
def test_a_client_and_a_controller_of_different_versions_run_a_job(mesh, later, later_side):
    envs = {"client": None, "controller": None, later_side: later}
    mesh.controller("-S", mesh.agent().url, env=envs["controller"])
    assert jobmesh("run", "--controller", "home", "echo", ":::", "a", env=envs["client"]).stdout == "a\n"
