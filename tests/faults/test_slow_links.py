"""A slow link is not a dead node. JOBMESH_CHAOS=full adds twenty real agents behind one line."""

import os
from itertools import pairwise, repeat
from pathlib import Path

import pytest
from twisted.internet.task import Clock
from twisted.internet.testing import StringTransport

from jobmesh.protocols.messages.agent_messages import Beat, BlobData, Echo, Facts, Output
from jobmesh.protocols.net import link
from tests.support.processes import lines, start_jobmesh
from tests.support.slow_link import PACKET_BYTES, Line, SlowLink

KBIT, MBIT = 1e3, 1e6
CHUNK = bytes(2**18)


class End(StringTransport):
    """One side of a link, whose bytes cross a line on the test's clock."""

    def __init__(self, clock, line, role):
        super().__init__()
        self.clock, self.line, self.role = clock, line, role
        self.bulk_bytes, self.round_trips = 0, []
        greeting = Facts("a", "boot", 1) if role == "agent" else ""
        self.link = link.Link(clock, role, greeting, lambda *_: self, dialling=role == "agent")

    def write(self, data):
        size = max(PACKET_BYTES, len(data) // 4)
        for packet in (data[at : at + size] for at in range(0, len(data), size)):
            now = self.clock.seconds()
            self.clock.callLater(self.line.arrival(len(packet), now) - now, self.other.link.dataReceived, packet)

    def flood(self):
        bulk = Output(1, 1, 1, 1, 0, CHUNK) if self.role == "agent" else BlobData(1, 1, 0, CHUNK, False)
        self.link.send_lazily(repeat(bulk))

    def heartbeat(self):
        return Beat(self.clock.seconds(), 0.0, 0.0) if self.role == "agent" else None

    def received(self, messages):
        for message in messages:
            if type(message) is Beat:
                self.link.send_ahead(Echo(message.stamp, 7.0))
            elif type(message) is Echo:
                self.round_trips.append(self.clock.seconds() - message.stamp)
            else:
                self.bulk_bytes += len(message.data)


def run_for(clock, seconds):
    end = clock.seconds() + seconds
    while clock.seconds() < end:
        clock.advance(clock.calls[0].getTime() - clock.seconds())


def connect(clock, count, bits_per_second, round_trip):
    """The agents' ends."""
    up, down = Line(bits_per_second, round_trip / 2), Line(bits_per_second, round_trip / 2)
    agents = [End(clock, up, "agent") for _ in range(count)]
    for agent in agents:
        agent.other = End(clock, down, "controller")
        agent.other.other = agent
        for end in (agent.other, agent):
            end.link.makeConnection(end)
    run_for(clock, 2)
    return agents


@pytest.mark.parametrize("senders", ["agents", "controller", "both"])
@pytest.mark.parametrize(
    ("count", "bits_per_second", "round_trip", "seconds"),
    [(1, 128 * KBIT, 0.02, 200), (1, 128 * KBIT, 0.3, 200), (1, 20 * MBIT, 0.3, 20), (20, 8 * MBIT, 0.02, 15)],
)
def test_beats_pass_a_flood_that_still_fills_the_line(count, bits_per_second, round_trip, seconds, senders):
    clock = Clock()
    agents = connect(clock, count, bits_per_second, round_trip)
    controllers = [agent.other for agent in agents]
    flooding = {"agents": agents, "controller": controllers, "both": agents + controllers}[senders]
    for end in flooding:
        end.flood()
        run_for(clock, 0.1)
    run_for(clock, seconds)
    for agent in agents:
        assert agent.link.open and len(agent.round_trips) > seconds - 3 and max(agent.round_trips) < 3
    carried = sum(end.other.bulk_bytes + len(CHUNK) / 2 for end in flooding)  # Half a chunk is on its way.
    assert carried > 0.8 * seconds * bits_per_second / 8


def test_room_that_was_right_earlier_is_not_used_all_at_once():
    clock = Clock()
    (agent,) = connect(clock, 1, 100 * MBIT, 0.1)
    agent.link.send([Output(1, 1, 1, 1, 0, CHUNK)] * 40)
    run_for(clock, 6)
    assert agent.other.bulk_bytes == 40 * len(CHUNK)
    agent.line = Line(128 * KBIT, 0.05)
    agent.flood()
    run_for(clock, 60)
    assert len(agent.round_trips) > 60 and max(agent.round_trips) < 3


def test_a_peer_of_the_first_version_is_sent_no_probe(monkeypatch):
    monkeypatch.setattr(link, "PROTOCOL_VERSION", 1)
    monkeypatch.setattr(link, "PROBE", None)
    clock = Clock()
    (agent,) = connect(clock, 1, 100 * MBIT, 0.01)
    agent.link.send([Output(1, 1, 1, 1, 0, CHUNK)] * 20)
    run_for(clock, 2)
    assert agent.other.bulk_bytes == 20 * len(CHUNK)


@pytest.mark.parametrize(
    ("count", "bits_per_second", "size"),
    [(1, 128 * KBIT, 140_000)] + [(20, 8 * MBIT, 1_000_000)] * (os.environ.get("JOBMESH_CHAOS") == "full"),
)
def test_large_output_neither_moves_its_task_nor_suspends_another(mesh, count, bits_per_second, size):
    agents = [mesh.agent(f"n{number}") for number in range(count)]
    # The watcher writes the time until the caller has had all the output.
    watch = "until test -e received; do date +%s >> times; sleep 0.1; done"
    flood = f"echo >> started; head -c {size} /dev/urandom"
    with SlowLink(bits_per_second, round_trip=0.3) as line:
        nodes = ",".join(f"agent://127.0.0.1:{line.to(agent.port)}" for agent in agents)
        run = start_jobmesh("run", "-S", nodes, ":::", watch, *[flood] * (2 * count - 1), text=False)
        assert len(run.stdout.read(size * (2 * count - 1))) == size * (2 * count - 1)
        Path("received").touch()
        assert run.communicate(timeout=60) == (b"", b"") and run.returncode == 0
        assert line.connections == count
    assert len(lines("started")) == 2 * count - 1
    assert max(later - earlier for earlier, later in pairwise(map(int, lines("times")))) <= 2
