"""Gives a task the ulimits and niceness of whoever submitted it, as far as the agent may.

`posix_spawn` can set neither. Most limits the keeper can take on itself for that moment. For the rest, and for a
niceness, which it could not take back, the task is forked, at over twice the cost.
"""

import _signal  # type: ignore[import-not-found]
import errno
import fcntl
import os
import resource

Limits = tuple[tuple[str, int | None], ...]  # as in a `Profile`
# The least of each under which a keeper can start a process.
_LEAST_FOR_KEEPER = {"CORE": 0, "FSIZE": 0, "MEMLOCK": 0, "RSS": 0, "NOFILE": 256, "NPROC": 1024, "STACK": 2**20}


class TaskLimits:
    """Unless it `needs_fork`, a process that is started inside its `with` block has the limits."""

    def __init__(self, limits: Limits, niceness: int | None, ignored: list[int]) -> None:
        """`ignored` are the signals that the keeper ignores, and a task must not."""
        self._niceness, self._ignored = niceness, ignored
        self._limits: list[tuple[str, int, int]] = []  # name, kind and amount, where the keeper has another
        self._own: dict[int, tuple[int, int]] = {}
        self.needs_fork = niceness not in (None, os.getpriority(os.PRIO_PROCESS, 0))
        for name, amount in limits:
            if (kind := getattr(resource, f"RLIMIT_{name}", None)) is not None:
                self._add(name, kind, resource.RLIM_INFINITY if amount is None else amount)

    def _add(self, name: str, kind: int, amount: int) -> None:
        soft, hard = resource.getrlimit(kind)
        if amount != soft:
            self._limits.append((name, kind, amount))
            self._own[kind] = soft, hard
            if name not in _LEAST_FOR_KEEPER or not _LEAST_FOR_KEEPER[name] <= _size(amount) <= _size(hard):
                self.needs_fork = True

    def __enter__(self) -> None:
        for _, kind, amount in self._limits:
            resource.setrlimit(kind, (amount, self._own[kind][1]))

    def __exit__(self, *_: object) -> None:
        for kind, own in self._own.items():
            resource.setrlimit(kind, own)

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
            report = fcntl.fcntl(report, fcntl.F_DUPFD_CLOEXEC, max(descriptors) + 1)  # out of their way
            os.setpgid(0, 0)
            for theirs, ours in descriptors.items():
                os.dup2(ours, theirs)
                os.set_inheritable(theirs, True)  # which dup2 leaves undone if the two are one
            self._apply()
            for number in self._ignored:
                _signal.signal(number, _signal.SIG_DFL)
            _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
            os.execve(program, argv, env)
        except BaseException as error:
            os.write(report, bytes([getattr(error, "errno", None) or errno.EINVAL]))
        finally:
            os._exit(126)

    def _apply(self) -> None:
        """Tells the task's stderr what could not be granted."""
        refusals = []
        if self._niceness is not None and (got := _set_niceness(self._niceness)) != self._niceness:
            refusals.append(f"a niceness of {got}, and not its submitter's {self._niceness}")
        for name, kind, amount in self._limits:
            if (got := _set_limit(kind, amount)) != amount:
                wanted = "unlimited" if amount == resource.RLIM_INFINITY else amount
                refusals.append(f"RLIMIT_{name} at {got}, and not its submitter's {wanted}")
        for refusal in refusals:
            try:
                os.write(2, f"jobmesh: the job runs with {refusal}: its node's agent may grant no more\n".encode())
            except OSError:
                pass


def _size(limit: int) -> float:
    return float("inf") if limit == resource.RLIM_INFINITY else limit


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
