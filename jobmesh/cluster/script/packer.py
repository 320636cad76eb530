"""Turns functions and arguments into pickles, whose large pieces go as blobs."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, groupby
from typing import Any

from jobmesh.cluster.script.pickler import ScriptPickler, Versions
from jobmesh.cluster.script.variables import Scopes, Uses
from jobmesh.frontend.futures.blobs import Blob, BlobCache
from jobmesh.protocols.calls import ATOMS, Piece
from jobmesh.protocols.calls.pickler import SEPARATE_BYTES, OutOfRoom, Pickler
from jobmesh.protocols.calls.script_state import Pickled
from jobmesh.protocols.messages.tasks import INLINE_BYTES

_NUMBERS = ATOMS - {str, bytes}
_TINY_BYTES = 256
_NONE: Versions = {}
Arguments = tuple[Any, ...]  # a call's own, and last the dictionary of those by keyword, or None


class Packer:
    """For any number of threads."""

    def __init__(self, blobs: BlobCache, has_other_hosts: Callable[[], bool]) -> None:
        self.blobs, self.scopes, self.has_other_hosts = blobs, Scopes(), has_other_hosts
        self._idle: list[ScriptPickler] = []

    def new_pickler(self, for_call: bool = False) -> ScriptPickler:
        return ScriptPickler(self.scopes, self.has_other_hosts, for_call)

    def arguments(self, values: Arguments, uses: Uses, versions: Versions = _NONE) -> tuple[Pickled, Sequence[Blob]]:
        """What they need is added to `uses`.

        `versions` are those that the call will see, if they are not the script's present ones.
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
            pickler = self.new_pickler(for_call=True)
        pickler.uses, pickler.versions = uses, versions
        try:
            return self.pack(pickler, values, [*values[:-1], *(values[-1] or {}).values()])
        finally:
            pickler.uses, pickler.versions = {}, _NONE
            self._idle.append(pickler)

    def pack(self, pickler: Pickler, whole: object, parts: Sequence[object] = ()) -> tuple[Pickled, Sequence[Blob]]:
        """Large `parts` of the whole are pickled ahead of it, so that their bytes do not depend on the rest."""
        try:
            pickles, buffers = pickler.split(whole, room=INLINE_BYTES)
        except OutOfRoom:
            pickles, buffers = pickler.split(*[part for part in parts if _is_large(pickler, part)], whole)
        else:
            if not buffers:
                return b"".join(pickles[0]), ()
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
    except OutOfRoom:
        return True
    return False


def _runs(pieces: list[Piece]) -> Iterator[list[Piece]]:
    """A long string stands alone, since other calls may share it and nothing else."""
    for separate, group in groupby(pieces, lambda piece: len(piece) >= SEPARATE_BYTES):
        run = list(group)
        yield from [[piece] for piece in run] if separate else [run]
