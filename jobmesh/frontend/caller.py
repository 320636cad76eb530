"""What tasks take over from the process that submits them."""

import contextlib
import os
import re
import sys
import threading

from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.tasks import Profile

_umask_lock = threading.Lock()


def directory() -> bytes:
    """By the name that the user's shell has for it, which other nodes are likelier to share."""
    try:
        logical = os.environb.get(b"PWD", b"")
        if logical.startswith(b"/") and os.path.exists(logical) and os.path.samefile(logical, "."):
            return logical
        return os.getcwdb()
    except FileNotFoundError:
        raise JobmeshError("the current directory has been deleted") from None


def node_directory(workdir: str | bytes | os.PathLike[str]) -> bytes:
    """`~` is left for the node to fill in, and any other relative path starts at the caller's directory."""
    path = os.fsencode(workdir)
    if path == b"~" or path.startswith((b"~/", b"/")):
        return path
    return os.path.join(directory(), path).removesuffix(b"/.")


def umask() -> int:
    """Elsewhere than on Linux it can be read only by setting it. Other threads meanwhile get the safer one."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError), open("/proc/self/status", "rb") as status:
            if found := re.search(rb"^Umask:\s*(\d+)", status.read(), re.MULTILINE):
                return int(found[1], 8)
    with _umask_lock:
        mask = os.umask(0o077)
        os.umask(mask)
    return mask


def attempt() -> tuple[str, int, int, int] | None:
    """The node, job, task and attempt, if this process is itself part of a task."""
    node, *numbers = (os.environ.get(f"JOBMESH_{name}", "") for name in ("NODE", "JOB_ID", "TASK_ID", "ATTEMPT"))
    if not all(number.isdecimal() and len(number) < 19 for number in numbers):
        return None
    return node, int(numbers[0]), int(numbers[1]), int(numbers[2])


def shell() -> tuple[bytes, ...]:
    """bash, where there is one: users' command lines and exported functions assume it."""
    return (b"/bin/bash" if os.path.exists("/bin/bash") else b"/bin/sh",)


def profile() -> Profile:
    return Profile(cwd=directory(), local_env=tuple(os.environb.items()), umask=umask(), shell=shell())
