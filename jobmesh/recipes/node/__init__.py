"""The node's side of a recipe: `NodeTask`, and starting its script.

Its imports are paid for by every job, so most wait until they are needed.
"""

import gc
import marshal
import os
import sys

from jobmesh.recipes.node import messages

TYPE_CHECKING = False
if TYPE_CHECKING:
    import logging
    from types import CodeType
    from typing import Any


class NodeTask:
    """Subclass it, define `run`, and exit with `Task(*sys.argv[1:4]).run_with_stored_arguments()`."""

    _logger: "logging.Logger | None" = None

    def __init__(self, job_id: object = None, host: object = None, port: object = None) -> None:
        """No port is opened: the last two are there for the scripts that pass them."""
        self.job_id = job_id
        self.outputs: dict[str, Any] = {}
        self._host = os.environ.get("JOBMESH_NODE", "")

    @property
    def logger(self) -> "logging.Logger":
        if self._logger is None:
            import logging

            self._logger = logging.getLogger(type(self).__name__)
            _forward_records()
        return self._logger

    @logger.setter
    def logger(self, logger: "logging.Logger") -> None:
        self._logger = logger

    def run(self, *arguments: "Any") -> "Any":
        """Returns 0 or nothing for success."""
        raise NotImplementedError(f"{type(self).__name__} must define run()")

    def run_with_stored_arguments(self) -> int:
        global _level
        try:
            _level, sends_host, lock_name, packed = messages.read_request()
        except ValueError as error:
            print(f"{sys.argv[0]}: {error}", file=sys.stderr)
            return 2
        if sends_host:
            messages.send(messages.HOST, self._host)
        if "logging" in sys.modules:
            _forward_records()
        if lock_name:
            self._wait_for_lock(lock_name)
        try:
            arguments = messages.unpack(packed)
        except Exception as error:
            self.logger.error("cannot load the job's arguments: %s: %s", type(error).__name__, error)
            return 1
        del packed
        try:
            status = self._status(self.run(*arguments))
        except SystemExit as leaving:
            status = self._status(leaving.code)
        except Exception as error:
            own_frames = error.__traceback__ and error.__traceback__.tb_next
            self.logger.error("%s failed", type(self).__name__, exc_info=error.with_traceback(own_frames))
            return 1
        return self._send_outputs(status)

    def _wait_for_lock(self, lock_name: str) -> None:
        """A killed pipeline's job lives until its agent's patience ends, and the rerun's job must not overlap it."""
        import _socket
        import errno
        import time

        # An abstract address: it is no file to clean up, and is free the moment its holder dies.
        address = os.fsencode(f"\0jobmesh-{lock_name}-{self._host}")[:100]
        holder, told = _socket.socket(_socket.AF_UNIX), False
        while True:
            try:
                holder.bind(address)
                holder.detach()  # to be held until the process ends
                return
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    return
            if not told:
                self.logger.warning("waiting for the end of this job from the pipeline's last run")
            told = True
            time.sleep(0.05)

    def _status(self, returned: object) -> int:
        if returned is None or isinstance(returned, int) or hasattr(returned, "__index__"):
            status = int(returned or 0)  # type: ignore[call-overload]
            return status if 0 <= status < 256 else 1  # 256 would leave the process as 0
        self.logger.error("run() must give 0 for success, but gave %.200r", returned)
        return 1

    def _send_outputs(self, status: int) -> int:
        try:
            outputs = messages.pack(dict(self.outputs))
        except Exception as error:
            self.logger.error("cannot send the job's outputs: %s: %s", type(error).__name__, error)
            return 1
        messages.send(messages.OUTPUTS, status, outputs)
        return status


_level: int | None = None  # of the recipe's logger, once a recipe is known to listen


def _forward_records() -> None:
    if _level is not None:
        from jobmesh.recipes.node.log_forwarding import forward

        forward(_level)


def run_script(files: dict[str, bytes], compiled: dict[tuple[str, str, int], bytes]) -> None:
    """Runs the script that `sys.argv` names as `__main__`. `files` are the recipe's copies of it and its modules.

    It runs where it is if the node has the same files there, and otherwise from a copy beside the launcher.
    """
    launcher, _, script, *arguments = sys.argv
    folder = os.path.dirname(os.path.realpath(script))
    if not _is_same(files, folder):
        folder = _write_copy(files, f"{launcher}.d")
        script = os.path.join(folder, next(iter(files)))
    sys.argv[:], sys.path[0] = [script, *arguments], folder
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    gc.freeze()  # The interpreter's own objects are no garbage, and searching them at exit costs a tenth of a start.
    main = sys.modules["__main__"] = type(sys)("__main__")
    main.__file__ = os.path.abspath(script)
    code = compiled.get((main.__file__, sys.version, sys.flags.optimize))
    exec(marshal.loads(code) if code else _compile(script, main.__file__), vars(main))


def _is_same(files: dict[str, bytes], folder: str) -> bool:
    try:
        for name, data in files.items():
            with open(os.path.join(folder, name), "rb", 0) as file:
                if file.read() != data:
                    return False
    except OSError:
        return False
    return True


def _compile(script: str, name: str) -> "CodeType":
    try:
        with open(script, "rb") as file:
            return compile(file.read(), name, "exec")
    except OSError as error:
        sys.exit(f"cannot read the node script {script}, on this host or on the recipe's: {error.strerror}")


def _write_copy(files: dict[str, bytes], folder: str) -> str:
    """Jobs that start together each make a copy, and the first to finish puts it in place."""
    if not os.path.isdir(folder):
        draft = f"{folder}.{os.getpid()}"
        for name, data in files.items():
            os.makedirs(os.path.dirname(path := os.path.join(draft, name)), exist_ok=True)
            with open(path, "wb") as file:
                file.write(data)
        try:
            os.rename(draft, folder)
        except OSError:
            if not os.path.isdir(folder):
                raise
    return folder
