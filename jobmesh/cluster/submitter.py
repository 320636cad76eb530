"""What one session has told the mesh about the caller: its environment, its modules and its functions."""

import logging
import marshal
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from jobmesh.cluster.blobs import Blob, Blobs
from jobmesh.cluster.callables import Callables
from jobmesh.cluster.functions import Head, Heads
from jobmesh.cluster.options import Options, is_named
from jobmesh.cluster.own_modules import OwnModules
from jobmesh.cluster.packing import Packer
from jobmesh.cluster.relay import log_levels
from jobmesh.cluster.session import NODES_SECONDS, Session
from jobmesh.protocols import calls
from jobmesh.protocols.orders import Answer
from jobmesh.protocols.startup import python_tag
from jobmesh.protocols.tasks import Profile

_NO_LEVEL = -1


class Preparation(NamedTuple):
    """What comes before the first task on a node, and before the first call in a worker."""

    setup: bytes = b""
    initializer: Callable[..., object] | None = None
    initargs: tuple[Any, ...] = ()
    calls_per_worker: int | None = None


class Submitter:
    def __init__(self, session: Session, preparation: Preparation) -> None:
        self.session, self.preparation = session, preparation
        self.packer = Packer(Blobs(lambda: session.job))
        self._heads, self._modules = Heads(self.packer), OwnModules()
        self.callables = Callables()
        self._lock = threading.RLock()
        self._slots: int | None = None
        self._profiles: dict[tuple[Options, bool], int] = {}
        self._defined: dict[int, Profile] = {}
        self._directory, self._environment = b"", {b"": b""}
        self._plan: tuple[Blob, ...] = ()  # the plan itself, then what its initializer needs
        self._plans: list[Blob] = []  # kept for good, since profiles name them
        self._module_count = self._import_count = 0
        self._path: list[str] = []
        session.on_finish.append(self._let_go)
        self._initializer: tuple[Any, Any] = None, ()
        if preparation.initializer is not None:
            whole = preparation.initializer, *preparation.initargs
            self._initializer = self.packer.pack(self.packer.new_pickler(), whole, preparation.initargs)

    def _let_go(self) -> None:
        """A cluster that has been shut down may stay around, and its files must not."""
        self._plan, self._plans, self._initializer = (), [], (None, ())
        self._heads.forget()
        self.packer.blobs.close()

    def head(self, function: object, companions: tuple[object, ...] = (), for_many: bool = False) -> Head:
        """`companions` are the classes and functions that the arguments name by their place alone."""
        # `logging` empties this cache whenever any level is set.
        if len(sys.modules) != self._module_count or _NO_LEVEL not in getattr(logging.root, "_cache", ()):
            logging.root.isEnabledFor(_NO_LEVEL)
            self._heads.forget()
        elif head := self._heads.known(function, companions):
            return head
        head = self._heads.make(function, for_many, companions)
        self._review_modules()
        return head

    def _review_modules(self) -> None:
        with self._lock:
            self._module_count, self._import_count = len(sys.modules), len(self.packer.imports)
            if self._modules.refresh(list(self.packer.imports)) or sys.path != self._path:
                self._plan, self._path = (), list(sys.path)
                self._profiles.clear()

    def profile(self, options: Options, for_calls: bool) -> int:
        """For a task that starts as the caller stands now."""
        if len(self.packer.imports) != self._import_count:
            self._review_modules()
        # The dictionary behind os.environ: comparing it costs a tenth of reading the environment anew.
        environment = os.environ._data  # type: ignore[attr-defined]
        if environment == self._environment and os.getcwdb() == self._directory:
            if (number := self._profiles.get((options, for_calls))) is not None:
                return number
        else:
            with self._lock:
                self._profiles.clear()
                self._directory, self._environment = os.getcwdb(), dict(environment)
        with self._lock:
            profile = options.profile()._replace(setup=self.preparation.setup)
            if for_calls:
                plan = self._plan = self._plan or self._send_plan()
                settings = marshal.dumps((calls.FORMAT, plan[0].number, os.fsdecode(options.cwd or b"")), 2)
                blobs = tuple(blob.number for blob in plan)
                profile = profile._replace(kind="call", python=python_tag(), blobs=blobs, worker=settings)
            number = self._profiles[options, for_calls] = self._define(profile)
            return number

    def _define(self, profile: Profile) -> int:
        number = self.session.job.define(profile)
        self._defined[number] = profile
        return number

    def avoiding(self, number: int, node: str) -> int | None:
        """The profile for calls that a node lacks a module for. None if no other node could take them."""
        profile = self._defined[number]
        excluded = tuple(sorted({*profile.excluded, node}))
        for other in self.session.recent_nodes():
            offered = {**other["resources"], "": other["slots"]}
            if (
                (other["state"], other["python"]) == ("up", profile.python)
                and other["name"] not in excluded
                and is_named(other, profile.nodes)
                and other["memory"] >= profile.memory
                and all(offered.get(name, 0) >= amount for name, amount in (*profile.resources, ("", profile.cpus)))
            ):
                return self._define(profile._replace(excluded=excluded))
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

    def _send_plan(self) -> tuple[Blob, ...]:
        """All that a new worker needs to know."""
        parcel, blobs = self._initializer
        plan = {
            "argv": [str(argument) for argument in sys.argv],
            "path": [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)],
            "own_path": list(self._modules.roots),
            "modules": self._modules.sources,
            "levels": log_levels(),
            "logs_configured": bool(logging.root.handlers),
            "calls_per_worker": self.preparation.calls_per_worker,
            "initializer": parcel,
        }
        self._plans.append(self.packer.blobs.put([marshal.dumps(plan)]))
        return self._plans[-1], *blobs
