"""Ctrl-C, TERM and HUP while a job runs in the foreground."""

import os
import select
import signal

from jobmesh.cli import say
from jobmesh.controller.client import JobHandle
from jobmesh.protocols.tasks import STOP_GRACE_SECONDS

GIVE_UP_SECONDS = 4.5


class Interrupts:
    """Cancels the job, so that the command goes on to its end and loses no finished result.

    A second signal kills the tasks at once. If the end does not come in time, the process just leaves.
    """

    def __init__(self, job: JobHandle) -> None:
        self.status = 0  # to exit with, once a signal has come
        self._job = job
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._handle)

    def _handle(self, number: int, frame: object) -> None:
        self.stop(128 + number)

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
