"""Follows a job's events for a front end, which overrides the methods for those that it cares about."""

from collections import deque

from jobmesh.controller.client.client import Client, JobHandle
from jobmesh.frontend.interrupts import Interrupts
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.agent_messages import Consumed, JobOutput, Output
from jobmesh.protocols.messages.codec import Message


class JobListener:
    def handle(self, event: Message) -> None:
        if type(event) is Output:  # The most frequent come first.
            self.on_output(event)
        elif type(event) is c.Ended:
            self.on_ended(event)
        elif type(event) is c.Started:
            self.on_started(event)
        elif type(event) is c.Restarted:
            self.on_restarted(event)
        elif type(event) is JobOutput:
            self.on_job_output(event)
        elif type(event) is Consumed:
            self.on_consumed(event)
        elif type(event) is c.Notice:
            self.on_notice(event)

    def on_output(self, event: Output) -> None: ...

    def on_ended(self, event: c.Ended) -> None: ...

    def on_started(self, event: c.Started) -> None: ...

    def on_restarted(self, event: c.Restarted) -> None: ...

    def on_job_output(self, event: JobOutput) -> None: ...

    def on_consumed(self, event: Consumed) -> None: ...

    def on_notice(self, event: c.Notice) -> None: ...


class JobFollower(JobListener):
    """For a command that has one job, and stays in the foreground until that has finished."""

    def __init__(self, client: Client, job: JobHandle, interrupts: Interrupts) -> None:
        self.client, self.job, self.interrupts = client, job, interrupts
        self.finished: c.Finished | None = None
        self._unhandled: deque[Message] = deque()

    def follow(self) -> None:
        """Returns at the job's end or at a logout. After an exception, another call goes on with the next event."""
        events = self._unhandled
        while self.finished is None and not self.interrupts.hung_up:
            if not events:
                events += self.client.next_events(self.timeout())
            was_idle = not events
            while events:
                event = events.popleft()
                if type(event) is c.Finished:
                    self.finished = event
                    break  # Any more are of a retry that came too late for this command.
                if type(event) is not c.Refused:
                    self.handle(event)
                elif not self.interrupts.status:  # A cancelled job refuses the tasks that were on their way.
                    raise JobmeshError(event.reason)
            self.after_events(was_idle)

    def skip_to_end(self) -> None:
        """Waits for the job's end, and handles none of its events."""
        while self.finished is None:
            events = self._unhandled or self.client.next_events()
            self.finished = next((event for event in events if type(event) is c.Finished), None)
            self._unhandled.clear()

    def timeout(self) -> float | None:
        """The seconds after which `after_events` is due even if nothing has happened."""
        return None

    def after_events(self, was_idle: bool) -> None:
        """Called whenever the events that came together have been handled, the last time with `finished` set."""
