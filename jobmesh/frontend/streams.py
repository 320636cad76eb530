"""Reads and writes the command's own streams, as bytes."""

import os
import select

from jobmesh.protocols.errors import JobmeshError


def read_block(descriptor: int, name: str, size: int) -> bytes:
    """Whatever has arrived, so that a slow writer's lines are not kept waiting."""
    while True:
        try:
            return os.read(descriptor, size)
        except BlockingIOError:  # Another program that shares it has made it non-blocking.
            select.select([descriptor], [], [])
        except OSError as error:
            raise JobmeshError(f"cannot read {name}: {error.strerror}") from None


def write_all(descriptor: int, data: bytes) -> None:
    """Raises BrokenPipeError if the reader has gone, and JobmeshError for any other failure."""
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(descriptor, view) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
        except BrokenPipeError:
            raise
        except OSError as error:
            name = "stdout" if descriptor == 1 else "stderr"
            raise JobmeshError(f"cannot write to {name}: {error.strerror}") from None
