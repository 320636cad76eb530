"""Files and folders as a stream of bytes: the one way that they move, to a node or back.

An archive is a run of msgpack records. It names each item by a number and holds no path that leads out of
one, so the receiver alone decides where anything goes. An item is built under a hidden name beside its
destination, and is moved there only when it is whole.
"""

import errno
import filecmp
import hashlib
import os
import shutil
import stat
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import BinaryIO, NamedTuple

import msgpack

from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.files.durable_writes import sync
from jobmesh.protocols.files.spool import CHUNK_BYTES
from jobmesh.protocols.messages.codec import Unchecked

FORMAT_VERSION = 1
PART_PREFIX, CLAIM_PREFIX = b".jobmesh-part-", b".jobmesh-use-"
_ITEM, _FOLDER, _LINK, _FILE, _DATA, _FILE_END, _ITEM_END, _FAULT = range(8)
_DATA_BYTES = CHUNK_BYTES - 16  # so that one record fills a chunk, which then needs no copying
_COARSEST_CLOCK_NS = 2 * 10**9  # that a file system keeps times by


def describe(error: OSError, path: bytes) -> str:
    return f"{os.fsdecode(path)}: {error.strerror or error}"


def marker_name(receipt: int) -> bytes:
    """Of the file that shows a receiver that it is looking at the sender's own folder."""
    return CLAIM_PREFIX + b"%x" % -receipt


def names_in(folder: bytes) -> list[bytes]:
    return sorted(name for name in os.listdir(folder) if not name.startswith((PART_PREFIX, CLAIM_PREFIX)))


def is_there(path: bytes) -> bool:
    """A cache may still show what another host has deleted, but it cannot open that."""
    try:
        mode = os.lstat(path).st_mode
        if stat.S_ISREG(mode):
            os.close(os.open(path, os.O_RDONLY))
        elif stat.S_ISDIR(mode):
            with os.scandir(path) as entries:
                if next(entries, None) is None:
                    os.statvfs(path)  # The C library lists a deleted folder as an empty one.
    except OSError as error:
        return error.errno not in (errno.ENOENT, errno.ESTALE) and os.path.lexists(path)
    return True


def _stays_inside(name: bytes, target: bytes) -> bool:
    """Only leading `..`s can be judged by their count, since a later one may follow another link."""
    parts = [part for part in target.split(b"/") if part not in (b"", b".")]
    ups = parts.count(b"..")
    return bool(name) and not target.startswith(b"/") and ups <= name.count(b"/") and b".." not in parts[ups:]


def _walk(top: bytes) -> Iterator[tuple[bytes, bytes, os.stat_result]]:
    """The name, path and status of all that travels. A link that leads out of `top` stands for its target."""
    pending: list[tuple[bytes, bytes, tuple[tuple[int, int], ...]]] = [(b"", top, ())]
    while pending:
        name, path, above = pending.pop()
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode) and not _stays_inside(name, os.readlink(path)):
            if name and not os.path.exists(path):
                continue
            status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            if (status.st_dev, status.st_ino) in above:
                raise OSError(0, "a link in it leads to a folder that holds it", path)
            above += ((status.st_dev, status.st_ino),)
            pending += [(os.path.join(name, inner), path + b"/" + inner, above) for inner in names_in(path)]
        elif not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
            if name:
                continue
            raise OSError(0, "it is neither a file nor a folder", path)
        yield name, path, status


