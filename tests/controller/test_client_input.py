"""Whatever a client sends is refused by name, or is fit to be stored, replayed and passed on to a node."""

import math
import random
import sqlite3

import pytest

from jobmesh.controller.api.report_requests import Reports
from jobmesh.controller.client import embed
from jobmesh.controller.storage.database import pack_step
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.codec import pack, unpack
from jobmesh.protocols.messages.tasks import Command, Condition, JobSpec, Profile
from tests.controller.test_standing import kill_controller, states
from tests.protocols.test_bad_peers import CONVERSATIONS, ODD
from tests.support.daemons import ask, detach
from tests.support.processes import jobmesh, wait_until

TRUE = Command(b"true").pack()


def test_steps_that_could_not_be_replayed_or_sent_on_are_refused(home):
    jobmesh("up")
    running = int(detach("sleep", ":::", "600"))
    with embed.connect("home") as client:
        for spec, profile, payload, reason in [
            (JobSpec(conditions=(Condition("finished", running),)), Profile(), TRUE, "no kind of condition 'finished'"),
            (JobSpec(conditions=(Condition("time", delay=math.inf),)), Profile(), TRUE, "would never come"),
            (JobSpec(hold_after=("begun", 1)), Profile(), TRUE, "cannot be held after tasks have 'begun'"),
            (JobSpec(), Profile(kind="script"), TRUE, "no kind of task 'script'"),
            (JobSpec(), Profile(), bytes(2**26 + 1), "a task may hold 64 MiB"),
        ]:
            job = client.open(spec, follow=False)
            job.add(1, job.define(profile), payload)
            job.seal()
            with pytest.raises(JobmeshError, match=reason):
                job.wait_until_stored()
    kill_controller(home)
    jobmesh("up")
    wait_until(lambda: states(running) == ["running"])


def test_a_number_is_not_taken_twice_across_a_restart(home):
    jobmesh("up")
    with embed.connect("home") as client:
        job = client.open(JobSpec(), follow=False)
        job.add(1, job.define(Profile()), TRUE)
        wait_until(lambda: states(job.wait_until_stored()) == ["succeeded"])
        kill_controller(home)
        jobmesh("up")
        job.add(1, job.define(Profile()), TRUE)
        with pytest.raises(JobmeshError, match="must rise"):
            job.wait_until_stored()


def test_a_bad_argument_is_refused_by_name():
    job = int(detach("sleep", ":::", "600"))
    wait_until(lambda: states(job) == ["running"])
    with embed.connect("home") as client:
        for verb, arguments, reason in [
            ("cancel", {"grace": None}, "cannot cancel: grace is None, where float is needed"),
            ("cancel", {"reason": 5}, "reason is int"),
            ("cancel", {"tasks": ["1"]}, "tasks is str"),
            ("cancel", {"gently": True}, "there is no argument 'gently'"),
            ("hold", {"held": {}}, "held is dict"),
            ("limit", {"at_once": -1, "per_node": 0}, "at_once is not from 0"),
            ("drop_waiting", {"first": 5, "last": 2}, "no task lies from 5 to 2"),
        ]:
            with pytest.raises(JobmeshError, match=reason):
                client.ask(verb, job=job, **arguments)
    assert states(job) == ["running"]


def test_no_question_and_no_condition_costs_the_controller_or_its_node(mesh):
    controller, chance = mesh.controller("-S", "2/:"), random.Random(5)
    # Left out: those that reach out to hosts, open a port, or are meant to stop the controller or a node.
    verbs = sorted({*dir(Reports)} - {"serve", "add_nodes", "remove_nodes", "dashboard", "stop", "slots"})
    verbs = [verb for verb in verbs if not verb.startswith("_")]
    odd = [value for values in ODD.values() for value in values if value != 2**64 - 1]
    kinds = ["succeeded", "failed", "ended", "started", "each", "namesakes", "time", "x"]
    with embed.connect("home") as client:
        for _ in range(CONVERSATIONS):
            first = len(client.ask("jobs"))
            conditions = [
                Condition(chance.choice(kinds), first + chance.randint(-1, 2), chance.choice([None, 1, -1]), delay)
                for delay in chance.sample([0.0, 0.0, -1.0, 1e11], chance.choice([0, 0, 1, 2]))
            ]
            job = client.open(JobSpec(conditions=tuple(conditions), any_condition=chance.random() < 0.3), follow=False)
            job.add_array([(0, 4, 1)], job.define(Profile()), Command(b"sleep 600").pack())
            job.seal()
            for verb in chance.sample(verbs, 8):
                names = [name for name in getattr(Reports, verb).__annotations__ if name != "return"]
                arguments = {name: chance.choice(odd if chance.random() < 0.5 else [1, 2, [1]]) for name in names}
                arguments = {name: value for name, value in arguments.items() if chance.random() < 0.8}
                client.ask_later(verb, arguments | ({"job": job.token} if "job" in names else {}))
            job.cancel(grace=0)
        client.ask("drain", nodes=[])  # which is answered once all before it is stored
    assert "Lost the link" not in controller.log
    controller.kill()
    mesh.controller("-S", "2/:")
    assert jobmesh("run", "--controller", "home", "echo", ":::", "well").stdout == "well\n"
    wait_until(lambda: all(job["ended"] for job in ask("jobs")))


def test_a_journal_of_format_1_that_holds_such_input_is_mended(home):
    jobmesh("up", "-S", "1/:")
    running, waiting = (detach("sleep", ":::", "600") for _ in range(2))
    wait_until(lambda: states(running) == ["running"])
    jobmesh("down")
    spec = JobSpec(conditions=(Condition("finished", 1),))
    with sqlite3.connect(home / "journal.db") as sql:
        ((node,),) = sql.execute("SELECT record FROM nodes")
        sql.execute("UPDATE nodes SET record = ?", [pack(unpack(node)[:8])])
        sql.execute("UPDATE attempts SET verdict = ?", [pack(("cancelled", "", None))])
        sql.execute("UPDATE jobs SET spec = ? WHERE id = ?", [pack(spec), waiting])
        sql.execute("UPDATE steps SET step = ? WHERE job = ? AND number = 0", [pack_step(c.Open(spec)), waiting])
        sql.execute("PRAGMA user_version = 1")
    sql.close()
    jobmesh("up")
    assert "no kind of condition 'finished'" in jobmesh("wait", running, waiting, status=137).stderr
    assert [job["state"] for job in ask("jobs")] == ["cancelled"] * 2
