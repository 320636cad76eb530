"""The one client that every front end uses. It blocks like ordinary Python, and works from any thread.

    job = client.open(JobSpec(name="example"))
    profile = job.define(Profile(cwd=os.getcwdb()))
    job.add(1, profile, Command(b"echo hello").pack())
    job.seal()
    for event in client.events(): ...
    nodes = client.ask(requests.ListNodes())

A job's edits are kept until the controller has stored them, and requests until it has answered. After a lost
link both are sent again, and each job's feed is taken up where it stopped.
"""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import Protocol, TypeVar, cast

from jobmesh.protocols.errors import JobmeshError, error_from
from jobmesh.protocols.files.spool import CHUNK_BYTES
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages import requests, validation
from jobmesh.protocols.messages.agent_messages import Input, Output
from jobmesh.protocols.messages.codec import BadMessage, Decoder, Message, to_row
from jobmesh.protocols.messages.tasks import OVERFLOW, JobSpec, Profile, TaskRow
from jobmesh.protocols.stop_grace import STOP_GRACE_SECONDS

UNREAD_BYTES = 32 * 2**20  # of events; past this the mesh is held up until the program has caught up
UNSTORED_BYTES = 8 * 2**20
_EDIT_TASKS, _EDIT_BYTES = 1000, 2**20
_TASK_OVERHEAD_BYTES = 200
_OVERFLOW_BYTES = UNREAD_BYTES // 8  # so that only a few such files wait on the disk for a slow reader
_Answer = TypeVar("_Answer")


class Connection(Protocol):
    """The way to a controller. All but `wait_until_gone` are called on the reactor's thread."""

    is_local: bool  # the controller runs on this machine
    in_process: bool

    def send(self, messages: list[Message]) -> None: ...

    def pause(self, paused: bool) -> None: ...

    def close(self, closed: Callable[[], object]) -> None: ...

    def wait_until_gone(self) -> None: ...


