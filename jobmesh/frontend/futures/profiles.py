"""The profiles of one job, which follow the caller's directory and environment."""

import os
import posix
import threading
from collections.abc import Callable

from jobmesh.frontend.futures.options import TaskOptions
from jobmesh.frontend.futures.session import NODES_SECONDS, JobSession
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.tasks import Profile, node_labels

ProfileAdapter = Callable[[Profile, TaskOptions], Profile]  # makes a command's profile one for another kind of task


class Profiles:
    """For any number of threads. A profile is known by its number."""

    def __init__(self, session: JobSession, setup: bytes) -> None:
        self._session, self._setup = session, setup
        self._lock = threading.RLock()
        self._current: dict[tuple[TaskOptions, ProfileAdapter | None], int] = {}
        self._defined: dict[int, Profile] = {}
        self._directory = b""  # for which `_current` holds
        self._environment: dict[bytes, bytes] = {}
        session.on_finish.append(self._current.clear)

    def current(self, options: TaskOptions, adapter: ProfileAdapter | None = None) -> int:
        """For a task that starts as the caller stands now."""
        # `os.environ` keeps its variables in this dictionary. Comparing that costs a tenth of reading them anew.
        if posix.environ == self._environment and os.getcwdb() == self._directory:
            if (number := self._current.get((options, adapter))) is not None:
                return number
        else:
            with self._lock:
                self._current.clear()
                self._directory, self._environment = os.getcwdb(), dict(posix.environ)
        self._check_groups(options.nodes)
        with self._lock:
            profile = options.profile()._replace(setup=self._setup)
            number = self._define(adapter(profile, options) if adapter else profile)
            self._current[options, adapter] = number
            return number

    def _check_groups(self, nodes: tuple[str, ...]) -> None:
        """An embedded controller fails such tasks by itself, and a standing one would wait for the group to come."""
        if self._session.is_standing and (groups := [name[1:] for name in nodes if name.startswith("@")]):
            from jobmesh.frontend.node_groups import has_groups

            has_groups(self._session.client.ask(requests.ListNodes(settled=NODES_SECONDS)), groups)

    def _define(self, profile: Profile) -> int:
        number = self._session.job.define(profile)
        self._defined[number] = profile
        return number

    def avoiding(self, number: int, node: str) -> int | None:
        """The same profile without that node. None if no other node could take the tasks."""
        profile = self._defined[number]
        profile = profile._replace(excluded=tuple(sorted({*profile.excluded, node})))
        for other in self._session.recent_nodes():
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
