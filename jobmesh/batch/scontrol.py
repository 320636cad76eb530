"""`jobmesh release`, and the few uses of scontrol that scripts have."""

import argparse
import os

from jobmesh.batch import columns, records, values
from jobmesh.batch.columns import clock, moment
from jobmesh.cli.options import Parser, add_controller_option
from jobmesh.protocols.errors import JobmeshError

USES = "hold JOBS, release JOBS, show job [JOBS], show hostnames [LIST]"


def release(arguments: list[str]) -> int:
    parser = Parser("release", "Lets jobs start that were submitted with --hold.", "jobmesh release 12")
    parser.add_argument("jobs", nargs="+", metavar="JOB")
    add_controller_option(parser)
    options = parser.parse_args(arguments)
    return _hold(options, options.jobs, held=False)


def main(arguments: list[str]) -> int:
    parser = columns.parser_for("scontrol", f"Does these: {USES}.")
    parser.add_argument("-o", "--oneliner", action="store_true", help="a job on each line")
    parser.add_argument("words", nargs="+", metavar="WORD")
    options = parser.parse_intermixed_args(arguments)
    verb, *rest = options.words
    what = rest[0].lower() if verb.lower() == "show" and rest else ""
    if verb.lower() in ("hold", "uhold", "release") and rest:
        return _hold(options, rest, held=verb.lower() != "release")
    if what in ("hostname", "hostnames"):
        hosts = ",".join(rest[1:]) or os.environ.get("SLURM_JOB_NODELIST", "")
        columns.put("\n".join(values.read({"hostnames": hosts}, "hostnames", values.hosts, list[str]())))
    elif what in ("job", "jobs", "jobid"):
        _show(options, records.parse_selection(rest[1:]))
    else:
        raise JobmeshError(f"this scontrol does only: {USES}")
    return 0


def _hold(options: argparse.Namespace, jobs: list[str], held: bool) -> int:
    selection = records.parse_selection(jobs)
    if any(selection.values()):
        raise JobmeshError("an array is held and released as a whole: name it without a task")
    with columns.connect(options) as client:
        for job in selection:
            if not client.ask("hold", job=job, held=held):
                raise JobmeshError(f"job {job} has finished already")
    return 0


def _show(options: argparse.Namespace, selection: records.Selection) -> None:
    with columns.connect(options) as client:
        jobs = records.fetch_jobs(client, selection)
        if selection and not jobs:
            raise JobmeshError("Invalid job id specified")
        for job, details in jobs:
            limit = clock(60 * details.minutes, padded=True) if details.minutes else "UNLIMITED"
            for row in records.rows(client, job, details, selection.get(job["id"]), ended=bool(selection)):
                array = f" ArrayJobId={job['id']} ArrayTaskId={row.spelled_indices}" * details.is_array
                lines = [
                    f"JobId={row.own_id}{array} JobName={job['name']}",
                    f"JobState={row.state} Reason={row.reason} Dependency={details.dependency or '(null)'}",
                    f"ExitCode={row.exit_code} RunTime={clock(row.seconds, padded=True)} TimeLimit={limit}",
                    f"StartTime={moment(row.started, 'Unknown')} EndTime={moment(row.ended, 'Unknown')}",
                    f"Partition={details.partition} NodeList={row.node or '(null)'}",
                    f"NumNodes=1 NumCPUs={details.cpus} NumTasks={details.tasks}",
                    f"Command={details.command}",
                    f"WorkDir={details.workdir}",
                ]
                shown = map(columns.plain, lines)
                columns.put(" ".join(shown) if options.oneliner else "\n   ".join(shown) + "\n")
