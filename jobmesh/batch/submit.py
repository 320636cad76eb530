"""`jobmesh submit`, which is sbatch."""

import io
import os
import re
import shlex
import threading

from jobmesh.batch import records, usage
from jobmesh.batch.file_patterns import ARRAY_OUTPUT, JOB_OUTPUT
from jobmesh.batch.job_builder import QUEUED_NOTICE_SECONDS, SCRIPT_BLOB, JobBuilder, JobCommand
from jobmesh.batch.job_environment import filled_on_node
from jobmesh.batch.options import SBATCH, SlurmOptions, overlaid, sbatch_variables
from jobmesh.batch.script import BatchScript, read_script
from jobmesh.batch.step_environment import INSIDE_JOB
from jobmesh.controller.client.client import Client, JobHandle
from jobmesh.frontend import caller, reruns
from jobmesh.frontend.interrupts import Interrupts
from jobmesh.frontend.notices import say
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.tasks import EXITED

MOST_REASONS_SHOWN = 5


def main(arguments: list[str]) -> int:
    given, words = SBATCH.parse(arguments)
    if usage.print_help_or_version(given, usage.SUBMIT):
        return 0
    script, name = _script(given, words)
    options = overlaid(script.options, sbatch_variables(os.environ), given)
    if not options.get("output"):
        options["output"] = ARRAY_OUTPUT if "array" in options else JOB_OUTPUT
    builder = JobBuilder(options, SBATCH, name)
    for warning in script.warnings:
        builder.tell(warning)
    title = given.get("wrap") or shlex.join(words) or name
    line = [*script.interpreter, filled_on_node(SCRIPT_BLOB), *words[1:]]
    with builder.connect() as client:
        handle = builder.submit(client, JobCommand(line, title, _variables(script), script=script.text))
        if handle is None:
            return 0
        job = handle.wait_until_stored()
        if "parsable" in options or "quiet" not in options:
            print(job if "parsable" in options else f"Submitted batch job {job}", flush=True)
        if "wait" in options:
            return _wait(client, handle, builder)
        for text in client.ask(requests.GetNotices(job)):
            builder.tell(text)
    return 0


def _script(options: SlurmOptions, words: list[str]) -> tuple[BatchScript, str]:
    """The script, and the job's default name."""
    if "wrap" in options:
        if words:
            raise JobmeshError(f"--wrap takes no script or arguments, and {words[0]!r} is one: quote the command")
        return BatchScript(os.fsencode(f"#!/bin/sh\n{options['wrap']}\n"), ["/bin/sh"], {}, []), "wrap"
    if not words:
        if os.isatty(0):
            say("reading the script from the terminal: end it with Ctrl-D")
        return read_script(io.BufferedReader(io.FileIO(0, closefd=False)), "the script on stdin"), "sbatch"
    from shutil import which

    with open(words[0] if os.path.exists(words[0]) else which(words[0], os.R_OK) or words[0], "rb") as file:
        return read_script(file, words[0]), os.path.basename(words[0])


def _variables(script: BatchScript) -> dict[str, str]:
    variables = {"ENVIRONMENT": "BATCH"}
    if re.search(r"bash\s(.*\s)?(-\w*l\w*|--login)\b", " ".join(script.interpreter)):
        variables["BASH_FUNC_srun%%"] = f'() {{ "${INSIDE_JOB}" "$@"\n}}'  # A login shell may reset the PATH.
    return variables


def _wait(client: Client, handle: JobHandle, builder: JobBuilder) -> int:
    """Inside a task, the job is stopped with that task."""
    client.on_notice = builder.tell
    job, in_task = handle.id, caller.attempt() is not None
    interrupts = Interrupts(handle) if in_task else None
    if in_task:  # The job may be queued behind the very task that waits for it.
        threading.Timer(QUEUED_NOTICE_SECONDS, builder.tell_if_queued, [client, job]).start()
    try:
        view = client.ask(requests.WaitForJob(job))
    except JobmeshError:
        if in_task and not client.failure:
            client.ask(requests.CancelTasks(job))
        raise
    if interrupts and interrupts.status:
        return interrupts.status
    if remark := reruns.remark_on_job(view):
        say(f"job {job}: {remark}")
    if view["state"] == "succeeded":
        return 0
    status, reasons = 1, [f"job {job}: {view['why']}"] if view["why"] else []
    for result in records.all_results(client, job):
        status = max(status, result.code if result.outcome == EXITED else 1)
        if result.outcome != EXITED and not view["why"] and len(reasons) < MOST_REASONS_SHOWN:
            which = f"task {job}_{result.task}" if builder.array else f"job {job}"
            reasons.append(f"{which}: {result.reason or result.outcome}")
    for reason in reasons:
        say(reason)
    return status
