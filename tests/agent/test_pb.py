"""The agent's Perspective Broker interface, through the example's stock client."""

import hashlib
import os
import random
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from twisted.internet import defer, ssl, task, threads
from twisted.spread import banana, pb

from examples import pb_client
from jobmesh import Cluster
from jobmesh.protocols.net.credentials import create_mesh
from tests.support.docs import example
from tests.support.processes import ROOT, is_alive, lines, peak_memory, wait_until
from tests.support.recipes import write

PAGE = "docs/perspective-broker.md"
TREE = "setsid sleep 600 & echo $! >> {0}; echo $$ >> {0}; exec sleep 600"


@pytest.fixture
def connect(home):
    from twisted.internet import reactor

    roots = []

    async def connect(agent, options=None):
        options = options or pb_client.tls_options(home / "client.pem")
        roots.append(await pb_client.connect(reactor, "127.0.0.1", agent.port, options).addTimeout(60, reactor))
        return roots[-1]

    yield connect
    for root in roots:
        if not root.broker.disconnected:
            root.broker.transport.abortConnection()


def until(condition):
    """Lets the reactor run meanwhile."""
    return threads.deferToThread(wait_until, condition, 60)


def shell(root, text, **options):
    return root.callRemote("spawn", ["sh", "-c", text], cwd=os.getcwd(), **options)


async def finish(process):
    code, stdout, stderr = await process.callRemote("wait"), b"", b""
    while any(pair := await process.callRemote("read")):
        stdout, stderr = stdout + pair[0], stderr + pair[1]
    return code, stdout, stderr


async def first_output(process):
    while not any(pair := await process.callRemote("read")):
        pass
    return pair


class Recorder(pb.Referenceable):
    def __init__(self):
        self.stdout, self.stderr, self.size = hashlib.sha256(), b"", 0
        self.gate, self.ended = None, defer.Deferred()

    def remote_output(self, stdout, stderr):
        self.stdout.update(stdout)
        self.stderr += stderr
        self.size += len(stdout)
        return self.gate

    def remote_ended(self, code):
        self.ended.callback((code, self.size))


def start_example(home, agent, *command, credentials="client.pem"):
    client = [sys.executable, ROOT / "examples/pb_client.py", home / credentials, "127.0.0.1", str(agent.port)]
    return subprocess.Popen([*client, *command], stdout=subprocess.PIPE, stderr=subprocess.PIPE)


async def test_the_manual_and_the_example(mesh, connect, home):
    agent = mesh.agent("a", "--resource", "gpus=2")
    root, namespace = await connect(agent), {}
    exec(example(PAGE, "python", "shout"), namespace)
    assert await namespace["shout"](root) == (0, b"HELLO\n")
    assert await root.callRemote("ping") == "pong"
    info = await root.callRemote("info")
    assert (info["name"], info["slots"], info["resources"], info["pid"]) == ("a", 2, {"gpus": 2}, agent.pid)
    command = example(PAGE, "sh", "pb_client").replace("7811", str(agent.port))
    assert await threads.deferToThread(subprocess.check_output, command, shell=True, cwd=ROOT) == b"Linux\n"
    client = start_example(home, agent, "sh", "-c", "echo out; echo err >&2; exit 3")
    assert (client.communicate(), client.returncode) == ((b"out\n", b"err\n"), 3)
    client = start_example(home, agent, "true", credentials="agent.pem")
    assert b"the agent refused" in client.communicate()[1] and client.returncode == 1
    assert "import jobmesh" not in (text := Path(pb_client.__file__).read_text()) and "from jobmesh" not in text


async def test_a_process_from_start_to_end(mesh, connect):
    root = await connect(mesh.agent("a", "--resource", "gpus=1"))
    process = await shell(
        root, 'echo "$X $JOBMESH_NODE $CUDA_VISIBLE_DEVICES $PWD"; read x; echo $x >&2; exit 5',
        env={"X": "é"}, resources={"gpus": 1},
    )  # fmt: skip
    assert await first_output(process) == (f"é a 0 {os.getcwd()}\n".encode(), b"")
    assert (await process.callRemote("poll"), await process.callRemote("read")) == (None, (b"", b""))
    await process.callRemote("write", b"word\n")
    assert await finish(process) == (5, b"", b"word\n")
    assert await process.callRemote("poll") == 5
    with pytest.raises(pb.RemoteError, match="has ended"):
        await process.callRemote("write", b"more")

    for name in ["TERM", 15] * 10:
        process = await root.callRemote("spawn", ["sleep", "600"])
        await process.callRemote("signal", name)
        assert await process.callRemote("wait") == -15

    process = await shell(root, TREE.format("pids"))
    await until(lambda: len(lines("pids")) == 2)
    await process.callRemote("kill")
    assert await process.callRemote("wait") == -9
    assert not any(is_alive(int(pid)) for pid in lines("pids"))

    code, _, stderr = await finish(await root.callRemote("spawn", ["sleep", "600"], timeout=0.1))
    assert code == -15 and b"time limit of 0.1 s" in stderr
    code, _, stderr = await finish(await root.callRemote("spawn", ["no-such-program"]))
    assert code == 127 and b"cannot run no-such-program" in stderr


