"""What goes wrong, and what users do meanwhile. Each fault takes a site and one of its hosts, and heals by itself."""

from jobmesh.controller.daemon import EXTEND_SECONDS
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages import requests
from tests.simulation.network import USUAL_DELAY

SLOWEST_BYTES_A_SECOND = 16_000
WINDOW_AGES_SECONDS = 3.5  # after which a link that has been quiet is back at its first window


def _duration(site):
    random = site.world.random
    return random.choice([0.1, 1.0, 3.0, 5.5, 6.5, 8.0, 12.0, 20.0]) * random.uniform(0.9, 1.1)


# The network.


def _some_socket(site, host):
    """Either end of one of the host's connections."""
    if sockets := [socket for socket in host.agent.sockets if not socket.closed]:
        socket = site.world.random.choice(sockets)
        socket = site.world.random.choice([socket, socket.other])
        socket.on_cut = lambda: host.disturb(0)
        return socket
    return None


def cut(site, host):
    if socket := _some_socket(site, host):
        socket.cut()


def cut_at_a_byte(site, host):
    if socket := _some_socket(site, host):
        socket.cut_after = site.world.random.randint(0, 600)


def _block(site, paths, seconds):
    for path in site.world.random.choice([paths[:1], paths[1:], paths]):
        path.blocks += 1
        site.world.later(seconds, path.unblock)


def partition(site, host):
    host.disturb(seconds := _duration(site))
    _block(site, [host.up, host.down], seconds)


def delay(site, host):
    path, seconds = site.world.random.choice([host.up, host.down]), _duration(site)
    path.delay = max(path.delay, site.world.random.choice([0.05, 0.2, 2.5]))
    if path.delay > 0.2:
        host.disturb(seconds + 4 * path.delay)
    host.slow_until = max(host.slow_until, site.world.now + seconds + 4 * path.delay)
    site.world.later(seconds, setattr, path, "delay", USUAL_DELAY)


def throttle(site, host):
    """It excuses late news. If the link was streaming at speed, it also excuses a suspension, but never a move."""
    seconds, rate = 10 + _duration(site), SLOWEST_BYTES_A_SECOND * site.world.random.choice([1, 8])
    host.slow_until = max(host.slow_until, site.world.now + seconds + 1.0)
    host.throttles.append((site.world.now, host.slow_until))
    if any(site.world.now < path.streamed_at + WINDOW_AGES_SECONDS for path in (host.up, host.down)):
        host.backlogs.append((site.world.now, host.slow_until))
    for path in (host.up, host.down):
        path.rate = rate
        site.world.later(seconds, setattr, path, "rate", None)


def cut_client(site, host):
    if site.is_standing:
        for socket in site.client_process.sockets:
            socket.cut_after = site.world.random.randint(0, 400)
            socket.other.cut_after = site.world.random.choice([None, site.world.random.randint(0, 100)])


def partition_client(site, host):
    if site.is_standing:
        _block(site, [site.to_client, site.from_client], _duration(site))


# Processes.


def _stall(process, seconds):
    if process.alive and not process.stalled:
        process.stalled = True
        process.world.later(seconds, process.thaw)
        return True
    return False


def stall_agent(site, host):
    if not host.agent.is_ending and _stall(host.agent, seconds := _duration(site)):
        host.disturb(seconds)


def end_agent(site, host):
    agent, world = host.agent, site.world
    if agent.is_ending:
        return
    agent.is_ending = True
    how = world.random.choice(["killed", "killed", "crashed", "stopped", "its service stopped"])
    if agent.stalled or how in ("killed", "crashed"):
        agent.die(last_word=how == "killed")
    elif how == "stopped":
        agent.call(agent.stop)
    else:
        agent.terminate_tasks()
        agent.callLater(world.random.uniform(0, 0.2), agent.stop)
    seconds = 3.5 * agent.alive + _duration(site)
    host.slow_until = max(host.slow_until, world.now + seconds)
    world.later(seconds, host.boot)


def stall_controller(site, host):
    if _stall(site.process, seconds := _duration(site)):
        site.stalls.append((site.world.now, site.world.now + seconds + 1.2))


def slow_disk(site, host):
    if site.is_standing:
        site.slow_disk_until = max(site.slow_disk_until, site.world.now + _duration(site))
        site.stalls.append((site.world.now, site.slow_disk_until + 1.0))


def fill_disk(site, host):
    """Only once all jobs are stored, since it would refuse them."""
    if site.is_standing and all(job.is_sealed and not job.handle._unstored and job.handle.id for job in site.jobs):
        site.disk_full_until = max(site.disk_full_until, site.world.now + _duration(site))
        site.stalls.append((site.world.now, site.disk_full_until + 2.0))


def crash_controller(site, host):
    if site.is_standing and site.listener():
        site.crash()
        _restart_later(site, host, site.crashes, _duration(site))
    elif not (site.is_standing or site.is_dead) and site.world.random.random() < 0.3:
        site.crash()


