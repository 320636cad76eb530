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
# Before Python 3.12, looking a member up in its enum costs as much as a transition.
PREPARING, WAITING, QUEUED, RUNNING, STOPPING, ABANDONED, TERMINATED, ENDED, FORGOTTEN = AgentAttemptState
UNLINKED, RECONCILING, ACTIVE, HANDING_IN, ENDING, CLEANING_UP, CLOSED = SessionState

ATTEMPT_TRANSITIONS = Transitions[AgentAttemptState, AttemptEvent](
    {
        PREPARING: {"prepare": WAITING, "fail": ENDED, "stop": ENDED, "abandon": FORGOTTEN},
        WAITING: {"queue": QUEUED, "start": RUNNING, "stop": ENDED, "abandon": FORGOTTEN},
        QUEUED: {"start": RUNNING, "take back": WAITING, "stop": STOPPING, "abandon": ABANDONED},
        RUNNING: {
            "end": ENDED,
            "end by TERM": TERMINATED,
            "take back": WAITING,
            "stop": STOPPING,
            "abandon": ABANDONED,
        },
        # A runner may start a queued attempt, and be told to stop it, before the core hears that the last has ended.
        STOPPING: {"start": STOPPING, "end": ENDED, "take back": WAITING, "stop": STOPPING, "abandon": ABANDONED},
        ABANDONED: {"start": ABANDONED, "stop": ABANDONED, "end": FORGOTTEN, "take back": FORGOTTEN},
        TERMINATED: {"confirm": ENDED, "abandon": FORGOTTEN},
        ENDED: {"store": FORGOTTEN, "abandon": FORGOTTEN},
    }
)

SESSION_TRANSITIONS = Transitions[SessionState, SessionEvent](
    {
        UNLINKED: {"engage": RECONCILING, "end": ENDING, "give up": ENDING},
        RECONCILING: {"engage": RECONCILING, "resume": ACTIVE, "unlink": UNLINKED, "end": ENDING, "give up": ENDING},
        ACTIVE: {"engage": RECONCILING, "resume": ACTIVE, "unlink": UNLINKED, "end": HANDING_IN, "give up": ENDING},
        HANDING_IN: {"engage": ENDING, "unlink": ENDING, "give up": ENDING, "clean up": CLEANING_UP},
        ENDING: {"engage": ENDING, "unlink": ENDING, "give up": ENDING, "clean up": CLEANING_UP},
        CLEANING_UP: {"engage": CLEANING_UP, "unlink": CLEANING_UP, "give up": CLEANING_UP, "close": CLOSED},
    }
)
