"""Jobs that wait for jobs, on the controller's core alone."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jobmesh.controller.core.job_commands import JobCommands
from jobmesh.controller.core.job_conditions import REMEMBERED_JOBS, JobConditions
from jobmesh.controller.core.scheduler import Scheduler
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.tasks import EXITED, Condition, JobSpec, Profile, Result
from tests.support.growth import calls_made


class Queue:
    """It has no nodes: a test says how each task ends."""

    def __init__(self):
        self.scheduler = Scheduler(self, self._ignore)
        self.jobs = JobCommands(self.scheduler, self._ignore)
        self.conditions = JobConditions(self.scheduler, self.jobs)
        self.last_id = 0

    def _ignore(self, *_):
        pass

    job_changed = publish = ended = _ignore

    def wall_time(self):
        return 1.0

    def submit(self, *conditions, tasks=1, **spec):
        self.last_id += 1
        job = self.jobs.open(self.last_id, "", JobSpec(conditions=conditions, **spec))
        for edit in (c.Define(0, Profile()), c.AddArray([(0, tasks, 1)], 0, b""), c.Seal()):
            self.jobs.edit(job, edit)
        self.jobs.publish_results()
        return job

    def end(self, job, number=0, code=0):
        self.scheduler.conclude(self.jobs.find(job, number), Result(number, EXITED, code))
        self.jobs.publish_results()

    def drop(self, job, first, last):
        self.jobs.drop_unexpanded(job, first, last)
        self.jobs.publish_results()


def is_free(job, number=0):
    (family,) = job.families.values()
    return not job.blocked and (number in job.tasks or (number in family.unexpanded and not family.array_held))


@pytest.mark.parametrize("submitted_late", [False, True])
def test_a_huge_cancelled_array_cancels_its_counterparts_as_ranges(submitted_late):
    queue = Queue()
    first = queue.submit(tasks=10_000_000)
    second = None if submitted_late else queue.submit(Condition("each", 1), tasks=10_000_000)
    queue.end(first, 0)
    queue.end(first, 1, code=1)
    queue.drop(first, 5, 9_000_000)
    second = second or queue.submit(Condition("each", 1), tasks=10_000_000)
    assert list(second.tasks) == [0] and second.cancelled == 1 + 8_999_996 and not is_free(second, 2)
    queue.drop(first, 0, 10_000_000)
    assert list(second.tasks) == [0] and second.unfinished == 1 and second.unsuccessful == {1}


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(st.sampled_from(["succeeded", "failed", "ended"]), st.integers(1, 2), st.none() | st.integers(0, 2)),
        min_size=1,
        max_size=4,
    ),
    st.booleans(),
    st.permutations([(job, number) for job in (1, 2) for number in range(3)]),
    st.lists(st.sampled_from(["succeeds", "succeeds", "fails", "is dropped"]), min_size=6, max_size=6),
    st.integers(0, 5),
)
def test_each_job_is_settled_at_the_first_moment_that_it_can_be(conditions, any_one, order, fates, submitted_at):
    queue, ends = Queue(), {}
    arrays = {id: queue.submit(tasks=3) for id in (1, 2)}

    def truth(kind, job, task):
        known = [ends.get((job, number)) for number in (range(3) if task is None else [task])]
        if kind == "succeeded" and False in known:
            return False
        return None if None in known else kind != "failed" or False in known

    def verdict(answers, one_is_enough):
        return one_is_enough if one_is_enough in answers else None if None in answers else not one_is_enough

    for moment, ((id, number), fate) in enumerate(zip(order, fates, strict=True)):
        if moment == submitted_at:
            single = queue.submit(*(Condition(*row) for row in conditions), any_condition=any_one)
            paired = queue.submit(Condition("each", 1), Condition("each", 2), tasks=3)
        ends[id, number] = fate == "succeeds"
        if fate == "is dropped":
            queue.drop(arrays[id], number, number)
        else:
            queue.end(arrays[id], number, code=int(fate == "fails"))
        if moment >= submitted_at:
            expected = verdict([truth(*row) for row in conditions], any_one)
            assert (is_free(single), single.cancelled) == (expected is True, expected is False)
            each = [verdict([truth("succeeded", job, task) for job in (1, 2)], False) for task in range(3)]
            assert [is_free(paired, task) for task in range(3)] == [answer is True for answer in each]
            assert paired.cancelled == each.count(False)


@pytest.mark.parametrize(("any_one", "word"), [(False, "and"), (True, "or")])
def test_a_job_says_what_it_still_waits_for(any_one, word):
    queue = Queue()
    _, second = queue.submit(tasks=2, name="same"), queue.submit()
    conditions = [Condition("namesakes"), Condition("time", delay=9.0), Condition("started", 1, 1, 5.0)]
    conditions += [Condition("failed", 1), Condition("ended", 2), Condition("succeeded", 1)]
    job = queue.submit(*conditions, any_condition=any_one, name="same")
    words = ["earlier jobs of the same name to end", "the time at which it is to begin"]
    words += ["task 1_1 to start, and 5 s more", "job 1 to fail", "2 more"]
    assert queue.conditions.describe(job) == f" {word} ".join(words)
    assert job.blocked and queue.conditions.wake_at == 8
    queue.end(second)
    assert job.blocked != any_one
    assert any_one or queue.conditions.describe(job) == " and ".join([*words[:4], "1 more"])


@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        (Condition("ended", 9), "there is no job 9"),
        (Condition("each", 9), "there is no job 9"),
        (Condition("succeeded", 1), "it waited for job 1 to succeed"),
        (Condition("each", 1), "none of the tasks that it waited for succeeded"),
    ],
)
def test_a_job_whose_condition_can_never_hold_says_why(condition, cause):
    queue = Queue()
    first, job = queue.submit(), queue.submit(condition)
    queue.end(first, code=1)
    assert job.cancelled == 1 and job.reason == f"its dependency can never hold: {cause}"


def test_an_array_waits_only_for_the_counterparts_that_have_not_finished():
    queue = Queue()
    first, second = queue.submit(), queue.submit(tasks=2)
    job = queue.submit(Condition("each", 1), Condition("each", 2), tasks=2)
    queue.end(first)
    queue.end(second, 0, code=1)
    assert not is_free(job, 1) and job.unfinished == 1 and not job.reason
    queue.end(second, 1)
    assert is_free(job, 1)


def test_among_alternatives_a_whole_array_is_waited_for():
    queue = Queue()
    first = queue.submit(tasks=2)
    job = queue.submit(Condition("each", 1), any_condition=True, tasks=2)
    queue.end(first, 0)
    assert not is_free(job)
    queue.end(first, 1, code=1)
    assert job.cancelled == 2


@pytest.mark.parametrize("event", ["starts", "is dropped"])
def test_a_job_waits_for_the_start_of_one_task(event):
    queue = Queue()
    first = queue.submit(tasks=3)
    job = queue.submit(Condition("started", 1, 1))
    task = queue.jobs.find(first, 1 if event == "starts" else 2)
    queue.end(first, 0)
    assert not is_free(job)
    task.attempt = 1
    queue.drop(first, 1, 1)
    assert is_free(job)


def test_a_delay_counts_from_the_end_of_a_job_that_never_started():
    queue = Queue()
    first, job = queue.submit(), queue.submit(Condition("started", 1, None, 5.0))
    queue.drop(first, 0, 0)
    assert not is_free(job) and queue.conditions.wake_at == 5


def test_a_job_that_had_started_before_a_restart_waits_no_more():
    queue = Queue()
    queue.submit()
    job = queue.jobs.open(2, "", JobSpec(conditions=(Condition("ended", 1),)))
    job.first_start = 1.0
    for edit in (c.Define(0, Profile()), c.AddArray([(0, 1, 1)], 0, b""), c.Seal()):
        queue.jobs.edit(job, edit)
    queue.jobs.publish_results()
    assert is_free(job)


def fan_in(queue, size):
    jobs = [queue.submit() for _ in range(size)]
    return [*jobs, queue.submit(*(Condition("succeeded", job.id) for job in jobs))]


def chain(queue, size):
    return [queue.submit(), *(queue.submit(Condition("succeeded", id)) for id in range(1, size))]


def singletons(queue, size):
    return [queue.submit(Condition("namesakes"), name="same") for _ in range(size)]


def fan_out(queue, size):
    return [
        queue.submit(tasks=size),
        *(queue.submit(Condition("succeeded", 1, n if n % 2 else None)) for n in range(size)),
    ]


@pytest.mark.parametrize("shape", [fan_in, chain, singletons, fan_out])
def test_ten_times_the_jobs_take_ten_times_the_calls(shape):
    def run(size):
        queue = Queue()
        jobs = shape(queue, size)
        assert not is_free(jobs[-1])
        for job in jobs:
            assert is_free(job)
            for number in range(job.total):
                queue.end(job, number)

    calls = [calls_made(run, size) for size in (50, 500)]
    assert calls[1] < 12 * calls[0]


def test_a_job_may_name_more_finished_jobs_than_are_kept_in_memory():
    queue = Queue()
    jobs = [queue.submit() for _ in range(REMEMBERED_JOBS + 5)]
    for job in jobs:
        queue.end(job)
    queue.conditions.tick(100.0)
    assert is_free(queue.submit(*(Condition("succeeded", job.id) for job in jobs)))
    queue.conditions.tick(150.0)
    assert len(queue.conditions.finished) > REMEMBERED_JOBS
    queue.conditions.tick(200.0)
    assert len(queue.conditions.finished) == REMEMBERED_JOBS
