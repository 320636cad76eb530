"""Reads the options, plans the build, and runs it."""

import argparse
import gc
import os
import shlex
from collections.abc import Iterable
from contextlib import ExitStack

from jobmesh.controller.client.client import Client
from jobmesh.controller.client.embed import Settings
from jobmesh.frontend import arguments, caller
from jobmesh.frontend.grouped_output import overflow_folder
from jobmesh.frontend.notices import say
from jobmesh.frontend.streams import write_all
from jobmesh.make import reports
from jobmesh.make.build import Build
from jobmesh.make.files import shown
from jobmesh.make.mariofile import reader
from jobmesh.make.planning.graph import Graph
from jobmesh.make.planning.plan import BuildPlan
from jobmesh.make.planning.rules import RuleSet
from jobmesh.make.records import store
from jobmesh.make.records.targets import Records
from jobmesh.make.submitter import ENCLOSING_BUILDS, PlannedBuild, TargetSubmitter, base_profile
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.tasks import JobSpec, Profile
from jobmesh.protocols.quantities import parse_duration

LATENCY_SECONDS = 10.0
_LEAST_LATENCY_SECONDS = 0.001
_MOST_NOTES = 5
_SETTLING_SECONDS = 5.0  # for nodes that are still being reached


def _parser() -> arguments.Parser:
    parser = arguments.Parser(
        "make",
        "Builds the targets of a MarioFile, on any nodes that share this directory.",
        "jobmesh make\njobmesh make -f mario.ini --workers 8 -S :,node2 north-south.csv\njobmesh make -n --explain",
    )
    add = parser.add_argument
    add("targets", nargs="*", metavar="TARGET", help="default: DEFAULT, or else the first rule's target")
    add("-f", "--file", "--mariofile", default="mario.ini", metavar="PATH", help="default: mario.ini")
    add(
        "-j",
        "--jobs",
        "--workers",
        dest="workers",
        type=arguments.whole_number,
        metavar="N",
        help="commands at once (default: one in every slot)",
    )
    add("-C", "--directory", metavar="PATH", help="go there first")
    add("--force", action="append", default=[], metavar="TARGET", help="make it even if it is up to date")
    add("-n", "--dry-run", action="store_true", help="print the commands, and touch nothing")
    add("--explain", action="store_true", help="print why each target is made")
    add("--graph", action="store_true", help="print the graph in DOT, and touch nothing")
    add("--print-ns", action="store_true", help="print the MarioFile with its includes merged in")
    add("--bar", action=argparse.BooleanOptionalAction, help="show progress on stderr; on a terminal it is shown")
    add("--no-requeue", action="store_true", help="never start a command again after a lost node")
    add(
        "--latency-wait",
        type=arguments.checked(parse_duration),
        default=LATENCY_SECONDS,
        metavar="DURATION",
        help="how long a target has to appear after its command has ended (default: 10 s)",
    )
    add("--local-scheduler", action="store_true", help="use no standing controller")
    add("-p", "--port", type=arguments.whole_number, help="whatever the number: use your standing controller")
    arguments.add_node_options(parser)
    arguments.add_controller_option(parser)
    return parser


def _parse(words: list[str]) -> argparse.Namespace:
    parser = _parser()
    end = words.index("--") if "--" in words else len(words)
    options = parser.parse_intermixed_args(words[:end])
    options.targets += words[end + 1 :]
    if options.workers == 0:
        parser.error("--workers must be at least 1")
    if not all((*options.targets, *options.force)):
        parser.error("the name of a target is empty")
    if options.local_scheduler and options.controller:
        parser.error("--local-scheduler and --controller exclude each other")
    options.only_here = not options.nodes and (options.local_scheduler or not arguments.is_standing(options))
    if options.local_scheduler:
        options.nodes = options.nodes or [":"]
    elif options.port is not None and not options.controller:
        options.controller, options.detach, options.only_here = "home", True, False  # `detach` starts one if need be
    return options


def main(words: list[str]) -> int:
    options = _parse(words)
    started_in = caller.directory()
    if options.directory:
        os.chdir(options.directory)
    gc.disable()  # Planning makes many objects and no garbage.
    sections = reader.read(options.file)
    rules = RuleSet(sections)
    if options.print_ns:
        _print([os.fsencode(reader.unparse(sections))])
        return 0
    if not options.targets and (default := rules.default_target()):
        options.targets = [default]
    if not options.targets and not options.force:
        raise JobmeshError(f"name a target: {options.file} has no rule for DEFAULT, and no plain name at its top")
    if options.graph or options.dry_run:
        plan = _plan(rules, store.peek(), options)
        plan.demands()  # for its checks
        _print_notes(plan, options)
        _print(reports.dot(plan) if options.graph else reports.script(plan, options.explain))
        return 0
    planned = _plan_under_lock(rules, options)
    if planned is None:
        return 0
    gc.freeze()
    gc.enable()
    again = f"`{shlex.join(['jobmesh', 'make', *words])[:1000]}` again, in {os.fsdecode(started_in)}"
    return _build(planned, options, f"only a build keeps the records of its targets; run {again}")