async def test_a_write_that_the_process_will_never_read_fails(mesh, connect):
    root = await connect(mesh.agent())
    process = await root.callRemote("spawn", ["head", "-c1"])
    with pytest.raises(pb.RemoteError, match="has ended"):
        await process.callRemote("write", bytes(banana.SIZE_LIMIT))
    assert await finish(process) == (0, b"\0", b"")


async def test_sizes_past_the_string_limit(mesh, connect):
    root = await connect(mesh.agent())
    data = random.Random(1).randbytes(5 * banana.SIZE_LIMIT + 1)
    recorder = Recorder()
    read, observed = [await root.callRemote("spawn", ["cat"], observer=observer) for observer in (None, recorder)]
    for process in (read, observed):
        with pytest.raises(banana.BananaError):
            process.callRemote("write", data, pbanswer=False)
        pieces = [data[at : at + banana.SIZE_LIMIT] for at in range(0, len(data), banana.SIZE_LIMIT)]
        writes = [process.callRemote("write", piece) for piece in pieces]
        await defer.gatherResults([*writes, process.callRemote("close_stdin")])
    assert await finish(read) == (0, data, b"")
    assert await recorder.ended == (0, len(data))
    assert recorder.stdout.digest() == hashlib.sha256(data).digest()


async def test_a_slow_observer_holds_its_process_up(mesh, connect):
    from twisted.internet import reactor

    agent = mesh.agent()
    root, recorder = await connect(agent), Recorder()
    gate = recorder.gate = defer.Deferred()
    before = peak_memory(agent.pid)
    process = await shell(root, "head -c 40000000 /dev/zero; touch done", observer=recorder)
    await until(lambda: recorder.size)
    assert await finish(await shell(root, "echo other")) == (0, b"other\n", b"")
    await task.deferLater(reactor, 0.5)  # Unchecked, it would be done in a tenth of this.
    assert not Path("done").exists() and await process.callRemote("poll") is None
    recorder.gate = None
    gate.callback(None)
    assert await recorder.ended == (0, 40_000_000)
    assert peak_memory(agent.pid) - before < 25_000_000


async def test_output_that_an_observer_fails_to_take_can_be_read(mesh, connect):
    class Failing(Recorder):
        def remote_output(self, stdout, stderr):
            raise pb.Error("no")

    observer = Failing()
    process = await shell(await connect(mesh.agent()), "echo kept", observer=observer)
    assert await observer.ended == (0, 0)
    assert await finish(process) == (0, b"kept\n", b"")


async def test_a_full_disk_fails_the_process(mesh, connect):
    agent = mesh.agent(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, 2**21)))
    code, _, stderr = await finish(await shell(await connect(agent), "head -c 9000000 /dev/zero"))
    assert code == -9 and b"set TMPDIR" in stderr


async def test_slots_are_shared_with_controllers(mesh, connect):
    agent = mesh.agent(slots=1)
    root = await connect(agent)
    holder = await shell(root, "echo first >> recorder; read x; echo first-ends >> recorder")
    await until(lambda: lines("recorder"))
    never = await shell(root, "echo never >> recorder")
    cluster = Cluster(agent.url)
    second = cluster.spawn(
        "echo second >> recorder; while [ ! -e go ]; do sleep 0.02; done; echo second-ends >> recorder"
    )
    await threads.deferToThread(cluster.nodes)
    assert (await root.callRemote("info"))["free"] == 0
    await never.callRemote("kill")
    assert await never.callRemote("wait") == -9
    await holder.callRemote("close_stdin")
    await until(second.running)
    third = await shell(root, "echo third >> recorder")
    Path("go").touch()
    assert await third.callRemote("wait") == 0
    await threads.deferToThread(cluster.shutdown)
    assert lines("recorder") == ["first", "first-ends", "second", "second-ends", "third"]


async def test_only_a_client_that_goes_or_falls_silent_loses_its_processes(mesh, connect, home):
    agent = mesh.agent(slots=3)
    idle = await shell(await connect(agent), "cat")
    frozen, killed = [start_example(home, agent, "sh", "-c", TREE.format(Path(name).resolve())) for name in "fk"]
    try:
        await until(lambda: len(lines("f") + lines("k")) == 4)
        frozen.send_signal(signal.SIGSTOP)
        killed.kill()
        await until(lambda: not any(is_alive(int(pid)) for pid in lines("k")))
        await until(lambda: not any(is_alive(int(pid)) for pid in lines("f")))
        assert agent.log.count("answered no keepalive for 7 s") == 1
    finally:
        frozen.send_signal(signal.SIGCONT)
        killed.communicate()
    assert b"lost" in frozen.communicate()[1] and frozen.returncode == 1
    assert await idle.callRemote("poll") is None


