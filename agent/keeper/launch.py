"""Starts a task's first process, with nothing inherited that the task did not ask for."""

import _signal  # type: ignore[import-not-found]
import errno
import os
import stat

from jobmesh.agent.keeper.shell import Redirected, is_skippable, plain_words, redirected, shell_command
from jobmesh.agent.keeper.ulimits import Limits, TaskLimits

Line = bytes | tuple[bytes, ...] | list[bytes]  # shell text, or an argument vector
_SIGNALS = tuple(set(_signal.valid_signals()) - {_signal.SIGKILL, _signal.SIGSTOP})
_STRING_BYTES = 32 * os.sysconf("SC_PAGE_SIZE")  # the kernel's limit for one argument or variable, with its NUL
_OPEN_FLAGS = {
    b"<": os.O_RDONLY,
    b">": os.O_WRONLY | os.O_CREAT | os.O_TRUNC,
    b">>": os.O_WRONLY | os.O_CREAT | os.O_APPEND,
}


class LaunchError(Exception):
    def __init__(self, reason: str, code: int = 126) -> None:
        self.reason, self.code = reason, code


def why_unstartable(error: object) -> str:
    if isinstance(error, OSError):
        return f"its node cannot start it: {error.strerror}" + (f": {error.filename!r}" if error.filename else "")
    return f"its node cannot make sense of it ({error!r:.200})"


def enter_directory(cwd: bytes) -> None:
    try:
        os.chdir(cwd)
    except OSError as error:
        raise LaunchError(
            f"cannot start in {os.fsdecode(cwd)}: {error.strerror}; "
            "name a directory that this node has with --workdir (cwd= in Python)"
        ) from None


class Launcher:
    """Holds what the tasks of one profile share."""

    def __init__(
        self,
        env: dict[bytes, bytes],
        shell: tuple[bytes, ...],
        umask: int,
        limits: Limits = (),
        niceness: int | None = None,
    ) -> None:
        self._env, self._shell = env, shell
        self._skippable = is_skippable(shell, env)
        self._ignored = [number for number in _SIGNALS if _signal.getsignal(number) == _signal.SIG_IGN]
        self._limits = TaskLimits(limits, niceness, self._ignored)
        os.umask(umask)

    def launch(
        self,
        line: Line,
        extra_env: dict[bytes, bytes],
        descriptors: dict[int, int],
        redirects: list[tuple[int, bytes, bool]],
    ) -> int:
        """`descriptors` maps the task's to the keeper's, and `redirects` overrides them. Returns the pid."""
        opened: dict[bytes, int] = {}
        try:
            for number, path, append in redirects:
                key = path if number else b""
                if key not in opened:
                    opened[key] = _open(number, path, append)
                descriptors = {**descriptors, number: opened[key]}
            return self._start(line, extra_env, descriptors)
        finally:
            for descriptor in opened.values():
                os.close(descriptor)

    def _start(self, line: Line, extra: dict[bytes, bytes], descriptors: dict[int, int]) -> int:
        env = {**self._env, **extra}
        if not isinstance(line, bytes):
            argv = list(line)
        else:
            if self._skippable and is_skippable(self._shell, extra):
                try:
                    if plain := plain_words(line, env):
                        return self._spawn(plain, env, descriptors)
                    if simple := redirected(line, env):
                        return self._spawn_redirected(simple, env, descriptors)
                except OSError:
                    pass  # The shell knows what to say, and what to do with a script that has no #! line.
            argv = shell_command(self._shell, line, _STRING_BYTES - 1)
        try:
            return self._spawn(argv, env, descriptors)
        except OSError as error:
            code = 127 if error.errno == errno.ENOENT else 126
            raise LaunchError(f"cannot run {os.fsdecode(argv[0])}: {error.strerror}", code) from None
        except ValueError as error:
            raise LaunchError(f"cannot run {os.fsdecode(argv[0])}: {error}") from None

    def _spawn_redirected(self, simple: Redirected, env: dict[bytes, bytes], descriptors: dict[int, int]) -> int:
        argv, redirections = simple
        # Opening a FIFO would block the keeper, and a link such as /dev/stdout would mean the keeper's own.
        if not all(_is_regular_or_missing(path) for _, path in redirections):
            raise OSError(errno.EINVAL, "it takes a shell")
        descriptors, opened = dict(descriptors), []
        try:
            for operator, path in redirections:
                opened.append(os.open(path, _OPEN_FLAGS[operator], 0o666))
                descriptors[0 if operator == b"<" else 1] = opened[-1]
            return self._spawn(argv, env, descriptors)
        finally:
            for descriptor in opened:
                os.close(descriptor)

    def _spawn(self, argv: list[bytes], env: dict[bytes, bytes], descriptors: dict[int, int]) -> int:
        try:
            program = _find_program(argv[0], env)
            if self._limits.needs_fork:
                return self._limits.spawn(program, argv, env, descriptors)
            with self._limits:
                return os.posix_spawn(
                    program,
                    argv,
                    env,
                    file_actions=[(os.POSIX_SPAWN_DUP2, ours, theirs) for theirs, ours in descriptors.items()],
                    setpgroup=0,
                    setsigdef=self._ignored,
                    setsigmask=(),
                )
        except OSError as error:
            if error.errno == errno.E2BIG:
                raise LaunchError(f"{_what_is_too_long(argv, env)}: pass the data in a file or on stdin") from None
            raise


def _what_is_too_long(argv: list[bytes], env: dict[bytes, bytes]) -> str:
    sizes = {f"argument {index}": len(word) for index, word in enumerate(argv)}
    sizes |= {f"the variable {os.fsdecode(name[:100])}": len(name) + 1 + len(value) for name, value in env.items()}
    longest = max(sizes, key=sizes.__getitem__)
    if sizes[longest] >= _STRING_BYTES:
        limit = f"{_STRING_BYTES - 1:,} for one argument or variable (MAX_ARG_STRLEN), whatever its ARG_MAX"
        return f"{longest} has {sizes[longest]:,} bytes, and this node allows {limit}"
    total = sum(sizes.values()) + 9 * len(sizes)  # Each has a NUL and a pointer.
    limit = f"{os.sysconf('SC_ARG_MAX'):,}"
    return f"the command with its environment takes {total:,} bytes, past this node's ARG_MAX of {limit}"


def _is_regular_or_missing(path: bytes) -> bool:
    try:
        return stat.S_ISREG(os.lstat(path).st_mode)
    except FileNotFoundError:
        return True


def _find_program(name: bytes, env: dict[bytes, bytes]) -> bytes:
    """Searches the task's PATH, where posix_spawnp would search the keeper's."""
    if b"/" in name:
        return name
    for folder in env.get(b"PATH", b"/usr/local/bin:/usr/bin:/bin").split(b":"):
        path = (folder or b".") + b"/" + name
        if os.access(path, os.X_OK) and not os.path.isdir(path):
            return path
    raise OSError(errno.ENOENT, "no such program on the PATH")


def _open(number: int, path: bytes, append: bool) -> int:
    try:
        if number == 0:
            return os.open(path, os.O_RDONLY)
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if append else os.O_TRUNC)
        try:
            return os.open(path, flags, 0o666)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(path) or b".", exist_ok=True)
            return os.open(path, flags, 0o666)
    except OSError as error:
        raise LaunchError(f"cannot open {os.fsdecode(path)}: {error.strerror}") from None
