"""The one client that every front end uses. It blocks like ordinary Python, and works from any thread.

    job = client.open(JobSpec(name="example"))
    profile = job.define(Profile(cwd=os.getcwdb()))
    job.add(1, profile, Command(b"echo hello").pack())
    job.seal()
    for event in client.events(): ...

Steps are kept until the controller has stored them, and questions until it has answered. After a lost
link both are sent again, and each job's feed is taken up where it stopped.
"""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import Any, Protocol

from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.files.spool import CHUNK_BYTES
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.agent_messages import Input, Output
from jobmesh.protocols.messages.codec import Decoder, Message, to_row
from jobmesh.protocols.messages.tasks import OVERFLOW, STOP_GRACE_SECONDS, JobSpec, Profile, Result, TaskRow

UNREAD_BYTES = 32 * 2**20  # of events; past this the mesh is held up until the program has caught up
UNSTORED_BYTES = 8 * 2**20
_STEP_TASKS, _STEP_BYTES = 1000, 2**20
_TASK_OVERHEAD_BYTES = 200
_OVERFLOW_BYTES = UNREAD_BYTES // 8  # so that only a few such files wait on the disk for a slow reader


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
        self.refusal = ""
        self.kept_blobs: set[int] = set()  # that are dropped as with `keep`
        self._client = client
        self._profiles: dict[Profile, int] = {}
        self._blob_numbers = count(1)
        # Each counter is written by one side alone: the caller's threads, or the reactor's.
        self._queued_bytes = self._stored_bytes = 0
        self._unstored: deque[tuple[c.Submit, int]] = deque()
        self._steps = self._position = 0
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
                self._step(c.Define(self._profiles[profile], profile))
            return self._profiles[profile]

    def add(
        self, number: int, profile: int, payload: bytes, blobs: Sequence[int] = (), after: Sequence[int] = ()
    ) -> None:
        """Numbers must rise. `after` names earlier tasks that must succeed first."""
        self._client.post((self, (number, profile, payload, blobs, after)))

    def add_array(self, ranges: Sequence[tuple[int, int, int]], profile: int, payload: bytes) -> None:
        """A profile serves one array."""
        self._step(c.AddArray(ranges, profile, payload))

    def put(self, data: bytes | memoryview | Iterable[bytes]) -> int:
        """Sends a blob, and returns its number. Blocks while too much is on its way."""
        blob, offset = next(self._blob_numbers), 0
        if isinstance(data, bytes | memoryview):
            view = memoryview(data)
            data = (bytes(view[at : at + CHUNK_BYTES]) for at in range(0, len(view), CHUNK_BYTES))
        for chunk in data:
            self._wait_for(lambda: self._queued_bytes - self._stored_bytes < UNSTORED_BYTES, len(chunk))
            self._step(c.Put(blob, offset, chunk))
            offset += len(chunk)
        if not offset:
            self._step(c.Put(blob, 0, b""))
        return blob

    def lend(self, read: Callable[[], Iterable[bytes]]) -> int:
        """Like `put`, but an embedded controller keeps no copy: it calls `read`, which must not raise, per node."""
        if not self._client.connection.in_process:
            return self.put(read())
        blob = next(self._blob_numbers)
        self._step(c.Lend(blob, read))
        return blob

    def drop(self, blob: int, keep: bool = False) -> None:
        """No task that has yet to end may need it. `keep` leaves it with a standing controller, for a retry."""
        if keep or blob in self.kept_blobs:
            self._client.ask_later("evict", {"job": self.token, "blob": blob})
        else:
            self._step(c.Drop(blob))

    def recount(self, step: c.Recount) -> None:
        self._step(step)

    def seal(self) -> None:
        self._step(c.Seal())

    def wait_until_stored(self) -> int:
        """Blocks until the controller has all that was queued so far, and returns the job's id."""
        sent = threading.Event()
        self._client.post((None, sent.set))
        self._client.wait_for(sent)
        self._wait_for(lambda: not self._unstored)
        return self.id

    def cancel(self, tasks: Sequence[int] | None = None, grace: float = STOP_GRACE_SECONDS) -> None:
        """With no tasks, the whole job. A grace of 0 kills at once. The results come as events."""
        self._client.ask_later("cancel", {"job": self.token, "tasks": tasks, "grace": grace})

    def withdraw(self, tasks: Sequence[int]) -> Sequence[int]:
        """Blocks. Cancels those of the tasks that have never started, and returns their numbers."""
        withdrawn: Sequence[int] = self._client.ask("withdraw", job=self.token, tasks=tasks)
        return withdrawn

    def write(self, task: int, offset: int, data: bytes) -> None:
        """Live stdin. It may be lost on the way: repeat it until a `Consumed` event has passed it."""
        self._client.post((None, Input(self.id, task, offset, data)))

    def _step(self, step: Message) -> None:
        self._client.post((self, step))

    def _wait_for(self, condition: Callable[[], bool], reserve: int = 0) -> None:
        client = self._client
        with client.changed:
            client.changed.wait_for(lambda: condition() or self.refusal or client.failure)
            self._queued_bytes += reserve
        if self.refusal or client.failure:
            raise JobmeshError(self.refusal or client.failure)

    # On the reactor's thread.

    def _submit(self, step: Message) -> c.Submit:
        submit = c.Submit(self.token, self._steps, to_row(step))
        self._steps += 1
        self._unstored.append((submit, len(step.data) if isinstance(step, c.Put) else 0))
        return submit

    def _accepted(self, accepted: c.Accepted) -> None:
        self.id = accepted.job
        while self._unstored and self._unstored[0][0].number < accepted.steps:
            self._stored_bytes += self._unstored.popleft()[1]


