"""Unpickles what the caller sent, from a payload and from the job's blobs."""

import io
import mmap
import os
import pickle
from collections.abc import Callable
from typing import Any

from jobmesh.protocols.calls import Piece
from jobmesh.protocols.calls.script_state import Pickled, SplitPickle

MAPPED_BYTES = 2**25  # each map holds a descriptor, so a call can afford only a few


class _Unpickler(pickle.Unpickler):
    shared: Callable[[int, int], object]

    def persistent_load(self, place: tuple[int, int]) -> object:
        return self.shared(*place)


class Unpacker:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def read(self, piece: bytes | int) -> Piece:
        """What is written to the result stays in this process."""
        if isinstance(piece, bytes):
            return piece
        with open(f"{self._folder}/{piece}", "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size >= MAPPED_BYTES:
                return memoryview(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY))
            data = bytearray(size)
            file.readinto(data)
            return data

    def load(self, pickled: Pickled) -> Any:
        return pickle.loads(pickled) if isinstance(pickled, bytes) else self._load(pickled, None)[0]

    def load_with_memo(self, pickled: Pickled, shared: Callable[[int, int], object]) -> tuple[Any, Any]:
        """`shared` gives an object by the number of another version, and its index in that one's memo."""
        value, unpickler = self._load((1, (pickled,), ()) if isinstance(pickled, bytes) else pickled, shared)
        return value, unpickler.memo

    def _load(self, pickled: SplitPickle, shared: Callable[[int, int], object] | None) -> tuple[Any, _Unpickler]:
        count, pieces, buffers = pickled
        with io.BytesIO(b"".join(map(self.read, pieces))) as stream:
            unpickler = _Unpickler(stream, buffers=map(self.read, buffers))
            if shared is not None:
                unpickler.shared = shared
            try:
                return [unpickler.load() for _ in range(count)][-1], unpickler
            finally:
                vars(unpickler).clear()
