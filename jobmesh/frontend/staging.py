"""The caller's end of staging: offers a job's input files, and takes in the files that come back.

A relative path lands under the task's directory with its folders, and an absolute one at the same path.
`/./` marks where the part starts that lands under the task's directory.
"""

import os
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial

from jobmesh.controller.client.client import JobHandle
from jobmesh.frontend import caller
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.files.archives import Archive, ArchiveItem, Receiver, describe, survey
from jobmesh.protocols.files.presence import kernel_id
from jobmesh.protocols.messages.agent_messages import Output
from jobmesh.protocols.messages.staging import Anchor, Staging, Transfer, resolve
from jobmesh.protocols.messages.tasks import BROKEN, CANCELLED, INLINE_BYTES, Command, Result

_DROPPED_TOGETHER = 64  # small blobs: a message to the nodes for each would cost more than sending it did
_Source = tuple[bytes, bytes]  # a real path and its version


class Staged:
    """The files of one task, until it ends."""

    __slots__ = ("blobs", "destinations", "failure", "receiver", "returned", "sent", "sources")

    def __init__(self) -> None:
        self.blobs: Sequence[int] = ()  # that its node is to fetch ahead
        self.sources: list[_Source] = []
        self.destinations: list[bytes] = []
        self.receiver: Receiver | None = None
        self.failure = ""
        self.sent = self.returned = 0

    def discard(self) -> None:
        if self.receiver is not None:
            self.receiver.discard()
        self.receiver = None


