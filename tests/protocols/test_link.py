"""Both ends of a link, joined in memory on a clock of the test's."""

import itertools
import math
import os
import random
from unittest import mock

import pytest
from twisted.internet.error import ConnectionDone
from twisted.internet.task import Clock
from twisted.internet.testing import StringTransport
from twisted.protocols import amp
from twisted.python.failure import Failure

from jobmesh.agent.keeper.frames import FrameReader, frame
from jobmesh.protocols.files.spool import MEMORY_BYTES, Spool
from jobmesh.protocols.messages.agent_messages import Beat, Facts, Output, Report
from jobmesh.protocols.messages.capabilities import own_field_counts
from jobmesh.protocols.messages.codec import Decoder, pack, to_row
from jobmesh.protocols.net import boxes
from jobmesh.protocols.net.boxes import Batch, Credit, Heartbeat, with_length
from jobmesh.protocols.net.link import CREDIT_BYTES, Link
from tests.support.programs import run_program

FACTS = Facts("a", "boot", 1)
LATEST = {b"newest": b"2", b"knows": pack(own_field_counts())}


class Side:
    def __init__(self, clock, dialling, role="controller"):
        self.messages, self.beat = [], None
        self.link = Link(clock, role, FACTS if role == "agent" else "", lambda *_: self.welcome(), dialling=dialling)
        self.transport = StringTransport()
        self.link.makeConnection(self.transport)

    def welcome(self):
        return self

    def received(self, messages):
        self.messages += messages

    def heartbeat(self):
        return self.beat

    def lost(self, link):
        pass


class Pair:
    def __init__(self, pump=True):
        self.clock = Clock()
        self.near, self.far = Side(self.clock, dialling=True, role="agent"), Side(self.clock, dialling=False)
        if pump:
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
    messages = [output(size) for size in (0, 1, *range(65510, 65540), 5_000_000)]
    messages.append(Report(1, ((1, 2, 3),) * 10_000, (), None))
    for message in messages:
        pair.near.link.send([message])
    pair.pump(lambda: chance.choice([1, 2, 3, 1000, 70000]))
    assert pair.far.messages == messages


def test_the_quick_way_to_send_batches_and_heartbeats_is_plain_amp():
    pair = Pair()
    pair.near.link.send([message := output(10)])
    pair.near.link.send_ahead(None)
    quick = pair.near.transport.value()
    pair.near.transport.clear()
    pair.near.link.callRemote(Batch, data=b"".join(with_length(pack(to_row(message)))))
    pair.near.link.callRemote(Heartbeat, data=b"")
    assert quick == pair.near.transport.value()


def test_a_whole_batch_is_spared_the_parser_unless_it_is_the_inside_of_another_box():
    pair = Pair()
    pair.near.link.send([inner := output(10)])
    whole = pair.near.transport.value()
    pair.pump()
    pair.near.link.send([first := output(10)])
    pair.near.link.send([outer := inner._replace(data=whole)])
    for piece in pair.near.transport.value().partition(whole):
        pair.far.link.dataReceived(piece)
    assert pair.far.messages == [inner, first, outer]
    with mock.patch.object(amp.BinaryBoxProtocol, "dataReceived") as parser:
        pair.far.link.dataReceived(whole)
    assert pair.far.messages[3:] == [inner] and not parser.called


@pytest.mark.parametrize("seed", range(20))
def test_data_boxes_give_what_the_parser_would_wherever_a_read_ends(seed):
    chance = random.Random(seed)
    sent = [output(chance.choice([1, 30, 1500])) for _ in range(8)]
    sender = Pair().near
    for message in sent:
        chance.choice([sender.link.send_ahead, lambda message: sender.link.send([message])])(message)
        if chance.random() < 0.3:
            sender.link.callRemote(boxes.Credit, size=1)
    written = sender.transport.value()
    cuts = [0, *sorted(chance.sample(range(len(written)), 30)), len(written)]

    def received():
        receiver = Pair().far
        for start, end in itertools.pairwise(cuts):
            receiver.link.dataReceived(written[start:end])
        return receiver.messages

    with mock.patch.object(boxes, "split_data_boxes", lambda data: ([], b"", data)):
        plain = received()
    assert received() == plain == sent


def test_a_paused_reader_holds_the_sender_up_but_not_its_heartbeat():
    pair, drawn = Pair(), []
    pair.far.link.pause(True)
    pair.near.link.send_lazily(drawn.append(n) or output(100_000) for n in range(200))
    pair.near.beat = Beat(1.0, 0.0, 0.0)
    for _ in range(20):
        pair.clock.advance(1)
        pair.pump()
    assert len(drawn) <= CREDIT_BYTES // 100_000 + 2 and pair.far.messages.count(pair.near.beat) == 20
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


