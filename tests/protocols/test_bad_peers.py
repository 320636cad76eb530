"""Real daemons, and peers that hold the mesh's credentials but get one thing wrong.

Each conversation is sound but for one value, or for the order of its messages. A daemon stops at any fault of its own
while it handles a message, so none of these may pass for one. JOBMESH_FUZZ=20000 holds that many of each kind.
"""

import math
import os
import random

import pytest
from twisted.internet import reactor
from twisted.internet.defer import Deferred

from jobmesh import Cluster
from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.codec import pack, to_row, unpack
from jobmesh.protocols.messages.tasks import EXITED, NOTES, Command, Condition, JobSpec, Profile
from jobmesh.protocols.net import credentials, link, tls
from jobmesh.protocols.net.addresses import Address
from jobmesh.protocols.net.link import Link
from tests.support.daemons import ask
from tests.support.processes import free_port, jobmesh, wait_until
from tests.support.programs import write

CONVERSATIONS = int(os.environ.get("JOBMESH_FUZZ", "100"))
ODD = {
    int: [0, -1, 2, 77, 2**31, 2**63 - 1, 2**64 - 1, -(2**63)],
    float: [0.0, -1.0, 1e300, math.inf, -math.inf, math.nan],
    str: ["", "x", "\0", "\udcff", "x" * 60_000],
    bytes: [b"", b"x", b"\0", b"\0x:y\0", b"\xc1", b"\x90", b"\x91\x01"],
    tuple: [(), (1,), ((),), (("x", 1),)],
    bool: [True, False],
    type(None): [None, 1, 0.5, -1.0],
    dict: [{}, {"x": 1}, {b"x": 1}],
}


def places(value, path=()):
    yield path
    if type(value) is tuple:
        for index, item in enumerate(value):
            yield from places(item, (*path, index))


def spoil(value, path, chance):
    """Most often with an odd value of the right type, which no check of types would stop."""
    if path:
        return (*value[: path[0]], spoil(value[path[0]], path[1:], chance), *value[path[0] + 1 :])
    if type(value) is bytes and value[:1] == Command(b"").pack()[:1] and chance.random() < 0.8:
        return pack(spoil(command := unpack(value), chance.choice(list(places(command))), chance))
    return chance.choice(ODD[type(value) if chance.random() < 0.8 else chance.choice(list(ODD))])


def spoiled(rows, chance):
    rows = unpack(pack(rows))
    if type(rows[0]) is tuple and chance.random() < 0.3:  # One is said twice, or out of its place.
        rows, at = list(rows), chance.randrange(len(rows))
        row = rows.pop(at) if chance.random() < 0.5 else rows[at]
        rows.insert(chance.randint(0, len(rows)), row)
        return tuple(rows)
    return spoil(rows, chance.choice([path for path in places(rows) if path]), chance)


class Peer:
    def __init__(self, home, port, role, greeting):
        self.heard, self.ended, self._news = [], False, Deferred()
        self.link = Link(reactor, role, greeting, lambda *_: self._tell() or self, dialling=True)
        self.link._encode = lambda rows: list(map(pack, rows))  # as they are
        self.link.on_end.append(self._end)
        held = "agent" if role == "agent" else "client"
        dialler = tls.Dialler(reactor, credentials.load(str(home / f"{held}.pem"), held))
        dialler.dial(Address("127.0.0.1", port), "agent" if role == "controller" else "client", self.link)

    def received(self, messages):
        self.heard += messages
        self.link.send(rows(*[m.Stored(report.number) for report in messages if type(report) is m.Report]))
        self._tell()

    def heartbeat(self):
        return None

    def lost(self, link):
        pass

    def _end(self, link):
        self.ended = True
        self._tell()

    def _tell(self):
        news, self._news = self._news, Deferred()
        reactor.callLater(0, lambda: news.called or news.callback(None))

    async def until(self, condition):
        deadline = reactor.seconds() + 60
        while not (self.ended or condition()):
            await self._news.addTimeout(max(0, deadline - reactor.seconds()), reactor)

    async def say(self, rows, awaited=None):
        """Returns the awaited message, or None if the link has ended first."""
        await self.until(lambda: self.link.listener)
        self.link.send(rows)
        if awaited:
            await self.until(lambda: any(type(message) is awaited for message in self.heard))
        return next((message for message in self.heard if type(message) is awaited), None)

    async def leave(self):
        """Returns whether it was refused."""
        self.link.close()
        await self.until(lambda: False)
        return self.link.refused or "malformed" in self.link.reason


def check_well(daemon):
    assert "Traceback" not in daemon.log, daemon.log[daemon.log.index("Traceback") :]
    assert daemon.process.poll() is None


def rows(*messages):
    return [to_row(message) for message in messages]


def profile(**fields):
    shape = {"resources": (("x", 0),), "env": ((b"A", b"b"),), "timeout": 50.0, "cwd": os.getcwdb()}
    return Profile(**shape, **fields)


