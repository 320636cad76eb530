"""The verbs that read a job back from the journal: to show it, follow it, run it again or forget it."""

import time
from collections.abc import Sequence
from typing import Annotated, Any

from jobmesh.controller.api.live_requests import Request
from jobmesh.controller.core.model import Job
from jobmesh.controller.queries import accounting, live_views, stored_jobs
from jobmesh.controller.storage import restore
from jobmesh.controller.storage.database import Database, SavedJob
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.tasks import Profile

LAST_TASK = 2**62


class Lookups(Request):
    def _complete(self, found: list[live_views.View]) -> list[live_views.View]:
        live = live_views.live_jobs(self._controller.core, {view["id"]: view.pop("pace") for view in found})
        paused = {"why": self._scheduler.pause} if self._scheduler.pause else {}
        return [{**view, **live.get(view["id"], {}), **(paused if view["ended"] is None else {})} for view in found]

    def jobs(self, finished: int = -1) -> None:
        self._read(
            lambda database: stored_jobs.jobs(database, finished), lambda found: self._reply(self._complete(found))
        )

    def show(self, job: int, first: int = 0, limit: int = 1000, unsuccessful: bool = False) -> None:
        def query(database: Database) -> tuple[live_views.View, list[live_views.View]]:
            row = stored_jobs.known_job(database, job)
            return stored_jobs.paced_job(database, row), stored_jobs.tasks(database, job, first, limit, unsuccessful)

        def then(found: tuple[live_views.View, list[live_views.View]]) -> None:
            view, tasks = self._complete([found[0]])[0], found[1]
            live_views.bring_up_to_date(self._controller.core, job, tasks)
            self._reply({**view, "tasks": tasks})

        self._read(query, then)

    def records(self, jobs: Sequence[int] | None = None, since: float | None = None) -> None:
        offset = time.time() - self._controller.reactor.seconds()
        live = accounting.unfinished(self._controller.core, None if jobs is None else set(jobs), offset)
        self._read(lambda database: accounting.records(database, jobs, since, live), self._reply)

    def results(self, job: int, first: int = 0, last: int = LAST_TASK) -> None:
        self._read(lambda database: accounting.results(database, job, first, last), self._reply)

    def reruns(self, job: int) -> None:
        self._controller.store.reruns(job, lambda found: self._reply(stored_jobs.rerun_view(found)), self._refuse)

    def refusal(self, profile: Annotated[tuple[Any, ...], Profile]) -> None:
        self._reply(accounting.refusal(self._controller.core, Profile(*profile)))

    def _once_stored(self, verb: str, **arguments: Any) -> None:
        """Asks again when the journal has caught up with the core, which a full disk can put off for long."""
        self._controller.store.after_commit(lambda: self.serve(verb, arguments))

    def wait(self, job: int) -> None:
        def then(view: live_views.View) -> None:
            self._once_stored("wait", job=job) if view["ended"] is None else self._reply(view)

        if job in self._scheduler.jobs:
            self._attend(job)
            self._controller.clients.on_finish.setdefault(job, []).append(lambda: self._once_stored("wait", job=job))
        else:
            self._read(lambda database: stored_jobs.verdict(database, job), then)

    def round(self, job: int) -> None:
        """How often the job has been retried."""
        self._read(lambda database: stored_jobs.known_job(database, job).round, self._reply)

    def output(
        self,
        job: int,
        cursor: tuple[int, int],
        last: int = LAST_TASK,
        follow: bool = False,
        since: int = 0,
        round: int | None = None,
    ) -> None:
        """Answers with pieces and the next cursor. No pieces means the end, which `follow` waits for.

        Given a `round`, it adds the job's own and the length of its feed, and gives no pieces unless the two agree.
        """
        live, journal = self._scheduler.jobs.get(job), self._controller.store
        frontier = _first_unfinished(live, cursor[0]) if live is not None and follow else LAST_TASK
        seen = journal.feed(job).end if live is not None else 0

        def query(database: Database) -> object:
            row, path = stored_jobs.known_job(database, job), journal.feed_path(job)
            if round not in (None, row.round):
                return [], cursor, row.round, row.feed
            page = stored_jobs.output(database, path, job, cursor, min(last, frontier), since)
            return page if round is None else (*page, row.round, row.feed)

        def again() -> None:
            place = {"cursor": cursor, "last": last, "since": since, "round": round}
            self.serve("output", {"job": job, "follow": follow, **place})

        def then(page: tuple[Any, ...]) -> None:
            if follow and journal.trouble:  # Tasks that have ended may have output that the page lacks.
                journal.after_commit(again)
            elif page[0] or (round is not None and page[2] != round) or frontier > last or frontier == LAST_TASK:
                self._reply(page)
            elif job in self._scheduler.jobs and journal.feed(job).committed <= seen:
                self._attend(job)
                journal.feed(job).on_growth.append(again)
            else:
                again()

        self._read(query, then)

    def retry(self, job: int) -> None:
        if self._controller.home is None:
            raise JobmeshError("only a standing controller can retry a job: this one's program has taken the results")

        retries = self._controller.clients.retries
        retries_before = retries[job]

        def then(saved: SavedJob) -> None:
            has_finished_since = saved.row.ended is None and job not in self._scheduler.jobs
            if has_finished_since or retries[job] != retries_before:  # What was read is out of date.
                self._once_stored("retry", job=job)
                return
            retries[job] += 1
            self._controller.store.take_up(saved)
            count = restore.retry(self._controller.core, saved, self._controller.act())
            if job in self._scheduler.jobs:
                self._controller.clients.adopt(self._scheduler.jobs[job], saved.steps)
            self._confirm(count)

        self._read(lambda database: database.load(stored_jobs.known_job(database, job)), then)

    def evict(self, job: int, blob: int) -> None:
        """Has the nodes delete a blob that is stored for a retry. After a retry they may be using it again."""
        if (live := self._scheduler.jobs.get(job)) is not None and not live.round:
            self._scheduler.release(live, blob)
        self._reply()

    def forget(self, jobs: Sequence[int] | None = None) -> None:
        """With no jobs named, all that have finished."""

        def query(database: Database) -> list[int]:
            if jobs is None:
                return [view["id"] for view in stored_jobs.jobs(database, -1) if view["ended"] is not None]
            return [stored_jobs.known_job(database, job).id for job in jobs]

        def then(found: list[int]) -> None:
            if live := [job for job in found if job in self._scheduler.jobs]:
                raise JobmeshError(f"job {live[0]} has not finished: cancel it first")
            awaited = {job: other.id for other in self._scheduler.jobs.values() for job in other.spec.awaited_jobs}
            if needed := [job for job in jobs or () if job in awaited]:
                raise JobmeshError(f"job {awaited[needed[0]]} depends on job {needed[0]}, and has not finished")
            found = [job for job in found if job not in awaited]
            self._controller.store.forget(found)
            for job in found:
                self._controller.core.conditions.finished.pop(job, None)
            self._read(lambda database: database.shrink(), lambda _: self._confirm(found))

        self._read(query, then)


def _first_unfinished(job: Job, start: int) -> int:
    """Of the tasks numbered `start` or higher, counting those that a client may yet add."""
    numbers = live_views.lowest_numbers(job, (number for number in job.tasks if number >= start), start, 1)
    return min(numbers, default=LAST_TASK if job.sealed else LAST_TASK - 1)