def batch(stream):
    pieces = [stream[at : at + 60_000] for at in range(0, len(stream), 60_000)]
    return b"".join(amp.AmpBox({b"_command": b"Batch", b"data": piece}).serialize() for piece in pieces)


def message(row):
    return batch(b"".join(with_length(row if type(row) is bytes else pack(row))))


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"GET / HTTP/1.1", "it is no AMP box"),
        (amp.AmpBox({b"key %d" % number: bytes(60_000) for number in range(20)}).serialize()[:-2], "oversized AMP box"),
        ({}, "asks nothing"),
        ({b"_command": b"Credit", b"size": b"1", b"_answer": b"9"}, "two kinds at once"),
        ({b"_answer": b"1"}, "answers nothing that was asked"),
        ({b"_command": b"StartTLS", b"_ask": b"2"}, "there is no command b'StartTLS'"),
        ({b"_command": b"Credit", b"size": b"x"}, "Credit has a missing or bad argument"),
        ({b"_command": b"Batch"}, "Batch has a missing or bad argument"),
        (batch(b"\x08\0\0\x01"), "134,217,729 bytes are past the limit of 128 MiB"),
        (message(b"\xc1"), "it is no msgpack"),
        (message(b"\xdd\0\x0f\0\0" * 1000 + bytes(2**20)), "it is no msgpack"),  # 8 GB, if believed
        (message(7), "no pair of a code and fields"),
        (message((39, ())), "its code, 39, is none that the agent may send the controller"),
        (message((10, (1,))), "its code, 10, is none that the agent may send the controller"),
        (message((21, (1.0,))), "Beat has 1 fields, where 3 are needed"),
        (message((21, (1.0, math.nan, 0.0))), "Beat.echoed is not a number"),
        (message((21, (1.0, 1.0, -math.inf))), "Beat.round_trip is not a time that something can have taken"),
        (message((26, (1, 0, b""))), "JobOutput.stream is not from 1 to 255"),
        (message((23, (2**63, (), (), None))), "Report.number is past 63 bits"),
        (message((23, (1, ((1, 1, 1), (1, "2", 1)), (), None))), "Report.started[1] is str, where int is needed"),
        (message((23, (1, (), (), 5))), "Report.returned is int, where an array is needed"),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_both_sides_hear_why_a_message_is_refused(data, reason):
    pair = Pair()
    pair.far.link.dataReceived(data if type(data) is bytes else amp.AmpBox(data).serialize())
    pair.pump()
    for side in (pair.near, pair.far):
        assert side.transport.disconnected and reason in side.link.reason and not side.messages


@pytest.mark.parametrize("method", ["welcome", "received", "heartbeat", "lost"])
def test_a_fault_of_our_own_is_handed_on_and_not_blamed_on_the_peer(method):
    def fail(*_):
        raise KeyError(method)

    pair, faults = Pair(pump=False), []
    pair.far.link.on_fault = faults.append
    setattr(pair.far, method, fail)
    pair.pump()
    pair.near.link.send([output(1)])
    pair.pump()
    pair.clock.advance(1)
    pair.far.link.connectionLost(Failure(ConnectionDone()))
    assert [fault.args for fault in faults] == [(method,)] and not pair.near.link.refused


def test_nothing_is_taken_before_hello_or_past_the_credit():
    side = Side(Clock(), dialling=False)
    side.link.dataReceived(message(to_row(output(1))))
    assert side.transport.disconnected and "before Hello" in side.link.reason
    pair = Pair()
    pair.far.link.pause(True)
    pair.far.link.dataReceived(message(to_row(output(2 * CREDIT_BYTES))))
    assert "past the sender's credit" in pair.far.link.reason


def test_a_peer_may_order_the_keys_of_a_box_as_it_likes():
    pair, data = Pair(), b"".join(with_length(pack(to_row(sent := output(10)))))
    pair.far.link.dataReceived(b"\0\4data\0" + bytes([len(data)]) + data + b"\0\x08_command\0\5Batch\0\0")
    assert pair.far.messages == [sent]


def damaged(sound, chance):
    data = bytearray(sound)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(data))
        data[at : at + chance.choice([0, 1, 1, 1, 5])] = chance.randbytes(chance.choice([0, 1, 1, 1, 5]))
    return bytes(data)


