"""Where a job's calls run on a node that lacks the caller's directory. What they write there is the user's to keep."""

import contextlib
import os
import tempfile
import time

from twisted.internet.defer import Deferred, succeed

from jobmesh.agent.runtime.node_job import NodeJob
from jobmesh.protocols.messages.tasks import STDERR


class FallbackDirectory:
    def __init__(self, job: NodeJob) -> None:
        self._job = job
        self._path = self._lacking = self._told_of = b""

    def tell_of_files(self) -> None:
        if self._told_of != self._path:
            self._told_of = self._path
            places = self._lacking, self._path
            self._job.say(STDERR, b"jobmesh: there is no %s here, so calls' files are kept in %s\n" % places)

    def look_for_files(self) -> Deferred[None]:
        """A worker says when it has left some, unless it dies first."""
        if self._told_of == self._path:
            return succeed(None)
        return self._job.disk.do(self._has_files).addCallback(lambda found: self.tell_of_files() if found else None)

    # On the job's disk queue.

    def in_place_of(self, lacking: bytes) -> bytes:
        if not os.path.isdir(self._path):
            self._lacking = lacking
            prefix = time.strftime("jobmesh-files-%Y%m%d-").encode()
            try:
                self._path = tempfile.mkdtemp(prefix=prefix, dir=os.path.expanduser(b"~"))
            except OSError:
                self._path = tempfile.mkdtemp(prefix=prefix)
        return self._path

    def _has_files(self) -> bool:
        with contextlib.suppress(OSError):
            return bool(os.listdir(self._path))
        return False

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self._path)
