"""What ssh runs on a host. It arrives as text on stdin, so it imports nothing of ours until the bundle is there.

It finds this controller's agent on the host or starts one, hands that its stdin and stdout, and waits.
It speaks in words that follow a mark, since the login may have printed anything before:

    bundle   asks for the bundle, which comes as its length in 8 bytes and a zip archive
    mortal   the agent will be killed when this login ends
    ready    what follows is the link
"""

import os
import socket
import stat
import struct
import sys
import time
from contextlib import suppress

UNUSED_SECONDS = 30 * 24 * 3600  # after which another version's bundle is deleted
LIBRARIES = "lib"  # the bundle's folder for what the agent alone imports, out of the way of users' functions
_IN_USE, _ARCHIVE = "in-use", "bundle.zip"


def is_own(connection: socket.socket) -> bool:
    """Whether the peer runs as this user. An abstract socket has no permissions of its own."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


def main(mark: bytes, key: str, digest: str) -> None:
    if sys.platform != "linux":
        sys.exit(f"tasks run only on Linux, and this host has {sys.platform}")
    # Abstract, so that it is this host's alone whatever disks are shared, and goes when the agent does.
    address = f"\0jobmesh-{os.geteuid()}-{key}"
    try:
        connection = _hand_over(address) or _start(address, mark, digest)
        os.write(1, mark + b"ready\n")
        _silence(0, 1)
        connection.recv(1)
    except ConnectionError:
        pass
    except OSError as error:
        sys.exit(f"cannot start the agent: {error}")
    os._exit(0)


def _hand_over(address: str) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    with suppress(ConnectionError):
        connection.connect(address)
        if not is_own(connection):
            sys.exit("another user's process holds the agent's socket")
        socket.send_fds(connection, [b"D"], [0, 1])
        if connection.recv(1):
            return connection
    connection.close()
    return None


def _start(address: str, mark: bytes, digest: str) -> socket.socket:
    for folder in (os.path.join(cache, digest) for cache in _caches()):
        if os.path.isdir(folder) and _is_private(os.path.dirname(folder)):
            if connection := _launch(address, folder, mark):
                return connection
            _delete(folder)  # Cleaners of old files leave bundles with holes in them.
    os.write(1, mark + b"bundle\n")
    size = int.from_bytes(sys.stdin.buffer.read(8), "big")
    archive = sys.stdin.buffer.read(size)
    if not size or len(archive) < size:
        raise ConnectionResetError
    return _launch(address, _install(archive, digest), mark) or sys.exit(1)


def _caches() -> list[str]:
    """The second is for a home that is missing, full or read-only."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    spare = os.environ.get("TMPDIR") or "/tmp"
    return [os.path.abspath(path) for path in (f"{home}/jobmesh", f"{spare}/jobmesh-cache-{os.geteuid()}")]


def _is_private(cache: str) -> bool:
    """Code is run from there, so no one else may be able to put it there."""
    return os.lstat(cache).st_uid == os.geteuid() and not os.stat(cache).st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _install(archive: bytes, digest: str) -> str:
    import io
    import zipfile

    failures = []
    for cache in _caches():
        folder, partial = os.path.join(cache, digest), os.path.join(cache, f"{digest}.{os.urandom(8).hex()}")
        try:
            os.makedirs(cache, 0o700, exist_ok=True)
            if not _is_private(cache):
                failures.append(f"{cache}: others can write to it")
                continue
            _prune(cache)
            zipfile.ZipFile(io.BytesIO(archive)).extractall(partial)
            with open(os.path.join(partial, _ARCHIVE), "wb") as file:
                file.write(archive)
            os.rename(partial, folder)
        except OSError as error:
            _delete(partial)
            if not (os.path.isdir(folder) and _is_private(cache)):  # or else a host that shares this home was quicker
                failures.append(f"{cache}: {error.strerror}")
                continue
        return folder
    sys.exit(f"cannot keep the agent in {' or '.join(failures)}")


def _prune(cache: str) -> None:
    import fcntl

    for entry in os.scandir(cache):
        with suppress(OSError):
            if entry.is_dir() and time.time() - entry.stat().st_mtime > UNUSED_SECONDS:
                with open(os.path.join(entry.path, _IN_USE), "ab") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _delete(entry.path)


def _delete(folder: str) -> None:
    import shutil

    shutil.rmtree(folder, ignore_errors=True)


def _launch(address: str, folder: str, mark: bytes) -> socket.socket | None:
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(address)
        except OSError:  # An earlier login, given up for lost, has got this far after all.
            return _hand_over(address) or sys.exit("an earlier agent is still starting or stopping")
        listener.listen(128)
        if not os.fork():
            try:
                _become_agent(listener, folder)
            except BaseException as error:
                print(f"the agent failed: {error!r}", file=sys.stderr, flush=True)
            finally:
                os._exit(1)
    if _kills_at_logout(folder):  # while the agent starts, so that it costs no time
        os.write(1, mark + b"mortal\n")
    return _hand_over(address)


def _kills_at_logout(folder: str) -> bool:
    import runpy

    try:
        # Not imported, or an agent that is forked later would keep parts of a bundle with holes.
        return bool(runpy.run_path(os.path.join(folder, "jobmesh/protocols/system/logind.py"))["kills_at_logout"]())
    except OSError:
        return False


def _become_agent(listener: socket.socket, folder: str) -> None:
    import fcntl

    os.setsid()
    _silence(0, 1)
    log = os.devnull
    with suppress(OSError):  # A full disk, or one without locks, is no reason not to run.
        os.utime(folder)
        fcntl.flock(os.open(os.path.join(folder, _IN_USE), os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_SH)
        log = os.path.join(folder, "agent.log")
    sys.path[:0] = [folder, os.path.join(folder, LIBRARIES)]
    from jobmesh.agent import bundle_copy
    from jobmesh.agent.standalone import serve

    def ready() -> None:
        with open(os.path.join(folder, _ARCHIVE), "rb") as file:  # Not before: a bundle with holes is to be replaced.
            bundle_copy.keep(folder, file.read())
        _silence(2, into=log)

    serve(listener, is_own, on_ready=ready)


def _silence(*descriptors: int, into: str = os.devnull) -> None:
    try:
        sink = os.open(into, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
    except OSError:
        sink = os.open(os.devnull, os.O_RDWR)
    for descriptor in descriptors:
        os.dup2(sink, descriptor)
    os.close(sink)
