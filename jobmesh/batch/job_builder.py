"""Turns the options that `submit` and `exec` share into a job of the mesh."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from jobmesh.batch import dependencies, file_patterns, option_values, ulimits
from jobmesh.batch.arrays import parse_array, spelled
from jobmesh.batch.job_environment import filled_on_node, job_variables, own_id, passed_on
from jobmesh.batch.option_values import read
from jobmesh.batch.options import SlurmOptions, SlurmSyntax
from jobmesh.batch.records import SETTLING_SECONDS
from jobmesh.batch.resources import ONE_NODE, parse_resources
from jobmesh.batch.step_environment import INSIDE_JOB, WITH_WARNING, user_name
from jobmesh.batch.steps.packing import step_program
from jobmesh.batch.stored_details import DEFAULT_PARTITION, SlurmDetails
from jobmesh.controller.client import embed
from jobmesh.controller.client.client import Client, JobHandle
from jobmesh.frontend import caller
from jobmesh.frontend.node_groups import has_groups
from jobmesh.frontend.notices import say
from jobmesh.protocols.errors import JobmeshError, error_context
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.tasks import Command, JobSpec, Profile
from jobmesh.protocols.messages.views import NodeView
from jobmesh.protocols.stop_grace import TIME_LIMIT_GRACE_SECONDS

QUEUED_NOTICE_SECONDS = 1.0  # after which the user is told that the job waits
STEP_BLOB, SCRIPT_BLOB = 1, 2
_LIMITING = {"nodelist", "exclude", "exclusive", "mem", "partition"}


class JobCommand(NamedTuple):
    line: Sequence[str]
    title: str  # shown in place of the line
    variables: dict[str, str]
    has_steps: bool = True  # False for a command that is its job's only process, and stands for its step 0
    script: bytes | None = None  # which makes it a batch job. Without one, its events are followed
    live_stdin: bool = False


class JobBuilder:
    """Making one checks all that needs no controller. `submit` checks the rest."""

    def __init__(self, options: SlurmOptions, syntax: SlurmSyntax, default_name: str) -> None:
        self.options = options
        self.name = options.get("job-name") or default_name
        self.resources = parse_resources(options)
        self.array = read(options, "array", parse_array, None)
        self.minutes = read(options, "time", option_values.minutes, 0)
        self.warning = read(options, "signal", option_values.warning, None)
        self.conditions, self.any_condition = dependencies.parse_conditions(options)
        nice = read(options, "nice", lambda text: option_values.integer(text or "100"), 0)
        self.priority = read(options, "priority", option_values.integer, -nice)
        self.propagated = read(options, "propagate", ulimits.parse_propagate, ulimits.NAMES)
        self.directory = caller.node_directory(options.get("chdir") or ".")
        self.wanted = read(options, "nodelist", option_values.hosts, list[str]())
        self.excluded = read(options, "exclude", option_values.hosts, list[str]())
        if len(set(self.wanted)) > 1:
            raise JobmeshError(f"--nodelist asks for {len(set(self.wanted))} nodes at once, and {ONE_NODE}")
        self.partition = DEFAULT_PARTITION
        self.without_effect = [name for name in options if name in syntax.site]
        if options.get("kill-on-invalid-dep", "").lower() == "yes":
            self.without_effect.remove("kill-on-invalid-dep")
        if self.warning and not self.minutes:
            self.warning = None
            self.without_effect.append("signal")
        self.counters = self._licenses()
        self._passed_on = passed_on(options)
        self._script_redirects = self._redirects("batch")  # This also checks --open-mode.
        for name in ("output", "error"):  # Such a folder would be made, under that very name.
            folder = os.path.dirname(options.get(name, ""))
            if re.search(r"^~|\$[{A-Za-z]", folder) and not os.path.isdir(folder):
                advice = "neither ~ nor $NAME is expanded here: write the path out"
                raise JobmeshError(f"--{name}={options[name]}: {advice}")

    def connect(self) -> Client:
        return embed.connect(self.options.get("controller", ""), start=True, own_process=True)

    def submit(self, client: Client, command: JobCommand) -> JobHandle | None:
        """With --test-only it says what it would submit, and returns None."""
        profile = self._fit(client)
        if "test-only" not in self.options:
            return self._send(client, profile, command)
        count, resources = sum(map(len, self.array.ranges)) if self.array else 1, self.resources
        wants = {"CPUs": resources.cpus, "GPUs": resources.gpus, "MiB": resources.megabytes, **resources.others}
        each = ", ".join(f"{unit} {amount}" for unit, amount in wants.items() if amount)
        say(f"the job would be accepted, and was not submitted (tasks {count}; each with {each})")
        return None

    def _fit(self, client: Client) -> Profile:
        """Settles where the job may run, or refuses it. Says which options had no effect."""
        options, resources = self.options, self.resources
        is_large = resources.cpus > 1 or resources.gpus or resources.megabytes or resources.others
        seconds = SETTLING_SECONDS if is_large or _LIMITING & options.keys() else 0.0
        nodes = client.ask(requests.ListNodes(settled=seconds))
        self.conditions = dependencies.check_conditions(client, self.conditions, self.array, self.tell)
        starts_here_now = all(node["address"] == ":" for node in nodes) and not (self.conditions or "hold" in options)
        if nodes and client.connection.is_local and starts_here_now:
            directory = os.path.expanduser(self.directory)
            if not os.path.isdir(directory):
                raise JobmeshError(f"the job cannot start in {os.fsdecode(directory)}: there is no such directory")
        selected, excluded = self._select_nodes(nodes)
        resources = self.resources
        counted = {**resources.others, **({"gpus": resources.gpus} if resources.gpus else {})}
        profile = Profile(
            cpus=resources.cpus,
            memory=resources.megabytes << 20,
            resources=tuple(counted.items()),
            counters=self.counters,
            nodes=selected,
            excluded=excluded,
            priority=self.priority,
            timeout=60.0 * self.minutes or None,
            timeout_grace=TIME_LIMIT_GRACE_SECONDS,
            requeue="no-requeue" not in options,
            cwd=self.directory,
            inherit_env=False,
            umask=caller.umask(),
            limits=ulimits.own_limits(self.propagated),
            niceness=os.getpriority(os.PRIO_PROCESS, 0),
            sweep=True,
            programs=((b"srun", STEP_BLOB),),
        )
        if refusal := client.ask(requests.ExplainMisfit(profile)):
            raise JobmeshError(f"the job could never start: {refusal}")
        if self.without_effect:
            self.tell("these options have no effect here: --" + ", --".join(self.without_effect))
        return profile

    def tell(self, text: str) -> None:
        if "quiet" not in self.options:
            say(text)

    def tell_if_queued(self, client: Client, job: int) -> None:
        with suppress(JobmeshError):  # Whoever waits for the job hears of that too.
            if (view := client.ask(requests.ShowJob(job, limit=0)))["waiting"] and not view["running"]:
                self.tell(f"job {job} is queued: {view['why']}")

    def _send(self, client: Client, profile: Profile, command: JobCommand) -> JobHandle:
        line, script = list(command.line), command.script
        if self.warning:
            for_script, name, seconds = self.warning
            warning = (max(0, 60 * self.minutes - seconds), name, int(for_script and script is not None))
            line = [filled_on_node(STEP_BLOB), WITH_WARNING, *map(str, warning), *line]
        title = command.title[:1000]
        spec = JobSpec(
            name=self.name,
            origin="exec" if script is None else "submit",
            limit=self.array.limit if self.array else 0,
            attached=script is None,
            held="hold" in self.options,
            conditions=tuple(self.conditions),
            any_condition=self.any_condition,
            details=self._details(title, command.has_steps).pack(),
        )
        variables = self._passed_on | job_variables(self.options, self.resources, self.array, self.name, self.partition)
        variables |= {INSIDE_JOB: filled_on_node(STEP_BLOB), **command.variables}
        job = client.open(spec, follow=script is None)
        blobs = tuple(job.put(data) for data in (step_program(), script) if data is not None)
        env = tuple((os.fsencode(name), os.fsencode(value)) for name, value in variables.items())
        redirects = self._script_redirects
        if script is None:  # srun opens the files of its own step.
            redirects = () if command.has_steps else self._redirects(0)
        payload = Command(list(map(os.fsencode, line)), live_stdin=command.live_stdin, redirects=redirects, title=title)
        profile = profile._replace(env=env, blobs=blobs, requeue=profile.requeue and not command.live_stdin)
        ranges = [(r.start, r.stop, r.step) for r in self.array.ranges] if self.array else [(0, 1, 1)]
        job.add_array(ranges, job.define(profile), payload.pack())
        job.seal()
        return job

    def _licenses(self) -> tuple[tuple[str, int, int], ...]:
        wanted = read(self.options, "licenses", option_values.amounts, dict[str, int]())
        with error_context("JOBMESH_LICENSES", ValueError):
            owned = option_values.amounts(os.environ.get("JOBMESH_LICENSES", "") if wanted else "")
        self.without_effect += [f"licenses={name}" for name in wanted if name not in owned]
        for name in wanted.keys() & owned.keys():
            if wanted[name] > owned[name]:
                raise JobmeshError(f"the job asks for {wanted[name]} of {name}, and there are {owned[name]} in all")
        return tuple((name, amount, owned[name]) for name, amount in wanted.items() if amount and name in owned)

    def _select_nodes(self, nodes: Sequence[NodeView]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The nodes or groups to run on, and those to avoid. A job that wants a whole node is given the largest."""
        names = {(node["host"] or "").partition(".")[0]: node["name"] for node in nodes}
        names |= {node["name"]: node["name"] for node in nodes}
        wanted, excluded = (tuple(names.get(n, n) for n in given) for given in (self.wanted[:1], self.excluded))
        partitions = self.options.get("partition", DEFAULT_PARTITION).split(",")
        groups = [name for name in partitions if name != DEFAULT_PARTITION]
        if not has_groups(nodes, groups, f", and -p {DEFAULT_PARTITION} takes any node") and groups:
            self.partition, groups = self.options["partition"], []
            self.without_effect.append("partition")
        elif DEFAULT_PARTITION in partitions:
            groups = []
        else:
            self.partition = ",".join(groups)
            nodes = [node for node in nodes if set(groups) & set(node["groups"])]
            if wanted and wanted[0] not in [node["name"] for node in nodes]:
                raise JobmeshError(f"the node {wanted[0]} is not in the partition {self.partition}")
        candidates = [
            node
            for node in nodes
            if node["name"] not in excluded
            and (not wanted or node["name"] in wanted)
            and node["slots"]
            and node["resources"].get("gpus", 0) >= self.resources.gpus
        ]
        largest = max(candidates, key=lambda node: (node["slots"], node["memory"]), default=None)
        if self.options.get("exclusive") == "" and largest:
            gpus = max(self.resources.gpus, largest["resources"].get("gpus", 0))
            self.resources = self.resources._replace(cpus=max(self.resources.cpus, largest["slots"]), gpus=gpus)
        elif "exclusive" in self.options:
            self.without_effect.append("exclusive")
        if "mem" in self.options and not self.resources.megabytes and largest:
            self.resources = self.resources._replace(megabytes=largest["memory"] >> 20)
        return wanted or tuple(f"@{name}" for name in groups), excluded

    def _redirects(self, step: str | int) -> tuple[tuple[int, bytes, bool], ...]:
        index = partial(filled_on_node, "TASK_ID") if self.array else None
        job, array = partial(own_id, self.array), partial(filled_on_node, "JOB_ID")
        fields = file_patterns.fields(job, array, index, step, filled_on_node("NODE"), user_name(), self.name)
        redirects = file_patterns.redirects(self.options, fields)
        return tuple((number, os.fsencode(path), append) for number, path, append in redirects)

    def _details(self, command: str, has_steps: bool) -> SlurmDetails:
        resources, options = self.resources, self.options
        return SlurmDetails(
            is_array=self.array is not None,
            has_steps=has_steps,
            tasks=resources.tasks,
            cpus=resources.cpus,
            gpus=resources.gpus,
            megabytes=resources.megabytes,
            minutes=self.minutes,
            user=user_name(),
            workdir=os.fsdecode(self.directory),
            command=command,
            partition=self.partition,
            account=options.get("account", ""),
            qos=options.get("qos", ""),
            wckey=options.get("wckey", ""),
            comment=options.get("comment", ""),
            dependency=options.get("dependency", ""),
            priority=self.priority,
            indices=spelled(self.array.ranges) if self.array else "",
            files=[options.get(name, "") for name in ("input", "output", "error")],
        )
