import os
import sys
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from types import TracebackType
from typing import Any, NamedTuple

from jobmesh import caller
from jobmesh.cluster.process import Process
from jobmesh.cluster.session import Session
from jobmesh.controller import embed
from jobmesh.controller.client import Client
from jobmesh.protocols.quantities import parse_node_timeout
from jobmesh.protocols.tasks import INLINE_BYTES, Command, Profile

Word = str | bytes | os.PathLike[str]
SETTLE_SECONDS = 30.0


class NodeInfo(NamedTuple):
    name: str
    address: str
    state: str
    reason: str
    slots: int
    busy: int
    memory: int
    resources: dict[str, int]


class Cluster:
    """Runs commands on this machine, or on the nodes that are named. Any thread may use it."""

    def __init__(
        self,
        nodes: str | Iterable[str] | None = None,
        *,
        slots: int | None = None,
        node_timeout: float | None = None,
    ) -> None:
        if slots is not None and slots <= 0:
            raise ValueError("slots must be greater than 0")
        if nodes is None and slots is None and os.environ.get("JOBMESH_CONTROLLER"):
            self._begin(embed.connect())
            return
        timeout = None if node_timeout is None else parse_node_timeout(str(node_timeout))
        specs = embed.parse_nodes(":" if nodes is None else nodes)
        self._begin(embed.embed(embed.Settings(specs, str(slots or ""), timeout)))

    @classmethod
    def connect(cls, address: str = "") -> "Cluster":
        """Uses a standing controller: `host:port`, or `home`. The default is JOBMESH_CONTROLLER, then `home`."""
        client = embed.connect(address)
        try:
            client.ask("info")
        except BaseException:
            client.close()
            raise
        cluster = cls.__new__(cls)
        cluster._begin(client)
        return cluster

    def _begin(self, client: Client) -> None:
        self._session = Session(client)
        self._profiles: dict[tuple[object, ...], int] = {}
        self._surroundings: object = None
        _sessions.add(self._session)
        weakref.finalize(self, self._session.shutdown, wait=False).atexit = False

    def spawn(
        self,
        args: str | bytes | Sequence[Word],
        *,
        cwd: Word | None = None,
        env: Mapping[str, str] | Mapping[bytes, bytes] | None = None,
        stdin: bytes | str | None = None,
        timeout: float | None = None,
        retries: int = 0,
        node: str | None = None,
        requeue: bool = True,
    ) -> Process:
        """Queues a list of arguments, or a string for the shell. `env` adds to the node's environment."""
        self._session.check_open()
        line = _word(args) if isinstance(args, str | bytes) else [_word(word) for word in args]
        if not line:
            raise ValueError("the command is empty")
        if retries < 0 or (timeout is not None and not timeout > 0):
            raise ValueError("retries must not be negative, and timeout must be greater than 0")
        variables = tuple((_word(name), _word(value)) for name, value in env.items()) if env else ()
        if any(b"=" in name or not name for name, _ in variables):
            raise ValueError("illegal environment variable name")
        process = Process(self._session, args)
        data: bytes | int | None = stdin.encode() if isinstance(stdin, str) else stdin
        if isinstance(data, bytes | bytearray | memoryview) and len(data) > INLINE_BYTES:
            data = self._session.job.put(memoryview(data))
            process.blobs = (data,)
        elif not isinstance(stdin, bytes | bytearray | memoryview | str | None):
            raise TypeError("stdin must be bytes or str")
        command = Command(line, variables, None if cwd is None else _word(caller.node_directory(cwd)), data)
        self._session.add(process, self._profile(timeout, retries, node, requeue), command.pack())
        return process

    def _profile(self, timeout: float | None, retries: int, node: str | None, requeue: bool) -> int:
        # The dictionary behind os.environ: comparing it costs a tenth of reading the environment anew.
        surroundings = (os.getcwdb(), getattr(os.environ, "_data"))  # noqa: B009
        if surroundings != self._surroundings:
            self._surroundings, self._profiles = (surroundings[0], dict(surroundings[1])), {}
        key = timeout, retries, node, requeue
        if (number := self._profiles.get(key)) is None:
            profile: Profile = caller.profile()._replace(
                timeout=timeout, retries=retries, nodes=(node,) if node else (), requeue=requeue
            )
            number = self._profiles[key] = self._session.job.define(profile)
        return number

    def nodes(self) -> list[NodeInfo]:
        """Waits until each node has been reached, or has failed once."""
        self._session.check_open()
        found = self._session.client.ask("nodes", settled=SETTLE_SECONDS)
        return [NodeInfo(*(node[field] for field in NodeInfo._fields)) for node in found]

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Takes no more work, and ends the cluster once what it has taken is done."""
        try:
            self._session.shutdown(wait, cancel_futures)
        except KeyboardInterrupt:
            self._session.shutdown(wait, kill=True)
            raise

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._session.shutdown(wait=True, kill=True)
        else:
            self.shutdown()


def _word(value: Any) -> bytes:
    word = os.fsencode(value)
    if b"\0" in word:
        raise ValueError("embedded null byte")
    return word


_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


def _finish_at_exit() -> None:
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for session in list(_sessions):
        session.shutdown(wait=True, kill=interrupted)


# As the standard executors do: `atexit` would come too late for threads that wait on a future.
getattr(threading, "_register_atexit")(_finish_at_exit)  # noqa: B009