@pytest.mark.parametrize("dialling", [False, True])
def test_any_damage_to_a_conversation_is_harmless_or_refused_with_a_reason(dialling):
    """A fault of our own would be raised, or else logged, for which the `home` fixture fails the test."""
    pair, chance, reasons = Pair(), random.Random(4), set()
    pair.near.link.send([output(20), Report(1, [(1, 2, 3)], [], None)])
    pair.near.link.send_ahead(Beat(1.0, 2.0, 3.0))
    pair.near.link.callRemote(Credit, size=5)
    opening = {b"_answer": b"1"} if dialling else {b"_command": b"Hello", b"_ask": b"1", b"version": b"1"}
    hello = amp.AmpBox({**opening, b"role": b"agent", b"greeting": pack(FACTS), **LATEST})
    sound = hello.serialize() + pair.near.transport.value()
    for number in range(int(os.environ.get("JOBMESH_FUZZ", "2000"))):
        side = Side(Clock(), dialling, "controller")
        data = damaged(sound, chance) if number else sound
        cut = chance.randrange(len(data))
        side.link.dataReceived(data[:cut])
        side.link.dataReceived(data[cut:])
        assert bool(side.link.reason) == side.transport.disconnecting and (number or len(side.messages) == 3)
        reasons.add(side.link.reason)
    assert len(reasons) > 50


def test_frames_cross_however_the_bytes_are_cut():
    chance, reader, heard = random.Random(5), FrameReader(), []
    frames = [("output", number, chance.randbytes(chance.choice([0, 1, 70_000]))) for number in range(100)]
    data = memoryview(b"".join(frame(*fields) for fields in frames))
    while data:
        size = chance.choice([1, 2, 3, 1000, 70_000])
        heard += reader.feed(bytes(data[:size]))
        data = data[size:]
    assert heard == frames


def test_stray_bytes_among_frames_are_refused_at_once():
    chance, refused = random.Random(6), 0
    for _ in range(1000):
        try:
            FrameReader().feed(frame("ended", 1) + chance.randbytes(chance.randint(1, 40)) + frame("ended", 2))
        except ValueError:
            refused += 1
    assert refused > 950


def test_the_decoder_of_stored_messages_answers_any_damage_with_one_kind_of_error():
    chance, refused = random.Random(2), 0
    messages = [output(20), Report(1, [(1, 2, 3)], [], None), Beat(1.0, 2.0, 3.0)]
    sound = b"".join(pack(to_row(message)) for message in messages)
    for _ in range(5000):
        try:
            Decoder().decode(damaged(sound, chance))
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


def test_twisted_works_with_what_it_has_kept_of_the_quick_imports_stand_ins():
    run_program("""
        import sys
        from jobmesh.protocols.system.startup import import_twisted

        import_twisted()
        assert not {"asyncio", "OpenSSL", "ssl", "http.cookiejar", "ctypes", "decimal", "pickle"} & set(sys.modules)
        kept = {
            f"{module.__name__}.{name}": value
            for module in list(sys.modules.values())
            if module.__name__.startswith("twisted")
            for name, value in vars(module).items()
            if (value is object and name != "InstanceType")  # which is `object` in any case
            or (type(value) is type(sys) and value is not sys.modules.get(value.__name__))
            or (type(value) is type(import_twisted) and value.__module__.startswith("jobmesh"))
        }
        modules = {name: value for name, value in kept.items() if type(value) is type(sys)}
        # A later Twisted that takes more from asyncio would be given a wrong thing, unnoticed.
        from_asyncio = {f"twisted.internet.defer.{name}" for name in ("AbstractEventLoop", "Future", "iscoroutine")}
        assert kept.keys() - modules.keys() == from_asyncio, kept
        assert modules
        for stand_in in modules.values():
            member = {"decimal": "Decimal", "pickle": "dumps", "http.cookiejar": "CookieJar"}[stand_in.__name__]
            assert getattr(stand_in, member) is getattr(sys.modules[stand_in.__name__], member)

        from twisted.internet.defer import Deferred, succeed

        async def add():
            return await succeed(1) + 1

        assert Deferred.fromCoroutine(add()).result == 2
        import asyncio, ctypes, jobmesh.protocols.net.tls

        assert asyncio.Future is not object
    """)


def test_the_librarys_reactor_leaves_the_title_of_io_thread_to_the_host_program():
    run_program("""
        import sys, threading
        from twisted.python import threadable
        from jobmesh.controller.client.reactor_thread import shared_reactor

        threadable.registerAsIOThread()
        reactor, ran = shared_reactor(), threading.Event()
        reactor.callFromThread(reactor.callLater, 0.01, reactor.callWhenRunning, ran.set)
        assert ran.wait(60) and threadable.isInIOThread() and "twisted.internet.reactor" not in sys.modules
    """)
