"""A node that holds `agent.pem`, and says what no agent would. docs/deployment.md has what it is trusted with."""

import math
import os
from pathlib import Path

import pytest

from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages.tasks import BYPASS, EXITED, FILES, NOTES, OVERFLOW, STDERR, STDOUT, VALUE
from tests.protocols.test_bad_peers import Peer, rows
from tests.support.daemons import detach
from tests.support.processes import jobmesh, lines, start_jobmesh, wait_until

HOME = ("--controller", "home")


async def join(home, port, name="mock", jobs=(), **facts):
    peer = Peer(home, port, "agent", m.Facts(name, os.urandom(8).hex(), 1, 2**30, **facts))
    await peer.say([], m.Engage)
    await peer.say(rows(m.Inventory("s", 1.0, [], jobs)), m.Resume)
    return peer


async def given_a_task(home, port):
    peer = await join(home, port)
    assign = await peer.say([], m.Assign)
    return peer, (assign.job, *assign.tasks[0][:2])


def ending(key, code=0, seconds=1.0):
    return m.Report(1, [key], [(*key, EXITED, code, seconds, 1.0, 1, "", b"")], None)


async def answer(peer, key, *said):
    """Ends the task, and returns whether the controller has refused any of it."""
    await peer.say(rows(*said, ending(key)), m.Stored if said else m.Release)
    await peer.say(rows(m.Leaving()))
    return await peer.leave()


def heard(peer, kind):
    return [message for message in peer.heard if type(message) is kind]


@pytest.mark.parametrize("command", [["run", "echo", ":::", "a"], ["make"]])
async def test_a_node_cannot_have_a_file_shown_and_deleted(mesh, home, command):
    port = mesh.listening_controller()
    Path("private").write_text("private")
    Path("mario.ini").write_text("out:\n    touch out\n")
    client = start_jobmesh(command[0], *HOME, *command[1:])
    peer, key = await given_a_task(home, port)
    said = m.Output(*key, STDOUT, 0, b"x"), m.Output(*key, OVERFLOW, 0, os.path.abspath(b"private"))
    refused = await answer(peer, key, *said)
    if refused:  # Its task would wait for the node to return.
        client.kill()
    assert "private" not in client.communicate(timeout=60)[0]
    assert lines("private") == ["private"] and refused


@pytest.mark.parametrize("stream", [NOTES, VALUE, FILES, BYPASS, "an open file"])
async def test_a_node_cannot_write_to_a_descriptor_of_the_client(mesh, home, stream):
    """One of them is the client's link, on which it could give orders."""
    port = mesh.listening_controller()
    with open("open file", "wb") as file:
        client = start_jobmesh("exec", "true", pass_fds=[file.fileno()])
        stream = file.fileno() if stream == "an open file" else stream
    peer, key = await given_a_task(home, port)
    refused = await answer(peer, key, m.Output(*key, stream, 0, b"data"))
    if refused:  # Its task would wait for the node to return.
        client.kill()
    assert "Traceback" not in client.communicate(timeout=60)[1]
    assert refused and not Path("open file").read_bytes()


async def test_a_slot_is_a_number_in_the_name_of_a_result_and_in_the_log(mesh, home):
    port = mesh.listening_controller()
    client = start_jobmesh("run", *HOME, "--results", "out/{%}", "--joblog", "log", "echo {%}", ":::", "a")
    peer, key = await given_a_task(home, port)
    await answer(peer, key, m.Output(*key, NOTES, 0, b"../elsewhere"), m.Output(*key, STDOUT, 0, b"x"))
    client.communicate(timeout=60)
    assert sorted(os.listdir()) == ["log", "out"] and lines("log")[1].endswith("\techo 0")


async def test_a_node_gets_no_data_of_a_job_that_it_was_not_sent(mesh, home):
    port = mesh.listening_controller()
    jobmesh("submit", "--hold", "--wrap", "echo secret")
    peer = await join(home, port, jobs=[1])
    await peer.say(rows(m.Fetch(1, 1, 0), m.Fetch(1, 2, 0)))
    jobmesh("submit", "--wrap", "echo its own")
    await peer.say([], m.Assign)
    await peer.say(rows(m.Fetch(2, 2, 0)))
    await peer.until(lambda: any(piece.job == 2 for piece in heard(peer, m.BlobData)))
    assert {piece.job for piece in heard(peer, m.BlobData)} == {2}
    await peer.leave()


async def test_data_that_was_asked_for_too_early_comes_with_the_job(mesh, home):
    """After a restart of the controller, an agent asks again for what it was fetching."""
    port = mesh.listening_controller()
    jobmesh("submit", "--hold", "--wrap", "echo at last")
    peer = await join(home, port, jobs=[1])
    await peer.say(rows(m.Fetch(1, 2, 0), m.Beat(2.0, 1.0, 0.1)), m.Echo)
    jobmesh("release", "1")
    assert b"echo at last" in (await peer.say([], m.BlobData)).data
    await peer.leave()


async def test_an_early_fetch_past_the_end_of_a_blob_ends_only_its_link(mesh, home):
    port = mesh.listening_controller()
    jobmesh("submit", "--hold", "--wrap", "true")
    peer = await join(home, port, jobs=[1])
    await peer.say(rows(m.Fetch(1, 2, 10**9), m.Beat(2.0, 1.0, 0.1)), m.Echo)
    jobmesh("release", "1")
    mesh.daemons[0].logged("Refused a message.*has no byte")
    await peer.leave()
    jobmesh("jobs")


async def test_a_node_has_no_say_in_the_job_of_another(mesh, home):
    port = mesh.listening_controller("-S", "1/:")
    task = "touch started; until test -e go; do sleep 0.05; done"
    run = start_jobmesh("run", *HOME, "sh -c", ":::", task)
    wait_until(Path("started").exists)
    peer = await join(home, port)
    await peer.say(rows(m.JobOutput(1, STDERR, b"intruder"), m.Beat(2.0, 1.0, 0.1)), m.Echo)
    await peer.leave()
    Path("go").touch()
    assert "intruder" not in run.communicate(timeout=60)[1]


async def test_a_node_cannot_end_the_stdin_of_a_task_elsewhere(mesh, home):
    port = mesh.listening_controller("-S", "1/:")
    reading, writing = os.pipe()
    client = start_jobmesh("exec", "cat", stdin=reading)
    os.close(reading)
    with open(writing, "w", buffering=1) as stdin:
        stdin.write("first\n")
        assert client.stdout.readline() == "first\n"
        peer = await join(home, port)
        await peer.say(rows(m.Consumed(1, 0, -1), m.Beat(2.0, 1.0, 0.1)), m.Echo)
        await peer.leave()
        stdin.write("second\n")
    assert client.communicate(timeout=30)[0] == "second\n"


@pytest.mark.parametrize(("code", "seconds"), [(256, 1.0), (2**40, 1.0), (-1000, 1.0), (0, 1e12)])
async def test_an_end_that_no_process_can_have_is_refused(mesh, home, code, seconds):
    port = mesh.listening_controller()
    detach("true", ":::", "a")
    peer, key = await given_a_task(home, port)
    await peer.say(rows(ending(key, code, seconds)), m.Release)
    assert await peer.leave()
    jobmesh("history", "--csv", "--attempts")


async def test_a_clock_that_shows_no_time_is_refused(mesh, home):
    peer = await join(home, mesh.listening_controller(), clock=math.inf)
    jobmesh("nodes", "check", status=None)
    assert await peer.leave()