def _print(pieces: Iterable[bytes]) -> None:
    write_all(1, b"".join(pieces))


def _plan(rules: RuleSet, records: Records, options: argparse.Namespace) -> BuildPlan:
    return BuildPlan(Graph(rules, records, options.targets, options.force), store.new_build_id())


def _print_notes(plan: BuildPlan, options: argparse.Namespace) -> None:
    notes = plan.graph.notes
    for note in notes[:_MOST_NOTES]:
        say(note)
    if len(notes) > _MOST_NOTES:
        say(f"and {len(notes) - _MOST_NOTES} more such")
    if not plan.targets and not options.graph:
        say("nothing to do")


def _plan_under_lock(rules: RuleSet, options: argparse.Namespace) -> PlannedBuild | None:
    """Plans the build, once no other is in its way. None if there is nothing to do."""
    awaited = ""
    while True:
        with store.locked() as lock:
            records, others = store.load()
            plan = _plan(rules, records, options)
            conflict = _conflict(plan, others)
            if conflict is None:
                demands, pending = plan.demands(), plan.pending_targets()
                store.check_still_locked(lock)
                if plan.adopted:
                    store.save({**records, **plan.adopted})
                uses = (file.path for file in plan.graph.files)
                journal = store.BuildJournal(plan.build, list(pending.values()), uses) if pending else None
                break
        other, path = conflict
        if other.id != awaited:
            say(f"waiting for the build of {other.owner}, which uses {shown(path)}")
        awaited = other.id
        other.wait()
    _print_notes(plan, options)
    return None if journal is None else PlannedBuild(plan, pending, demands, journal, records)


def _conflict(plan: BuildPlan, others: list[store.JournaledBuild]) -> tuple[store.JournaledBuild, str] | None:
    """A build that has yet to make a file of ours, or that counts on one that we would replace."""
    for other in others:
        to_be_made = {target.path for target in other.pending}
        path = next((file.path for file in plan.graph.files if file.path in to_be_made), None)
        if other.id in os.environ.get(ENCLOSING_BUILDS, "").split():
            if path is not None:
                raise JobmeshError(f"{shown(path)} is also to be made by the build that runs this one")
            continue
        used = set(other.uses)
        if path := path or next((file.path for file in plan.targets if file.path in used), None):
            return other, path
    return None


def _build(planned: PlannedBuild, options: argparse.Namespace, retry_refusal: str) -> int:
    if options.explain:
        _print(map(reports.explanation, planned.plan.targets))
    slots, limit = "", options.workers or 0
    if limit and options.only_here:
        # As with mariobros, this machine runs so many at once even if it has fewer CPUs.
        if all(demand.cpus == 1 for demand in planned.demands.values()):
            slots, limit = str(limit), 0
        elif limit > (os.cpu_count() or 1):
            slots = str(limit)
    name = " ".join(map(shown, (*options.targets, *options.force)))[:200]
    bar = os.isatty(2) if options.bar is None else options.bar
    latency = max(options.latency_wait, _LEAST_LATENCY_SECONDS)
    spec = JobSpec(name=name, origin="make", limit=limit, retry_refusal=retry_refusal)
    with ExitStack() as stack:
        overflow = stack.enter_context(overflow_folder()) if options.only_here else b""
        try:
            client = stack.enter_context(arguments.open_client(options, Settings(slots=slots)))
            _refuse_if_too_wide(client, planned)
        except JobmeshError:
            planned.journal.close()
            raise
        profile = base_profile(planned.journal, options.only_here)
        profile = profile._replace(requeue=not options.no_requeue, overflow=overflow)
        return Build(client, TargetSubmitter(client.open(spec), planned, profile, latency), bar).run()


def _refuse_if_too_wide(client: Client, planned: PlannedBuild) -> None:
    wide = {Profile(cpus=demand.cpus, resources=demand.resources): rule for rule, demand in planned.demands.items()}
    wide.pop(Profile(), None)
    if wide:
        client.ask(requests.ListNodes(settled=_SETTLING_SECONDS))
    for profile, rule in wide.items():
        if refusal := client.ask(requests.ExplainMisfit(profile)):
            names = [name for name, _ in profile.resources]
            if profile.cpus > 1:
                names.insert(0, "cpus")
            variables = " or ".join(f"RESOURCES_{name}" for name in names)
            raise JobmeshError(
                f"{rule.where}: [{rule.name}] cannot run: {refusal}. Lower its {variables}, or name a larger node"
            )
