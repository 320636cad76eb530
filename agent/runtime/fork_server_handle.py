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
        self._folders: set[str] = set()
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

    def witness(self, last_word: bytes, link: int) -> None:
        if not self._replaced:
            self._ask("link", last_word, [link])

    def release(self, last_word: bytes) -> None:
        if not self._replaced:
            self._ask("unlink", last_word)

    def remove_at_exit(self, folder: str) -> None:
        self._folders.add(folder)
        self._ask("folder", folder)

    def _ask(self, verb: str, value: str | bytes | None, descriptors: Sequence[int] = ()) -> None:
        try:
            socket.send_fds(self._requests, [marshal.dumps((verb, value))], descriptors)
        except ConnectionError:
            # Someone killed it. The new one cannot vouch for the old one's keepers, so it gets no links.
            self._requests.close()
            self._process.wait()
            self._start()
            self._replaced = True
            for folder in self._folders:
                self._ask("folder", folder)
            if verb == "keeper":
                self._ask(verb, value, descriptors)
