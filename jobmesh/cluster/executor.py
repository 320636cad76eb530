"""The ways to put work on a cluster, under one set of options."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from itertools import repeat
from operator import itemgetter
from types import FunctionType
from typing import Any, NamedTuple, NoReturn, ParamSpec, TypeVar

from jobmesh.cluster.call import Call
from jobmesh.cluster.headers import CallSeries
from jobmesh.cluster.mapping import MapRun
from jobmesh.cluster.script.functions import CallParts
from jobmesh.cluster.script.variables import Uses
from jobmesh.cluster.submitter import CallSubmitter, ClusterJob
from jobmesh.frontend import caller
from jobmesh.frontend.futures.options import TaskOptions, Variables, Word, paths, variables, word
from jobmesh.frontend.futures.process import Process
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.tasks import Command, Profile, node_labels
from jobmesh.protocols.stop_grace import STOP_GRACE_SECONDS

P = ParamSpec("P")
T = TypeVar("T")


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

    def __init__(self, job: ClusterJob, options: TaskOptions) -> None:
        self._job, self._options = job, options
        self._token = object()  # by which its tasks are known, without keeping it alive
        self._shut_down = False

    def _open(self) -> CallSubmitter:
        if self._shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        self._job.open()
        return self._job.submitter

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
        options = self._options.changed(env, nodes=node, priority=priority, requeue=requeue, cwd=cwd, **given)
        return MeshExecutor(self._job, options)

    # With the Any, a dictionary of these may be indexed by the plain futures that `as_completed` is said to yield.
    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Call[T] | Any:
        submitter = self._open()
        call: Call[T] = Call(submitter.session, self._token)
        options = self._options.labelled(fn) if submitter.session.is_watched else self._options
        parts: CallParts = fn, args, kwargs
        uses: Uses = {}
        try:
            if type(fn) is not FunctionType or "<" in fn.__qualname__:
                parts = submitter.headers.take_apart(*parts)
            function, positional, keywords = parts
            arguments, blobs = submitter.packer.arguments((*positional, keywords or None), uses)
            header = submitter.headers.current(function, uses)
        except Exception as error:  # They will not pickle.
            submitter.session.check_open()
            call.set_exception(error)
            return call
        spec = submitter.spec(header, submitter.profiles.current(options, header.config.adapt), options)
        submitter.send(call, spec, arguments, blobs)
        return call

    def _submitting(self, fn: Callable[[Any], T]) -> Callable[[object], Call[T]]:
        """Submits calls of one argument that all see the script as it is now. For one thread."""
        submitter = self._open()
        options = self._options.labelled(fn) if submitter.session.is_watched else self._options
        series = CallSeries(submitter.headers, submitter.packer, fn)
        profile = submitter.profiles.current(options, series.header.config.adapt)

        def submit(argument: object) -> Call[T]:
            call: Call[T] = Call(submitter.session, self._token)
            try:
                arguments, blobs = series.pack((argument, None))
            except Exception as error:  # It will not pickle.
                call.set_exception(error)
            else:
                submitter.send(call, submitter.spec(series.header, profile, options), arguments, blobs)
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
        return self._new_map(fn, chunksize).start(items, timeout, buffersize, progress, self)

    def _new_map(self, fn: object, chunksize: int | None) -> MapRun:
        return MapRun(self._open(), self._token, self._options.labelled(fn), fn, chunksize)

    def spawn(
        self,
        args: str | bytes | Sequence[Word],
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
    ) -> Process:
        """Queues a list of arguments, or a string for the shell. `env` adds to the node's environment.

        `inputs` are files and folders to copy to the node first, and `outputs` those to bring back.
        """
        self._open()
        line = word(args) if isinstance(args, str | bytes) else list(map(word, args))
        if not line:
            raise ValueError("the command is empty")
        options = self._options.changed(timeout=timeout, retries=retries, nodes=node, requeue=requeue)
        if isinstance(stdin, str):
            stdin = stdin.encode()
        elif isinstance(stdin, bytes | bytearray | memoryview):
            stdin = bytes(stdin)
        elif stdin is not None:
            raise TypeError("stdin must be bytes or str")
        directory = None if cwd is None else word(caller.node_directory(cwd))
        command = Command(line, variables(env) if env else (), directory, stdin)
        sent, returned = paths(inputs or ()), paths(outputs or ())
        return self._job.spawn(command, options, owner=self._token, args=args, inputs=sent, outputs=returned)

    def on_each_node(self, work: Any, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Calls a function or spawns a command once on each node that is up. Returns the results by node."""
        self._job.open()
        found, wanted = self._job.nodes(), Profile(nodes=self._options.nodes)
        names = [
            node["name"]
            for node in found
            if node["state"] == "up" and wanted.selects(node_labels(node["name"], node["address"], node["groups"]))
        ]
        if not names:
            reasons = [f"{node['name']}: {node['reason'] or node['state']}" for node in found]
            raise JobmeshError("\n  ".join(["no node is up", *reasons]))
        start = MeshExecutor.submit if callable(work) else MeshExecutor.spawn
        started = {name: start(self.options(node=name), work, *args, **kwargs) for name in names}
        futures.wait(started.values())
        return {name: future.result() for name, future in started.items()}

    def nodes(self) -> list[NodeInfo]:
        """Waits until each node has been reached, or has failed once."""
        self._job.open()
        return [NodeInfo(*itemgetter(*NodeInfo._fields)(node)) for node in self._job.nodes()]

    @property
    def _max_workers(self) -> int:
        """Dask reads this, to know how many tasks to keep in flight."""
        return max(1, sum(node.slots // self._options.cpus for node in self.nodes()))

    @property
    def _broken(self) -> str:
        """As the standard pool has it, for the programs that look."""
        return self._job.session.failure

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Concerns only the tasks that this executor took. The cluster goes on."""
        self._shut_down = True
        session = self._job.session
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
        if not self._job.session.inherited:
            self._job.session.stop(self._token, grace)
        self.shutdown(wait)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._stop(STOP_GRACE_SECONDS, wait=True)
        self.shutdown()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Cluster cannot be sent to a function: let the function make a Cluster() of its own")
