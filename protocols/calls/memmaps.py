"""A `numpy.memmap` stays a view of its file in a worker on the caller's machine, and is a read-only copy elsewhere.

A network file system is no exception: it writes mapped files back in whole pages, so two hosts would undo each
other's writes.
"""

import functools
import importlib
import mmap
import os
from typing import Any

from jobmesh.protocols.calls import MAX_PICKLE_BYTES

_BOOT_ID = "/proc/sys/kernel/random/boot_id"


class NotShared(ImportError):
    """An ImportError, so that the call moves to a node that can load it."""


def reduce(array: Any, numpy: Any, with_copy: bool) -> object:
    """NotImplemented for an array that shares its memory with no file."""
    whole = array
    while isinstance(whole.base, numpy.ndarray):
        whole = whole.base
    if not (isinstance(whole, numpy.memmap) and isinstance(whole.base, mmap.mmap)) or whole.mode == "c":
        return NotImplemented
    if type(array) not in (numpy.memmap, numpy.ndarray) or not array.size:
        return NotImplemented
    path = os.fspath(whole.filename or "")
    identity = _identity(path)
    copy = None
    if (with_copy or identity is None) and array.nbytes < MAX_PICKLE_BYTES // 2:
        copy = numpy.array(array)
    offset = array.ctypes.data - whole.ctypes.data
    view = type(array), array.shape, array.dtype, offset, array.strides
    return load, (path, identity, whole.offset, whole.nbytes, array.flags.writeable, view, copy)


def load(path: str, identity: object, start: int, size: int, writable: bool, view: tuple[Any, ...], copy: Any) -> Any:
    numpy = importlib.import_module("numpy")

    if identity is None or _identity(path) != identity:
        if copy is None:
            raise NotShared(f"the memmap's file {path} is not shared with this node, and no copy of it was sent")
        copy.flags.writeable = False
        return copy
    whole = numpy.memmap(path, "u1", "r+" if writable else "r", start, (size,))
    kind, shape, dtype, offset, strides = view
    array = numpy.ndarray.__new__(kind, shape, dtype, whole, offset, strides)
    if kind is numpy.memmap:
        vars(array).update(vars(whole))  # so that `flush` and `filename` work
    return array


def _identity(path: str) -> tuple[str, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return _kernel(), status.st_dev, status.st_ino


@functools.cache
def _kernel() -> str:
    try:
        with open(_BOOT_ID) as file:
            return file.read()
    except OSError:
        return os.uname().nodename
