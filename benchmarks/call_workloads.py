"""One contender's turn at the workloads of `calls`: prints its figures as JSON. Peers run it in their own virtualenvs.

python call_workloads.py CONTENDER ADDRESS WORKLOAD...
"""

import json
import os
import statistics
import sys
import time

SECONDS = 0.5  # that a rate is measured for, at least


def echo(value):
    return value


def spin(microseconds):
    until = time.perf_counter() + microseconds / 1e6
    while time.perf_counter() < until:
        pass
    return microseconds


class Executor:
    def __init__(self, executor):
        self.executor, self.submit, self.map, self.close = executor, executor.submit, executor.map, executor.shutdown

    def gather(self, futures):
        return [future.result() for future in futures]


class Pool:
    def __init__(self):
        import multiprocessing

        pool = multiprocessing.Pool(2)
        self.map, self.close = pool.imap_unordered, pool.terminate
        self.submit = lambda function, value: pool.apply_async(function, (value,))
        self.gather = lambda results: [result.get() for result in results]


class Dask:
    def __init__(self):
        from distributed import Client

        client = Client(n_workers=2, threads_per_worker=1, dashboard_address=None)
        self.gather, self.close = client.gather, client.shutdown
        self.submit = lambda function, value: client.submit(function, value, pure=False)
        self.map = lambda function, values: client.gather(client.map(function, values, pure=False))


class Ray:
    def __init__(self):
        import ray

        ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", log_to_driver=False)
        remote = {function: ray.remote(function).remote for function in (echo, spin)}
        self.gather, self.close = ray.get, ray.shutdown
        self.submit = lambda function, value: remote[function](value)
        self.map = lambda function, values: ray.get([remote[function](value) for value in values])


def open_contender(name, address):
    if name == "jobmesh":
        from jobmesh import Cluster

        return Executor(Cluster.connect("home") if address == "home" else Cluster(address, slots=2))
    if name == "executor":
        from concurrent.futures import ProcessPoolExecutor

        return Executor(ProcessPoolExecutor(2))
    return {"pool": Pool, "dask": Dask, "ray": Ray}[name]()


def rate(run, value=lambda number: number):
    """Items a second, in the first of ever larger batches that lasts long enough."""
    count = 200
    while True:
        values = [value(number) for number in range(count)]
        began = time.perf_counter()
        results = run(values)
        seconds = time.perf_counter() - began
        assert sorted(results) == sorted(values)
        if seconds >= SECONDS:
            return count / seconds
        count = int(count * min(8, 1.3 * SECONDS / seconds))


def submit(contender):
    return rate(lambda values: contender.gather([contender.submit(echo, value) for value in values]))


def map_(contender):
    return rate(lambda values: list(contender.map(echo, values)))


def map_records(contender):
    return rate(lambda values: list(contender.map(echo, values)), lambda n: (n, f"{n:01000}", [n / 3] * 10))


def map_uneven(contender):
    """One item in a hundred takes 20 ms, and the others 0.1 ms."""
    return rate(lambda values: list(contender.map(spin, values)), lambda n: 100 if n % 100 else 20_000)


def round_trip(contender):
    seconds, until = [], time.perf_counter() + SECONDS
    while (began := time.perf_counter()) < until:
        assert contender.gather([contender.submit(echo, began)]) == [began]
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds) * 1000


def array(contender):
    import numpy

    contender.gather([contender.submit(echo, numpy.zeros(1)) for _ in range(8)])
    values = numpy.random.default_rng().random(25_000_000)
    began = time.perf_counter()
    (copy,) = contender.gather([contender.submit(echo, values)])
    seconds = time.perf_counter() - began
    assert (copy == values).all()
    return seconds


WORKLOADS = {
    function.__name__.rstrip("_"): function for function in (submit, map_, map_records, map_uneven, round_trip, array)
}

if __name__ == "__main__":
    contender = open_contender(*sys.argv[1:3])
    assert contender.gather([contender.submit(echo, 1)]) == [1]
    figures = {"cold": time.monotonic() - float(os.environ.get("LAUNCHED", "nan"))}
    if sys.argv[3:]:
        contender.gather([contender.submit(spin, 50_000) for _ in range(8)])  # so that both workers are warm
    figures.update((name, WORKLOADS[name](contender)) for name in sys.argv[3:])
    print(json.dumps(figures), flush=True)
    contender.close()
