"""What an agent owes one controller. It keeps all of it until that controller says it is stored."""

from collections import deque
from collections.abc import Iterable

from jobmesh.agent.core.model import Attempt, Session, Stream
from jobmesh.protocols.messages.agent_messages import AttemptKey, EndedRow, Output, Report
from jobmesh.protocols.messages.codec import BATCH_RESULTS, Message

IN_FLIGHT_BYTES = 2**20  # per stream


class Reporter:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._number = 0
        self.restart()

    def restart(self) -> None:
        """Forgets what was said on the last link."""
        self.started: list[Attempt] = []
        self.returned: list[AttemptKey] | None = None
        self.others: list[Message] = []
        self.changed: dict[Attempt, None] = {}  # with output or an ending to send
        self._unstored: deque[tuple[int, list[tuple[Attempt, Stream, int]], list[Attempt]]] = deque()

    def resume(self, attempt: Attempt, offsets: Iterable[tuple[int, int]]) -> None:
        received = dict(offsets)
        for number, stream in (attempt.streams or {}).items():
            # The controller may have more than it has acknowledged, but never less.
            stream.sent = max(stream.spool.start, received.get(number, 0))
            stream.spool.discard(stream.sent)
        self.changed[attempt] = None

    def compose(self) -> list[Message]:
        messages, self.others = self.others, []
        marks: list[tuple[Attempt, Stream, int]] = []
        finished: list[Attempt] = []
        ended: list[EndedRow] = []
        for attempt in self.changed:
            complete = attempt.streams is None or self._add_output(attempt, messages, marks)
            if complete and attempt.ending is not None and not attempt.doubted:
                finished.append(attempt)
                ended.append(attempt.ending)
        self.changed.clear()
        started = []
        for attempt in self.started:
            if not attempt.announced and attempt.started is not None and (attempt.streams or not attempt.ending):
                attempt.announced = True
                started.append((attempt.family.job, attempt.task, attempt.number))
        self.started.clear()
        while len(ended) > BATCH_RESULTS:
            messages.append(Report(self._number, started, ended[:BATCH_RESULTS], None))
            started, ended = [], ended[BATCH_RESULTS:]
        if marks or ended or started or self.returned is not None:
            self._number += 1
            messages.append(Report(self._number, started, ended, self.returned))
            self.returned = None
            if marks or finished:
                self._unstored.append((self._number, marks, finished))
        return messages

    def _add_output(self, attempt: Attempt, messages: list[Message], marks: list[tuple[Attempt, Stream, int]]) -> bool:
        """Returns whether all of the attempt's output has now been sent."""
        assert attempt.streams is not None
        complete = True
        for number, stream in attempt.streams.items():
            spool, before = stream.spool, stream.sent
            while stream.sent < spool.end and stream.sent - spool.start < IN_FLIGHT_BYTES:
                data = spool.read(stream.sent)
                messages.append(Output(attempt.family.job, attempt.task, attempt.number, number, stream.sent, data))
                stream.sent += len(data)
            if stream.sent > before:
                marks.append((attempt, stream, stream.sent))
            complete &= stream.sent == spool.end
        return complete

    def stored(self, number: int) -> list[Attempt]:
        """Returns the attempts whose backlog has shrunk."""
        relieved = []
        held = self._session.attempts
        while self._unstored and self._unstored[0][0] <= number:
            _, marks, finished = self._unstored.popleft()
            for attempt, stream, offset in marks:
                stream.spool.discard(offset)
                relieved.append(attempt)
                if stream.sent < stream.spool.end:
                    self.changed[attempt] = None
            for attempt in finished:
                key = attempt.family.job, attempt.task
                if held.get(key) is attempt:
                    del held[key]
        return relieved
