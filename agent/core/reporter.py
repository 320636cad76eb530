"""What an agent owes one controller. It keeps all of it until that controller says it is stored."""

from collections import deque
from collections.abc import Iterable

from jobmesh.agent.core.model import Attempt, ControllerSession, Stream
from jobmesh.agent.core.states import ATTEMPT_TRANSITIONS, ENDED, FORGOTTEN
from jobmesh.protocols.messages.agent_messages import AttemptKey, EndedRow, Output, Report
from jobmesh.protocols.messages.codec import BATCH_RESULTS, Message

IN_FLIGHT_BYTES = 2**20  # per stream
_SentOutput = list[tuple[Attempt, Stream, int]]  # and the offset up to which each stream was sent


class Reporter:
    def __init__(self, session: ControllerSession) -> None:
        self._session = session
        self._number = 0
        self.restart()

    def restart(self) -> None:
        """Forgets what was said on the last link."""
        self.started: list[Attempt] = []
        self.returned: list[AttemptKey] | None = None
        self.others: list[Message] = []
        self.changed: dict[Attempt, None] = {}  # with output or a result to send
        self.announced: set[Attempt] = set()  # whose start has been reported
        self._unstored: deque[tuple[int, _SentOutput, list[Attempt]]] = deque()  # by report, with what it has ended

    def resume(self, attempt: Attempt, offsets: Iterable[tuple[int, int]]) -> None:
        received = dict(offsets)
        for number, stream in attempt.streams.items():
            # The controller may have more than it has acknowledged, but never less.
            stream.sent = max(stream.spool.start, received.get(number, 0))
            stream.spool.discard(stream.sent)
        self.changed[attempt] = None
        self.started.append(attempt)

    def forget(self, attempt: Attempt) -> None:
        """Nothing more is said of it, and its output is dropped."""
        key = attempt.family.job, attempt.task
        if self._session.attempts.get(key) is attempt:
            del self._session.attempts[key]
        self.changed.pop(attempt, None)
        self.announced.discard(attempt)
        for stream in attempt.streams.values():
            stream.spool.close()

    def compose(self) -> list[Message]:
        messages, self.others = self.others, []
        sent: _SentOutput = []
        finished: list[Attempt] = []
        ended: list[EndedRow] = []
        for attempt in self.changed:
            complete = not attempt.streams or self._add_output(attempt, messages, sent)
            if complete and attempt.state is ENDED and attempt.result is not None:
                finished.append(attempt)
                ended.append(attempt.result)
        self.changed.clear()
        started = []
        for attempt in self.started:
            # The result of an attempt without output tells of its start as well.
            is_news = (attempt.streams or not attempt.result) and attempt not in self.announced
            if is_news and attempt.started is not None and attempt.is_current:
                self.announced.add(attempt)
                started.append((attempt.family.job, attempt.task, attempt.number))
        self.started.clear()
        while len(ended) > BATCH_RESULTS:
            messages.append(Report(self._number, started, ended[:BATCH_RESULTS], None))
            started, ended = [], ended[BATCH_RESULTS:]
        if sent or ended or started or self.returned is not None:
            self._number += 1
            messages.append(Report(self._number, started, ended, self.returned))
            self.returned = None
            if sent or finished:
                self._unstored.append((self._number, sent, finished))
        return messages

    def _add_output(self, attempt: Attempt, messages: list[Message], sent: _SentOutput) -> bool:
        """Returns whether all of the attempt's output has now been sent."""
        complete = True
        for number, stream in attempt.streams.items():
            spool, before = stream.spool, stream.sent
            while stream.sent < spool.end and stream.sent - spool.start < IN_FLIGHT_BYTES:
                data = spool.read(stream.sent)
                if not data:
                    break  # It is on its way back from the disk.
                messages.append(Output(attempt.family.job, attempt.task, attempt.number, number, stream.sent, data))
                stream.sent += len(data)
            if stream.sent > before:
                sent.append((attempt, stream, stream.sent))
            complete &= stream.sent == spool.end
        return complete

    def stored(self, number: int) -> list[Attempt]:
        """Returns the attempts whose backlog has shrunk."""
        relieved = []
        while self._unstored and self._unstored[0][0] <= number:
            _, sent, finished = self._unstored.popleft()
            for attempt, stream, offset in sent:
                stream.spool.discard(offset)
                relieved.append(attempt)
                if stream.sent < stream.spool.end:
                    self.changed[attempt] = None
            for attempt in finished:
                if attempt.state is not FORGOTTEN:
                    attempt.state = ATTEMPT_TRANSITIONS[attempt.state, "store"]
                    self.forget(attempt)
        return relieved
