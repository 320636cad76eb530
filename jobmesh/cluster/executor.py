"""The ways to put work on a cluster, under one set of options."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from itertools import repeat
from types import FunctionType, TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, ParamSpec, TypeVar

from jobmesh.cluster import mapping
from jobmesh.cluster.call import Call
from jobmesh.cluster.headers import Head, Series
from jobmesh.cluster.script.callables import Parts
from jobmesh.cluster.script.pickler import Uses
from jobmesh.cluster.submit_chunk import Route
from jobmesh.frontend import caller
from jobmesh.frontend.futures.options import (
    Options,
    Variables,
    Word,
    is_named,
    paths,
    variables,
    whole_number,
    word,
    words,
)
from jobmesh.frontend.futures.process import Listener, Process, Template
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.tasks import INLINE_BYTES, STOP_GRACE_SECONDS, Command

if TYPE_CHECKING:
    from jobmesh.cluster.submitter import Submitter
    from jobmesh.frontend.futures.job import SessionHandle

P = ParamSpec("P")
T = TypeVar("T")
Self = TypeVar("Self", bound="MeshExecutor")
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


class MeshExecutor(futures.Executor):
    """Any thread may use it."""

    def __init__(self, handle: "SessionHandle", options: Options) -> None:
        self._handle, self._options = handle, options
        self._token = object()  # by which its tasks are known, without keeping it alive
        self._shut_down = False

    def _open(self) -> "Submitter":
        if self._shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        return self._handle.open()

    def options(
        self,
        cpus: int | None = None,
        memory: int | str | None = None,
        resources: Mapping[str, int] | None = None,
        timeout: float | None = None,
        retries: int | None = None,
        node: str | Iterable[str] | None = None,
        *,
        priority: int | None = None,
        requeue: bool | None = None,
        env: Variables | None = None,
        cwd: Word | None = None,
    ) -> "MeshExecutor":
        """An executor on the same nodes, whose tasks ask for this. What is not given stays as it is here."""
        given = {"cpus": cpus, "memory": memory, "resources": resources, "timeout": timeout, "retries": retries}
        options = self._options.changed(env, node=node, priority=priority, requeue=requeue, cwd=cwd, **given)
        return MeshExecutor(self._handle, options)

    # With the Any, a dictionary of these may be indexed by the plain futures that `as_completed` is said to yield.
    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Call[T] | Any:
        submitter = self._open()
        call: Call[T] = Call(submitter.session, self._token)
        options = self._options.labelled(fn) if submitter.session.is_watched else self._options
        parts: Parts = fn, args, kwargs
        uses: Uses = {}
        try:
            if type(fn) is not FunctionType or "<" in fn.__qualname__:
                parts = submitter.heads.take_apart(*parts)
            parcel, blobs = submitter.packer.arguments((*parts[1], parts[2] or None), uses)
            head = submitter.heads.current(parts[0], uses)
        except Exception as error:
            submitter.session.check_open()
            call.set_exception(error)
            return call
        self._route(submitter, head, submitter.profile(options, head.plan), options).send(call, parcel, blobs)
        return call

    def _route(self, submitter: "Submitter", head: Head, profile: int, options: Options) -> Route:
        if (route := head.routes.get(profile)) is None:
            route = head.routes[profile] = Route(submitter, head, profile, options)
        return route

    def _submitting(self, fn: Callable[[Any], T]) -> Callable[[Any], Call[T]]:
        """Submits calls of one argument that all see the script as it is now. For one thread."""
        submitter = self._open()
        options = self._options.labelled(fn) if submitter.session.is_watched else self._options
        series = Series(submitter.heads, submitter.packer, fn)
        profile = submitter.profile(options, series.head.plan)

        def submit(argument: Any) -> Call[T]:
            call: Call[T] = Call(submitter.session, self._token)
            try:
                parcel, blobs = series.pack((argument, None))
            except Exception as error:
                call.set_exception(error)
            else:
                self._route(submitter, series.head, profile, options).send(call, parcel, blobs)
            return call

        return submit

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int | None = None,
        buffersize: int | None = None,
        progress: bool = False,
    ) -> Iterator[T]:
        """With no `chunksize`, it follows how long the calls take. `buffersize` bounds how far input is read ahead."""
        items = zip(*iterables, repeat(None), strict=False) if iterables else iter(())
        return self._map(fn, items, timeout, chunksize, buffersize, progress)

    def _map(
        self,
        fn: Callable[..., T],
        items: Iterator[tuple[Any, ...]],
        timeout: float | None = None,
        chunksize: int | None = None,
        buffersize: int | None = None,
        progress: bool = False,
    ) -> Iterator[T]:
        """Each item holds a call's arguments, and then None for its keywords."""
        deadline = None if timeout is None else time.monotonic() + timeout
        chunksize = None if chunksize is None else whole_number("chunksize", chunksize, 1)
        ahead = None if buffersize is None else whole_number("buffersize", buffersize, 1) * (chunksize or 1)
        run = mapping.Mapping(self._open(), self._token, self._options.labelled(fn), fn, chunksize)
        if progress:
            from jobmesh.frontend.progress import Progress

            run.progress = Progress()
        try:
            run.collect(items, ahead)
        except BaseException:
            run.abandon()
            raise
        return run.results(items, deadline, None if ahead is None else self)

    def spawn(
        self,
        args: str | bytes | Sequence[Word] | Template,
        *,
        cwd: Word | None = None,
        env: Variables | None = None,
        stdin: bytes | str | None = None,
        timeout: float | None = None,
        retries: int | None = None,
        node: str | None = None,
        requeue: bool | None = None,
        inputs: Word | Iterable[Word] = (),
        outputs: Word | Iterable[Word] = (),
        listener: Listener | None = None,
    ) -> Process:
        """Queues a list of arguments, or a string for the shell. `env` adds to the node's environment.

        `inputs` are files and folders to copy to the node first, and `outputs` those to bring back.
        A `listener` is given each piece of output in place of its being kept, and descriptor 3 as a third stream.
        Stream 0 brings the reason when the command starts again.
        """
        submitter = self._open()
        line: bytes | Sequence[bytes]
        if isinstance(args, Template):
            line, numbers = args.line, list(args.blobs)
        else:
            line, numbers = word(args) if isinstance(args, str | bytes) else words(args), []
        if not line:
            raise ValueError("the command is empty")
        options = self._options.changed(timeout=timeout, retries=retries, node=node, requeue=requeue)
        if not isinstance(stdin, bytes | bytearray | memoryview | str | None):
            raise TypeError("stdin must be bytes or str")
        data: bytes | int | None = stdin.encode() if isinstance(stdin, str) else stdin
        blobs = []
        if isinstance(data, bytes | bytearray | memoryview) and len(data) > INLINE_BYTES:
            blobs.append(submitter.packer.blobs.put([bytes(data)]))
            numbers.append(data := blobs[0].number)
        directory = None if cwd is None else word(caller.node_directory(cwd))
        command = Command(line, variables(env) if env else (), directory, data, notes=listener is not None)
        process = Process(submitter.session, self._token, blobs, args, listener)
        if inputs or outputs:
            stager, named_cwd = submitter.session.stager(), bool(directory or options.cwd)
            command, process.staged = stager.prepare(command, paths(inputs), paths(outputs), named_cwd)
            numbers += process.staged.blobs if process.staged else ()
        submitter.session.add(process, submitter.profile(options), command.pack(), numbers)
        return process

    def on_each_node(self, work: Any, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Calls a function or spawns a command once on each node that is up. Returns the results by node."""
        found = self._node_views()
        names = [node["name"] for node in found if node["state"] == "up" and is_named(node, self._options.node)]
        if not names:
            raise JobmeshError(
                "no node is up" + "".join(f"\n  {n['name']}: {n['reason'] or n['state']}" for n in found)
            )
        views = {name: self.options(node=name) for name in names}
        start = MeshExecutor.submit if callable(work) else MeshExecutor.spawn
        started = {name: start(view, work, *args, **kwargs) for name, view in views.items()}
        futures.wait(started.values())
        return {name: future.result() for name, future in started.items()}

    def nodes(self) -> list[NodeInfo]:
        """Waits until each node has been reached, or has failed once."""
        return [NodeInfo(*(node[field] for field in NodeInfo._fields)) for node in self._node_views()]

    def _node_views(self) -> Sequence[dict[str, Any]]:
        views: Sequence[dict[str, Any]] = self._handle.open().session.client.ask("nodes", settled=SETTLE_SECONDS)
        return views

    @property
    def _max_workers(self) -> int:
        """Dask reads this, to know how many tasks to keep in flight."""
        return max(1, sum(node.slots // self._options.cpus for node in self.nodes()))

    @property
    def _broken(self) -> str:
        return self._handle.submitter.session.failure

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Concerns only the tasks that this executor took. The cluster goes on."""
        self._shut_down, session = True, self._handle.submitter.session
        if cancel_futures:
            session.cancel_unstarted(self._token)
        if wait and not session.inherited:
            session.wait_for(self._token)

    def terminate_workers(self) -> None:
        """Shuts down without waiting, and stops all its tasks: TERM, and KILL two seconds later."""
        self._stop(STOP_GRACE_SECONDS)

    def kill_workers(self) -> None:
        """Like `terminate_workers`, with KILL at once."""
        self._stop(0)

    def _stop(self, grace: float, wait: bool = False) -> None:
        if not (session := self._handle.submitter.session).inherited:
            session.stop(self._token, grace)
        self.shutdown(wait)

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._stop(STOP_GRACE_SECONDS, wait=True)
        self.shutdown()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Cluster cannot be sent to a function: let the function make a Cluster() of its own")
