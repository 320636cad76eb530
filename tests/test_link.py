"""Both ends of a link, joined in memory on a clock of the test's."""

import os
import random

import pytest
from twisted.internet.error import ConnectionDone
from twisted.internet.task import Clock
from twisted.internet.testing import StringTransport
from twisted.protocols import amp
from twisted.python.failure import Failure

from jobmesh.protocols.codec import Decoder, Encoder
from jobmesh.protocols.link import WINDOW_BYTES, Batch, Link
from jobmesh.protocols.messages import Beat, Output, Report
from jobmesh.protocols.spool import MEMORY_BYTES, Spool


class Side:
    def __init__(self, clock, dialling):
        self.messages, self.beat = [], None
        self.link = Link(clock, "agent", None, lambda *_: self, dialling=dialling)
        self.transport = StringTransport()
        self.link.makeConnection(self.transport)

    def received(self, messages):
        self.messages += messages

    def pulse(self):
        return self.beat

    def lost(self, link):
        pass


class Pair:
    def __init__(self):
        self.clock = Clock()
        self.near, self.far = Side(self.clock, dialling=True), Side(self.clock, dialling=False)
        self.pump()

    def pump(self, most=lambda: 2**16):
        while self.near.transport.value() or self.far.transport.value():
            for source, target in ((self.near, self.far), (self.far, self.near)):
                data = memoryview(source.transport.value())
                source.transport.clear()
                while data:
                    size = most()
                    target.link.dataReceived(bytes(data[:size]))
                    data = data[size:]


def output(size):
    return Output(1, 1, 1, 1, 0, os.urandom(size))


def test_messages_of_any_size_cross_however_the_bytes_are_cut():
    pair, chance = Pair(), random.Random(1)
    messages = [output(size) for size in (0, 1, *range(65515, 65540), 5_000_000)]
    for message in messages:
        pair.near.link.send([message])
    pair.pump(lambda: chance.choice([1, 2, 3, 1000, 70000]))
    assert pair.far.messages == messages


def test_the_quick_way_to_send_a_batch_is_plain_amp():
    pair = Pair()
    pair.near.link.send([message := output(10)])
    quick = pair.near.transport.value()
    pair.near.transport.clear()
    pair.near.link.callRemote(Batch, data=Encoder().encode(message))
    assert quick == pair.near.transport.value()


def test_a_paused_reader_holds_the_sender_up_but_not_its_heartbeat():
    pair, drawn = Pair(), []
    pair.far.link.pause(True)
    pair.near.link.send_lazily(drawn.append(n) or output(100_000) for n in range(200))
    pair.near.beat = Beat(1.0, 0.0, 0.0)
    for _ in range(20):
        pair.clock.advance(1)
        pair.pump()
    assert len(drawn) <= WINDOW_BYTES // 100_000 + 2 and pair.far.messages.count(pair.near.beat) == 20
    pair.far.link.pause(False)
    pair.pump()
    assert len(pair.far.messages) == 220 and pair.near.link.open


def test_silence_ends_the_link_but_a_stall_of_our_own_does_not():
    pair = Pair()
    pair.clock.advance(3600)
    assert pair.near.link.open
    pair.clock.pump([1] * 5)
    assert pair.near.transport.disconnected and "no answer" in pair.near.link.reason


def test_a_peer_that_never_says_hello_is_dropped():
    clock = Clock()
    side = Side(clock, dialling=False)
    clock.pump([1] * 11)
    assert side.transport.disconnected
    side.link.connectionLost(Failure(ConnectionDone()))
    assert not clock.getDelayedCalls()


@pytest.mark.parametrize(
    ("box", "reason"),
    [
        ({b"key %d" % number: b"x" for number in range(50)}, "oversized"),
        ({b"_command": b"Batch", b"data": b"\x90"}, "before Hello"),
    ],
)
def test_what_no_daemon_would_send(box, reason):
    side = Side(Clock(), dialling=False)
    side.link.dataReceived(amp.AmpBox(box).serialize())
    assert side.transport.disconnected and reason in side.link.reason


def test_the_decoder_answers_any_damage_with_one_kind_of_error():
    chance, refused = random.Random(2), 0
    sound = b"".join(map(Encoder().encode, [output(20), Report(1, [(1, 2, 3)], [], None), Beat(1.0, 2.0, 3.0)]))
    for _ in range(5000):
        damaged = bytearray(sound)
        for _ in range(chance.randint(1, 4)):
            damaged[chance.randrange(len(damaged))] = chance.randrange(256)
        try:
            Decoder().decode(bytes(damaged))
        except ValueError as error:
            refused += str(error).startswith("malformed message")
    assert refused > 1000


def test_a_spool_holds_what_a_list_of_bytes_would():
    chance, spool, whole = random.Random(3), Spool(), b""
    for _ in range(200):
        data = os.urandom(chance.choice([0, 10, MEMORY_BYTES // 5]))
        spool.append(data)
        whole += data
        if chance.random() < 0.2:
            spool.discard(chance.choice([spool.end, chance.randint(spool.start, spool.end)]))
        assert b"".join(spool.chunks()) == whole[spool.start :]
    spool.close()
