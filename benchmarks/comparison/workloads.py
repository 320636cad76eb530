"""What a pool is given to do. Each workload checks its results, and returns a figure."""

import os
import time

from benchmarks.comparison.functions import echo, spin, wait_for_file

QUICK = bool(os.environ.get("JOBMESH_BENCH_QUICK"))  # Importing `common` would add to a pool's start and memory.
SECONDS = 0.1 if QUICK else 0.7  # that a rate or a round trip is measured for, at least
QUEUED = 1000 if QUICK else 10_000
# PSS without mapped files, whose share changes whenever any other Python on the machine starts or ends.
DATA_FIELDS = ("Pss_Anon:", "Pss_Shmem:")


def rate(run, value=lambda number: number):
    """Items a second, in the first of ever larger batches that lasts long enough."""
    run([value(number) for number in range(16)])  # so that both workers have loaded what it needs
    count = 200
    while True:
        values = [value(number) for number in range(count)]
        began = time.perf_counter()
        results = run(values)
        seconds = time.perf_counter() - began
        assert sorted(results) == sorted(values)
        if seconds >= SECONDS:
            return count / seconds
        count = int(count * min(16, 1.3 * SECONDS / seconds))


def median_milliseconds(trip):
    seconds, until = [], time.perf_counter() + SECONDS
    while (began := time.perf_counter()) < until:
        trip()
        seconds.append(time.perf_counter() - began)
    return sorted(seconds)[len(seconds) // 2] * 1000


def call(pool, value=1):
    assert pool.gather([pool.submit(echo, value)]) == [value]


def cold_call(pool):
    """The launcher notes the time just before it starts Python."""
    call(pool)
    return time.time() - float(os.environ["LAUNCHED"])


def warm_up(pool):
    assert pool.gather([pool.submit(spin, 50_000) for _ in range(8)]) == [50_000] * 8


def commands(pool):
    def run(numbers):
        assert pool.count_failures([["/bin/true", str(number)] for number in numbers]) == 0
        return numbers

    assert pool.count_failures([["/bin/false"], ["/bin/true"], ["/bin/false"]]) == 2
    return rate(run)


def command_trip(pool):
    def trip():
        assert pool.count_failures([["/bin/true"]]) == 0

    return median_milliseconds(trip)


def call_trip(pool):
    return median_milliseconds(lambda: call(pool, time.time()))


def submit(pool):
    return rate(lambda values: pool.gather([pool.submit(echo, value) for value in values]))


def map_items(pool):
    return rate(lambda values: list(pool.map(echo, values)))


def map_chunks(pool):
    return rate(lambda values: list(pool.map_chunks(echo, values)))


def map_records(pool):
    return rate(lambda values: list(pool.map(echo, values)), lambda n: (n, f"{n:01000}", [n / 3] * 10))


def map_uneven(pool):
    """One item in a hundred takes 20 ms, and the others 0.1 ms."""
    return rate(lambda values: list(pool.map(spin, values)), lambda n: 100 if n % 100 else 20_000)


def large_array(pool):
    import numpy

    pool.gather([pool.submit(echo, numpy.zeros(1)) for _ in range(8)])
    values = numpy.random.default_rng().random(250_000 if QUICK else 25_000_000)
    began = time.perf_counter()
    (copy,) = pool.gather([pool.submit(echo, values)])
    seconds = time.perf_counter() - began
    assert (copy == values).all()
    return seconds


def proportional_bytes(fields):
    """Of this pid namespace, less the shell that is its process 1. Not every virtualenv has psutil."""
    total = 0
    for pid in {name for name in os.listdir("/proc") if name.isdigit()} - {"1"}:
        try:
            with open(f"/proc/{pid}/smaps_rollup") as rollup:
                total += sum(int(line.split()[1]) for line in rollup if line.startswith(fields))
        except (FileNotFoundError, ProcessLookupError):
            pass
    return total * 1024


def settled_bytes(fields):
    """Waits for it to stop growing, since a pool may still be passing calls along."""
    before = 0
    while (now := proportional_bytes(fields)) > before + 100_000:
        before = now
        time.sleep(0.5)
    return now


def idle_memory(pool):
    return settled_bytes("Pss:") / 2**20


def queued_memory(pool):
    """Every call waits for a file, so none ends early in whatever order they start."""
    gate = os.path.abspath("gate")
    futures = [pool.submit(wait_for_file, gate) for _ in range(2)]
    before = settled_bytes(DATA_FIELDS)
    futures += [pool.submit(wait_for_file, gate) for _ in range(QUEUED)]
    grown = settled_bytes(DATA_FIELDS) - before
    os.mkdir(gate)
    assert pool.gather(futures) == [gate] * (QUEUED + 2)
    return grown / QUEUED
