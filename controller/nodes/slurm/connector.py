"""Nodes that Slurm lends: one-node jobs, asked for while there is work, whose agents dial in.

Slurm is asked about its queue only while one of these jobs has no link, and ever more rarely.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from jobmesh.controller.core.fit import misfit
from jobmesh.controller.core.model import NEVER, Family, Node
from jobmesh.controller.nodes.connectors import Connector, NodeContext
from jobmesh.controller.nodes.slurm.commands import Slurm, SqueueJob, listen, require_commands
from jobmesh.controller.nodes.slurm.spelling import parse_allocation
from jobmesh.controller.settings import MAX_SLOTS, NodeSpec
from jobmesh.protocols.messages.agent_messages import Facts
from jobmesh.protocols.net import tls
from jobmesh.protocols.net.addresses import home
from jobmesh.protocols.net.credentials import Credentials
from jobmesh.protocols.net.link import SILENT_BEATS, Link
from jobmesh.protocols.net.reactors import Alarm
from jobmesh.protocols.net.sockets import Acceptor
from jobmesh.protocols.system.startup import python_tag

TICK_SECONDS = 0.25
LEAST_POLL_SECONDS, MOST_POLL_SECONDS = 1.0, 30.0
LEAST_RETRY_SECONDS, MOST_RETRY_SECONDS = 5.0, 300.0
QUIET_SECONDS = 5.0  # that a job may be pending before the user is told why
OVERHEAD_SECONDS = 10.0  # of each allocation, for starting and stopping
_ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"}
_ENDED |= {"PREEMPTED", "TIMEOUT"}
_ENDING = "COMPLETING"  # which does not yet say how
_T = TypeVar("_T")


@dataclass
class Allocation:
    inherited: bool  # found in Slurm's queue, and perhaps near its end
    submitted: float
    needed: float  # when there was last work for it
    node: Node | None = None
    given_back: bool = False

    @property
    def linked(self) -> bool:
        return self.node is not None and self.node.peer is not None


class SlurmConnector(Connector):
    def __init__(self, context: NodeContext, spec: NodeSpec) -> None:
        super().__init__(context, spec, shortfall=self._shortfall)
        self._wanted = parse_allocation(spec.spelling)
        require_commands()
        self._standing = context.home is not None
        self._slurm = Slurm(self._wanted, context.home or home(), self.key[:16], self._standing)
        self._listener, self._address = listen(self._wanted.listen)
        self._acceptor: Acceptor | None = None
        self._allocations: dict[str, Allocation] = {}  # by Slurm's job id
        self._ids_seen: set[str] = set()
        self._told = ""  # the last failure that clients were told of
        self._thread = context.new_thread("slurm")
        self._busy = False
        self._in_doubt = self._standing  # Slurm may have jobs of ours that we do not know of
        self._polled = self._changed = self._retry_at = -NEVER
        self._retry_seconds = 0.0
        self._timer = Alarm(context.reactor, self._tick)
        # What an allocation is like: as it was asked for, with the benefit of any doubt, until one has been seen.
        self._sample = self._imagine_node()
        self._longest = 0.0  # the most time that an allocation has had left when it joined

    def _imagine_node(self) -> Node:
        wanted = self._wanted
        gpus = [("gpus", MAX_SLOTS if wanted.gpus is None else wanted.gpus)]
        slots = self.source.slots(wanted.cpus) if wanted.cpus else self.spec.slots or MAX_SLOTS
        return Node(self.spec.spelling, Facts("", "", slots, 2**62, gpus, python_tag()), self.source)

    def start(self) -> None:
        self._tick()

    def stop(self) -> None:
        """The controller dismisses the agents, which ends their jobs."""
        if self.is_stopped:
            return
        super().stop()
        self._timer.cancel()
        (self._acceptor or self._listener).close()
        if self._standing and self._allocations:
            for thread in (self.context.thread, self._thread):  # The second is for one that is being submitted.
                thread.do(self._slurm.withdraw_pending)
        self._thread.close()

    def wait_until_gone(self) -> None:
        if self._thread.join(5):
            self._slurm.close()

    # What is wanted.

    def _shortfall(self, family: Family) -> str:
        """Why no allocation could run these tasks."""
        profile, job = family.profile, family.job
        if self._wanted.python and not self._sample.facts.boot:
            profile = profile._replace(python="")
        if job.set_up_failure and any(_job_id(name) in self._ids_seen for name in job.benched):
            return job.set_up_failure
        lifetime = min((self._wanted.seconds or NEVER) - OVERHEAD_SECONDS, self._longest or NEVER)
        if profile.timeout is not None and profile.timeout > lifetime:
            return f"an allocation has {lifetime:.0f} s for tasks, and the time limit is {profile.timeout:g} s"
        return misfit([self._sample], profile)

    def _demand(self) -> float:
        """How many allocations the ready tasks would fill."""
        sample, demand = self._sample, 0.0
        slots = sample.slots if sample.facts.boot or self._wanted.cpus else self.source.slots(1)
        for family, count, needs_whole_node in self.context.core.startable_tasks():
            if self._shortfall(family):
                continue
            profile, limit_per_node = family.profile, family.job.spec.limit_per_node
            shares = [profile.cpus / slots, profile.memory / sample.facts.memory, float(needs_whole_node)]
            shares += [amount / sample.resources[name] for name, amount in profile.resources if amount]
            shares += [1 / limit_per_node] if limit_per_node else []
            demand += count * min(1.0, max(shares))
            if demand >= self._wanted.nodes:
                break
        return demand

    def _tick(self) -> None:
        now, demand = self.context.reactor.seconds(), self._demand()
        self._timer.at(now + TICK_SECONDS)
        if self._acceptor is None:
            if (demand or self._standing) and now >= self._retry_at:
                self._ask(lambda: self._slurm.set_up(self._address), self._serve)
            return
        self._match_nodes(now)
        self._note_expired(now)  # An agent says that it leaves before its link ends.
        coming = 0
        for id, allocation in self._allocations.items():
            node = allocation.node
            if allocation.given_back:
                continue
            is_needed = coming < demand if node is None else _has_work(node)
            if is_needed:
                allocation.needed = now
            # One that has only just joined has yet to take its share of the demand.
            if node is None or node.engaging or self.context.core.awaits_placement(node):
                coming += 1
            too_short = node is not None and not node.tasks and demand and self._is_too_short(node, now)
            if too_short or now - allocation.needed > max(self._wanted.idle, 1.0):
                self._give_back(id, allocation)
        unlinked = self._in_doubt or not all(allocation.linked for allocation in self._allocations.values())
        interval = min(MOST_POLL_SECONDS, max(LEAST_POLL_SECONDS, (now - self._changed) / 4))
        if self._polled < self._changed:
            interval = LEAST_POLL_SECONDS
        if unlinked and now - self._polled >= interval:
            if not (self._in_doubt and now < self._retry_at):
                self._survey()
        elif coming < demand and not self._in_doubt and now >= self._retry_at:
            count = min(math.ceil(demand - coming), self._wanted.nodes - len(self._allocations), 10)
            if count > 0:
                self._ask(lambda: self._submit(count), lambda _: None)

    def _is_too_short(self, node: Node, now: float) -> bool:
        """Whether tasks wait that a new allocation could run, and this one has too little time left for."""
        return any(
            now + family.profile.timeout > node.ends_at and not self._shortfall(family)
            for family in self.context.core.foremost_families()
            if family.profile.timeout is not None
        )

    def _match_nodes(self, now: float) -> None:
        for node in self.context.core.nodes:
            allocation = self._allocations.get(_job_id(node.name)) if node.source is self.source else None
            if allocation is None or allocation.node is node:
                continue
            allocation.node, allocation.needed = node, now
            self._sample = Node(self.spec.spelling, node.facts._replace(slots=node.slots, groups=()), self.source)
            self._retry_seconds = 0.0
            self.context.core.source_changed(self.source, "")
            if not allocation.inherited:
                self._longest = max(self._longest, node.ends_at - now - 1)

    def _give_back(self, id: str, allocation: Allocation) -> None:
        node = allocation.node
        allocation.given_back, self._changed = True, self.context.reactor.seconds()
        if node is not None and node.up:
            self.context.core.dismiss(node, "its allocation was given back")
        else:
            self._ask(lambda: self._slurm.cancel(id), lambda _: None, alone=False)

    # Talking to Slurm.

    def _ask(self, work: Callable[[], _T], then: Callable[[_T], object], alone: bool = True) -> None:
        """Runs `work` on the thread. With `alone`, only if Slurm has answered all that was asked before."""

        def answered(callback: Callable[[], object]) -> None:
            if alone:
                self._busy = False
            if not self.is_stopped:
                callback()

        if not (alone and self._busy):
            self._busy |= alone
            self._thread.run(
                work,
                lambda value: answered(partial(then, value)),
                lambda error: answered(partial(self._failed, str(error))),
            )

    def _serve(self, credentials: Credentials) -> None:
        def new_link() -> Link:
            link = self.context.new_link(self.source, False)
            link.silence_limit = SILENT_BEATS + 2  # The agent gives up first, and dials again.
            link.on_end.append(self._unlinked)
            return link

        reactor, protocols = self.context.reactor, {tls.AMP_ALPN: new_link}
        self._acceptor = tls.serve(reactor, self._listener, credentials, ["agent"], protocols, self.context.on_fault)
        self._timer.soon()

    def _unlinked(self, link: Link) -> None:
        self._changed = now = self.context.reactor.seconds()
        self._match_nodes(now)
        self._note_expired(now)

    def _note_expired(self, now: float) -> None:
        for id, allocation in self._allocations.items():
            node = allocation.node
            if node is not None and node.peer is None and now >= node.ends_at and not allocation.given_back:
                allocation.given_back = True
                self.context.core.announce(f"Slurm's job {id}, which was {node.name}, has used up its time")

    def _submit(self, count: int) -> None:
        for _ in range(count):
            if not self.is_stopped:
                self.context.reactor.callFromThread(self._adopt, self._slurm.submit())

    def _adopt(self, id: str, inherited: bool = False) -> None:
        self._changed = self._polled = now = self.context.reactor.seconds()
        self._allocations.setdefault(id, Allocation(inherited, submitted=now, needed=now))
        self._ids_seen.add(id)

    def _survey(self) -> None:
        """Asks Slurm for our jobs, and takes the logs of those that have ended."""
        # Only of a job that never joined does it matter how it has ended.
        ends = {id: _ENDED | {_ENDING} if a.node or a.given_back else _ENDED for id, a in self._allocations.items()}

        def survey() -> tuple[dict[str, SqueueJob], dict[str, str | None]]:
            jobs = self._slurm.jobs()
            return jobs, {id: self._slurm.take_log(id) for id in ends if id not in jobs or jobs[id].state in ends[id]}

        self._ask(survey, lambda found: self._surveyed(*found))

    def _surveyed(self, jobs: dict[str, SqueueJob], logs: dict[str, str | None]) -> None:
        self._polled = now = self.context.reactor.seconds()
        self._in_doubt = False
        for id, listed in jobs.items():
            if listed.state not in (*_ENDED, _ENDING) and id not in self._allocations:
                self._adopt(id, inherited=True)
        self._match_nodes(now)
        for id, log in logs.items():
            allocation = self._allocations.pop(id)
            state = jobs[id].state if id in jobs else "gone"
            if allocation.node is None and not allocation.given_back and state not in ("CANCELLED", "PREEMPTED"):
                why = "it left no log: the compute nodes must see JOBMESH_HOME" if log is None else log
                if "CANCELLED AT" not in why:
                    self._failed(f"Slurm's job {id} ended ({state}) before its agent had joined: {why}")
        for node in self.context.core.nodes:
            if node.source is self.source and _job_id(node.name) not in self._allocations:
                self.context.core.retire(node)
        held = {
            id: jobs[id] for id, allocation in self._allocations.items() if id in jobs and not allocation.given_back
        }
        hopeless = [id for id, job in held.items() if job.is_hopeless]
        for id in hopeless:
            self._give_back(id, self._allocations[id])
        if hopeless:
            self._failed(f"Slurm would never start such a job ({jobs[hopeless[0]].reason}): ask for less, or elsewhere")
        status = self._status(held, now)
        if status != self.source.status:
            self.context.core.source_changed(self.source, status)

    def _status(self, jobs: dict[str, SqueueJob], now: float) -> str:
        """Of the first job that has been pending for long."""
        for id, job in jobs.items():
            allocation = self._allocations[id]
            if allocation.node is None and not allocation.given_back and now - allocation.submitted > QUIET_SECONDS:
                reason = "" if job.reason == "None" else f" ({job.reason})"
                return f"Slurm's job {id} is {job.state.lower()}{reason}"
        return ""

    def _failed(self, reason: str) -> None:
        now = self.context.reactor.seconds()
        if now >= self._retry_at:
            self._retry_seconds = min(MOST_RETRY_SECONDS, self._retry_seconds * 2 or LEAST_RETRY_SECONDS)
            self._retry_at = now + self._retry_seconds
        self._in_doubt = True  # An sbatch that has timed out may have made a job all the same.
        if any(not allocation.given_back for allocation in self._allocations.values()):
            # As at a limit on the user's jobs: those that Slurm has taken will do the work.
            if reason != self._told:
                self.context.core.announce(f"{self.spec.spelling}: {reason}")
            self._told = reason
        else:
            self._unreachable(reason)


def _job_id(node_name: str) -> str:
    return node_name.rpartition("-")[2]


def _has_work(node: Node) -> bool:
    """Tasks that could move are no reason to keep a node that has been silent past its patience."""
    return any(not (node.expired and task.suspendable) for task in node.tasks.values())