class Stager:
    """Any thread may call `stage`. The other methods are for the one that reads the job's events."""

    def __init__(
        self,
        job: JobHandle,
        *,
        base: Iterable[bytes] = (),
        cleanup: bool = False,
        make_cwd: bool = False,
        scratch: bool = False,
        for_retries: bool = False,
    ) -> None:
        """`base` files go to each node once. `scratch` says that no two tasks have one directory.

        With `for_retries`, the controller keeps the inputs of a task that fails, and `reopen` may follow its end.
        """
        self._job = job
        self._plain = Staging((), (), kernel_id(), b"", cleanup, make_cwd, scratch)
        self._lock = threading.Lock()
        self._tasks: dict[int, Staged] = {}
        self._blobs: dict[_Source, int] = {}
        self._spent: list[int] = []
        self._for_retries = for_retries
        self._failed: dict[int, Staged] = {}
        self._kept: set[int] = set()  # the blobs that the failed tasks need
        self._users: Counter[_Source] = Counter()
        self._base = tuple(self._offer(*_ends(path), Staged())._replace(base=True) for path in base)

    def stage(
        self, task: int, command: Command, inputs: Iterable[bytes] = (), outputs: Iterable[bytes] = ()
    ) -> tuple[Command, Sequence[int]]:
        """Returns the command and the blobs to add. An input that cannot be read fails its task alone."""
        command, staged = self.prepare(command, inputs, outputs)
        if staged is None:
            return command, ()
        self.track(task, staged)
        return command, staged.blobs

    def prepare(
        self, command: Command, inputs: Iterable[bytes], outputs: Iterable[bytes], make_cwd: bool = False
    ) -> tuple[Command, Staged | None]:
        """The half of `stage` that may block, for a task that has no number yet. `track` is the other."""
        sent, returned = [list(dict.fromkeys(map(_ends, paths))) for paths in (inputs, outputs)]
        staging = self._plain._replace(make_cwd=make_cwd or self._plain.make_cwd)
        if not (sent or returned or self._base or staging.make_cwd):
            return command, None
        staged = Staged()
        try:
            transfers = (*self._base, *(self._offer(here, there, staged) for here, there in sent))
        except _Unreadable as error:
            return command._replace(staging=staging._replace(fault=os.fsencode(str(error)))), staged
        staged.blobs = [transfer.blob for transfer in transfers if not transfer.large]
        staged.destinations = [here for here, _ in returned]
        wanted = tuple(Transfer(there, Anchor.of(here)) for here, there in returned)
        staging = staging._replace(inputs=transfers, outputs=wanted, origin=caller.directory())
        return command._replace(staging=staging), staged

    def track(self, task: int, staged: Staged) -> None:
        self._tasks[task] = staged

    def _offer(self, here: bytes, there: bytes, staged: Staged) -> Transfer:
        try:
            version, size = survey(here)
        except OSError as error:
            raise _Unreadable(f"cannot send {describe(error, error.filename or here)}") from None
        source = here, version
        staged.sources.append(source)
        staged.sent += size
        with self._lock:
            self._users[source] += 1
            blob = self._blobs.get(source)
        if blob is None:
            blob = self._job.lend(lambda: Archive([ArchiveItem(0, here)]))
            self._blobs.setdefault(source, blob)
        return Transfer(there, Anchor.of(here), blob, version, size > INLINE_BYTES)

    def received(self, output: Output) -> None:
        """For the FILES stream."""
        staged = self._tasks.get(output.task)
        if staged is None or staged.failure:
            return
        staged.returned += len(output.data)
        staged.receiver = staged.receiver or Receiver(staged.destinations, partial(os.makedirs, exist_ok=True))
        try:
            staged.receiver.feed(output.data)
        except JobmeshError as error:
            staged.failure = str(error)

    def restarted(self, task: int) -> None:
        if staged := self._tasks.get(task):
            self._send_receipts(staged)  # What a void attempt made is of use to no one.
            staged.discard()
            staged.failure, staged.returned = "", 0

    def reopen(self, task: int) -> None:
        """For a task that has failed, and is retried."""
        if failed := self._failed.pop(task, None):
            staged = self._tasks[task] = Staged()
            staged.destinations = failed.destinations

    def _send_receipts(self, staged: Staged) -> None:
        for receipt in staged.receiver.receipts if staged.receiver else ():
            self._job.drop(receipt)

    def traffic(self, task: int) -> tuple[int, int]:
        """About how many bytes its inputs hold, and how many have come back."""
        staged = self._tasks.get(task)
        return (staged.sent, staged.returned) if staged else (0, 0)

    def ended(self, result: Result) -> Result:
        """Puts the task's files in place. If that fails, so does the task, and its node keeps them.

        The job must not be sealed yet: the node of a job that has finished hears no more, and would clean nothing up.
        """
        staged = self._tasks.pop(result.task, None)
        if staged is None:
            return result
        try:
            if staged.receiver is not None:
                staged.receiver.deliver(through_links=False)
                if not staged.failure:
                    self._send_receipts(staged)
                if not staged.receiver.whole and result.succeeded:
                    raise JobmeshError("its files came back incomplete")
        except JobmeshError as error:
            staged.failure = staged.failure or str(error)
        finally:
            staged.discard()
        with self._lock:
            if self._for_retries and not result.succeeded and result.outcome != CANCELLED:
                self._failed[result.task] = staged
                self._kept.update(self._blobs[source] for source in staged.sources if source in self._blobs)
            for source in staged.sources:
                self._users[source] -= 1
                if not self._users[source]:
                    del self._users[source]
                    if source in self._blobs:
                        self._spent.append(self._blobs.pop(source))
            if len(self._spent) >= _DROPPED_TOGETHER or staged.sent > INLINE_BYTES:
                while self._spent:
                    blob = self._spent.pop()
                    self._job.drop(blob, keep=blob in self._kept)
        if not staged.failure:
            return result
        if staged.returned:
            staged.failure += f"; what the task made is still on {result.node}"
        if result.succeeded:
            return result._replace(outcome=BROKEN, code=1, reason=staged.failure)
        return result._replace(reason=result.reason or staged.failure)

    def close(self) -> None:
        for staged in list(self._tasks.values()):
            staged.discard()


class _Unreadable(JobmeshError):
    pass


def _ends(path: bytes) -> tuple[bytes, bytes]:
    """The real path here, and the path on the node."""
    if not path or b"\0" in path:
        raise JobmeshError("the name of a file to transfer or return is empty, or holds a value that only a node knows")
    _, mark, rest = path.partition(b"/./")
    return resolve(b"/" if path.startswith(b"/") else os.getcwdb(), path), (rest.lstrip(b"/") or b".") if mark else path
