"""The states of tasks, attempts and nodes, and every change that they may go through."""

from enum import auto
from typing import Literal

from jobmesh.protocols.transitions import State, Transitions


class TaskState(State):
    READY = auto()  # in the queue
    WAITING = auto()  # for earlier tasks of its job
    PLACED = auto()  # it has an attempt on a node
    DISPLACED = auto()  # its node is past its patience, so it is in the queue as well
    DONE = auto()  # it has its one result


class AttemptState(State):
    ASSIGNED = auto()  # sent to a node, and possibly started
    RUNNING = auto()  # its node has said that it started
    RETURNED = auto()  # it never started, and does not count
    ENDED = auto()  # its node has reported its end
    ABANDONED = auto()  # it may have run, and no report of it will be taken


class NodeState(State):
    AWAY = auto()  # no link, within its patience
    CONNECTING = auto()  # linked, and asked what it holds
    UP = auto()  # linked, reconciled and within its patience
    SILENT = auto()  # linked, past its patience
    RETURNING = auto()  # past its patience, and asked what it holds
    LOST = auto()  # no link, and dead or past its patience
    FORGOTTEN = auto()  # it holds nothing, and is not expected back


# A module's names are much quicker to look up than an enum's members.
READY, WAITING, PLACED, DISPLACED, DONE = TaskState
ASSIGNED, RUNNING, RETURNED, ENDED, ABANDONED = AttemptState
AWAY, CONNECTING, UP, SILENT, RETURNING, LOST, FORGOTTEN = NodeState

TaskEvent = Literal["block", "unblock", "place", "requeue", "displace", "reconcile", "end"]
TASK_TRANSITIONS = Transitions[TaskState, TaskEvent](
    {
        READY: {"block": WAITING, "place": PLACED, "end": DONE},
        WAITING: {"unblock": READY, "end": DONE},
        PLACED: {"requeue": READY, "displace": DISPLACED, "end": DONE},
        DISPLACED: {"requeue": READY, "reconcile": PLACED, "end": DONE},
    }
)

AttemptEvent = Literal["start", "return", "report", "abandon"]
ATTEMPT_TRANSITIONS = Transitions[AttemptState, AttemptEvent](
    {
        ASSIGNED: {"start": RUNNING, "return": RETURNED, "report": ENDED, "abandon": ABANDONED},
        RUNNING: {"report": ENDED, "abandon": ABANDONED},
    }
)

# An agent may say what it holds without being asked, so a node with a link can always be reconciled.
NodeEvent = Literal["engage", "reconcile", "resize", "unlink", "expire", "die", "forget"]
NODE_TRANSITIONS = Transitions[NodeState, NodeEvent](
    {
        AWAY: {"engage": CONNECTING, "expire": LOST, "die": LOST, "forget": FORGOTTEN},
        CONNECTING: {"reconcile": UP, "unlink": AWAY, "expire": RETURNING, "die": LOST},
        UP: {"reconcile": UP, "resize": CONNECTING, "unlink": AWAY, "expire": SILENT, "die": LOST},
        SILENT: {"engage": RETURNING, "reconcile": UP, "unlink": LOST, "die": LOST},
        RETURNING: {"reconcile": UP, "unlink": LOST, "die": LOST},
        LOST: {"engage": RETURNING, "die": LOST, "forget": FORGOTTEN},
    }
)