class JobHandle:
    """Calls are queued in order and return at once, unless they say that they block."""

    def __init__(self, client: "Client", followed: bool) -> None:
        self.token = os.urandom(16).hex()
        self.id = 0  # until it is accepted
        self.followed = followed
        self.refusal: JobmeshError | None = None
        self.kept_blobs: set[int] = set()  # that are dropped as with `keep`
        self._client = client
        self._profiles: dict[Profile, int] = {}
        self._blob_numbers = count(1)
        # Each counter is written by one side alone: the caller's threads, or the reactor's.
        self._queued_bytes = self._stored_bytes = 0
        self._unstored: deque[tuple[c.Submit, int]] = deque()
        self._edits = self._position = 0
        self._decoder = Decoder()

    @property
    def is_standing(self) -> bool:
        """Whether the job outlives this process."""
        return not self._client.connection.in_process

    def define(self, profile: Profile) -> int:
        """Returns the number by which tasks refer to the profile."""
        if not self._client.connection.is_local:
            profile = profile._replace(local_env=None)
        with self._client.changed:
            if profile not in self._profiles:
                self._profiles[profile] = len(self._profiles)
                self._edit(c.Define(self._profiles[profile], profile))
            return self._profiles[profile]

    def add(
        self, number: int, profile: int, payload: bytes, blobs: Sequence[int] = (), after: Sequence[int] = ()
    ) -> None:
        """Numbers must rise. `after` names earlier tasks that must succeed first."""
        self._client._post((self, (number, profile, payload, blobs, after)))

    def add_array(self, ranges: Sequence[tuple[int, int, int]], profile: int, payload: bytes) -> None:
        """A profile serves one array."""
        self._edit(c.AddArray(ranges, profile, payload))

    def put(self, data: bytes | memoryview | Iterable[bytes]) -> int:
        """Sends a blob, and returns its number. Blocks while too much is on its way."""
        blob, offset = next(self._blob_numbers), 0
        if isinstance(data, bytes | memoryview):
            view = memoryview(data)
            data = (bytes(view[at : at + CHUNK_BYTES]) for at in range(0, len(view), CHUNK_BYTES))
        for chunk in data:
            self._wait_for(lambda: self._queued_bytes - self._stored_bytes < UNSTORED_BYTES, len(chunk))
            self._edit(c.Put(blob, offset, chunk))
            offset += len(chunk)
        if not offset:
            self._edit(c.Put(blob, 0, b""))
        return blob

    def lend(self, read: Callable[[], Iterable[bytes]]) -> int:
        """Like `put`, but an embedded controller keeps no copy: it calls `read`, which must not raise, per node."""
        if not self._client.connection.in_process:
            return self.put(read())
        blob = next(self._blob_numbers)
        self._edit(c.Lend(blob, read))
        return blob

    def drop(self, blob: int, keep: bool = False) -> None:
        """No task that has yet to end may need it. `keep` leaves it with a standing controller, for a retry."""
        if keep or blob in self.kept_blobs:
            self._client.ask_later(requests.EvictBlob(self.token, blob))
        else:
            self._edit(c.Drop(blob))

    def recount(self, edit: c.Recount) -> None:
        self._edit(edit)

    def seal(self) -> None:
        self._edit(c.Seal())

    def wait_until_stored(self) -> int:
        """Blocks until the controller has all that was queued so far, and returns the job's id."""
        sent = threading.Event()
        self._client.call_in_turn(sent.set)
        self._client._wait_for(sent)
        self._wait_for(lambda: not self._unstored)
        return self.id

    def cancel(self, tasks: Sequence[int] | None = None, grace: float = STOP_GRACE_SECONDS) -> None:
        """With no tasks, the whole job. A grace of 0 kills at once. The results come as events."""
        self._client.ask_later(requests.CancelTasks(self.token, tasks, grace))

    def withdraw(self, tasks: Sequence[int]) -> Sequence[int]:
        """Blocks. Cancels those of the tasks that have never started, and returns their numbers."""
        return self._client.ask(requests.WithdrawTasks(self.token, tasks))

    def write(self, task: int, offset: int, data: bytes) -> None:
        """Live stdin. It may be lost on the way: repeat it until a `Consumed` event has passed it."""
        self._client.send(Input(self.id, task, offset, data))

    def _edit(self, edit: Message) -> None:
        self._client._post(partial(self._submit, edit))

    def _wait_for(self, condition: Callable[[], bool], reserve: int = 0) -> None:
        client = self._client
        with client.changed:
            client.changed.wait_for(lambda: condition() or self.refusal or client.failure)
            self._queued_bytes += reserve
        if error := self.refusal or client.failure:
            raise _fresh(error)

    # On the reactor's thread.

    def _submit(self, edit: Message) -> None:
        submit = c.Submit(self.token, self._edits, to_row(edit))
        self._edits += 1
        self._unstored.append((submit, len(edit.data) if isinstance(edit, c.Put) else 0))
        self._client._outbox.append(submit)

    def _accepted(self, accepted: c.Accepted) -> None:
        self.id = accepted.job
        while self._unstored and self._unstored[0][0].number < accepted.edits:
            self._stored_bytes += self._unstored.popleft()[1]


# What waits for the reactor's thread. A task is no callback, since many go into one edit, and each must cost little.
_AddedTask = tuple[JobHandle, TaskRow]
_Posted = _AddedTask | Callable[[], object]