@pytest.mark.timeout(240 + CONVERSATIONS)
async def test_an_agent_outlives_bad_orders(mesh, home):
    agent, chance, refusals = mesh.agent(), random.Random(1), 0
    for number in range(CONVERSATIONS):
        peer = Peer(home, agent.port, "controller", "")
        engage = rows(m.Engage(f"c{number}", False, "a", 2, 0, "agent"))
        stamp = (await peer.say(engage, m.Inventory)).stamp
        command = Command(b"true", env=((b"B", b"c"),), live_stdin=True).pack()
        first = rows(
            m.Resume([(1, 9, [(1, 0)])], stamp, 60.0),
            m.Echo(stamp, 60.0),
            m.Prepare(1, 0, profile(blobs=(1,))),
            m.Assign(1, 0, True, [(1, 1, command, ()), (2, 1, command, (1,)), (3, 1, command, ())]),
            m.BlobData(1, 1, 0, b"data", True),
            m.NoBlob(1, 2),
        )
        second = rows(m.Input(1, 1, 0, b"in"), m.Signal(1, 1, 0), m.Stop([(1, 2)], 1.0), m.Stored(1), m.Release(1, 1))
        said = spoiled(first + second, chance)
        print(number, str(said)[:2000])
        # A `Recall` is answered after the turn in which the tasks start.
        resumes = type(said[0]) is tuple and said[0][:1] == first[0][:1]
        await peer.say([*said[: len(first)], *rows(m.Recall([]))], m.Report if resumes else None)
        await peer.say([*said[len(first) :], *rows(m.Dismiss())], m.Leaving)
        refusals += await peer.leave()
        await dismiss(home, agent, engage)
        check_well(agent)
    assert CONVERSATIONS / 10 < refusals < CONVERSATIONS * 0.8
    with Cluster(agent.url) as cluster:
        assert cluster.options(cpus=2).spawn("echo well").result(60).stdout == b"well\n"


async def dismiss(home, agent, engage):
    peer = Peer(home, agent.port, "controller", "")
    await peer.say([*engage, *rows(m.Dismiss())], m.Leaving)
    await peer.leave()


def restarts_whole(mesh, controller):
    """What it has stored must be fit to replay."""
    check_well(controller)
    controller.kill()
    mesh.controller("-S", "2/:")
    for job in ask("jobs", "--all"):
        if job["ended"] is None:
            jobmesh("cancel", str(job["id"]))
    assert jobmesh("run", "--controller", "home", "echo", ":::", "well").stdout == "well\n"


async def test_a_clients_newer_link_supersedes_its_older_one(mesh, home):
    port = mesh.listening_controller("-S", "1/:")
    wait_until(lambda: [node["state"] for node in ask("nodes")] == ["up"])
    older = Peer(home, port, "client", c.ClientGreeting("id", 0))
    await older.say(rows(c.Ask(1, "about", {})), c.Answer)
    newer = Peer(home, port, "client", c.ClientGreeting("id", 1))
    await newer.say(rows(c.Ask(2, "about", {})), c.Answer)
    await older.say(rows(c.Ask(3, "drain", {"nodes": [":"]})))
    await older.leave()
    await newer.leave()
    assert [node["state"] for node in ask("nodes")] == ["up"]
    assert await Peer(home, port, "client", ("id", "two")).say([], c.Answer) is None


async def test_a_client_that_dials_again_hears_its_jobs_id_before_its_feed(mesh, home):
    port = mesh.listening_controller("-S", "2/:")
    steps = [c.Open(JobSpec("x")), c.Define(0, profile()), c.Add([(1, 0, Command(b"true").pack(), (), ())]), c.Seal()]
    submits = [c.Submit("t", at, to_row(step)) for at, step in enumerate(steps)]
    first = Peer(home, port, "client", None)
    job = (await first.say(rows(*submits), c.Accepted)).job
    await first.leave()
    jobmesh("wait", str(job))
    again = Peer(home, port, "client", None)
    await again.say(rows(c.Follow("t", 0)), c.Feed)
    await again.leave()
    assert again.heard[0] == c.Accepted("t", job, len(steps))


@pytest.mark.timeout(240 + CONVERSATIONS)
async def test_a_controller_outlives_bad_steps_and_questions(mesh, home):
    port, chance, refusals = mesh.listening_controller("-S", "2/:"), random.Random(2), 0
    controller, command = mesh.daemons[-1], Command(b"true").pack()
    for number in range(CONVERSATIONS):
        peer, token = Peer(home, port, "client", None), f"t{number}"
        conditions = (Condition("ended", 1, 1),) * (number % 2)
        steps = [
            c.Open(JobSpec("x", limit=2, conditions=conditions, hold_after=("ended", 9))),
            c.Define(0, profile(counters=(("c", 1, 2),))),
            c.Put(1, 0, b"data"),
            c.Add([(1, 0, command, (1,), ()), (2, 0, command, (), (1,))]),
            c.AddArray([(3, 5, 1)], 0, command),
            c.Seal(),
        ]
        said = rows(*(c.Submit(token, at, to_row(step)) for at, step in enumerate(steps)), c.Follow(token, 0))
        said = spoiled(said + rows(m.Input(1, 1, 0, b"in"), c.Ask(1, "cancel", {"job": token, "tasks": [4]})), chance)
        print(number, str(said)[:2000])
        await peer.say([*said, *rows(c.Ask(2, "jobs", {"finished": 1}))], c.Answer)
        refusals += await peer.leave() or any(type(message) is c.Refused for message in peer.heard)
        check_well(controller)
    assert CONVERSATIONS / 10 < refusals < CONVERSATIONS * 0.8
    restarts_whole(mesh, controller)


