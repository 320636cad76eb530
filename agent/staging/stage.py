"""Puts an attempt's input files in place, has its command run, sends its outputs back, and cleans up.

Each step that touches the user's files runs on a thread: a slow disk must not hold up the heartbeats.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from twisted.internet.defer import CancelledError, Deferred
from twisted.logger import Logger

from jobmesh.agent.core.model import Attempt, AttemptEnd, Lane
from jobmesh.agent.jobs.node_job import NodeJob, defer_to
from jobmesh.agent.staging.claims import PathClaim, Stamp, listing, remove_empty
from jobmesh.agent.staging.job_staging import JobStaging, paths, threads, wake
from jobmesh.agent.staging.receipts import SentOutput
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.files.archives import Archive, ArchiveItem, Receiver, describe, is_there, survey
from jobmesh.protocols.files.presence import kernel_id
from jobmesh.protocols.files.spool import CHUNK_BYTES
from jobmesh.protocols.messages.staging import CALLERS, NODES, PERHAPS_CALLERS, Staging, Transfer, resolve
from jobmesh.protocols.messages.tasks import BROKEN, CANCELLED, EXITED, FILES

RECEIPT_SECONDS = 10.0  # that a task waits for an earlier one's output to leave its path
_T = TypeVar("_T")
_log = Logger()


class _Output(NamedTuple):
    transfer: Transfer
    path: bytes
    owner: int


class Stage:
    def __init__(self, job: NodeJob, lane: Lane, attempt: Attempt, staging: Staging, cwd: bytes, at_home: bool) -> None:
        self._job, self._lane, self._attempt, self._staging, self._cwd = job, lane, attempt, staging, cwd
        self._kept = JobStaging.take(job)
        self._at_home = at_home
        self._inputs: dict[bytes, tuple[Transfer, bool]] = {}  # to copy, and whether the disk may be the caller's
        self._outputs: list[_Output] = []
        self._before: dict[bytes, dict[bytes, Stamp]] = {}  # under each output that is to be cleaned up
        self._claims: list[PathClaim] = []
        self._folders: set[bytes] = set()  # that were not there before
        self._used: list[bytes] = []
        self._waiting: Deferred[None] | None = None
        self._sent: list[SentOutput] = []
        self._sending = self._stopped = False

    def stop(self) -> None:
        self._stopped = True
        if self._waiting is not None:
            self._waiting.cancel()

    def resume(self) -> None:
        """The lane's output is being taken again."""
        if self._waiting is not None and self._sending and not self._waiting.called:
            self._waiting.callback(None)

    async def run(self, launch: Callable[[], Deferred[AttemptEnd]]) -> AttemptEnd:
        ending = AttemptEnd(EXITED, 0)
        try:
            await self._job.cleanups.wait()  # An earlier job may be about to remove this task's empty directory.
            await self._on_thread(self._locate_files)
            if self._staging.cleanup and self._outputs:
                await self._wait_for_receipts()
                await self._on_thread(self._claim_outputs)
            await self._take_paths()
            for path in self._inputs:
                await self._bring(path)
            self._raise_if_stopped()
            ending = await launch()
            if self._outputs and ending.outcome == EXITED:
                await self._send_outputs()
        except CancelledError:
            ending = ending._replace(outcome=CANCELLED, code=ending.code or -9)
        except JobmeshError as error:
            ending = _broken(ending, str(error))
        except OSError as error:
            ending = _broken(ending, f"cannot stage {describe(error, error.filename or self._cwd)}")
        except Exception as error:  # Once it is logged, a broken invariant stops the agent.
            _log.failure("Staging has failed")
            ending = _broken(ending, f"staging has failed: {error!r}")
        await self._finish()
        return ending

    def _raise_if_stopped(self) -> None:
        if self._stopped:
            raise CancelledError

    def _on_thread(self, work: Callable[..., _T], *arguments: object) -> Deferred[_T]:
        return defer_to(threads.submit, self._job.reactor, partial(work, *arguments))

    async def _wait(self, waiting: Deferred[None]) -> None:
        self._raise_if_stopped()
        self._waiting = waiting
        try:
            await waiting
        finally:
            self._waiting = None

    async def _wait_for_paths(self, are_busy: Callable[[], bool]) -> None:
        while are_busy():
            paths.waiting.append(waiter := Deferred[None]())
            await self._wait(waiter)

    # Before the command.

    def _locate_files(self) -> None:
        staging = self._staging
        if staging.fault:
            raise JobmeshError(os.fsdecode(staging.fault))
        if staging.make_cwd:
            try:
                self._make_folder(self._cwd)
            except OSError as error:
                raise JobmeshError(f"cannot make the working directory {describe(error, self._cwd)}") from None
        if not os.path.isdir(self._cwd):
            return  # The keeper will say so.
        named, cwd = self._kept.cwd
        if named != self._cwd:
            cwd = os.path.realpath(self._cwd)
            self._kept.cwd = self._cwd, cwd

        def locate(transfer: Transfer) -> tuple[Transfer, bytes, int]:
            path = os.path.normpath(os.path.join(cwd, transfer.path))
            if self._at_home:
                return transfer, path, CALLERS
            real_path = resolve(cwd, os.path.normpath(transfer.path))
            return transfer, path, transfer.anchor.owner(real_path, staging.kernel == kernel_id())

        for transfer, path, owner in map(locate, staging.inputs):
            if owner == CALLERS or (owner == PERHAPS_CALLERS and _version(path) == transfer.version):
                continue
            first, _ = self._inputs.setdefault(path, (transfer, owner != NODES))
            if first.version != transfer.version:
                raise JobmeshError(f"two different inputs would both go to {os.fsdecode(path)}")
        self._outputs = [_Output(*locate(transfer)) for transfer in staging.outputs]

    async def _wait_for_receipts(self) -> None:
        """An earlier task's output must not pass for this one's. Its receipt may have been lost with a link."""
        for earlier in [each for output in self._outputs for each in self._kept.sent.get(output.path, ())]:
            if not earlier.overdue and earlier in self._kept.sent.get(earlier.path, ()):
                earlier.waiting.append(waiter := Deferred[None]())
                timer = self._job.reactor.callLater(RECEIPT_SECONDS, wake, [waiter])
                await self._wait(waiter)
                earlier.overdue = True
                if timer.active():
                    timer.cancel()

    def _claim_outputs(self) -> None:
        for _, path, owner in self._outputs:
            if owner == NODES:
                self._hold(path)
                self._folders.update(_missing_folders(os.path.dirname(path)))
                self._before[path] = listing(path)

    def _make_folder(self, folder: bytes) -> None:
        for missing in _missing_folders(folder):
            os.makedirs(missing, 0o777 & ~self._lane.family.profile.umask | 0o700, exist_ok=True)
            self._folders.add(missing)

    async def _take_paths(self) -> None:
        """All at once, so that no two tasks wait for each other."""
        wanted = {path: transfer.version for path, (transfer, _) in self._inputs.items()}
        await self._wait_for_paths(lambda: any(paths.versions.get(p, new) != new for p, new in wanted.items()))
        self._used = list(wanted)
        paths.versions.update(wanted)
        paths.users.update(self._used)

    async def _bring(self, path: bytes) -> None:
        transfer, _ = self._inputs[path]
        await self._wait_for_paths(lambda: path in paths.filling)
        paths.filling.add(path)
        try:
            claim = None
            version, copy = paths.placed.get(path, (b"", b""))
            if version == transfer.version:
                if transfer.base and path in self._kept.bases:
                    return
                claim = await self._on_thread(self._claim, path)
                if await self._on_thread(_version, path) == copy:
                    return
            await self._wait(self._job.blobs.when_whole(transfer.blob))
            paths.placed.pop(path, None)
            if copy := await self._on_thread(self._place, path, claim):
                paths.placed[path] = transfer.version, copy
                self._kept.remembered.add(path)
        finally:
            paths.filling.remove(path)
            paths.wake()

    def _claim(self, path: bytes) -> PathClaim:
        self._make_folder(os.path.dirname(path))
        transfer, _ = self._inputs[path]
        if transfer.base and not self._staging.scratch:
            bases = self._kept.bases
            return bases.get(path) or bases.setdefault(path, PathClaim(path, self._staging.cleanup))
        return self._hold(path)

    def _hold(self, path: bytes) -> PathClaim:
        attempt = self._attempt
        task = f"{attempt.family.session.controller} {attempt.family.job} {attempt.task}"
        self._claims.append(PathClaim(path, self._staging.cleanup, task, attempt.number))
        return self._claims[-1]

    def _place(self, path: bytes, claim: PathClaim | None) -> bytes:
        """Returns the version of the copy, if that is worth remembering."""
        transfer, perhaps_shared = self._inputs[path]
        claim = claim or self._claim(path)
        receiver = Receiver([path], lambda folder: None, perhaps_shared)  # The claim has made the folder.
        try:
            with open(self._job.folder.path_of(transfer.blob), "rb", buffering=0) as archive:
                while not self._stopped and (data := archive.read(CHUNK_BYTES)):
                    receiver.feed(data)
            self._raise_if_stopped()
            if not receiver.whole:
                raise JobmeshError(f"{os.fsdecode(transfer.path)} changed while it was being sent")
            new = receiver.deliver(through_links=True)
        finally:
            receiver.discard()
        if self._staging.cleanup:
            # What the task changes in place, and is to return, is an output: it waits for its receipt.
            made, returned = listing(*new), tuple(output.path + b"/" for output in self._outputs)
            claim.made({entry: made.pop(entry) for entry in list(made) if (entry + b"/").startswith(returned)})
            claim.made(made, however_changed=True)
        return _version(path) if (transfer.large or transfer.base) and not self._staging.scratch else b""

    # After it.

    async def _send_outputs(self) -> None:
        self._raise_if_stopped()
        self._sending = True
        items, missing = await self._on_thread(self._find_outputs)
        for output in self._sent:
            self._kept.await_receipt(output, self._remove_scratch)
        archive = Archive(items)
        chunks = (chunk for chunk in archive)
        try:
            while items and (data := await self._on_thread(next, chunks, b"")):
                self._raise_if_stopped()
                self._job.supervisor.output(self._lane, FILES, data, self._job.reactor.seconds())
                if self._lane.paused:
                    await self._wait(Deferred())
        except CancelledError:
            await self._on_thread(chunks.close)  # It has a file open.
            raise
        self._raise_if_stopped()
        if archive.fault:
            raise JobmeshError(archive.fault)
        if missing:
            raise JobmeshError(f"it did not make {', '.join(map(os.fsdecode, missing))}, which it was to return")

    def _find_outputs(self) -> tuple[list[ArchiveItem], list[bytes]]:
        """What to send, and what is missing."""
        items, missing = [], []
        for number, (transfer, path, owner) in enumerate(self._outputs):
            if not os.path.exists(path):
                missing.append(transfer.path)
            elif path in self._before:
                self._sent.append(SentOutput(path, self._before[path]))
                items.append(ArchiveItem(number, path, receipt=self._sent[-1].receipt))
            elif owner != CALLERS:
                items.append(ArchiveItem(number, path, perhaps_shared=owner == PERHAPS_CALLERS))
        return items, missing

    async def _finish(self) -> None:
        replaced = not self._attempt.is_current and not self._job.session.is_ending
        try:
            # Always by way of a thread: the core may be calling us, and must not be called back before it returns.
            await self._on_thread(self._keep_claims if replaced else self._clean_up)
        except OSError:
            _log.failure("Could not clean up after a task")
        if self._staging.cleanup:
            self._kept.folders |= self._folders
        for path in self._used:
            paths.users[path] -= 1
            if not paths.users[path]:
                del paths.users[path], paths.versions[path]
        paths.wake()
        self._kept.let_go()

    def _keep_claims(self) -> None:
        """The task has a later attempt, perhaps on this very disk."""
        self._kept.claims.extend(self._claims)

    def _clean_up(self) -> None:
        for claim in self._claims:
            self._folders.update(claim.release())
        self._remove_scratch()

    def _remove_scratch(self) -> None:
        """Called at the task's end and at each receipt. The last of them finds the scratch directory empty."""
        if self._staging.scratch and self._staging.cleanup:
            tops = (self._cwd + b"/", os.path.realpath(self._cwd) + b"/")
            inside = {folder for folder in self._folders.copy() if (folder + b"/").startswith(tops)}
            gone = inside.difference(remove_empty(inside))
            self._folders -= gone
            self._kept.folders -= gone


def _broken(ending: AttemptEnd, reason: str) -> AttemptEnd:
    """A command's own failure says more than what followed from it."""
    if ending.code or ending.outcome != EXITED:
        return ending
    return ending._replace(outcome=BROKEN, code=1, reason=reason)


def _version(path: bytes) -> bytes:
    try:
        return survey(path)[0] if is_there(path) else b""
    except OSError:
        return b""


def _missing_folders(folder: bytes) -> list[bytes]:
    """From the outermost in."""
    return [] if os.path.isdir(folder) else [*_missing_folders(os.path.dirname(folder)), folder]
