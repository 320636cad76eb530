"""Turns functions and arguments into parcels, as `jobmesh.protocols.calls` describes them."""

import pickle
from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from typing import Any

from jobmesh.cluster.blobs import Blob, Blobs
from jobmesh.cluster.script import CallerPickler
from jobmesh.protocols.calls.main_globals import ATOMS
from jobmesh.protocols.calls.pickler import SEPARATE_BYTES, Overflow, Pickler, Piece
from jobmesh.protocols.tasks import INLINE_BYTES

Parcel = Any
_NUMBERS = ATOMS - {str, bytes}
_TINY_BYTES = 256


class Packer:
    """For any number of threads."""

    def __init__(self, blobs: Blobs) -> None:
        self.blobs = blobs
        self.imports: set[str] = set()  # that code which was pickled may make when it runs
        self._classes: set[type] = set()  # kept alive, since results may hold their instances
        self._idle: list[CallerPickler] = []

    def new_pickler(self) -> CallerPickler:
        return CallerPickler(self._classes, self.imports)

    def arguments(self, values: tuple[Any, ...], companions: dict[object, int]) -> tuple[Parcel, Sequence[Blob]]:
        """The last value is the dictionary of keyword arguments, or None.

        Classes and functions of the script are added to `companions`, and must be sent with the function.
        """
        for value in values:
            if type(value) not in _NUMBERS and (type(value) not in ATOMS or len(value) > _TINY_BYTES):
                break
        else:
            if len(values) < _TINY_BYTES:
                return pickle.dumps(values, 5), ()
        try:
            pickler = self._idle.pop()
        except IndexError:
            pickler = self.new_pickler()
        pickler.companions = companions
        try:
            return self.pack(pickler, values, [*values[:-1], *(values[-1] or {}).values()])
        finally:
            pickler.functions.clear()
            pickler.tables.clear()
            self._idle.append(pickler)

    def pack(
        self, pickler: CallerPickler, whole: object, parts: Sequence[object] = ()
    ) -> tuple[Parcel, Sequence[Blob]]:
        """Large `parts` of the whole are pickled ahead of it, so that their bytes do not depend on the rest."""
        try:
            try:
                pickles, buffers = pickler.split(whole, room=INLINE_BYTES)
            except Overflow:
                pickles, buffers = pickler.split(*[part for part in parts if _is_large(pickler, part)], whole)
            else:
                if not buffers:
                    return b"".join(pickles[0]), ()
        except Exception as error:
            raise pickler.explain(error) from error.__cause__
        blobs: list[Blob] = []

        def put(pieces: Sequence[Piece]) -> int:
            blobs.append(self.blobs.put(pieces))
            return blobs[-1].number

        stream: list[bytes | int] = []
        room = INLINE_BYTES
        for pieces in chain.from_iterable(map(_runs, pickles)):
            if (size := sum(map(len, pieces))) <= max(room, _TINY_BYTES):
                room -= size
                stream.append(b"".join(pieces))
            else:
                stream.append(put(pieces))
        return (len(pickles), tuple(stream), tuple(put([buffer]) for buffer in buffers)), blobs


def _is_large(pickler: Pickler, value: object) -> bool:
    try:
        pickler.split(value, room=INLINE_BYTES)
    except Overflow:
        return True
    return False


def _runs(pieces: list[Piece]) -> Iterator[list[Piece]]:
    """A long string stands alone, since other calls may share it and nothing else."""
    for separate, group in groupby(pieces, lambda piece: len(piece) >= SEPARATE_BYTES):
        run = list(group)
        yield from [[piece] for piece in run] if separate else [run]
