"""`multiprocessing.Pool`'s interface, on a Cluster."""

import multiprocessing
import queue
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from jobmesh.cluster import Cluster
from jobmesh.protocols.stop_grace import STOP_GRACE_SECONDS

READ_AHEAD = 10_000  # unfinished calls of one `imap`, whose input may be endless
Function = Callable[..., Any]
Callback = Callable[[Any], object] | None


class AsyncResult:
    def __init__(self, callback: Callback, error_callback: Callback) -> None:
        self._callback, self._error_callback = callback, error_callback
        self._ready = threading.Event()
        self._value: Any = None
        self._error: BaseException | None = None

    def ready(self) -> bool:
        return self._ready.is_set()

    def successful(self) -> bool:
        if not self.ready():
            raise ValueError("the result is not ready")
        return self._error is None

    def wait(self, timeout: float | None = None) -> None:
        self._ready.wait(timeout)

    def get(self, timeout: float | None = None) -> Any:
        if not self._ready.wait(timeout):
            raise multiprocessing.TimeoutError
        if self._error is not None:
            raise self._error
        return self._value

    def _settle(self, fetch: Callable[[], Any]) -> None:
        """Its callback has returned by the time it is ready."""
        try:
            self._value = fetch()
        except BaseException as error:
            self._error = error
        try:
            if self._error is None and self._callback is not None:
                self._callback(self._value)
            elif self._error is not None and self._error_callback is not None:
                self._error_callback(self._error)
        finally:
            self._ready.set()


class Results:
    """What `imap` returns. It goes on after an item that has raised."""

    def __init__(self) -> None:
        self._done: queue.SimpleQueue[Future[Any] | int] = queue.SimpleQueue()  # futures, and once their count
        self._next: Future[Any] | None = None
        self._taken = 0
        self._count: int | None = None  # known once the input has ended

    def __iter__(self) -> "Results":
        return self

    def __next__(self, timeout: float | None = None) -> Any:
        while self._next is None:
            if self._taken == self._count:
                raise StopIteration
            try:
                found = self._done.get(timeout=timeout)
            except queue.Empty:
                raise multiprocessing.TimeoutError from None
            if isinstance(found, int):
                self._count = found
            else:
                self._next = found
        if timeout is not None and not wait([self._next], timeout).done:
            raise multiprocessing.TimeoutError
        future, self._next = self._next, None
        self._taken += 1
        return future.result()

    next = __next__

    def _feed(self, submit: Callable[[Any], Future[Any]], items: Iterable[Any], in_order: bool) -> None:
        room, count = threading.Semaphore(READ_AHEAD), 0
        try:
            for item in items:
                future = submit(item)
                count += 1
                future.add_done_callback(lambda _: room.release())
                if in_order:
                    self._done.put(future)
                else:
                    future.add_done_callback(self._done.put)
                room.acquire()
        except BaseException as error:
            failed: Future[Any] = Future()
            failed.set_exception(error)
            self._done.put(failed)
            count += 1
        self._done.put(count)


class Pool:
    """The keywords past `multiprocessing.Pool`'s own are those of `Cluster`, such as `nodes`."""

    def __init__(
        self,
        processes: int | None = None,
        initializer: Function | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        context: object = None,
        **options: Any,
    ) -> None:
        self.cluster = Cluster(
            slots=processes, initializer=initializer, initargs=initargs, max_tasks_per_child=maxtasksperchild, **options
        )
        self._running = True
        self._threads: list[threading.Thread] = []

    def apply(self, func: Function, args: Iterable[Any] = (), kwds: Mapping[str, Any] | None = None) -> Any:
        return self._open().submit(func, *args, **kwds or {}).result()

    def apply_async(
        self,
        func: Function,
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult:
        result = AsyncResult(callback, error_callback)
        self._open().submit(func, *args, **kwds or {}).add_done_callback(lambda call: result._settle(call.result))
        return result

    def map(self, func: Function, iterable: Iterable[Any], chunksize: int | None = None) -> list[Any]:
        return list(self._open().map(func, iterable, chunksize=chunksize))

    def starmap(self, func: Function, iterable: Iterable[Iterable[Any]], chunksize: int | None = None) -> list[Any]:
        return list(self._starmap(func, iterable, chunksize))

    def map_async(
        self,
        func: Function,
        iterable: Iterable[Any],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult:
        return self.starmap_async(func, zip(iterable), chunksize, callback, error_callback)

    def starmap_async(
        self,
        func: Function,
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult:
        result = AsyncResult(callback, error_callback)
        self._start(result._settle, partial(list, self._starmap(func, iterable, chunksize)))
        return result

    def imap(self, func: Function, iterable: Iterable[Any], chunksize: int = 1) -> Results:
        """`chunksize` is ignored, here and in `imap_unordered`: quick calls travel together anyway."""
        return self._imap(func, iterable, in_order=True)

    def imap_unordered(self, func: Function, iterable: Iterable[Any], chunksize: int = 1) -> Results:
        return self._imap(func, iterable, in_order=False)

    def close(self) -> None:
        self._running = False

    def terminate(self) -> None:
        self.close()
        self.cluster._stop(STOP_GRACE_SECONDS, wait=True)

    def join(self) -> None:
        if self._running:
            raise ValueError("Pool is still running")
        while self._threads:
            self._threads.pop().join()
        self.cluster.shutdown()

    def __enter__(self) -> "Pool":
        self._open()
        return self

    def __exit__(self, *_: object) -> None:
        self.terminate()

    def _open(self) -> Cluster:
        if not self._running:
            raise ValueError("Pool not running")
        return self.cluster

    def _starmap(self, func: Function, iterable: Iterable[Iterable[Any]], chunksize: int | None) -> Iterable[Any]:
        return self._open()._new_map(func, chunksize).start((*arguments, None) for arguments in iterable)

    def _imap(self, func: Function, iterable: Iterable[Any], in_order: bool) -> Results:
        results = Results()
        self._start(results._feed, self._open()._submitting(func), iterable, in_order)
        return results

    def _start(self, work: Callable[..., None], *arguments: object) -> None:
        thread = threading.Thread(target=work, args=arguments, name="jobmesh-pool", daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
