"""The agent's end of its fork server. It needs no Twisted, so that the two can start side by side."""

import marshal
import socket
import subprocess
from collections.abc import Sequence

from jobmesh.agent import bundle_copy
from jobmesh.agent.keeper import process_marks
from jobmesh.protocols.system.startup import module_command


class ForkServerHandle:
    def __init__(self) -> None:
        self._replaced = False
        self._folders: set[str | bytes] = set()
        process_marks.mark_agent()
        self._start()

    def _start(self) -> None:
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        *command, code = module_command("jobmesh.agent.keeper.fork_server", "-I", "-S")
        with theirs:
            self._process = subprocess.Popen(
                [*command, bundle_copy.preamble() + code],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def fork_keeper(self, descriptors: Sequence[int]) -> None:
        self._ask("keeper", None, descriptors)

    def add_link(self, last_word: bytes, link: int) -> None:
        """The fork server writes the word on that descriptor once this agent and its tasks are dead."""
        if not self._replaced:
            self._ask("link", last_word, [link])

    def remove_link(self, last_word: bytes) -> None:
        if not self._replaced:
            self._ask("unlink", last_word)

    def remove_at_exit(self, folder: str | bytes) -> None:
        self._folders.add(folder)
        self._ask("folder", folder)

    def _ask(self, request: str, value: str | bytes | None, descriptors: Sequence[int] = ()) -> None:
        try:
            socket.send_fds(self._requests, [marshal.dumps((request, value))], descriptors)
        except ConnectionError:
            # Someone killed it. The new one cannot vouch for the old one's keepers, so it gets no links.
            self._requests.close()
            self._process.wait()
            self._start()
            self._replaced = True
            for folder in self._folders:
                self._ask("folder", folder)
            if request == "keeper":
                self._ask(request, value, descriptors)