def survey(path: bytes) -> tuple[bytes, int]:
    """A digest that changes when anything under `path` does, and about how many bytes its archive has."""
    digest, size = hashlib.blake2b(digest_size=16), 0
    for name, _, status in _walk(path):
        digest.update(b"%s\0%d %d\0" % (name, status.st_ino, status.st_mode))
        size += len(name) + 32
        if not stat.S_ISDIR(status.st_mode):
            digest.update(b"%d %d %d\0" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
            size += status.st_size
    return digest.digest(), size


class ArchiveItem(NamedTuple):
    number: int
    path: bytes
    perhaps_shared: bool = False  # the receiver may be looking at the same disk
    receipt: int = 0  # if the sender will delete its own copy in return for this


class Archive:
    """Reads its items as it is iterated. What cannot be read becomes `fault`, and ends the stream."""

    def __init__(self, items: Iterable[ArchiveItem]) -> None:
        self._items = items
        self.fault = ""

    def __iter__(self) -> Iterator[bytes]:
        chunk: list[bytes] = []
        size = 0
        for record in map(msgpack.Packer().pack, self._records()):
            if size + len(record) > CHUNK_BYTES:  # Larger ones would make a spool spill to the disk.
                yield b"".join(chunk)
                chunk, size = [], 0
            chunk.append(record)
            size += len(record)
        if chunk:
            yield b"".join(chunk)

    def _records(self) -> Iterator[tuple[object, ...]]:
        for number, top, perhaps_shared, receipt in self._items:
            yield _ITEM, FORMAT_VERSION, number, perhaps_shared, receipt
            try:
                for name, path, status in _walk(top):
                    if stat.S_ISDIR(status.st_mode):
                        yield _FOLDER, name, status.st_mode
                    elif stat.S_ISLNK(status.st_mode):
                        yield _LINK, name, os.readlink(path)
                    else:
                        yield from _file_records(name, path)
            except OSError as error:
                self.fault = f"cannot read {describe(error, error.filename or top)}"
                yield _FAULT, os.fsencode(self.fault)
                return
            yield (_ITEM_END,)


def _file_records(name: bytes, path: bytes) -> Iterator[tuple[object, ...]]:
    with open(path, "rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        yield _FILE, name, status.st_mode, status.st_mtime_ns
        left, checksum = status.st_size, 0
        while left:
            if not (data := file.read(min(left, _DATA_BYTES))):
                raise OSError(0, "it shrank while it was being sent", path)
            left, checksum = left - len(data), zlib.crc32(data, checksum)
            yield _DATA, data
    yield _FILE_END, checksum


def _build_folder(destination: bytes) -> bytes:
    """Where an item is built: beside its destination if possible, so that no task meets a half-made file."""
    beside = os.path.dirname(destination)
    if os.path.isdir(destination) and not (
        os.access(beside, os.W_OK) and os.stat(beside).st_dev == os.stat(destination).st_dev
    ):
        return destination
    return beside


class _Arrival:
    def __init__(self, destination: bytes, perhaps_shared: bool, receipt: int) -> None:
        self.destination, self.perhaps_shared, self.receipt = destination, perhaps_shared, receipt
        self.files: list[bytes] = []
        self.part = os.path.join(_build_folder(destination), PART_PREFIX + os.urandom(8).hex().encode())
        self.folders: dict[bytes, int] = {}  # by name, with their modes
        self.whole = self.moved = False

    def path(self, name: bytes) -> bytes:
        """Raises ValueError unless the name is the item's own, or lies in a folder that the item has made."""
        folder, _, last = name.rpartition(b"/")
        if name and (folder not in self.folders or last in (b"", b".", b"..") or name.startswith(b"/")):
            raise ValueError(name)
        return self.part + b"/" + name if name else self.part

    def target(self, name: bytes) -> bytes:
        return self.destination + b"/" + name if name else self.destination

    def take_marker(self, folder: bytes) -> None:
        """If it is there, the sender's copy is ours, and will now be left alone."""
        if self.receipt and os.path.lexists(marker := os.path.join(folder, marker_name(self.receipt))):
            os.unlink(marker)
            self.perhaps_shared = True


class Receiver:
    """Unpacks an archive. Its methods raise JobmeshError, and `discard` must follow whatever happens."""

    def __init__(
        self, destinations: Sequence[bytes], make_folder: Callable[[bytes], object], perhaps_shared: bool = False
    ) -> None:
        self._destinations, self._make_folder, self._perhaps_shared = destinations, make_folder, perhaps_shared
        self._records = msgpack.Unpacker(use_list=False, max_buffer_size=16 * CHUNK_BYTES)
        self._items: list[_Arrival] = []
        self._file: BinaryIO | None = None
        self._mode = self._modified = self._checksum = 0

    def feed(self, data: bytes) -> None:
        try:
            self._records.feed(data)
            for kind, *fields in self._records:
                self._take(kind, fields)
        except OSError as error:
            path = self._items[-1].destination if self._items else error.filename
            raise JobmeshError(f"cannot write {describe(error, path)}") from None
        except (msgpack.UnpackException, ValueError, TypeError, IndexError, AttributeError, OverflowError):
            raise JobmeshError("files came that were not asked for, or that changed on the way") from None

    def _take(self, kind: int, fields: list[Unchecked]) -> None:
        if kind == _FAULT:
            raise JobmeshError(os.fsdecode(fields[0]))
        if self._file is not None:
            self._continue_file(self._file, kind, *fields)
        elif kind == _ITEM:
            version, number, perhaps_shared, receipt = fields
            if version != FORMAT_VERSION:
                raise JobmeshError("the files were packed by another version of jobmesh")
            if receipt > 0:
                raise ValueError(receipt)
            item = _Arrival(self._destinations[number], perhaps_shared or self._perhaps_shared, receipt)
            self._items.append(item)
            self._make_folder(os.path.dirname(item.destination))
            item.take_marker(os.path.dirname(item.destination))
        elif kind == _ITEM_END:
            self._items[-1].whole = True
        elif kind == _FILE:
            name, self._mode, self._modified = fields
            self._file = open(os.open(self._items[-1].path(name), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")  # noqa: SIM115
            self._items[-1].files.append(name)
            self._checksum = 0
        elif kind == _FOLDER:
            name, mode = fields
            item, mode = self._items[-1], mode & 0o777
            os.mkdir(path := item.path(name), 0o700)
            item.folders[name] = mode
            os.chmod(path, mode | 0o700)
            item.take_marker(item.target(name))
        elif kind == _LINK and _stays_inside(*fields):
            os.symlink(fields[1], self._items[-1].path(fields[0]))
        else:
            raise ValueError(kind)

    def _continue_file(self, file: BinaryIO, kind: int, value: Unchecked) -> None:
        if kind == _DATA:
            file.write(value)
            self._checksum = zlib.crc32(value, self._checksum)
            return
        # A lent archive is read anew after a cut link, so its two parts could be of different contents.
        if (kind, value) != (_FILE_END, self._checksum):
            raise ValueError(value)
        file.flush()
        os.fchmod(file.fileno(), self._mode & 0o777)
        os.utime(file.fileno(), ns=(self._modified, self._modified))
        self._file = None
        file.close()

    @property
    def whole(self) -> bool:
        return bool(self._items) and all(item.whole for item in self._items)

    @property
    def receipts(self) -> list[int]:
        """Of the whole items."""
        return [item.receipt for item in self._items if item.whole and item.receipt]

    def deliver(self, through_links: bool) -> list[bytes]:
        """Moves the whole items into place, and returns the paths at which nothing had been.

        A file that is there already, and is the same, is left alone. `through_links` lets a link stand for a folder.
        """
        new: list[bytes] = []
        for item in [item for item in self._items if item.whole]:
            try:
                _merge(item, b"", new, through_links)
                if item.receipt:  # It is about to be the only copy.
                    for path in (*map(item.target, (*item.files, *item.folders)), os.path.dirname(item.destination)):
                        sync(path)
            except OSError as error:
                raise JobmeshError(f"cannot write {describe(error, error.filename2 or item.destination)}") from None
        return new

    def discard(self) -> None:
        if self._file is not None:
            with suppress(OSError):  # The disk is full, and that has been reported.
                self._file.close()
        for item in self._items:
            if item.moved:
                continue
            if item.folders:
                shutil.rmtree(item.part, ignore_errors=True)
            elif os.path.lexists(item.part):
                os.unlink(item.part)


def _merge(item: _Arrival, name: bytes, new: list[bytes], through_links: bool) -> None:
    source, target = item.path(name), item.target(name)
    existed = is_there(target)
    if name not in item.folders:
        if existed and os.path.isdir(target):
            raise OSError(0, "a folder is in its place", source, None, target)
        if not (existed and _is_as_good(target, source, item.perhaps_shared)):
            os.rename(source, target)
            item.moved = not name
        if not existed:
            new.append(target)
        return
    if not existed:
        try:
            os.rename(source, target)
        except OSError:
            if not os.path.isdir(target):  # or else a host that shares this disk was quicker
                raise
        else:
            new.append(target)
            for inner, mode in reversed(item.folders.items()):
                if ~mode & 0o700 and (not name or (inner + b"/").startswith(name + b"/")):
                    os.chmod(os.path.join(item.destination, inner), mode)
            return
    is_barred = bool(name) and os.path.islink(target) and not through_links
    # On a shared disk the sender went through this very link. That is only its claim, so nothing is written there.
    if is_barred and item.perhaps_shared and _holds_all(target, source):
        return
    if is_barred or not os.path.isdir(target):
        raise OSError(0, "it is not a folder", source, None, target)
    for inner in names_in(source):
        _merge(item, os.path.join(name, inner), new, through_links)


def _holds_all(present: bytes, arrived: bytes) -> bool:
    if os.path.islink(arrived) or not os.path.isdir(arrived):
        return _is_as_good(present, arrived, perhaps_shared=True)
    inner = [(present + b"/" + name, arrived + b"/" + name) for name in names_in(arrived)]
    return os.path.isdir(present) and all(_holds_all(*pair) for pair in inner)


def _is_as_good(present: bytes, arrived: bytes, perhaps_shared: bool) -> bool:
    if os.path.islink(arrived):
        return os.path.islink(present) and os.readlink(present) == os.readlink(arrived)
    if not os.path.isfile(present):
        return False
    ours, theirs = os.stat(present), os.stat(arrived)
    if perhaps_shared and ours.st_mtime_ns > theirs.st_mtime_ns:
        return True  # It may be the very file that was sent, and have been changed since.
    return (
        abs(ours.st_mtime_ns - theirs.st_mtime_ns) < _COARSEST_CLOCK_NS
        and ours.st_mode & 0o777 == theirs.st_mode & 0o777
        and filecmp.cmp(present, arrived, shallow=False)
    )
