"""The command that logs in to a node, with the options that OpenSSH needs to do so unattended."""

import os
import shlex
import shutil
import subprocess
from typing import Any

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

    def start(self, remote: str, unshared: bool, **options: Any) -> "subprocess.Popen[bytes]":
        """`unshared` goes past any master connection, at every hop."""
        if not self.is_openssh:
            return subprocess.Popen([self.program, *self._arguments, self.destination, remote], **options)
        # With no terminal to ask at, ssh would send empty passwords, which gets an address banned.
        is_chosen = any("batchmode" in argument.lower() for argument in self._arguments)
        ours = ["-oBatchMode=yes"] * (not is_chosen) + ["-Snone"] * unshared
        # A terminal, which the user's configuration may ask for, would garble the link.
        arguments = ["-T", *(word for word in self._arguments if word != "--"), *ours, self.destination, remote]
        # ssh puts its name into a shell command as it is.
        name = _HOP if shlex.quote(_HOP) == _HOP and "%" not in _HOP and shutil.which("bash") else self.program
        env = {**os.environ, "JOBMESH_SSH_PROGRAM": self.program, "JOBMESH_SSH_OPTIONS": " ".join(ours)}
        return subprocess.Popen([name, *arguments], executable=self.program, env=env, **options)
