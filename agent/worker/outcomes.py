"""Turns what a call returned or raised into a record."""

import operator
import os
import traceback
import types

from jobmesh.protocols.calls import Piece, generic_models, rebuild, records
from jobmesh.protocols.calls.memmaps import NotShared
from jobmesh.protocols.calls.pickler import CallOnLoad, Pickler, sent_class, sent_classes

SHOWN_CHARACTERS = 300
_OUR_FILES = (os.path.dirname(__file__), os.path.dirname(rebuild.__file__))


class _ResultPickler(Pickler):
    def reducer_override(self, value: object) -> object:
        if value is sent_class:
            return NotImplemented
        if isinstance(value, type) and value in rebuild.class_numbers:
            sent_classes[rebuild.class_numbers[value]] = value  # so that an exception can be tried out here
            return sent_class, (rebuild.class_numbers[value],)
        subscript = generic_models.subscript(value) if isinstance(value, type) else None
        if subscript and (subscript[0] in rebuild.class_numbers or "<" not in subscript[0].__qualname__):
            return operator.getitem, subscript
        if type(value) is types.FunctionType and rebuild.top_level.get(value.__qualname__) is value:
            return rebuild.module_variable, ("__main__", value.__qualname__)
        return super().reducer_override(value)


_pickler = _ResultPickler(f"result on {os.environ.get('JOBMESH_NODE')}")


def returned(result: object) -> list[Piece]:
    (pieces,), buffers = _pickler.split(result)
    return records.with_buffers(pieces, buffers) if buffers else pieces


def raised(error: BaseException, unloadable: bool) -> tuple[str, list[Piece]]:
    """Also returns one line for the daemons to show, since they cannot read the record."""
    if unloadable and isinstance(error, ImportError) and not isinstance(error, NotShared):
        node = os.environ.get("JOBMESH_NODE")
        error.msg = f"{error.msg} on {node}: install it there, or name an environment that has it with setup="
        error.args = (error.msg,)
    kind = records.UNLOADABLE if unloadable else records.RAISED
    summary = "".join(traceback.format_exception_only(error)).strip()
    reason = f"it raised {' '.join(summary[:SHOWN_CHARACTERS].split())}".encode(errors="replace").decode()
    return reason, [records.Raised(_pickle_exception(error), summary, describe(error)).pack(kind)]


def describe(error: BaseException) -> str:
    """Its traceback, from where the user's code begins."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename.startswith(_OUR_FILES):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def _pickle_exception(error: BaseException) -> bytes:
    """The first way that gives back its type and its words. Failing that, one that gives back its type."""
    fallback = b""
    # An exception's `__init__` need not accept its `args`, so the second way does without it.
    for form in (error, CallOnLoad(records.bare_exception, (type(error), error.args), vars(error))):
        try:
            record = bytearray().join(returned(form))
            copy = records.load(record)
            if type(copy) is type(error) and str(copy) == str(error):
                return bytes(record)
            fallback = fallback or (bytes(record) if isinstance(copy, BaseException) else b"")
        except BaseException:
            continue
    return fallback
