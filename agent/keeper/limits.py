"""Gives a task the ulimits and niceness of whoever submitted it, as far as the agent may.

`posix_spawn` can set neither, and the keeper could not live under them or take them back. So such a task is forked.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import errno
import os
import resource

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence


class Limits:
    """It is false if the keeper has them all already."""

    def __init__(self, limits: Sequence[tuple[str, int | None]], niceness: int | None, ignored: list[int]) -> None:
        """`ignored` are the signals that the keeper ignores, and a task must not."""
        self._ignored = ignored
        self._limits = [
            (name, kind, resource.RLIM_INFINITY if amount is None else amount)
            for name, amount in limits
            if (kind := getattr(resource, f"RLIMIT_{name}", None)) is not None
        ]
        self._niceness = niceness
        has_limits = all(resource.getrlimit(kind)[0] == amount for _, kind, amount in self._limits)
        self._differ = not has_limits or niceness not in (None, os.getpriority(os.PRIO_PROCESS, 0))

    def __bool__(self) -> bool:
        return self._differ

    def spawn(self, program: bytes, argv: list[bytes], env: dict[bytes, bytes], descriptors: dict[int, int]) -> int:
        """Does what the launcher asks of `posix_spawn`, and fails in the same ways."""
        if any(b"\0" in word for word in (*argv, *env, *env.values())):
            raise ValueError("embedded null byte")
        failures, report = os.pipe()
        with open(failures, "rb", buffering=0) as reader:
            try:
                if not (pid := os.fork()):
                    self._become(program, argv, env, descriptors, report)
            finally:
                os.close(report)
            failure = reader.read()
        if failure:
            os.waitpid(pid, 0)
            raise OSError(failure[0], os.strerror(failure[0]))
        return pid

    def _become(
        self, program: bytes, argv: list[bytes], env: dict[bytes, bytes], descriptors: dict[int, int], report: int
    ) -> None:
        try:
            report = _out_of_the_way(report, max(descriptors))
            os.setpgid(0, 0)
            for theirs, ours in descriptors.items():
                os.dup2(ours, theirs)
                os.set_inheritable(theirs, True)  # which dup2 leaves undone if the two are one
            for refusal in self._apply():
                _say(refusal)
            for number in self._ignored:
                _signal.signal(number, _signal.SIG_DFL)
            _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
            os.execve(program, argv, env)
        except BaseException as error:
            os.write(report, bytes([getattr(error, "errno", None) or errno.EINVAL]))
        finally:
            os._exit(126)

    def _apply(self) -> list[str]:
        """Returns what could not be granted."""
        refusals = []
        if self._niceness is not None and (got := _set_niceness(self._niceness)) != self._niceness:
            refusals.append(f"a niceness of {got}, and not its submitter's {self._niceness}")
        for name, kind, amount in self._limits:
            if (got := _set_limit(kind, amount)) != amount:
                wanted = "unlimited" if amount == resource.RLIM_INFINITY else amount
                refusals.append(f"RLIMIT_{name} at {got}, and not its submitter's {wanted}")
        return refusals


def _out_of_the_way(descriptor: int, highest_taken: int) -> int:
    while descriptor <= highest_taken:
        descriptor = os.dup(descriptor)
    return descriptor


def _set_niceness(wanted: int) -> int:
    """Takes the nearest that is allowed, and returns it."""
    own = os.getpriority(os.PRIO_PROCESS, 0)
    for niceness in range(wanted, max(own, wanted + 1)):
        try:
            os.setpriority(os.PRIO_PROCESS, 0, niceness)
            break
        except OSError:
            pass
    return os.getpriority(os.PRIO_PROCESS, 0)


def _set_limit(kind: int, wanted: int) -> int:
    """Sets the soft limit, and returns it. Only a privileged agent can raise the hard one."""
    hard = resource.getrlimit(kind)[1]
    for limits in ((wanted, hard), (wanted, wanted), (hard, hard)):
        try:
            resource.setrlimit(kind, limits)
            break
        except (OSError, ValueError):
            pass
    return resource.getrlimit(kind)[0]


def _say(refusal: str) -> None:
    try:
        os.write(2, f"jobmesh: the job runs with {refusal}: its node's agent may grant no more\n".encode())
    except OSError:
        pass
