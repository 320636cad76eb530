"""`ControllerCore` is the only way to change the core, and its callers have nothing to remember."""

import ast
from pathlib import Path

import pytest

from jobmesh.controller.core import core, model
from jobmesh.controller.core.model import Counts, StopRequest
from jobmesh.controller.core.states import (
    ABANDONED,
    ASSIGNED,
    AWAY,
    CONNECTING,
    DISPLACED,
    DONE,
    ENDED,
    FORGOTTEN,
    LOST,
    PLACED,
    READY,
    RETURNED,
    RETURNING,
    RUNNING,
    SILENT,
    UP,
    WAITING,
)
from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.codec import pack
from jobmesh.protocols.messages.tasks import CANCELLED, JobSpec
from jobmesh.protocols.transitions import IllegalTransition
from tests.support.cores import Mesh, key_of, running_task

CORE = Path(core.__file__).parent
COMMANDS = {
    "set_pause": lambda node, job: ["the disk is full"],
    "set_back_pressure": lambda node, job: [False],
    "open_job": lambda node, job: [9, "", JobSpec()],
    "edit_job": lambda node, job: [job, c.Seal()],
    "cut_short": lambda node, job: [job, "its client went"],
    "cancel": lambda node, job: [job, None, 0.0, ""],
    "drop_waiting": lambda node, job: [job, 0, 9],
    "withdraw": lambda node, job: [job, [0], lambda *_: None],
    "hold": lambda node, job: [job, True],
    "set_limits": lambda node, job: [job, 1, 1],
    "signal": lambda node, job: [job, None, "USR1", ""],
    "interrupt": lambda node, job: [job, [0], 0.0],
    "relay_input": lambda node, job: [job, m.Input(job.id, 0, 0, b"")],
    "release_blob": lambda node, job: [job, 1],
    "restore": lambda node, job: [[], [], 0.0],
    "greeted": lambda node, job: [node.peer, node.facts, node.source, 0.0],
    "received": lambda node, job: [node, m.Beat(0.0, 0.0, 0.0), 0.0],
    "unlinked": lambda node, job: [node, "cut", False],
    "drain": lambda node, job: [node.name, True],
    "dismiss": lambda node, job: [node, "enough"],
    "wind_down": lambda node, job: [node, "it is old"],
    "remove_node": lambda node, job: [node.name],
    "retire": lambda node, job: [node],
    "extend_lease": lambda node, job: [node, lambda: None],
    "recount_slots": lambda node, job: [],
    "add_source": lambda node, job: [model.NodeSource("agent://b", "agent")],
    "remove_source": lambda node, job: [node.source],
    "unreachable": lambda node, job: [node.source, "refused"],
    "source_changed": lambda node, job: [node.source, "pending"],
}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_asks_for_the_flush_that_acts_on_it(name):
    mesh, node, job, _ = running_task(listed=True)
    assert not mesh.flush_requested
    getattr(mesh.core, name)(*COMMANDS[name](node, job))
    assert mesh.flush_requested
    mesh.flush()


def test_what_is_repeated_after_each_flush_asks_for_no_other():
    mesh, node, _, _ = running_task()
    mesh.core.dismiss(node, "enough")
    mesh.flush()
    mesh.core.dismiss(node, "enough")
    mesh.core.wind_down(node, "it is old")
    mesh.core.confirm(node)
    assert not mesh.flush_requested


def test_signals_and_time_limits_go_only_to_the_named_tasks_that_run():
    mesh = Mesh()
    node = mesh.join(slots=4)
    other, job = mesh.submit(), mesh.submit(tasks=3)
    mesh.start(node, 3)
    mesh.core.signal(job, None, "USR1", "")
    mesh.core.signal(job, [1, 2], "USR2", "")
    mesh.core.interrupt(job, [0, 2, 9], 5.0)
    signals = [(job.id, 0, "USR1"), (job.id, 1, "USR1"), (job.id, 1, "USR2")]
    assert [signal[:3] for signal in node.peer.take(m.Signal)] == signals and other.tasks[0].running
    assert node.peer.take(m.TimeLimit) == [m.TimeLimit([(job.id, 0)], 5.0)]


def test_only_tasks_that_their_jobs_let_start_count_as_startable():
    mesh = Mesh()
    free, limited = mesh.submit(tasks=5, array=True), mesh.submit(JobSpec(limit=2), tasks=5)
    mesh.submit(JobSpec(held=True))
    assert [(family.job, count) for family, count, _ in mesh.core.startable_tasks()] == [(free, 5), (limited, 2)]


