"""How a task's processes are known once nothing of ours is left above them.

The mark is a huge soft limit on file locks, which Linux does not enforce. Unlike a session or a variable it survives
`setsid` and `env -i`, and it costs a task nothing. It has three parts:

    place   the user and the pid namespace, outside which the rest means nothing
    tag     a random number that an agent shares with all its processes
    owner   the pid of the agent, fork server or keeper that answers for the process
"""

import os
import resource

from jobmesh.agent.keeper import process_tree

_RLIMIT_LOCKS = 10
_PLACE_BITS, _TAG_BITS, _OWNER_BITS = 20, 20, 22
_PLACES, _TAGS, _OWNERS = 1 << _PLACE_BITS, 1 << _TAG_BITS, 1 << _OWNER_BITS
_NO_TAG = 0


def _place() -> int | None:
    try:
        if os.readlink("/proc/self") != str(os.getpid()):  # This /proc is another namespace's.
            return None
        namespace = os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        return None
    return _PLACES + (namespace + 7919 * os.getuid()) % _PLACES  # The top bit is in no limit that anyone means.


_PLACE = _place()


def tag_of(mark: int) -> int:
    return (mark >> _OWNER_BITS) % _TAGS


def owner_of(mark: int) -> int:
    return mark % _OWNERS


def without_tag(mark: int) -> int:
    return mark - (tag_of(mark) << _OWNER_BITS)


def mark_of(pid: int) -> int | None:
    """None if it has no mark that was made in this place, or is not ours to signal."""
    try:
        limit = resource.prlimit(pid, _RLIMIT_LOCKS)[0]
    except ProcessLookupError:
        return None
    except (OSError, AttributeError):  # It has changed its group, or this Python was built without the call.
        limit = process_tree.listed_limit(pid, b"Max file locks") if process_tree.may_signal(pid) else 0
    return limit if limit >> (_TAG_BITS + _OWNER_BITS) == _PLACE else None


def _mark_self(tag: int) -> bool:
    if _PLACE is None:
        return False
    mark = (((_PLACE << _TAG_BITS) + tag) << _OWNER_BITS) + os.getpid()
    try:
        resource.setrlimit(_RLIMIT_LOCKS, (mark, resource.RLIM_INFINITY))
    except (OSError, ValueError, OverflowError):  # The site has a hard limit.
        return False
    return True


def mark_agent() -> None:
    _mark_self(1 + int.from_bytes(os.urandom(4), "big") % (_TAGS - 1))


def take_over() -> None:
    """This process answers for itself, and for all that it starts from now on."""
    if inherited := mark_of(os.getpid()):
        _mark_self(tag_of(inherited))


def let_go() -> None:
    """What a finished task has left in the background is the user's own, and may outlive all of ours."""
    if own := mark_of(os.getpid()):
        for pid in process_tree.descendants():
            if mark_of(pid) == own:
                try:
                    resource.prlimit(pid, _RLIMIT_LOCKS, (resource.RLIM_INFINITY,) * 2)
                except (OSError, AttributeError):
                    pass
        _mark_self(_NO_TAG)  # It still answers for one that was being forked just now.
