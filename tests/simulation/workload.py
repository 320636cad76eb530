"""The jobs of a seed: what they ask for, what their tasks will do, and what has become of them."""

from jobmesh.protocols.messages.codec import pack
from jobmesh.protocols.messages.tasks import STDERR, STDOUT, Condition, JobSpec, Profile

PIECES = 3  # of a task's work, each followed by some output
BULK_BYTES = 450_000  # Two such pieces hold a task up, and a few tasks fill a link's window.
LICENCES = {"solver": 2, "disk": 1}


class Task:
    def __init__(self, job, number, profile_number, seconds, random):
        self.job, self.number, self.seconds = job, number, seconds
        self.profile_number, self.profile = profile_number, job.profiles[profile_number]
        self.failures = random.choice([0] * 12 + [1, 1, 3])  # So many of its first attempts fail.
        self.piece_bytes = random.choice([0, 16])
        self.ignores_term, self.leaves_background = random.random() < 0.3, random.random() < 0.05
        self.after = self.blobs = ()
        self.is_submitted = False
        # What has happened.
        self.executions = []
        self.retries_used = 0
        self.reopened = 0  # times that `retry` has allowed it to run again, and it has not
        self.graces_asked = set()  # by orders to cancel it; None by one to withdraw it
        self.cancelled_at = self.cancel_grace = None  # once the controller has confirmed one
        self.withdrawn = False
        # What a controller has done, stored or not.
        self.was_assigned = False
        self.last_reported = 0  # the attempt
        self.decided = None  # its result
        # What the client has heard.
        self.result = None
        self.output = {}

    def __repr__(self):
        return f"task {self.job.index}.{self.number}"

    def piece(self, attempt, piece):
        mark = b"%d.%d.%d.%d;" % (self.job.index, self.number, attempt, piece)
        stream = STDERR if piece == 1 and self.piece_bytes < BULK_BYTES else STDOUT
        return stream, mark * (self.piece_bytes // len(mark))

    def written(self, attempt, pieces):
        output = {}
        for stream, data in (self.piece(attempt, piece) for piece in range(pieces if self.piece_bytes else 0)):
            output[stream] = output.get(stream, b"") + data
        return output

    def exit_code(self, execution):
        return int(execution.number <= self.failures or execution.host is self.job.fails_on)


class Job:
    def __init__(self, index, site, random, is_long, is_bulky):
        """A long job has tasks that are old enough to earn their node more patience."""
        self.index, self.site, self.random = index, site, random
        self.is_long, self.is_bulky = is_long, is_bulky
        self.profiles = [self._make_profile() for _ in range(random.choice([1, 2, 3]))]
        self.fails_on = random.choice(site.hosts) if random.random() < 0.08 else None
        self.is_array = random.random() < 0.3
        self.blob = random.randbytes(16) * (0 if self.is_array else random.choice([0, 40_000 if is_bulky else 1]))
        self.tasks = {task.number: task for task in self._make_tasks()}
        self.spec = JobSpec(
            limit=random.choice([0, 0, 0, 1, 3]),
            limit_per_node=random.choice([0] * 6 + [1, 2]),
            delay=random.choice([0] * 15 + [0.2]),
        )
        self.submitted_at = 0.0
        self.awaits = None  # another job, with a condition's kind and task
        self.is_awaited = False
        # What has happened.
        self.handle = None
        self.is_sealed = self.cancel_asked = self.retry_asked = self.limits_changed = False
        self.decided = None  # how it finished at a controller, stored or not
        self.finished = self.refusal = None  # as the client has heard

    def __repr__(self):
        return f"job {self.index}"

    def _make_profile(self):
        random, hosts = self.random, self.site.hosts
        choose, host = random.choice, random.choice(hosts)  # The tasks fit this one at least.
        if random.random() < 0.35:
            return Profile(priority=choose([0, 0, 0, 5]), retries=choose([0, 2]))
        licences = random.sample(sorted(LICENCES.items()), choose([0, 0, 0, 1, 1, 2]))
        others = [other.name for other in hosts if other is not host]
        return Profile(
            cpus=choose([1, 1, 1, 2, host.slots]),
            memory=choose([0, 0, 0, 1, 3, host.memory]),
            resources=choose([(), (("gpus", random.randint(1, len(host.gpus))),)]) if host.gpus else (),
            counters=tuple((name, random.randint(1, capacity), capacity) for name, capacity in licences),
            nodes=choose([()] * 4 + [(host.name,), tuple(f"@{group}" for group in host.groups)]),
            excluded=tuple(others[: choose([0] * 7 + [1])]),
            priority=choose([0, 0, -1, 5]),
            timeout=choose([None] * 4 + [1.0, 8.0]),
            retries=choose([0, 0, 1, 2]),
            requeue=choose([True, True, True, False]),
            setup=choose([b""] * 15 + [choose(hosts).name.encode()]),
        )

    def _make_tasks(self):
        random = self.random
        usual = random.choice([0.003, 0.003, 0.003, 0.3, 0.3, 3.0])
        for number in range(1, random.randint(1, {0.003: 40, 0.3: 16, 3.0: 6}[usual]) + 1):
            seconds = usual * random.uniform(0.5, 1.5)
            if random.random() < 0.07:
                seconds = random.choice([2.0, 2.0, 12.0, 12.0, 25.0])
            if self.is_long and number == 1:
                seconds = random.uniform(90, 170)
            profile = 0 if self.is_array or random.random() < 0.7 else random.randrange(len(self.profiles))
            task = Task(self, number, profile, seconds, random)
            if self.is_bulky and number <= 3:
                task.piece_bytes = BULK_BYTES
            if not self.is_array and number > 1 and random.random() < 0.12:
                task.after = tuple(random.sample(range(1, number), min(number - 1, random.choice([1, 2]))))
            if self.blob and random.random() < 0.5:
                task.blobs = (1,)
            yield task

    def wait_for(self, other):
        kinds = ["succeeded", "failed", "ended", "started"] + ["each"] * 4 * (self.is_array and other.is_array)
        kind = self.random.choice(kinds)
        number = None if kind == "each" else self.random.choice([None, self.random.choice(list(other.tasks))])
        self.awaits, other.is_awaited = (other, kind, number), True

    def submit(self):
        """In two parts, so that faults meet a job that is half sent."""
        process, spec = self.site.client_process, self.spec
        if self.awaits:
            other, kind, number = self.awaits
            if not (other.is_sealed and other.handle.id):
                process.callLater(0.5, self.submit)
                return
            spec = spec._replace(conditions=(Condition(kind, other.handle.id, number),))
        self.handle = self.site.client.open(spec)
        self._numbers = [self.handle.define(profile) for profile in self.profiles]
        if self.blob:
            self.handle.put(self.blob)
        tasks = list(self.tasks.values())
        half = len(tasks) if self.is_array else self.random.randint(0, len(tasks))
        self._add(tasks[:half])
        process.callLater(self.random.choice([0, 0, 0.01, 2.0]), self._finish_submitting, tasks[half:])

    def _finish_submitting(self, tasks):
        self._add(tasks)
        self.handle.seal()
        # Only then has the client taken the steps out of its queue, and counts them as unstored.
        self.site.client.call_in_turn(lambda: setattr(self, "is_sealed", True))

    def _add(self, tasks):
        payload = pack(self.index)
        if self.is_array and tasks:
            self.handle.add_array([(1, len(tasks) + 1, 1)], self._numbers[0], payload)
        for task in tasks:
            task.is_submitted = True
            if not self.is_array:
                self.handle.add(task.number, self._numbers[task.profile_number], payload, task.blobs, task.after)
