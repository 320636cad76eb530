"""Where a job's calls run on a node that lacks the caller's directory. What they write there is the user's to keep."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable


class StandInFolder:
    def __init__(self, lacking: bytes, tell: Callable[[bytes], object]) -> None:
        self._lacking, self._tell = lacking, tell
        self._has_told = False
        prefix = time.strftime("jobmesh-files-%Y%m%d-").encode()
        try:
            self.path = tempfile.mkdtemp(prefix=prefix, dir=os.path.expanduser(b"~"))
        except OSError:
            self.path = tempfile.mkdtemp(prefix=prefix)

    def tell_of_files(self) -> None:
        if self._has_told:
            return
        with contextlib.suppress(OSError), os.scandir(self.path) as entries:
            if any(entries):
                self._has_told = True
                self._tell(
                    b"jobmesh: there is no %s here, so calls' files are kept in %s\n" % (self._lacking, self.path)
                )

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.path)