def stop_controller(site, host):
    if site.is_standing and site.listener() and not site.process.stalled:
        site.process.call(site.stop)
        _restart_later(site, host, site.stops, EXTEND_SECONDS + 1 + _duration(site))


def _restart_later(site, host, absences, seconds):
    world = site.world
    absences.append((world.now, world.now + seconds + 3.7))
    world.later(seconds, site.restart)
    if world.random.random() < 0.3:  # The next controller has only the journal's word for what the host may run.
        world.later(seconds - 0.05, partition, site, host)


def crash_controller_in_a_commit(site, host):
    if site.is_standing:
        site.on_disk_work = lambda: site.world.later(site.world.random.uniform(0, 0.003), crash_controller, site, host)


def stop_reading(site, host):
    site.reads_again_at = max(site.reads_again_at, site.world.now + _duration(site))
    site.world.at(site.reads_again_at, site.client_process.call, site.read_events)


# Users.


def _as_user(fault):
    """Calls it in the client's process, with a job that has been opened."""

    def strike(site, host):
        if jobs := [job for job in site.jobs if job.handle and not job.refusal]:
            here = [execution.task.job for execution in host.referee.live if execution.host is host]
            job = site.world.random.choice(jobs + 3 * [job for job in here if job in jobs])
            site.client_process.call(fault, site, host, job)

    strike.__name__ = fault.__name__
    return strike


def _some_tasks(job, host):
    """Among them one that runs on the host, if any does."""
    tasks = [task for task in job.tasks.values() if task.is_submitted]
    running = [execution.task for execution in host.referee.live if execution.host is host]
    chosen = job.random.sample(tasks, min(3, len(tasks))) + [task for task in running if task.job is job][:1]
    return list(dict.fromkeys(chosen))


@_as_user
def cancel(site, host, job):
    whole, grace = job.random.random() < 0.2, job.random.choice([0.0, 2.0, 2.0, 6.0])
    tasks = list(job.tasks.values()) if whole else _some_tasks(job, host)
    job.cancel_asked |= whole
    for task in tasks:
        task.graces_asked.add(grace)

    def confirmed(_):
        for task in tasks:
            if task.cancelled_at is None or grace < task.cancel_grace:
                task.cancelled_at, task.cancel_grace = site.world.now, grace

    numbers = None if whole else [task.number for task in tasks]
    site.ask(requests.CancelTasks(job.handle.token, tasks=numbers, grace=grace), confirmed)


def cancel_while_cut_off(site, host):
    host.disturb(seconds := site.world.random.uniform(0.5, 4.0))
    cut(site, host)
    site.world.later(0.01, _block, site, [host.up, host.down], seconds)
    site.world.later(site.world.random.uniform(0, seconds), cancel, site, host)
    if site.is_standing and site.world.random.random() < 0.3:
        site.world.later(seconds, crash_controller, site, host)


@_as_user
def withdraw(site, host, job):
    tasks = _some_tasks(job, host)
    for task in tasks:
        task.graces_asked.add(None)

    def confirmed(numbers):
        for task in map(job.tasks.get, numbers):
            assert not task.executions or job.retry_asked, f"{task} was withdrawn after it had run"
            task.withdrawn = True

    site.ask(requests.WithdrawTasks(job.handle.token, tasks=[task.number for task in tasks]), confirmed)


@_as_user
def retry(site, host, job):
    def follow(_):
        job.handle.followed = True
        site.client.send(c.Follow(job.handle.token, job.handle._position))

    if site.is_standing and not job.is_awaited:
        job.retry_asked = True
        site.ask(requests.RetryJob(job.handle.token), follow)


@_as_user
def hold(site, host, job):
    site.ask(requests.HoldJob(job.handle.token))
    site.ask_after(_duration(site), requests.HoldJob(job.handle.token, held=False))


@_as_user
def change_limits(site, host, job):
    job.limits_changed = True
    site.ask(
        requests.SetLimits(
            job.handle.token, at_once=job.random.choice([0, 0, 2]), per_node=job.random.choice([0, 1, 2])
        )
    )


@_as_user
def drain(site, host, job):
    site.ask(requests.DrainNodes([host.name]), may_fail=True)
    site.ask_after(_duration(site), requests.DrainNodes([host.name], draining=False), may_fail=True)


@_as_user
def remove_node(site, host, job):
    def added(_):
        site.removed_until[host] = site.world.now + 4.0

    if host.joins is not site and host not in site.removed_until:
        site.removed_until[host] = float("inf")
        site.ask(requests.RemoveNodes([site.spelling(host)]), may_fail=True)
        site.ask_after(_duration(site), requests.AddNodes([site.spelling(host)]), added)


FAULTS = [cut, cut_at_a_byte, partition, delay, throttle, cut_client, partition_client]
FAULTS += [stall_agent, end_agent, stall_controller, slow_disk, crash_controller, crash_controller_in_a_commit]
FAULTS += [stop_controller, fill_disk, stop_reading]
FAULTS += [cancel, *[cancel_while_cut_off] * 2, withdraw, retry, hold, change_limits, drain, remove_node]
