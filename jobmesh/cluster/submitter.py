"""What one session has told the mesh about the caller: its environment, its modules and its functions."""

import marshal
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from jobmesh.cluster.headers import Heads
from jobmesh.cluster.modules.worker_config import Plan
from jobmesh.cluster.script.packer import Packer
from jobmesh.frontend.futures.blobs import Blobs
from jobmesh.frontend.futures.options import Options
from jobmesh.frontend.futures.session import NODES_SECONDS, Session
from jobmesh.protocols import calls
from jobmesh.protocols.messages.client_messages import Answer
from jobmesh.protocols.messages.tasks import Profile, node_labels
from jobmesh.protocols.system.startup import python_tag


class Preparation(NamedTuple):
    """What comes before the first task on a node, and before the first call in a worker."""

    setup: bytes = b""
    initializer: Callable[..., object] | None = None
    initargs: tuple[Any, ...] = ()
    calls_per_worker: int | None = None


class Submitter:
    def __init__(self, session: Session, preparation: Preparation) -> None:
        self.session, self.preparation = session, preparation
        self.packer = Packer(Blobs(lambda: session.job), lambda: session.pump.has_other_hosts)
        self.heads = Heads(self.packer, preparation.calls_per_worker)
        self._lock = threading.RLock()
        self._slots: int | None = None
        self._profiles: dict[tuple[Options, Plan | None], int] = {}
        self._defined: dict[int, Profile] = {}
        self._directory, self._environment = b"", {b"": b""}
        session.on_finish.append(self._let_go)
        if preparation.initializer is not None:
            session.pump.has_initializer = True
            self.heads.set_initializer(preparation.initializer, preparation.initargs)

    def _let_go(self) -> None:
        """A cluster that has been shut down may stay around, and its files must not."""
        self.heads.close()
        self._profiles.clear()
        self.packer.blobs.close()

    def profile(self, options: Options, plan: Plan | None = None) -> int:
        """For a task that starts as the caller stands now: a command, or with a `plan` a call."""
        # The dictionary behind os.environ: comparing it costs a tenth of reading the environment anew.
        environment = os.environ._data  # type: ignore[attr-defined]
        if environment == self._environment and os.getcwdb() == self._directory:
            if (number := self._profiles.get((options, plan))) is not None:
                return number
        else:
            with self._lock:
                self._profiles.clear()
                self._directory, self._environment = os.getcwdb(), dict(environment)
        self._check_groups(options.node)
        with self._lock:
            profile = options.profile()._replace(setup=self.preparation.setup)
            if plan is not None:
                blobs = tuple(blob.number for blob in plan.blobs)
                settings = marshal.dumps((calls.FORMAT, blobs[0], os.fsdecode(options.cwd or b"")), 2)
                profile = profile._replace(kind="call", python=python_tag(), blobs=blobs, worker=settings)
            number = self._profiles[options, plan] = self._define(profile)
            return number

    def _check_groups(self, nodes: tuple[str, ...]) -> None:
        """An embedded controller fails such tasks by itself, and a standing one would wait for the group to come."""
        if self.session.is_standing and (groups := [name[1:] for name in nodes if name.startswith("@")]):
            from jobmesh.frontend.node_groups import has_groups

            has_groups(self.session.client.ask("nodes", settled=NODES_SECONDS), groups)

    def _define(self, profile: Profile) -> int:
        number = self.session.job.define(profile)
        self._defined[number] = profile
        return number

    def avoiding(self, number: int, node: str) -> int | None:
        """The profile for calls that a node lacks a module for. None if no other node could take them."""
        profile = self._defined[number]
        profile = profile._replace(excluded=tuple(sorted({*profile.excluded, node})))
        for other in self.session.recent_nodes():
            if (
                other["state"] == "up"
                and profile.selects(node_labels(other["name"], other["address"], other["groups"]))
                and profile.fits(other["slots"], other["memory"], other["python"], other["resources"])
            ):
                return self._define(profile)
        return None

    def ahead_of(self, number: int) -> int:
        profile = self._defined[number]
        return self._define(profile._replace(priority=profile.priority + 1))

    def slots(self) -> int:
        """Of all the nodes. Never blocks, and so is 0 until the controller has said."""

        def answered(answer: Answer) -> None:
            self._slots = sum(node["slots"] for node in answer.value or ())

        if self._slots is None:
            self._slots = 0
            self.session.client.ask_later("nodes", {"settled": NODES_SECONDS}, answered)
        return self._slots
