"""The blobs of a journal, each in a file. No piece is sent to a node unless it is what the client gave."""

import os
import zlib
from collections.abc import Callable, Iterator

from jobmesh.controller.storage.feed_files import read_exactly
from jobmesh.controller.storage.store import check_offset
from jobmesh.protocols.files.spool import write_at
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.agent_messages import BlobData, NoBlob
from jobmesh.protocols.messages.codec import Message, pack, unpack


def fingerprinted(step: c.Put) -> c.Put:
    """The step as the database holds it: with the length and checksum of its data in the data's place."""
    return step._replace(data=pack((len(step.data), zlib.crc32(step.data))))


class BlobFiles:
    def __init__(self, path: Callable[[int, int], str]) -> None:
        self._path = path
        self._fingerprints: dict[int, dict[int, dict[int, tuple[int, int]]]] = {}  # by job, blob and offset

    def write(self, job: int, step: c.Put) -> str:
        """Returns the file, which has yet to be synced."""
        path = self._path(job, step.blob)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            write_at(file.fileno(), step.data, step.offset)
        return path

    def note(self, job: int, stored_step: Message) -> None:
        if isinstance(stored_step, c.Put):
            blob, offset, fingerprint = stored_step
            self._fingerprints.setdefault(job, {}).setdefault(blob, {})[offset] = unpack(fingerprint)
        elif isinstance(stored_step, c.Drop):
            self._fingerprints.get(job, {}).pop(stored_step.blob, None)

    def let_go(self, job: int) -> None:
        self._fingerprints.pop(job, None)

    def pieces(self, job: int, blob: int, offset: int) -> Iterator[Message]:
        fingerprints = list(self._fingerprints.get(job, {}).get(blob, {}).items())
        if not fingerprints:
            yield NoBlob(job, blob)
            return
        path, size = self._path(job, blob), sum(length for _, (length, _) in fingerprints)
        check_offset(job, blob, offset, size)
        for start, (length, checksum) in fingerprints:
            end = start + length
            if end <= offset < size:
                continue
            try:
                data = read_exactly(path, start, length)
                if zlib.crc32(data) != checksum:
                    raise OSError(f"{path} is damaged")
            except OSError as error:
                yield NoBlob(job, blob, f"the controller cannot read its input ({error}): submit it anew")
                return
            yield BlobData(job, blob, max(start, offset), data[max(0, offset - start) :], end == size)
