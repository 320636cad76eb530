"""How a job's Python workers start: on which interpreter, and in which directory.

On a node that lacks the caller's directory they get a new one. What they write there is the user's to keep.
"""

import functools
import importlib.util
import os
import sys
import time
from contextlib import suppress

from twisted.internet.defer import Deferred, succeed

from jobmesh.agent import bundle_copy
from jobmesh.agent.jobs.node_job import NodeJob
from jobmesh.protocols.messages.tasks import STDERR, Profile


class WorkerLauncher:
    def __init__(self, job: NodeJob) -> None:
        self._job = job
        self._fallback = self._lacking = self._told_of = b""

    def tell_of_files(self) -> None:
        if self._told_of != self._fallback:
            self._told_of = self._fallback
            places = self._lacking, self._fallback
            self._job.say(STDERR, b"jobmesh: there is no %s here, so calls' files are kept in %s\n" % places)

    def look_for_files(self) -> Deferred[None]:
        """A worker says when it has left some, unless it dies first."""
        if self._told_of == self._fallback:
            return succeed(None)
        return self._job.on_disk(self._has_files).addCallback(lambda found: self.tell_of_files() if found else None)

    # On the job's thread.

    def find_command(self, profile: Profile, env: dict[bytes, bytes], cwd: bytes) -> tuple[list[bytes], bytes]:
        """Returns its arguments and its directory."""
        folder = self._job.folder
        folder.make()
        lacks_directory = not os.path.isdir(cwd)
        flags = [b"1" if flag else b"" for flag in (profile.local_env is not None, lacks_directory)]
        # -u reaches the buffers of C code too.
        argv = [_interpreter(profile, env), b"-u", b"-c", _boot(), folder.path, profile.worker.hex().encode(), *flags]
        return argv, self._fallback_for(cwd) if lacks_directory else cwd

    def _fallback_for(self, lacking: bytes) -> bytes:
        import tempfile

        if not os.path.isdir(self._fallback):
            self._lacking = lacking
            prefix = time.strftime("jobmesh-files-%Y%m%d-").encode()
            try:
                self._fallback = tempfile.mkdtemp(prefix=prefix, dir=os.path.expanduser(b"~"))
            except OSError:
                self._fallback = tempfile.mkdtemp(prefix=prefix)
        return self._fallback

    def _has_files(self) -> bool:
        with suppress(OSError):
            return bool(os.listdir(self._fallback))
        return False

    def remove_fallback_if_empty(self) -> None:
        with suppress(OSError):
            os.rmdir(self._fallback)


def _interpreter(profile: Profile, env: dict[bytes, bytes]) -> bytes:
    """The agent's own, unless the set-up has put another of the same version first, as by activating a virtualenv."""
    if profile.setup:
        import shutil

        name = b"python%d.%d" % sys.version_info[:2]
        before = os.fsdecode(dict(profile.local_env or os.environb).get(b"PATH", b""))
        found = shutil.which(name, path=os.fsdecode(env.get(b"PATH", b"")))
        if found and found != shutil.which(name, path=before):
            return found
    return os.fsencode(sys.executable)


@functools.cache
def _boot() -> bytes:
    """Finds this very jobmesh and cloudpickle, and then lets the interpreter's own packages come first."""
    origins = [getattr(importlib.util.find_spec(name), "origin", "") for name in ("jobmesh", "cloudpickle")]
    roots = [os.path.dirname(os.path.dirname(origin)) for origin in origins]
    return (
        f"{bundle_copy.preamble()}import sys; own = [p for p in sys.path if p]; roots = {roots!a}; "
        "sys.path[:] = roots; import jobmesh; sys.path[:] = own + [p for p in roots if p not in own]; "
        "from jobmesh.agent.worker.serving import main; main()"
    ).encode()
