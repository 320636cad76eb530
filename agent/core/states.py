"""The states of an attempt and of a controller's session, and every change that can happen to them."""

from enum import auto
from typing import Literal

from jobmesh.protocols.transitions import State, Transitions


class AgentAttemptState(State):
    PREPARING = auto()  # It waits for blobs, its job's set-up, or free memory.
    WAITING = auto()  # for a lane
    QUEUED = auto()  # in a lane, behind another attempt
    RUNNING = auto()
    STOPPING = auto()  # Its result will be that of its stop request.
    ABANDONED = auto()  # It is being killed, and nobody wants its output or its result.
    TERMINATED = auto()  # A TERM has ended it. The result is held back, since the agent may get the same TERM.
    ENDED = auto()  # Its result is kept until the controller has stored it.
    FORGOTTEN = auto()


class SessionState(State):
    UNLINKED = auto()
    RECONCILING = auto()  # The controller has been told what is held, and has yet to say what is still wanted.
    ACTIVE = auto()
    HANDING_IN = auto()  # Its tasks are being killed, and the results from before are still reported.
    ENDING = auto()  # Its tasks are being killed, and nothing is reported.
    CLEANING_UP = auto()  # Its files are being removed.
    CLOSED = auto()


AttemptEvent = Literal[
    "prepare", "fail", "queue", "start", "take back", "stop", "abandon", "end", "end by TERM", "confirm", "store"
]
SessionEvent = Literal["engage", "resume", "unlink", "end", "give up", "clean up", "close"]
_A, _S = AgentAttemptState, SessionState

ATTEMPT_TRANSITIONS = Transitions[AgentAttemptState, AttemptEvent](
    {
        _A.PREPARING: {"prepare": _A.WAITING, "fail": _A.ENDED, "stop": _A.ENDED, "abandon": _A.FORGOTTEN},
        _A.WAITING: {"queue": _A.QUEUED, "start": _A.RUNNING, "stop": _A.ENDED, "abandon": _A.FORGOTTEN},
        _A.QUEUED: {"start": _A.RUNNING, "take back": _A.WAITING, "stop": _A.STOPPING, "abandon": _A.ABANDONED},
        _A.RUNNING: {
            "end": _A.ENDED,
            "end by TERM": _A.TERMINATED,
            "take back": _A.WAITING,
            "stop": _A.STOPPING,
            "abandon": _A.ABANDONED,
        },
        # A runner may start a queued attempt, and be told to stop it, before the core hears that the last has ended.
        _A.STOPPING: {
            "start": _A.STOPPING,
            "end": _A.ENDED,
            "take back": _A.WAITING,
            "stop": _A.STOPPING,
            "abandon": _A.ABANDONED,
        },
        _A.ABANDONED: {"start": _A.ABANDONED, "stop": _A.ABANDONED, "end": _A.FORGOTTEN, "take back": _A.FORGOTTEN},
        _A.TERMINATED: {"confirm": _A.ENDED, "abandon": _A.FORGOTTEN},
        _A.ENDED: {"store": _A.FORGOTTEN, "abandon": _A.FORGOTTEN},
    }
)

SESSION_TRANSITIONS = Transitions[SessionState, SessionEvent](
    {
        _S.UNLINKED: {"engage": _S.RECONCILING, "end": _S.ENDING, "give up": _S.ENDING},
        _S.RECONCILING: {
            "engage": _S.RECONCILING,
            "resume": _S.ACTIVE,
            "unlink": _S.UNLINKED,
            "end": _S.ENDING,
            "give up": _S.ENDING,
        },
        _S.ACTIVE: {
            "engage": _S.RECONCILING,
            "resume": _S.ACTIVE,
            "unlink": _S.UNLINKED,
            "end": _S.HANDING_IN,
            "give up": _S.ENDING,
        },
        _S.HANDING_IN: {"engage": _S.ENDING, "unlink": _S.ENDING, "give up": _S.ENDING, "clean up": _S.CLEANING_UP},
        _S.ENDING: {"engage": _S.ENDING, "unlink": _S.ENDING, "give up": _S.ENDING, "clean up": _S.CLEANING_UP},
        _S.CLEANING_UP: {
            "engage": _S.CLEANING_UP,
            "unlink": _S.CLEANING_UP,
            "give up": _S.CLEANING_UP,
            "close": _S.CLOSED,
        },
    }
)
