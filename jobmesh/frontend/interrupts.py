"""Ctrl-C, TERM and HUP while a job runs in the foreground."""

import os
import select
import signal
import threading
from collections.abc import Callable
from contextlib import suppress

from jobmesh.controller.client.client import Client, JobHandle
from jobmesh.frontend.notices import USAGE_STATUS, say
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import requests
from jobmesh.protocols.stop_grace import STOP_GRACE_SECONDS

GIVE_UP_SECONDS = 4.5
HANG_UP_STATUS = 128 + signal.SIGHUP
CLOSED_PIPE_STATUS = 128 + signal.SIGPIPE


class Interrupts:
    """Cancels the job, so that the command goes on to its end and loses no finished result.

    A second signal kills the tasks at once. If the end does not come in time, the process just leaves.
    """

    def __init__(self, job: JobHandle, on_hang_up: Callable[[], object] | None = None) -> None:
        """`on_hang_up` is for a job that outlives a logout. It wakes the command, which calls `leave_running`."""
        self.status = 0  # to exit with, once a signal has come
        self.hung_up = False
        self._job, self._on_hang_up = job, on_hang_up
        self._terminals = [descriptor for descriptor in (0, 1, 2) if os.isatty(descriptor)]
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._handle)

    def _handle(self, number: int, frame: object) -> None:
        if number != signal.SIGHUP or self._on_hang_up is None:
            self.hung_up = False
            self.stop(128 + number)
        elif not self.status:
            self.hung_up = True
            self._on_hang_up()

    def explains_failure(self) -> bool:
        """Whether a write has failed for a logout, which may end the terminal before the shell passes HUP on."""
        if self._on_hang_up and not self.status and not all(map(os.isatty, self._terminals)):
            self.hung_up = True
        return self.hung_up

    def leave_running(self, client: Client, hand_over: Callable[[], bool]) -> int:
        """`hand_over` adds the tasks that are left, and says whether it could. Returns the status."""

        def discard_events() -> None:
            with suppress(JobmeshError):  # Unread events would hold up the controller's answers.
                while True:
                    client.next_events()

        threading.Thread(target=discard_events, daemon=True).start()
        is_whole = hand_over()
        job = self._job.wait_until_stored()
        if self.status:
            client.ask(requests.CancelTasks(job))
            return self.status
        lack = "" if is_whole else ", without the tasks that it had yet to be sent"
        say(f"job {job} runs on{lack}: `jobmesh logs -f {job}` follows it")
        return HANG_UP_STATUS

    def stop_for(self, error: Exception) -> None:
        self.stop(CLOSED_PIPE_STATUS if isinstance(error, BrokenPipeError) else USAGE_STATUS)

    def stop(self, status: int) -> None:
        self._job.cancel(grace=0 if self.status else STOP_GRACE_SECONDS)
        if not self.status:
            self.status = status
            signal.signal(signal.SIGALRM, self._give_up)
            signal.setitimer(signal.ITIMER_REAL, GIVE_UP_SECONDS)

    def _give_up(self, number: int, frame: object) -> None:
        job = self._job
        if job.is_standing and job.id and job.followed and select.select([], [2], [], 0)[1]:
            say(f"job {job.id} may still be running: make sure with `jobmesh cancel {job.id}`")
        os._exit(self.status)
