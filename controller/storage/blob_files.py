"""The blobs of a journal, each in a file. No piece is sent to a node unless it is what the client gave."""

import os
import zlib
from collections.abc import Callable

from jobmesh.controller.storage.feed_files import opened, read_exactly
from jobmesh.controller.storage.store import BlobPieces, check_offset
from jobmesh.protocols.files.spool import write_at
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.agent_messages import BlobData, NoBlob
from jobmesh.protocols.messages.codec import Message, pack, unpack

_Fingerprints = dict[int, tuple[int, int]]  # the length and checksum of each piece, by its offset


def fingerprinted(edit: c.Put) -> c.Put:
    """The edit as the database holds it: with the length and checksum of its data in the data's place."""
    return edit._replace(data=pack((len(edit.data), zlib.crc32(edit.data))))


class BlobFiles:
    def __init__(self, path: Callable[[int, int], str]) -> None:
        self._path = path
        self._fingerprints: dict[int, dict[int, _Fingerprints]] = {}  # by job and blob

    def write(self, job: int, edit: c.Put) -> str:
        """Blocks. Returns the file, which has yet to be synced."""
        path = self._path(job, edit.blob)
        with opened(path, os.O_WRONLY | os.O_CREAT) as descriptor:
            write_at(descriptor, edit.data, edit.offset)
        return path

    def note(self, job: int, stored_edit: Message) -> None:
        if isinstance(stored_edit, c.Put):
            blob, offset, fingerprint = stored_edit
            self._fingerprints.setdefault(job, {}).setdefault(blob, {})[offset] = unpack(fingerprint)
        elif isinstance(stored_edit, c.Drop):
            self._fingerprints.get(job, {}).pop(stored_edit.blob, None)

    def let_go(self, job: int) -> None:
        self._fingerprints.pop(job, None)

    def pieces(self, job: int, blob: int, offset: int) -> BlobPieces:
        """Looks the blob up at once, since its job may have finished by the time that a thread draws on them."""
        fingerprints = self._fingerprints.get(job, {}).get(blob)
        return self._read(job, blob, offset, fingerprints.copy()) if fingerprints else iter([NoBlob(job, blob)])

    def _read(self, job: int, blob: int, offset: int, fingerprints: _Fingerprints) -> BlobPieces:
        path, size = self._path(job, blob), sum(length for length, _ in fingerprints.values())
        check_offset(job, blob, offset, size)
        for start, (length, checksum) in fingerprints.items():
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
