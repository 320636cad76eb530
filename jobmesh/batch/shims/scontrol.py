"""`jobmesh release`, and the few uses of scontrol that scripts have."""

import argparse
import os
from collections.abc import Iterable, Iterator

from jobmesh.batch import arrays, file_patterns, option_values, records, usage
from jobmesh.batch.records import SlurmRow
from jobmesh.batch.shims import columns, sinfo
from jobmesh.batch.step_environment import CLUSTER
from jobmesh.batch.stored_details import DEFAULT_PARTITION
from jobmesh.batch.times import format_duration, format_time
from jobmesh.controller.client.client import Client
from jobmesh.frontend.arguments import Parser, add_controller_option, open_standing
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import requests

USES = "hold JOBS, release JOBS, and show job, node, partition, config or hostnames"
CONFIG = {"ClusterName": CLUSTER, "MaxArraySize": arrays.INDEX_BOUND, "SLURM_VERSION": usage.SLURM_VERSION.split()[1]}


def release(arguments: list[str]) -> int:
    parser = Parser("release", "Lets jobs start that were submitted with --hold.", "jobmesh release 12")
    parser.add_argument("jobs", nargs="+", metavar="JOB")
    add_controller_option(parser)
    options = parser.parse_args(arguments)
    return _hold(options, options.jobs, held=False)


def main(arguments: list[str]) -> int:
    parser = columns.parser_for("scontrol", f"Does these: {USES}.", "scontrol show job 12")
    parser.add_argument("-d", "--details", "-a", "--all", action="count", help="has no effect")
    parser.add_argument("-o", "--oneliner", action="store_true", help="a job on each line")
    parser.add_argument("words", nargs="+", metavar="WORD")
    options = parser.parse_intermixed_args(arguments)
    action, *rest = options.words
    if action.lower() in ("hold", "uhold", "release") and rest:
        return _hold(options, rest, held=action.lower() != "release")
    what, *names = " ".join(rest).replace("=", " ").split() or [""]
    what = what.lower().removesuffix("s").removesuffix("id") if action.lower() == "show" else ""
    if what == "hostname":
        columns.put("\n".join(_hosts(names or [os.environ.get("SLURM_JOB_NODELIST", "")])))
    elif what == "config":
        columns.put("\n".join(f"{name:23} = {value}" for name, value in CONFIG.items()))
    elif what in _SHOWN:
        with open_standing(options, start=True) as client:
            for lines in _SHOWN[what](client, names):
                shown = map(columns.plain, lines)
                columns.put(" ".join(shown) if options.oneliner else "\n   ".join(shown) + "\n")
    else:
        raise JobmeshError(f"this scontrol does only these: {USES}")
    return 0


def _hold(options: argparse.Namespace, jobs: list[str], held: bool) -> int:
    selection = records.parse_selection(jobs)
    if any(selection.values()):
        raise JobmeshError("an array is held and released as a whole: name it without a task")
    with open_standing(options, start=True) as client:
        for job in selection:
            if not client.ask(requests.HoldJob(job, held=held)):
                raise JobmeshError(f"job {job} has finished already")
    return 0


def _hosts(lists: list[str]) -> list[str]:
    return option_values.read({"hostnames": ",".join(lists)}, "hostnames", option_values.hosts, list[str]())


def _jobs(client: Client, names: list[str]) -> Iterator[list[str]]:
    selection = records.parse_selection(names)
    jobs = records.fetch_jobs(client, selection)
    if selection and not jobs:
        raise JobmeshError("Invalid job id specified")
    for job, details in jobs:
        for row in records.rows(client, job, details, selection.get(job["id"]), ended=bool(selection)):
            array = f" ArrayJobId={job['id']} ArrayTaskId={row.spelled_indices}" if details.is_array else ""
            start, end = format_time(row.started, "Unknown"), format_time(row.ended or row.deadline, "Unknown")
            run_time = format_duration(row.seconds, padded=True)
            yield [
                f"JobId={row.own_id}{array} JobName={job['name']}",
                f"UserId={details.user} Priority={details.priority} Account={details.account or '(null)'}",
                f"JobState={row.state} Reason={row.reason} Dependency={details.dependency or '(null)'}",
                f"ExitCode={row.exit_code} RunTime={run_time} TimeLimit={row.time_limit}",
                f"SubmitTime={format_time(job['submitted'], 'Unknown')}",
                f"StartTime={start} EndTime={end}",
                f"Partition={details.partition} NodeList={row.node}",
                f"NumNodes=1 NumCPUs={details.cpus} NumTasks={details.tasks}",
                f"MinMemoryNode={columns.size(details.megabytes)}",
                f"Command={details.command}",
                f"WorkDir={details.workdir}",
                *(_files(row) if row.step == "batch" else ()),
            ]


def _files(row: SlurmRow) -> list[str]:
    details, job = row.details, row.job
    index = row.indices[0][0] if details.is_array and row.is_one_task else None
    fields = file_patterns.fields(row.own_id, job["id"], index, "batch", row.node or "%N", details.user, job["name"])
    named = file_patterns.redirects(dict(zip(("input", "output", "error"), details.files, strict=True)), fields)
    paths = {number: os.path.join(details.workdir, path) for number, path, _ in named}
    return [f"{name}={paths.get(number, os.devnull)}" for number, name in ((2, "StdErr"), (0, "StdIn"), (1, "StdOut"))]


def _chosen(kind: str, names: list[str], known: Iterable[str]) -> list[str]:
    if unknown := set(names) - set(known):
        raise JobmeshError(f"there is no {kind} {min(unknown)}; `sinfo` lists them")
    return names or list(known)


def _nodes(client: Client, names: list[str]) -> Iterator[list[str]]:
    nodes = {node["name"]: node for node in sinfo.fetch_nodes(client)}
    for node in (nodes[name] for name in _chosen("node", _hosts(names), nodes)):
        yield [
            f"NodeName={node['name']}",
            f"CPUAlloc={node['busy']} CPUTot={node['slots']}",
            f"Gres={sinfo.gres(node)}",
            f"NodeHostName={node['host'] or node['name']}",
            f"RealMemory={node['memory'] >> 20}",
            f"State={sinfo.node_state(node).upper()}",
            f"Partitions={','.join([DEFAULT_PARTITION, *node['groups']])}",
        ]


def _partitions(client: Client, names: list[str]) -> Iterator[list[str]]:
    partitions = sinfo.partitions(sinfo.fetch_nodes(client))
    for name in _chosen("partition", names, partitions):
        nodes = partitions[name]
        yield [
            f"PartitionName={name}",
            f"Default={'YES' if name == DEFAULT_PARTITION else 'NO'} MaxTime=UNLIMITED",
            f"Nodes={','.join(node['name'] for node in nodes)}",
            f"State=UP TotalCPUs={sum(node['slots'] for node in nodes)} TotalNodes={len(nodes)}",
        ]


_SHOWN = {"job": _jobs, "node": _nodes, "partition": _partitions}