def test_a_node_goes_through_its_states():
    mesh = Mesh()
    node = mesh.greet()
    events = [
        (lambda: None, CONNECTING),
        (lambda: mesh.tell(node, m.Inventory("s", mesh.now, [], [])), UP),
        (lambda: mesh.wait(8, silent=[node]), SILENT),
        (lambda: mesh.tell(node, m.Beat(mesh.now, 0.0, 0.0)), RETURNING),
        (lambda: mesh.tell(node, m.Inventory("s", mesh.now, [], [])), UP),
        (lambda: mesh.unlink(node), AWAY),
        (lambda: mesh.wait(8), LOST),
        (lambda: mesh.core.remove_node("a"), FORGOTTEN),
    ]
    for event, state in events:
        event()
        assert node.state is state


def test_a_task_and_its_attempts_go_through_their_states():
    mesh = Mesh()
    node = mesh.join()
    first, task = mesh.submit(tasks=2, after={1: [0]}).tasks.values()
    events = [
        (lambda: None, WAITING, None),
        (lambda: mesh.end(first), PLACED, ASSIGNED),
        (lambda: (mesh.core.drain("a", True), mesh.answer_recall(node)), READY, RETURNED),
        (lambda: (mesh.core.drain("a", False), mesh.flush(), mesh.start(node)), PLACED, RUNNING),
        (lambda: mesh.wait(8, silent=[node]), DISPLACED, RUNNING),
        (lambda: mesh.rejoin(node, age=8.0), PLACED, RUNNING),
        (lambda: mesh.unlink(node, dead=True), READY, ABANDONED),
        (lambda: mesh.end_one(mesh.join("b")), DONE, ENDED),
    ]
    for event, *states in events:
        event()
        assert [task.state, task.attempt_state] == states


def test_an_attempt_that_has_started_cannot_be_taken_back():
    mesh, _, _, task = running_task()
    with pytest.raises(IllegalTransition):
        mesh.scheduler.take_back(task)


@pytest.mark.parametrize("silence", [0, 8])
def test_an_agent_that_says_what_it_holds_unasked_breaks_no_invariant(silence):
    mesh, node, _, task = running_task()
    mesh.wait(silence, silent=[node])
    mesh.tell(node, m.Inventory("s", mesh.now, [(*key_of(task), 1.0)], []))
    assert node.up and task.running


def test_what_the_journal_stores_of_the_core_keeps_its_form():
    assert pack(StopRequest(CANCELLED, "why", 2.0)) == pack(("cancelled", "why", 2.0))
    assert [model.Charge.NONE, model.Charge.FAILURE, model.Charge.LOSS] == [0, 1, 2]
    assert model.INCOMPLETE_MARK == "it is incomplete"


def _intrusions(source):
    """It goes by the names of variables, since it knows no types."""
    owners = {"node", "task", "job", "live", "source", "family", "core", "_core"}
    changers = {"send", "send_ahead", "drop", "send_if_up", "recall", "describe", "expand", "settle_counts"}
    changers |= {"add", "append", "clear", "cut", "discard", "pop", "remove", "setdefault", "update"}

    def is_of_the_core(value):
        while isinstance(value, ast.Attribute | ast.Subscript):
            if getattr(value, "attr", "") in owners:
                return True
            value = value.value
        return getattr(value, "id", "") in owners

    for part in ast.walk(ast.parse(source)):
        if isinstance(part, ast.Attribute) and is_of_the_core(part.value):
            is_call = part.attr in changers and (part.attr in ("send_if_up", "recall") or hasattr(part.value, "attr"))
            if (
                is_call
                or (part.attr.startswith("_") and not hasattr(Counts, part.attr))
                or not isinstance(part.ctx, ast.Load)
            ):
                yield ast.unparse(part)
        elif isinstance(part, ast.Subscript) and hasattr(part.value, "attr") and is_of_the_core(part.value):
            is_changed = not isinstance(part.ctx, ast.Load)
            if is_changed:
                yield ast.unparse(part)


@pytest.mark.parametrize(
    "line",
    ["self.node.draining = True", "task.node.peer.send(x)", "core._scheduler", "del job.tasks[1]", "node.recall([])"],
)
def test_an_intrusion_would_be_found(line):
    assert list(_intrusions(line))


def test_nothing_outside_the_core_reaches_into_it():
    files = [path for path in CORE.parent.rglob("*.py") if CORE not in path.parents]
    files.remove(CORE.parent / "client" / "client.py")  # whose jobs are a client's handles
    found = {str(path): list(_intrusions(path.read_text())) for path in files}
    assert len(files) > 30 and not {name: lines for name, lines in found.items() if lines}
