"""How much more the journal's disk will take."""

import errno
import os
import tempfile

from jobmesh.protocols.files.spool import CHUNK_BYTES

RESERVE_BYTES = 64 * 2**20  # of the disk that output and submissions leave for the journal, or a quarter of it
QUOTA_RESERVE_BYTES = 2**20  # that output leaves of a quota
FULL = "the disk is full"


def free_bytes(folder: str) -> int:
    """Beyond the reserve."""
    disk = os.statvfs(folder)
    return disk.f_bavail * disk.f_frsize - min(RESERVE_BYTES, disk.f_blocks * disk.f_frsize // 4)


def try_writing(folder: str, wanted: int) -> tuple[int, str]:
    """How many of so many bytes fit, and why no more if that is not all. A quota shows only when a write fails."""
    zeros, written = bytes(CHUNK_BYTES), 0
    try:
        room = min(wanted, free_bytes(folder))
        if room <= 0:
            return 0, FULL
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            while written < room + QUOTA_RESERVE_BYTES:
                written += os.pwrite(file.fileno(), zeros, written)
    except OSError as error:
        if error.errno != errno.EFBIG:  # That limit is on each file, and says nothing of the others.
            return written - QUOTA_RESERVE_BYTES, error.strerror or FULL
    return room, "" if room == wanted else FULL
