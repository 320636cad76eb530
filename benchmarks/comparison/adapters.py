"""Each pool behind one interface, at its best settings. Each imports its library itself, in its own virtualenv.

A pool has two slots. With `apart`, they are on two nodes, either of which can fail.
"""

import functools
import os

from benchmarks.comparison.functions import run_command
from benchmarks.support.isolation import require_loopback_only

AGENT_PORTS = (7811, 7812)  # Each turn has a network to itself.


class Adapter:
    # The place of the node's daemon among a command's process and its ancestors.
    daemon_generation = None

    def gather(self, futures):
        return [future.result() for future in futures]

    def spawn(self, arguments):
        return self.submit(run_command, arguments)

    def count_failures(self, commands):
        return sum(map(bool, self.gather([self.spawn(arguments) for arguments in commands])))


class Jobmesh(Adapter):
    daemon_generation = -1

    def __init__(self, link, apart=False):
        from jobmesh import Cluster

        if link == "journal":
            cluster = Cluster.connect("home")
        elif link == "tls":
            cluster = Cluster([f"agent://127.0.0.1:{port}" for port in AGENT_PORTS[: 1 + apart]])
        else:
            cluster = Cluster(slots=2)
        self.submit, self.map, self.spawn = cluster.submit, cluster.map, cluster.spawn

    def count_failures(self, commands):
        return sum(bool(process.wait()) for process in [self.spawn(arguments) for arguments in commands])


class Executor(Adapter):
    def __init__(self):
        from concurrent.futures import ProcessPoolExecutor

        executor = ProcessPoolExecutor(2)
        self.submit, self.map = executor.submit, executor.map
        self.map_chunks = lambda function, values: executor.map(function, values, chunksize=len(values) // 8)


class Pool(Adapter):
    def __init__(self):
        import multiprocessing

        pool = multiprocessing.Pool(2)
        self.map, self.map_chunks = pool.imap_unordered, pool.map
        self.submit = lambda function, value: pool.apply_async(function, (value,))

    def gather(self, results):
        return [result.get() for result in results]


class Dask(Adapter):
    daemon_generation = 1

    def __init__(self, apart=True):
        import dask
        from distributed import Client

        dask.config.set({"distributed.scheduler.worker-saturation": "inf", "distributed.worker.profile.enabled": False})
        client = Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
        self.gather = client.gather
        self.submit = lambda function, value: client.submit(function, value, pure=False)
        self.map = lambda function, values: client.gather(client.map(function, values, pure=False))

    def map_chunks(self, function, values):
        import dask.bag

        return dask.bag.from_sequence(values, npartitions=8).map(function).compute()


class Ray(Adapter):
    daemon_generation = 2

    def __init__(self, apart=False):
        require_loopback_only()  # Ray looks for a cloud provider.
        import ray

        if apart:
            from ray.cluster_utils import Cluster

            self._nodes = Cluster()
            for cpus in (0, 1, 1):  # The head runs no task, since nothing survives its loss.
                self._nodes.add_node(num_cpus=cpus, include_dashboard=False, object_store_memory=10**8)
            ray.init(self._nodes.address, log_to_driver=False)
        else:
            ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", log_to_driver=False)
        remote = functools.cache(lambda function: ray.remote(enable_task_events=False)(function).remote)
        self.gather = ray.get
        self.submit = lambda function, value: remote(function)(value)

    @functools.cached_property
    def map_chunks(self):
        from ray.util.multiprocessing import Pool

        return Pool(2).map


class Parsl(Adapter):
    daemon_generation = 2

    def __init__(self, apart=False):
        import parsl
        from parsl.providers import LocalProvider

        nodes = 1 + apart
        executor = parsl.HighThroughputExecutor(
            address="127.0.0.1",
            encrypted=False,
            max_workers_per_node=2 // nodes,
            prefetch_capacity=64,
            poll_period=1,
            provider=LocalProvider(init_blocks=nodes, max_blocks=nodes),
        )
        # The first workers start only when the strategy first runs.
        settings = {"strategy": "none", "strategy_period": 0.1, "initialize_logging": False, "usage_tracking": 0}
        parsl.load(parsl.Config(executors=[executor], retries=int(apart), **settings))
        app = functools.cache(parsl.python_app)
        self.submit = lambda function, value: app(function)(value)


class HyperQueue:
    """Commands alone: it starts an interpreter for each function. Its wheel can start no worker in another process."""

    def __init__(self):
        from hyperqueue.cluster import LocalCluster, WorkerConfig

        self._cluster = LocalCluster(os.getcwd(), WorkerConfig(cores=2))
        self._client = self._cluster.client()

    def count_failures(self, commands):
        from hyperqueue.job import Job

        job = Job(max_fails=None)
        for arguments in commands:
            job.program(arguments, stdout=None, stderr=None)
        submitted = self._client.submit(job)
        if self._client.wait_for_jobs([submitted], raise_on_error=False):
            return 0
        return len(self._client.get_failed_tasks(submitted))


ADAPTERS = {
    **{link: functools.partial(Jobmesh, link) for link in ("local", "tls", "journal")},
    **{adapter.__name__.lower(): adapter for adapter in (Executor, Pool, Dask, Ray, Parsl, HyperQueue)},
}
