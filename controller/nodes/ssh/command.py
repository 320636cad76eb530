"""The command that logs in to a node, with the options that OpenSSH needs to do so unattended."""

import os
import shlex
import shutil
import subprocess

from jobmesh.protocols.errors import JobmeshError

_HOP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "ssh_hop")


class SshCommand:
    """Any other program than `ssh` is run just as it is given."""

    def __init__(self, spelling: str, default: str) -> None:
        """Reads `[command and options ][user@]host`."""
        try:
            *words, self.destination = shlex.split(spelling)
            words = words or shlex.split(default) or ["ssh"]
        except ValueError as error:
            raise JobmeshError(f"cannot read the ssh command for {spelling}: {error}") from None
        if self.destination.startswith("-") or not self.destination.rpartition("@")[2]:
            raise JobmeshError(f"{spelling!r} is not a node: it must end in [USER@]HOST")
        self.program, *self._arguments = map(os.path.expanduser, words)
        self.is_openssh = os.path.basename(self.program) == "ssh"

    def start(self, remote: str, unshared: bool, connection: int) -> "subprocess.Popen[bytes]":
        """`unshared` goes past any master connection, at every hop. `connection` is its stdin and stdout."""
        name, arguments, env = self.program, self._arguments, None
        if self.is_openssh:
            ours = ["-Snone"] if unshared else []
            if not any("batchmode" in argument.lower() for argument in arguments):
                # With no terminal to ask at, ssh would send empty passwords, which gets an address banned.
                ours.insert(0, "-oBatchMode=yes")
            # A terminal, which the user's configuration may ask for, would garble the link.
            arguments = ["-T", *(word for word in arguments if word != "--"), *ours]
            if shlex.quote(_HOP) == _HOP and "%" not in _HOP and shutil.which("bash"):
                name = _HOP  # ssh puts its name into a shell command as it is.
            env = {**os.environ, "JOBMESH_SSH_PROGRAM": self.program, "JOBMESH_SSH_OPTIONS": " ".join(ours)}
        try:
            return subprocess.Popen(
                [name, *arguments, self.destination, remote],
                executable=self.program,
                env=env,
                stdin=connection,
                stdout=connection,
                stderr=subprocess.PIPE,
                start_new_session=True,  # where Ctrl-C does not reach it, and it cannot wait on a prompt
            )
        except OSError as error:
            raise JobmeshError(
                f"cannot run {self.program}: {error.strerror}; a node is [SLOTS/][SSH COMMAND ][USER@]HOST"
            ) from None
