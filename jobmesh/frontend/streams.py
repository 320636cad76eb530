"""The command's own stdout and stderr, as bytes."""

import os
import select

from jobmesh.protocols.errors import JobmeshError


def write_all(descriptor: int, data: bytes) -> None:
    """Raises BrokenPipeError if the reader has gone, and JobmeshError for any other failure."""
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(descriptor, view) :]
        except BlockingIOError:  # Another program that shares it has made it non-blocking.
            select.select([], [descriptor], [])
        except BrokenPipeError:
            raise
        except OSError as error:
            name = "stdout" if descriptor == 1 else "stderr"
            raise JobmeshError(f"cannot write to {name}: {error.strerror}") from None