async def test_an_agent_that_stops_ends_the_wait(mesh, connect):
    agent = mesh.agent()
    process = await shell(await connect(agent), TREE.format("pids"))
    await until(lambda: len(lines("pids")) == 2)
    waiting = process.callRemote("wait")
    agent.signal(signal.SIGTERM)
    with pytest.raises(pb.PBConnectionLost):
        await waiting
    assert not any(is_alive(int(pid)) for pid in lines("pids"))


async def test_bad_calls_fail_alone(mesh, connect):
    agent = mesh.agent()
    root = await connect(agent)
    process = await root.callRemote("spawn", ["cat"])
    for target, method, arguments, keywords, message in [
        (root, "spawn", ["echo hi"], {}, "argv must be a list"),
        (root, "spawn", [["echo", "\0NODE:0\0"]], {}, "without NUL"),
        (root, "spawn", [["echo", bytearray(b"x")]], {}, "str or bytes"),
        (root, "spawn", [["true"]], {"cpus": 3}, "cpus must be .* from 1 to 2"),
        (root, "spawn", [["true"]], {"resources": {"licences": 1}}, "licences must be .* from 0 to 0"),
        (root, "spawn", [["true"]], {"timeout": float("nan")}, "timeout must be"),
        (root, "spawn", [["true"]], {"env": {"A=B": "c"}}, "holds ="),
        (root, "spawn", [["true"]], {"observer": "me"}, "observer must be"),
        (root, "spawn", [["true"]], {"environment": {"KEY": "secret"}}, "unexpected keyword"),
        (root, "run", [], {}, "there are info, ping, spawn"),
        (process, "write", ["text"], {}, "takes bytes"),
        (process, "signal", ["NOPE"], {}, "signal takes"),
    ]:
        with pytest.raises(pb.RemoteError, match=message):
            await target.callRemote(method, *arguments, **keywords)
    assert await process.callRemote("poll") is None
    assert "secret" not in agent.log
    root.broker.transport.write(b"\x01\xff")
    with pytest.raises(pb.PBConnectionLost):
        await process.callRemote("wait")
    assert await (await connect(agent)).callRemote("ping") == "pong"


async def test_more_references_than_stock_pb_allows(mesh, connect):
    root = await connect(mesh.agent(slots=1))
    held = await defer.gatherResults([root.callRemote("spawn", ["cat"]) for _ in range(pb.MAX_BROKER_REFS + 9)])
    await defer.gatherResults([process.callRemote("kill") for process in held[1:]])
    assert set(await defer.gatherResults([process.callRemote("wait") for process in held[1:]])) == {-9}
    assert await held[0].callRemote("poll") is None


async def test_the_limit_on_references(mesh, connect):
    write("site/sitecustomize.py", "from jobmesh.agent.pb import broker\nbroker.MAX_REFERENCES = 3")
    root = await connect(mesh.agent(slots=1, env={**os.environ, "PYTHONPATH": os.path.abspath("site")}))
    held = [await root.callRemote("spawn", ["cat"]) for _ in range(3)]
    for _ in range(5):
        with pytest.raises(pb.RemoteError, match="3 references"):
            await root.callRemote("spawn", ["touch", os.path.abspath("ran")])
    await held.pop(0).callRemote("kill")
    for process in held:
        await process.callRemote("kill")
    del held[:], process
    assert await finish(await shell(root, "ls ran 2>&-")) == (2, b"", b"")


async def test_refused_credentials(mesh, connect, home, tmp_path):
    agent = mesh.agent()
    create_mesh(str(tmp_path / "other"))
    ours, theirs = pb_client.tls_options(home / "client.pem"), pb_client.tls_options(tmp_path / "other/client.pem")
    common = {"trustRoot": ours.trustRoot, "acceptableProtocols": [b"jobmesh-pb"]}
    for options, reason in [
        (ssl.CertificateOptions(**common), "it gave no certificate"),
        (ssl.CertificateOptions(theirs.privateKey, theirs.certificate, **common), "belongs to another mesh"),
        (pb_client.tls_options(home / "agent.pem"), "the agent's certificate"),
        (ssl.CertificateOptions(ours.privateKey, ours.certificate, trustRoot=ours.trustRoot), "no jobmesh protocol"),
    ]:
        with pytest.raises(Exception) as refusal:
            await connect(agent, options)
        assert not isinstance(refusal.value, defer.TimeoutError)
        agent.logged(f"Refused a connection .*{reason}")
