"""Whatever a client sends is refused by name, or is fit to be stored, replayed and passed on to a node."""

import math
import random
import sqlite3
from functools import partial
from types import UnionType
from typing import Annotated, Union, get_args, get_origin

import pytest

from jobmesh.controller.client import embed
from jobmesh.controller.storage.database import pack_edit
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.codec import pack, unpack
from jobmesh.protocols.messages.tasks import Command, Condition, JobSpec, Profile
from tests.controller.test_standing import kill_controller, states
from tests.protocols.test_bad_peers import CONVERSATIONS, ODD
from tests.support.daemons import ask, detach
from tests.support.processes import jobmesh, wait_until

TRUE = Command(b"true").pack()


def test_edits_that_could_not_be_replayed_or_sent_on_are_refused(home):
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
        for request, reason in [
            (requests.CancelTasks(job, grace=None), "cannot cancel: grace is None, where float is needed"),
            (requests.CancelTasks(job, reason=5), "reason is int"),
            (requests.CancelTasks(job, tasks=["1"]), "tasks is str"),
            (requests.CancelTasks(job, tasks=[2**64]), "cannot cancel: .*range"),
            (requests.HoldJob(job, held={}), "held is dict"),
            (requests.HoldJob("\udcff"), "cannot hold: job"),
            (requests.SetLimits(job, at_once=-1, per_node=0), "at_once is not from 0"),
            (requests.SetLimits(job, at_once=1), "per_node is missing"),
            (requests.CancelWaiting(job, first=5, last=2), "no task lies from 5 to 2"),
            (requests.StopController(kill="yes"), "kill is str"),
            (requests.OpenDashboard(2**16), "port is not from 0"),
            (requests.AddNodes(["local://\0"]), "is not a node"),
            (requests.AddNodes(["agent://127.0.0.1:99999"]), "99999"),
        ]:
            with pytest.raises(JobmeshError, match=reason):
                client.ask(request)
    assert states(job) == ["running"]


ANY_ODD = [value for values in ODD.values() for value in values if value != 2**64 - 1]
PLAUSIBLE = {int: [0, 1, 3, 4, 50], float: [0.5], str: ["running", "waiting", "cancelled", "", "CONT", "CONT", "3"]}
# What `show` and the dashboard read back, though only a node would run it.
ODD_PAYLOADS = [
    *ODD[bytes],
    pack((5,)),
    pack(([5],)),
    pack((b"x", (), 5, 0, 0, (5,))),
    Command(b"\0A:%s\0" % (b"9" * 30)).pack(),
]


def odd_value(annotation, chance):
    """One that has the type, and so is likely to reach the handler."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType, Annotated):
        return odd_value(arguments[0] if origin is Annotated else chance.choice(arguments), chance)
    if annotation is Profile:
        names = chance.sample(Profile._fields, 3)
        return Profile(**{name: odd_value(Profile.__annotations__[name], chance) for name in names})
    if origin is tuple and arguments[-1] is not ...:
        return [odd_value(argument, chance) for argument in arguments]
    if origin is not None:
        return [odd_value(arguments[0], chance) for _ in range(chance.randint(0, 3))]
    odd = [value for value in ODD[annotation] if value != 2**64 - 1]
    return chance.choice(PLAUSIBLE.get(annotation, odd) if chance.random() < 0.5 else odd)


def odd_request(kind, jobs, chance):
    fields = {
        name: odd_value(annotation, chance) if chance.random() < 0.9 else chance.choice(ANY_ODD)
        for name, annotation in kind.field_types.items()
        if chance.random() < (0.7 if name in vars(kind) else 0.97)
    }
    if "job" in fields and chance.random() < 0.9:
        fields["job"] = chance.choice(jobs).token
    return kind(**fields)


def test_no_request_and_no_condition_costs_the_controller_or_its_node(mesh):
    controller, chance = mesh.controller("-S", "2/:"), random.Random(5)
    # Left out: those that reach out to hosts, open a port, or are meant to stop the controller.
    left_out = (requests.AddNodes, requests.OpenDashboard, requests.StopController)
    request_kinds = [kind for kind in requests.BY_NAME.values() if kind not in left_out]
    jobs, answered = [], set()

    def note(request, outcome):
        if not isinstance(outcome, JobmeshError):
            answered.add(type(request))
        elif "malformed: " + request.wire_name in str(outcome):
            answered.add(outcome)

    kinds = ["succeeded", "failed", "ended", "started", "each", "namesakes", "time", "x"]
    with embed.connect("home") as client:
        for _ in range(CONVERSATIONS):
            first = len(client.ask(requests.ListJobs()))
            conditions = [
                Condition(chance.choice(kinds), first + chance.randint(-1, 2), chance.choice([None, 1, -1]), delay)
                for delay in chance.sample([0.0, 0.0, -1.0, 1e11], chance.choice([0, 0, 1, 2]))
            ]
            job = client.open(JobSpec(conditions=tuple(conditions), any_condition=chance.random() < 0.3), follow=False)
            job.add_array([(0, 4, 1)], job.define(Profile()), Command(b"sleep 600").pack())
            job.add(4, job.define(Profile()), chance.choice(ODD_PAYLOADS), after=[3])
            job.seal()
            jobs.append(job)
            for kind in chance.sample(request_kinds, 12):
                request = odd_request(kind, jobs[-3:], chance)
                client.ask_later(request, partial(note, request))
            job.cancel(grace=0)
        client.ask(requests.SetSlots(""))
        client.ask(requests.DrainNodes([]))  # which is answered once all before it is stored
        client.ask(requests.GetOverview(0, paced=True))
    assert answered == set(request_kinds)  # Each handler was reached, and no answer was malformed.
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
        sql.execute("UPDATE steps SET step = ? WHERE job = ? AND number = 0", [pack_edit(c.Open(spec)), waiting])
        sql.execute("PRAGMA user_version = 1")
    sql.close()
    jobmesh("up")
    assert "no kind of condition 'finished'" in jobmesh("wait", running, waiting, status=137).stderr
    assert [job["state"] for job in ask("jobs")] == ["cancelled"] * 2
