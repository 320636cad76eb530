"""The user's program, for the cells that need one. It reads the file `order`, and prints what its tasks gave."""

import contextlib
import io
import os
import pickle
import sys
import time
from types import SimpleNamespace

PB_CALLS_IN_FLIGHT = 200


def echo(number):
    return b"%d\n" % number


def echo_last(*words):
    return echo(words[-1])


def echo_if_inherited(size, number):
    assert sum(len(value) for name, value in os.environ.items() if name.startswith("LARGE")) == size
    return echo(number)


def echo_or_dawdle(every, seconds, number):
    if number % every == every - 1:
        time.sleep(seconds)
    return echo(number)


def repeat(line, times, number):
    return line * times


def cluster_for(order):
    from jobmesh import Cluster

    env = getattr(order, "env", None)
    return Cluster(order.node, env=env) if order.node else Cluster.connect("home", env=env)


def executors(cluster, order):
    """One for each task."""
    if not order.needs:
        return [cluster] * order.count
    return [cluster.options(cpus=cpus, memory=f"{mib}M", priority=priority) for cpus, mib, priority in order.needs]


def show(processes):
    for result in (process.result() for process in processes):
        assert result.returncode == 0, result
        sys.stdout.buffer.write(result.stdout)


def spawn(order):
    with cluster_for(order) as cluster:
        show([each.spawn([*order.argv, str(n)]) for n, each in enumerate(executors(cluster, order))])


def spawn_with_files(order):
    with cluster_for(order) as cluster:
        pairs = [(f"in/{n}", f"out/{n}") for n in range(order.count)]
        show([cluster.spawn(["cp", a, b], cwd=order.cwd, inputs=[a], outputs=[b]) for a, b in pairs])


def spawn_with_folder(order):
    with cluster_for(order) as cluster:
        show([cluster.spawn(["cp", "-r", "in", "out"], cwd=order.cwd, inputs=["in"], outputs=["out"])])


def submit_calls(order):
    function = globals()[order.function]
    with cluster_for(order) as cluster:
        futures = [each.submit(function, *order.arguments, n) for n, each in enumerate(executors(cluster, order))]
        sys.stdout.buffer.writelines(future.result() for future in futures)


def map_calls(order):
    function = globals()[order.function]
    with cluster_for(order) as cluster:
        rows = ((*order.arguments, n) for n in range(order.count))
        sys.stdout.buffer.writelines(cluster.map(lambda row: function(*row), rows))


def broker(order):
    from twisted.internet import defer, task
    from twisted.spread import pb

    sys.path.append(os.path.join(os.path.dirname(__file__), "../../examples"))
    import pb_client

    class Printer(pb.Referenceable):
        def __init__(self):
            self.ended = defer.Deferred()

        def remote_output(self, stdout, stderr):
            sys.stdout.buffer.write(stdout)

        def remote_ended(self, code):
            self.ended.callback(code)

    async def in_turn(root, numbers):
        for n in numbers:
            needs = {"cpus": order.needs[n][0], "memory": order.needs[n][1] * 2**20} if order.needs else {}
            printer = Printer()
            await root.callRemote("spawn", [*order.argv, str(n)], env=order.env or {}, observer=printer, **needs)
            assert await printer.ended == 0

    async def connected(reactor):
        options = pb_client.tls_options(f"{os.environ['JOBMESH_HOME']}/client.pem")
        root = await pb_client.connect(reactor, "127.0.0.1", int(order.node.rpartition(":")[2]), options)
        numbers = iter(range(order.count))
        await defer.gatherResults([defer.ensureDeferred(in_turn(root, numbers)) for _ in range(PB_CALLS_IN_FLIGHT)])

    task.react(connected)


def sbatch(*arguments):
    """`jobmesh submit` in this process: an interpreter's start for each job would hide all else. Returns the id."""
    from jobmesh.batch import submit

    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert submit.main(["--parsable", *arguments]) == 0
    return output.getvalue().strip()


def submit_each(order):
    ids = [sbatch("--hold", *arguments) for arguments in order.jobs]
    release_and_wait(ids, ids)


def submit_graph(order):
    ids = []
    for earlier, command in order.jobs:
        when = f"--dependency=afterok:{':'.join(ids[index] for index in earlier)}" if earlier else "--hold"
        ids.append(sbatch(when, "-o", os.devnull, "--wrap", command))
    release_and_wait(ids[:1], ids[-1:])


def release_and_wait(held, last):
    """Jobs are held until all are in, so that the whole input is in the queue at once."""
    os.execvp("sh", ["sh", "-c", f"jobmesh release {' '.join(held)} && jobmesh wait {' '.join(last)}"])


if __name__ == "__main__":
    del sys.path[0]  # The modules beside this one would hide those of the same name in the standard library.
    with open("order", "rb") as file:
        globals()[sys.argv[1]](SimpleNamespace(**pickle.load(file)))
