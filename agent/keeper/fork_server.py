"""The fork server forks keepers, and tells controllers of its agent's death.

It holds a copy of each of the agent's links. When the agent is gone and its keepers have killed their
tasks, the fork server writes that link's last word. Only this lets a controller move the tasks at once.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import fcntl
import gc
import marshal
import os
import resource
import select
import sys
import time

from jobmesh.agent.keeper import linux, process_marks, process_tree
from jobmesh.agent.keeper.keeper import Keeper

LAST_WORD_SECONDS = 2.0
_MOST_DESCRIPTORS = 16
_LOWEST_KEPT = 10  # clear of the numbers that a task's descriptors get


class ForkServer:
    def __init__(self, requests: _socket.socket) -> None:
        linux.become_subreaper(b"jobmesh-forker")
        process_marks.take_over()
        self._requests = requests
        self._exits = linux.child_exits()
        # Each keeper holds the write end for as long as it answers for a task.
        self._keepers_done, self._alive_pipe = os.pipe()
        # A copy of each keeper's socket, so that the agent sees it close only after its tree is dead.
        self._keepers: dict[int, int] = {}
        self._links: dict[bytes, int] = {}
        self._folders: list[str] = []
        self._users_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (self._users_limit[1],) * 2)

    def serve(self) -> None:
        poll = select.poll()
        poll.register(self._requests.fileno(), select.POLLIN)
        poll.register(self._exits, select.POLLIN)
        while True:
            for descriptor, _ in poll.poll():
                if descriptor == self._exits:
                    os.read(descriptor, 4096)
                    self._reap()
                elif not self._handle_request():
                    self._report_agents_death()
                    return

    def _handle_request(self) -> bool:
        """Returns False once the agent has gone."""
        data, ancillary, _, _ = self._requests.recvmsg(
            8192, _socket.CMSG_SPACE(4 * _MOST_DESCRIPTORS), _socket.MSG_CMSG_CLOEXEC
        )
        if not data:
            return False
        descriptors = [descriptor for _, _, raw in ancillary for descriptor in memoryview(raw).cast("i")]
        request, value = marshal.loads(data)
        if request == "keeper":
            self._fork(descriptors)
        elif request == "link":
            self._links[value] = descriptors[0]
        elif request == "unlink":
            os.close(self._links.pop(value))
        elif request == "folder":
            self._folders.append(value)
        return True

    def _fork(self, descriptors: list[int]) -> None:
        try:
            pid = os.fork()
        except OSError:
            os.close(descriptors[0])  # which the agent sees, and reports
        else:
            if pid == 0:
                self._become_keeper([self._alive_pipe, *descriptors])
            self._keepers[pid] = descriptors[0]
        for descriptor in descriptors[1:]:
            os.close(descriptor)

    def _become_keeper(self, descriptors: list[int]) -> None:
        status = 1
        try:
            os.setsid()
            self._requests.detach()
            kept = _keep_only(descriptors, max([0, *self._keepers.values(), *self._links.values()]))
            resource.setrlimit(resource.RLIMIT_NOFILE, self._users_limit)
            Keeper(kept[1], kept[2], kept[0], kept[3:]).serve()
            status = 0
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(status)

    def _reap(self) -> None:
        while self._keepers:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return
            if pid in self._keepers:
                control = self._keepers.pop(pid)
                if status:
                    self._kill_orphans()
                os.close(control)

    def _kill_orphans(self) -> None:
        """A killed keeper's tree has come to us."""
        while orphans := [pid for pid in process_tree.children(os.getpid()) if pid not in self._keepers]:
            for pid in orphans:
                process_tree.send_signal(pid, _signal.SIGKILL)
            for pid in orphans:
                os.waitpid(pid, 0)

    def _report_agents_death(self) -> None:
        os.close(self._alive_pipe)
        os.read(self._keepers_done, 1)
        time.sleep(0.001)  # a killed keeper closes its descriptors just before it hands its children over
        self._kill_orphans()
        listening = [link for word, link in self._links.items() if _send_word(link, word)]
        for folder in self._folders:
            _remove_unless_locked(folder)
        _await_close(listening)


def _keep_only(descriptors: list[int], highest_other: int) -> list[int]:
    """Gives them low numbers, which are valid under any limit, and closes all others past stderr."""
    free = max(_LOWEST_KEPT + len(descriptors), highest_other, *descriptors) + 1
    aside = [os.dup2(old, new) for new, old in enumerate(descriptors, free)]
    kept = [os.dup2(old, new, inheritable=False) for new, old in enumerate(aside, _LOWEST_KEPT)]
    os.closerange(3, _LOWEST_KEPT)
    os.closerange(kept[-1] + 1, aside[-1] + 1)
    return kept


def _remove_unless_locked(folder: str) -> None:
    """A caller that is alive holds a lock on its folder, which may hold output that it has yet to read."""
    import shutil

    try:
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return
    except OSError:
        pass
    shutil.rmtree(folder, ignore_errors=True)


def _send_word(link: int, word: bytes) -> bool:
    poll = select.poll()
    poll.register(link, select.POLLOUT)
    try:
        return bool(poll.poll(LAST_WORD_SECONDS * 1000) and os.write(link, word))
    except OSError:
        return False


def _await_close(links: list[int]) -> None:
    """Closing a socket with input unread would reset it, and could take the last word along."""
    deadline = time.monotonic() + LAST_WORD_SECONDS
    for link in links:
        poll = select.poll()
        poll.register(link, select.POLLIN)
        try:
            while poll.poll(max(0.0, deadline - time.monotonic()) * 1000) and os.read(link, 2**16):
                pass
        except OSError:
            pass


def main() -> None:
    # Meant for the agent, as when a whole service is stopped. The agent's exit is what ends its helpers.
    for number in (_signal.SIGINT, _signal.SIGTERM, _signal.SIGHUP):
        _signal.signal(number, _signal.SIG_IGN)
    requests = _socket.socket(fileno=os.dup(0))
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, 0)
    os.close(null)
    os.chdir("/")
    gc.freeze()  # so that no keeper's collector copies the pages that they all share
    ForkServer(requests).serve()
    os._exit(0)