class Client:
    connection: Connection

    def __init__(self, call_from_thread: Callable[[Callable[[], object]], object]) -> None:
        self.changed = threading.Condition(threading.RLock())
        self.failure = ""  # set once, when nothing more can be done
        self._call = call_from_thread
        self._posted: deque[tuple[JobHandle | None, Any]] = deque()
        self._flush_due = False
        self._jobs: dict[int | str, JobHandle] = {}  # by token and by id
        self._asks: dict[int, tuple[c.Ask, Callable[[c.Answer], object] | None]] = {}
        self._ask_numbers = count()
        self._events: queue.SimpleQueue[tuple[list[Message], int] | None] = queue.SimpleQueue()
        self._received_bytes = self._read_bytes = 0
        self._paused = False
        self.on_notice: Callable[[str], object] | None = None  # called on the reactor's thread, in place of an event

    def open(self, spec: JobSpec, follow: bool = True) -> JobHandle:
        job = JobHandle(self, follow)
        self._jobs[job.token] = job
        job._step(c.Open(spec))
        if follow:
            self.post((None, c.Follow(job.token, 0)))
        return job

    def ask(self, verb: str, **arguments: Any) -> Any:
        """Blocks for the answer. The verbs are the methods of `requests.Request`."""
        answers: list[c.Answer] = []
        answered = threading.Event()

        def take(answer: c.Answer) -> None:
            if verb == "stop" and not answer.error:
                self.on_notice = None  # That the link ends next is no news.
            answers.append(answer)
            answered.set()

        self.ask_later(verb, arguments, take)
        self.wait_for(answered)
        if answers[0].error:
            raise JobmeshError(answers[0].error)
        return answers[0].value

    def ask_later(self, verb: str, arguments: dict[str, Any], then: Callable[[c.Answer], object] | None = None) -> None:
        """`then` is called on the reactor's thread, and must not block."""
        ask = c.Ask(next(self._ask_numbers), verb, arguments)
        self.post((None, (ask, then)))

    def wait_for(self, event: threading.Event) -> None:
        while not event.wait(0.25):
            if self.failure:
                raise JobmeshError(self.failure)

    def next_events(self, timeout: float | None = None) -> list[Message]:
        """Blocks for the events of the followed jobs, and for notices. For one thread only.

        Returns none at the timeout or after `wake`. Raises JobmeshError once the client has failed or closed.
        """
        try:
            batch = self._events.get(timeout=timeout)
        except queue.Empty:
            return []
        if batch is None:
            self._events.put(None)
            raise JobmeshError(self.failure)
        self._read_bytes += batch[1]
        if self._paused and self._received_bytes - self._read_bytes <= UNREAD_BYTES // 2:
            self._call(self._regulate)
        return batch[0]

    def events(self) -> Iterator[Message]:
        while True:
            yield from self.next_events()

    def wake(self) -> None:
        """Makes `next_events` return."""
        self._events.put(([], 0))

    def close(self) -> None:
        """Blocks. An embedded controller ends, and its tasks with it."""
        closed = threading.Event()
        self.post((None, lambda: self.connection.close(closed.set)))
        closed.wait(5.0)
        self._call(lambda: self.fail("the client has been closed"))
        self.connection.wait_until_gone()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def post(self, item: tuple[JobHandle | None, Any]) -> None:
        self._posted.append(item)
        if not self._flush_due:
            self._flush_due = True
            self._call(self._flush)

    # On the reactor's thread.

    def _flush(self) -> None:
        self._flush_due = False
        posted = self._posted
        messages: list[Message] = []
        for _ in range(len(posted)):
            if not posted:
                break
            job, item = posted.popleft()
            if job is not None:
                messages.append(job._submit(self._gather(job, item) if type(item) is tuple else item))
            elif callable(item):
                self._send(messages)
                messages = []
                item()
            elif type(item) is tuple:
                self._asks[item[0].number] = item
                messages.append(item[0])
            else:
                messages.append(item)
        self._send(messages)

    def _gather(self, job: JobHandle, first: TaskRow) -> c.Add:
        """The tasks that were added in a row."""
        posted, rows, size = self._posted, [first], len(first[2])
        while (
            posted
            and posted[0][0] is job
            and type(posted[0][1]) is tuple
            and len(rows) < _STEP_TASKS
            and size < _STEP_BYTES
        ):
            rows.append(posted.popleft()[1])
            size += len(rows[-1][2])
        return c.Add(rows)

    def _send(self, messages: list[Message]) -> None:
        if self.failure:
            self.fail(self.failure)
        elif messages:
            self.connection.send(messages)

    def outstanding(self) -> list[Message]:
        """What a new link must be sent first."""
        messages: list[Message] = []
        for key, job in list(self._jobs.items()):
            if key == job.token and job._steps and not job.refusal:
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
                if job is not None and message.position == job._position:
                    job._position += len(message.data)
                    events += job._decoder.decode(message.data)
            elif isinstance(message, c.Answer):
                _, then = self._asks.pop(message.number, (None, None))
                if then is not None:
                    then(message)
            elif isinstance(message, c.Notice) and self.on_notice:
                self.on_notice(message.text)
            else:
                events.append(message)
        if events:
            self._deliver(events)

    def _settle(self, message: c.Accepted | c.Refused, events: list[Message]) -> None:
        if (job := self._jobs.get(message[0])) is None:
            return
        with self.changed:
            if isinstance(message, c.Accepted):
                job._accepted(message)
                self._jobs[job.id] = job
            else:
                job.refusal = message.reason
                events.append(message)
            self.changed.notify_all()

    def _deliver(self, events: list[Message]) -> None:
        size = 0
        for index, event in enumerate(events):
            if isinstance(event, c.Ended):
                results = event.results
                if type(results[0]) is not Result:
                    results = [Result(*row) for row in results]
                    events[index] = c.Ended(event.job, results)
                size += _TASK_OVERHEAD_BYTES * len(results) + sum([len(result.value) for result in results])
            elif isinstance(event, Output):
                size += _OVERFLOW_BYTES if event.stream == OVERFLOW else _TASK_OVERHEAD_BYTES + len(event.data)
            elif isinstance(event, c.Finished) and (job := self._jobs.get(event.job)):
                job.followed = False
        self._received_bytes += size
        self._events.put((events, size))
        if not self._paused and self._received_bytes - self._read_bytes > UNREAD_BYTES:
            self._paused = True
            self.connection.pause(True)
            self._regulate()

    def _regulate(self) -> None:
        if self._paused and self._received_bytes - self._read_bytes <= UNREAD_BYTES // 2:
            self._paused = False
            self.connection.pause(False)

    def fail(self, reason: str) -> None:
        with self.changed:
            first, self.failure = not self.failure, self.failure or reason
            self.changed.notify_all()
        if first:
            self._events.put(None)
        asks, self._asks = self._asks, {}
        for number, (_, then) in asks.items():
            if then is not None:
                then(c.Answer(number, None, self.failure))
