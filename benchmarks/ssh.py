"""Files, start-up and recovery over ssh, beside GNU parallel and rsync, on a real sshd on loopback.

GNU parallel is timed on fewer tasks, since all of them would take it many minutes. Rates are compared.
"""

import contextlib
import os
import shutil
import signal
import statistics
import time
from pathlib import Path

from benchmarks.support.common import (
    RUNS,
    print_table,
    shell,
    side_by_side,
    sized,
    speedup,
    spread,
    wait_until,
    workplace,
)
from jobmesh import Cluster
from tests.support.sshd import Sshd, make_keys

GNU = "parallel --will-cite"
LARGE_MIB = sized(512, 4)


def compare_rates(title, contenders):
    """Each contender is a count of tasks and a command. The first is ours."""
    seconds = side_by_side({name: command for name, (_, command) in contenders.items()})
    rates = {name: [count / taken for taken in seconds[name]] for name, (count, _) in contenders.items()}
    ours = statistics.median(rates["jobmesh"])
    rows = [
        (name, count, spread(rates[name], "/s", 1), f"{ours / statistics.median(rates[name]):.0f}x")
        for name, (count, _) in contenders.items()
    ]
    print_table(title, ["", "tasks", "rate", "jobmesh's lead"], rows)


def small_files(shared):
    for number in range(1000):
        Path(f"small{number}").write_bytes(os.urandom(2000))

    def checked(runner, count):
        listing = f"seq -f small%g 0 {count - 1}"
        moved = f"{listing} | {runner} -k -S 2/host1 --transfer --cleanup cksum"
        return count, f"set -o pipefail; {moved} | cmp - <({listing} | xargs cksum)"

    compare_rates(
        "Files of 2 kB, with --transfer --cleanup",
        {
            "jobmesh": checked("jobmesh run", sized(1000, 20)),
            "GNU parallel": checked(GNU, sized(20, 2)),
            "GNU parallel, shared connection": checked(f"{GNU} --ssh '{shared}'", sized(60, 2)),
        },
    )


def large_files():
    shell(f"head -c {LARGE_MIB}M /dev/urandom > large")
    trip = "-S 2/host1 --trc {}.out 'mv {} {}.out' ::: large"
    trip += " && test $(stat -c %s large.out) = $(stat -c %s large) && rm large.out"
    seconds = side_by_side({"jobmesh": f"jobmesh run {trip}", "GNU parallel": f"{GNU} {trip}"})
    rows = [(name, spread(taken), f"{speedup(seconds, 'jobmesh', name):.1f}x") for name, taken in seconds.items()]
    print_table(f"One file of {LARGE_MIB} MiB, there and back", ["", "time", "jobmesh's lead"], rows)


def start_up(site):
    def first_time():
        shutil.rmtree(site.cache)
        shell("jobmesh run -S host1 true ::: 1")

    seconds = side_by_side(
        {
            "jobmesh, agent not yet on the host": first_time,
            "jobmesh": "jobmesh run -S host1 true ::: 1",
            "GNU parallel": f"{GNU} -S host1 true ::: 1",
            "ssh alone": "ssh host1 true",
        }
    )
    print_table("One command, start to end", ["", "time"], [(name, spread(taken)) for name, taken in seconds.items()])


def recovery(site):
    site.host("host2")
    seconds = []
    for number in range(RUNS):
        recorder = Path(f"recorder{number}").absolute()
        recorder.touch()
        with Cluster("1/host1,1/host2") as cluster:
            cluster.nodes()
            process = cluster.spawn(f"echo $JOBMESH_NODE >> {recorder}; sleep 60")
            (name,) = wait_until(lambda recorder=recorder: recorder.read_text().split())
            (agent,) = site.hosts[name].agents()
            began = time.perf_counter()
            os.kill(agent, signal.SIGKILL)
            wait_until(lambda recorder=recorder: len(recorder.read_text().split()) > 1)
            seconds.append(time.perf_counter() - began)
            process.kill()
    print_table("An agent is killed", ["", "time"], [("until its task runs on another host", spread(seconds))])


@contextlib.contextmanager
def one_host():
    """A workplace where `host1` has the agent cached. Gives the site, and an ssh command that shares a connection."""
    with workplace() as folder:
        (folder / "site").mkdir()
        site = Sshd(folder / "site", make_keys(folder / "site"), folder / "cache")
        os.environ["PATH"] = f"{site.bin}:{os.environ['PATH']}"
        shared = f"ssh -S {folder}/master"
        try:
            site.host("host1")
            shell(f"{shared} -M -N -f host1 >/dev/null; jobmesh run -S host1 true ::: 1")
            yield site, shared
        finally:
            shell(f"{shared} -q -O exit host1 || true")
            site.stop()


def main():
    with one_host() as (site, shared):
        small_files(shared)
        large_files()
        start_up(site)
        recovery(site)
