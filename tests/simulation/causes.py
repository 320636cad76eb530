"""Whether the faults that were injected excuse what happened. Nothing here asks a core."""

from jobmesh.protocols.heartbeats import LEASE_MARGIN_SECONDS, patience_for

# A link is in doubt from the last beat that got through, which may be a pulse before the fault began.
BEAT_SECONDS = 1.5
ROUNDING_SECONDS = 1e-6


def _silences(outages, harmless, since, now):
    """When each began and ended. What is `harmless` excuses nothing alone, but lengthens an outage that it touches."""
    joined = []
    for start, end, counts in sorted([(*one, True) for one in outages] + [(*one, False) for one in harmless]):
        if joined and start <= joined[-1][1] + 1.0:
            joined[-1] = joined[-1][0], max(end, joined[-1][1]), counts or joined[-1][2]
        else:
            joined.append((start, end, counts))
    return [(start, min(end, now)) for start, end, counts in joined if counts and end >= since]


def _host_silences(host, site, since):
    return _silences(host.outages, site.stalls + host.backlogs, since, host.world.now)


def _patience(execution, at):
    """The controller learns a task's age late, and stores a longer patience before it grants it."""
    return execution.task.job.site.node_timeout or patience_for(0.8 * (at - execution.began))


def silence(execution):
    silences = _host_silences(execution.host, execution.task.job.site, execution.began)
    return max((end - start for start, end in silences), default=0.0)


def was_silent(host, site, since):
    """Past the least patience."""
    least = (site.node_timeout or patience_for(0)) - BEAT_SECONDS
    return any(end - start >= least for start, end in _host_silences(host, site, since))


def has_lost_its_session(execution):
    site = execution.task.job.site
    return execution.agent.is_gone or site.is_dead or site.removed_until.get(execution.host, -1) >= execution.began


def may_give_up(execution):
    """Guarantee 3."""
    silences = _host_silences(execution.host, execution.task.job.site, execution.began)
    return has_lost_its_session(execution) or any(
        end - start >= _patience(execution, start) - BEAT_SECONDS for start, end in silences
    )


def may_suspend(execution):
    """Tasks run on after a controller has stopped in order, and on its own machine also after a crash."""
    site, host, now = execution.task.job.site, execution.host, execution.world.now
    outages, harmless = host.outages + host.backlogs + site.stalls, list(site.stops)
    (harmless if host is site.local_host else outages).extend(site.crashes)
    return has_lost_its_session(execution) or any(
        end - _in_doubt_from(execution, start) >= _patience(execution, start) - LEASE_MARGIN_SECONDS
        for start, end in _silences(outages, harmless, now, now)
    )


def _in_doubt_from(execution, fault_began):
    """On a throttled link more than one beat may be on its way when a fault begins, and none of them is answered."""
    answered = execution.agent.answered_beats[execution.lane.family.session] - ROUNDING_SECONDS
    was_throttled = any(start <= fault_began and answered <= end for start, end in execution.host.throttles)
    return min(fault_began - BEAT_SECONDS, answered if was_throttled else fault_began)


def is_written_off(execution):
    """What cannot be suspended runs on while its node is silent, though a user has cancelled it or removed the node."""
    task = execution.task
    if execution.was_lifted and execution.host in task.job.site.removed_until:
        return True
    runs_on = execution.was_lifted or not task.profile.movable
    return runs_on and task.graces_asked and task.decided is not None and may_give_up(execution)


def calm_seconds(execution):
    """For how long nothing has stood between its node and its controller."""
    site = execution.task.job.site
    return 0.0 if site.is_dead else max(0.0, execution.world.now - max(execution.host.calm_since, site.calm_since))


def disturbed_seconds(execution):
    silences = _silences(execution.host.outages, [], execution.began, execution.world.now)
    return sum(end - max(start, execution.began) for start, end in silences)


def _succeeded(job, number):
    """None while it has not ended."""
    if number is None:
        return job.decided and not (job.decided.failed or job.decided.cancelled)
    task = job.tasks.get(number)
    if task is not None and task.decided is not None:
        return task.decided.succeeded
    return True if task is None else None


def condition_holds(task):
    if task.job.awaits is None:
        return True
    other, kind, number = task.job.awaits
    succeeded = _succeeded(other, task.number if kind == "each" else number)
    if succeeded is None and (other.cancel_asked or other.awaits) and number is not None:
        return True  # Its task may have been dropped unseen.
    if kind == "started":
        tasks = other.tasks.values() if number is None else [other.tasks[number]]
        return succeeded is not None or any(task.was_assigned for task in tasks)
    return succeeded is not None and (kind == "ended" or succeeded == (kind != "failed"))


def condition_has_failed(task):
    if task.job.awaits is None:
        return False
    other, kind, number = task.job.awaits
    number = task.number if kind == "each" else number
    if kind in ("started", "ended"):
        return False
    if other.cancel_asked or other.awaits:
        return True
    if kind == "failed":
        return _succeeded(other, number) is True
    return any(_succeeded(other, n) is False for n in (other.tasks if number is None else [number]))
