"""Starts an agent on this machine. It needs no Twisted, so that both processes can import that at once."""

import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import IO

from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.system.startup import module_command

Child = tuple["subprocess.Popen[bytes]", socket.socket]


def start_agent(
    *arguments: str, stdin: int = subprocess.DEVNULL, log: IO[bytes] | None = None, held_open: Sequence[int] = ()
) -> "subprocess.Popen[bytes]":
    if sys.platform != "linux":
        raise JobmeshError("tasks run only on Linux: name the nodes with -S")
    # In a session of its own, where the terminal's Ctrl-C and Ctrl-Z do not reach it.
    return subprocess.Popen(
        [*module_command("jobmesh.agent.local_main"), *arguments],
        stdin=stdin,
        stdout=subprocess.DEVNULL,
        stderr=log,
        pass_fds=held_open,
        start_new_session=True,
    )


def start_child(held_open: Sequence[int] = ()) -> Child:
    """An agent that lives as long as the socket that is returned with it."""
    ours, theirs = socket.socketpair()
    with theirs:
        return start_agent(stdin=theirs.fileno(), held_open=held_open), ours