@pytest.mark.timeout(240 + CONVERSATIONS)
async def test_a_controller_outlives_bad_reports(mesh, home):
    port, chance, assigned = mesh.listening_controller(), random.Random(3), 0
    controller = mesh.daemons[-1]
    jobmesh("submit", "--array", "1-1000000", "--wrap", "true")
    for number in range(CONVERSATIONS):
        facts = m.Facts(f"n{number}", f"b{number}", 2, 2**30, (("x", 1),), lifetime=1e6, last_word=b"12345678")
        peer = Peer(home, port, "agent", spoiled(facts, chance) if number % 4 == 0 else facts)
        await peer.say([], m.Engage)
        await peer.say(rows(m.Inventory("s", 1.0, [], [])), m.Resume)
        if assign := await peer.say([], m.Assign if number % 4 else None):
            assigned += 1
            key = assign.job, *assign.tasks[0][:2]
            said = rows(
                m.Beat(2.0, 1.0, 0.1),
                m.Output(*key, 1, 0, b"out"),
                m.Fetch(assign.job, 1, 0),
                m.Consumed(*key[:2], 0),
                m.JobOutput(assign.job, 1, b"x"),
                m.Report(1, [key], [(*key, EXITED, 0, 1.0, 1.0, 1, "", b"")], [key]),
                m.Inventory("s", 3.0, [(*key, 1.0)], [assign.job]),
            )
            print(number, said := spoiled(said, chance))
            await peer.say(said)
        await peer.say(rows(m.Leaving()))
        await peer.leave()
        check_well(controller)
    assert assigned == CONVERSATIONS - len(range(0, CONVERSATIONS, 4))
    restarts_whole(mesh, controller)


async def assigned_to_a_new_agent(home, port, name):
    agent = Peer(home, port, "agent", m.Facts(name, name, 1, 2**30))
    await agent.say([], m.Engage)
    return agent, await agent.say(rows(m.Inventory("s", 1.0, [], [])), m.Assign)


async def test_a_controller_outlives_a_payload_that_is_no_command_and_an_agent_that_knows_nothing(
    mesh, home, monkeypatch
):
    port = mesh.listening_controller()
    client = Peer(home, port, "client", None)
    edits = [c.Open(JobSpec("x")), c.Define(0, Profile()), c.Add([(1, 0, pack(7), (), ())]), c.Seal()]
    await client.say(rows(*(c.Submit("t", at, to_row(edit)) for at, edit in enumerate(edits))), c.Accepted)
    await client.leave()
    agent, assign = await assigned_to_a_new_agent(home, port, "a")
    await agent.say(rows(m.Output(assign.job, *assign.tasks[0][:2], NOTES, 0, b"x")), m.Dismiss)
    assert "payload is no command" in agent.link.reason
    for counts in ([], [(1, 0)], [(1, -1)], [(1, 2**62)], "x"):
        monkeypatch.setattr(link, "own_field_counts", lambda counts=counts: counts)
        monkeypatch.setattr(link, "Capabilities", lambda _: agent.link.peer)
        other, assign = await assigned_to_a_new_agent(home, port, "b")
        assert other.ended and not other.heard
    check_well(mesh.daemons[-1])


@pytest.mark.parametrize("kind", ["agent", "controller"])
async def test_a_fault_of_its_own_stops_a_daemon(mesh, home, kind):
    write(
        "planted/sitecustomize.py",
        """
        from jobmesh.protocols.net.link import Link

        deliver = Link._deliver

        def fail_at_input(link):
            assert not any(type(message).__name__ == "Input" for message in link._undelivered), "planted"
            deliver(link)

        Link._deliver = fail_at_input
        """,
    )
    env = {**os.environ, "PYTHONPATH": os.path.abspath("planted")}
    if kind == "agent":
        port = mesh.agent(env=env).port
    else:
        mesh.controller("--listen", f"tcp:{(port := free_port())}:interface=127.0.0.1", "-S", mesh.agent().url, env=env)
    peer = Peer(home, port, "controller", "") if kind == "agent" else Peer(home, port, "client", None)
    daemon = mesh.daemons.pop()
    await peer.say(rows(m.Input(1, 1, 0, b"")), m.Leaving)
    try:
        wait_until(daemon.process.poll)
    finally:
        daemon.stop()
    assert f"The {kind} has failed" in daemon.log and "planted" in daemon.log and not peer.link.refused