class Client:
    connection: Connection

    def __init__(self, call_from_thread: Callable[[Callable[[], object]], object]) -> None:
        self.changed = threading.Condition(threading.RLock())
        self.failure: JobmeshError | None = None  # set once, when nothing more can be done
        self._call = call_from_thread
        self._posted: deque[_Posted] = deque()
        self._outbox: list[Message] = []
        self._flush_due = False
        self._jobs: dict[int | str, JobHandle] = {}  # by token and by id
        self._asks: dict[int, tuple[c.Ask, Callable[[c.Answer | JobmeshError], object]]] = {}
        self._ask_numbers = count()
        self._events: queue.SimpleQueue[tuple[list[Message], int] | JobmeshError] = queue.SimpleQueue()
        self._received_bytes = self._read_bytes = 0
        self._paused = False
        self.on_notice: Callable[[str], object] | None = None  # called on the reactor's thread, in place of an event

    def open(self, spec: JobSpec, follow: bool = True) -> JobHandle:
        job = JobHandle(self, follow)
        self._jobs[job.token] = job
        job._edit(c.Open(spec))
        if follow:
            self.send(c.Follow(job.token, 0))
        return job

    def ask(self, request: requests.Request[_Answer]) -> _Answer:
        """Blocks for the answer. Raises JobmeshError if there is none."""
        outcomes: list[_Answer | JobmeshError] = []
        answered = threading.Event()

        def take(outcome: _Answer | JobmeshError) -> None:
            if isinstance(request, requests.StopController) and not isinstance(outcome, JobmeshError):
                self.on_notice = None  # That the link ends next is no news.
            outcomes.append(outcome)
            answered.set()

        self.ask_later(request, take)
        self._wait_for(answered)
        if isinstance(outcomes[0], JobmeshError):
            raise outcomes[0]
        return outcomes[0]

    def ask_later(
        self, request: requests.Request[_Answer], then: Callable[[_Answer | JobmeshError], object] = lambda _: None
    ) -> None:
        """`then` is given the answer or the error. It is called on the reactor's thread, and must not block."""
        ask = c.Ask(next(self._ask_numbers), request.wire_name, request.given_fields())

        def answered(answer: c.Answer | JobmeshError) -> None:
            then(_fresh(answer) if isinstance(answer, JobmeshError) else self._outcome(request, answer))

        def send() -> None:
            self._asks[ask.number] = ask, answered
            self._outbox.append(ask)

        self._post(send)

    def _outcome(self, request: requests.Request[_Answer], answer: c.Answer) -> _Answer | JobmeshError:
        if answer.error:
            return error_from(answer.code, answer.error)
        try:
            if not self.connection.in_process:
                validation.read_value(request.wire_name, request.answer_type, answer.value)
        except BadMessage as fault:
            return JobmeshError(f"the controller's answer is malformed: {fault}")
        return cast(_Answer, answer.value)

    def _wait_for(self, event: threading.Event) -> None:
        while not event.wait(0.25):
            if self.failure:
                raise _fresh(self.failure)

    def next_events(self, timeout: float | None = None) -> list[Message]:
        """Blocks for the events of the followed jobs, and for notices. For one thread only.

        Returns none at the timeout or after `wake`. Raises JobmeshError once the client has failed or closed.
        """
        try:
            batch = self._events.get(timeout=timeout)
        except queue.Empty:
            return []
        if isinstance(batch, JobmeshError):
            self._events.put(batch)
            raise _fresh(batch)
        events, size = batch
        self._read_bytes += size
        if self._paused and self._received_bytes - self._read_bytes <= UNREAD_BYTES // 2:
            self._call(self._resume_if_caught_up)
        return events

    def events(self) -> Iterator[Message]:
        while True:
            yield from self.next_events()

    def wake(self) -> None:
        """Makes `next_events` return."""
        self._events.put(([], 0))

    def close(self) -> None:
        """Blocks. An embedded controller ends, and its tasks with it."""
        closed = threading.Event()
        self.call_in_turn(lambda: self.connection.close(closed.set))
        closed.wait(5.0)
        self._call(lambda: self.fail(JobmeshError("the client has been closed")))
        self.connection.wait_until_gone()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def send(self, message: Message) -> None:
        self._post(lambda: self._outbox.append(message))

    def call_in_turn(self, callback: Callable[[], object]) -> None:
        """Calls back on the reactor's thread, once all that was queued before has been sent."""

        def call() -> None:
            self._send_outbox()
            callback()

        self._post(call)

    def _post(self, item: _Posted) -> None:
        self._posted.append(item)
        if not self._flush_due:
            self._flush_due = True
            self._call(self._flush)

    # On the reactor's thread.

    def _flush(self) -> None:
        self._flush_due = False
        for _ in range(len(self._posted)):  # What is posted meanwhile has a flush of its own.
            if not self._posted:
                break
            item = self._posted.popleft()
            if isinstance(item, tuple):
                self._submit_tasks(*item)
            else:
                item()
        self._send_outbox()

    def _submit_tasks(self, job: JobHandle, first: TaskRow) -> None:
        """Makes one edit of this task and of those that were added right after it."""
        posted, rows, size = self._posted, [first], len(first[2])
        while posted and len(rows) < _EDIT_TASKS and size < _EDIT_BYTES:
            item = posted[0]
            if not isinstance(item, tuple) or item[0] is not job:
                break
            posted.popleft()
            rows.append(item[1])
            size += len(rows[-1][2])
        job._submit(c.Add(rows))

    def _send_outbox(self) -> None:
        messages, self._outbox = self._outbox, []
        if self.failure:
            self.fail(self.failure)  # which answers the requests among them
        elif messages:
            self.connection.send(messages)

    def outstanding(self) -> list[Message]:
        """What a new link must be sent first."""
        messages: list[Message] = []
        for key, job in list(self._jobs.items()):
            if key == job.token and job._edits and not job.refusal:
                messages += [submit for submit, _ in job._unstored]
                if job.followed:
                    messages.append(c.Follow(job.token, job._position))
        return messages + [ask for ask, _ in self._asks.values()]

    def received(self, messages: list[Message]) -> None:
        events: list[Message] = []
        for message in messages:
            if isinstance(message, c.Accepted | c.Refused):
                self._settle(message, events)
            elif isinstance(message, c.Feed):
                job = self._jobs.get(message.job)
                if job is not None and message.position <= job._position:
                    unseen = message.data[job._position - message.position :]  # if it is followed twice
                    job._position += len(unseen)
                    events += job._decoder.decode(unseen)
            elif isinstance(message, c.Answer):
                if message.number in self._asks:
                    _, answered = self._asks.pop(message.number)
                    answered(message)
            elif isinstance(message, c.Notice) and self.on_notice:
                self.on_notice(message.text)
            else:
                events.append(message)
        if events:
            self._deliver(events)

    def _settle(self, message: c.Accepted | c.Refused, events: list[Message]) -> None:
        if (job := self._jobs.get(message.token if isinstance(message, c.Accepted) else message.job)) is None:
            return
        with self.changed:
            if isinstance(message, c.Accepted):
                job._accepted(message)
                self._jobs[job.id] = job
            else:
                job.refusal = error_from(message.code, message.reason)
                events.append(message)
            self.changed.notify_all()

    def _deliver(self, events: list[Message]) -> None:
        size = 0
        for event in events:
            if isinstance(event, c.Ended):
                size += _TASK_OVERHEAD_BYTES * len(event.results) + sum([len(result.value) for result in event.results])
            elif isinstance(event, Output):
                size += _OVERFLOW_BYTES if event.stream == OVERFLOW else _TASK_OVERHEAD_BYTES + len(event.data)
            elif isinstance(event, c.Finished) and (job := self._jobs.get(event.job)):
                job.followed = False
        self._received_bytes += size
        self._events.put((events, size))
        if not self._paused and self._received_bytes - self._read_bytes > UNREAD_BYTES:
            self._paused = True
            self.connection.pause(True)
            self._resume_if_caught_up()

    def _resume_if_caught_up(self) -> None:
        if self._paused and self._received_bytes - self._read_bytes <= UNREAD_BYTES // 2:
            self._paused = False
            self.connection.pause(False)

    def fail(self, error: JobmeshError) -> None:
        with self.changed:
            if self.failure is None:
                self.failure = error
                self._events.put(error)
            self.changed.notify_all()
        asks, self._asks = self._asks, {}
        for _, answered in asks.values():
            answered(self.failure)


def _fresh(error: JobmeshError) -> JobmeshError:
    """A copy to raise: an exception keeps its traceback, and several threads may be told of the same failure."""
    return type(error)(*error.args)
