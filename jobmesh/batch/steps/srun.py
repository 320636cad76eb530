"""srun inside a job: starts one copy of a command per task, on the job's own CPUs.

It runs on the node, from the file that `step_program` makes, with nothing but the standard library.
"""

import os
import signal
import sys
import time
from contextlib import nullcontext
from typing import NoReturn

from jobmesh.batch import file_patterns, option_values, step_environment, ulimits
from jobmesh.batch.options import SlurmOptions
from jobmesh.batch.resources import Resources, parse_resources
from jobmesh.batch.step_environment import INSIDE_JOB, INSIDE_STEP, STEP_NAME, TERMINAL_SIZE, WITH_WARNING
from jobmesh.batch.steps import terminal
from jobmesh.batch.steps.allocation import JobAllocation
from jobmesh.batch.steps.processes import IGNORED_BY_PYTHON, StepProcesses, report_failure_to_start
from jobmesh.batch.usage import parse_command
from jobmesh.frontend.notices import say
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.system.gpus import RESTRICTING_VARIABLES, gpu_variable
from jobmesh.protocols.system.signals import linux_number

_IN_TERMINAL = "--in-terminal"


def run_step(arguments: list[str]) -> int:
    options, command = parse_command(arguments)
    if not command:
        return 0
    own_folder, path = os.path.dirname(os.environ[INSIDE_JOB]), os.environ.get("PATH", os.defpath)
    if own_folder not in path.split(":"):  # A login shell has reset it.
        os.environ["PATH"] = f"{own_folder}:{path}"
    env = dict(os.environ)
    node, all_cpus = env["JOBMESH_NODE"], int(env["SLURM_CPUS_ON_NODE"])
    all_gpus = env.get(gpu_variable(env), "").split(",") if "SLURM_GPUS_ON_NODE" in env else []
    resources = _fit(options, all_cpus, len(all_gpus))
    own_names = {node, os.uname().nodename, os.uname().nodename.partition(".")[0]}
    if not own_names.issuperset(option_values.read(options, "nodelist", option_values.hosts, list[str]())):
        raise JobmeshError(f"--nodelist={options['nodelist']}: the job has only the node {node}")
    limit = 60 * option_values.read(options, "time", option_values.minutes, 0)
    allocation = JobAllocation()
    step = allocation.enter()
    gpus = all_gpus[: resources.gpus]
    # A step that a step starts shares its CPUs: to wait for them would be to wait for ever.
    if "overlap" not in options and INSIDE_STEP not in env:
        gpus = allocation.claim(resources.cpus, all_cpus, resources.gpus, all_gpus)
    with open("/proc/self/comm", "w") as name:
        name.write(STEP_NAME)
    fields = _file_fields(step, options.get("job-name") or env.get("SLURM_JOB_NAME", ""))
    if "chdir" in options:
        os.chdir(options["chdir"])
        env["PWD"] = os.getcwd()
    if "cpus-per-task" in options:
        env["SLURM_CPUS_PER_TASK"] = str(resources.cpus_per_task)
    per_task = option_values.read(options, "gpus-per-task", option_values.gpus, 0)
    ulimits.keep_only(option_values.read(options, "propagate", ulimits.parse_propagate, ulimits.NAMES))
    shared = step_environment.exported(options, env)
    shared |= {name: env[name] for name in RESTRICTING_VARIABLES if name in env}
    has_keyboard = "pty" in options and os.isatty(0)
    if has_keyboard:
        shared |= terminal.size_variables()
    has_terminal = "pty" in options and TERMINAL_SIZE[0] in shared
    unbuffered = has_terminal or "unbuffered" in options
    processes = StepProcesses(resources.tasks, label="label" in options and not has_terminal, unbuffered=unbuffered)
    for rank in range(resources.tasks):
        own = shared | step_environment.step_variables(step, resources.tasks, rank, node)
        if all_gpus:
            visible = gpus[rank * per_task : (rank + 1) * per_task] or gpus or all_gpus
            own |= {gpu_variable(env): ",".join(visible), "SLURM_GPUS_ON_NODE": str(len(visible))}
        if not has_terminal:
            processes.start(command, own, file_patterns.redirects(options, {**fields, "t": rank}))
        elif rank:
            processes.start(command, own, [(number, os.devnull, False) for number in range(3)])
        else:
            processes.start([env[INSIDE_JOB], _IN_TERMINAL, *command], own, [])
    with terminal.raw_keys() if has_keyboard else nullcontext():
        return processes.wait(limit, all_or_none=options.get("kill-on-bad-exit", "0") != "0")


def _fit(options: SlurmOptions, all_cpus: int, all_gpus: int) -> Resources:
    """The job's own numbers hold where the step names none, as far as they fit."""
    tasks = int(os.environ.get("SLURM_NTASKS", 1))
    if "cpus-per-task" in options:
        tasks = min(tasks, all_cpus // parse_resources(options).cpus_per_task) or 1
    tasks = parse_resources(options, tasks).tasks
    inherited = min(int(os.environ.get("SLURM_CPUS_PER_TASK", 1)), all_cpus // tasks) or 1
    if os.environ.get("SLURM_OVERCOMMIT"):
        options = {**options, "overcommit": ""}
    resources = parse_resources(options, tasks, inherited)
    for wanted, there, unit in ((resources.cpus, all_cpus, "CPUs"), (resources.gpus, all_gpus, "GPUs")):
        if wanted > there:
            raise JobmeshError(f"the step asks for {wanted} {unit}, and its job has {there}")
    return resources


def _file_fields(step: int, name: str) -> file_patterns.Fields:
    env = os.environ
    job = int(env["SLURM_JOB_ID"])
    array, index = int(env.get("SLURM_ARRAY_JOB_ID", job)), int(env.get("SLURM_ARRAY_TASK_ID", file_patterns.NO_INDEX))
    return file_patterns.fields(job, array, index, step, env["JOBMESH_NODE"], env.get("SLURM_JOB_USER", ""), name)


def _exec_with_warning(seconds: int, number: int, for_itself: bool, command: list[str]) -> None:
    """Becomes the command, and leaves a process that signals it, or the job's steps, after so long."""
    command_pid = os.getpid()
    if not (child := os.fork()):
        if not os.fork():
            for _ in range(seconds):  # Like the time limit, this count stands still while the job is suspended.
                time.sleep(1)
            for pid in [command_pid] if for_itself else JobAllocation().running_steps():
                os.kill(pid, number)
        os._exit(0)
    os.waitpid(child, 0)
    _exec(command)


def _exec(command: list[str]) -> NoReturn:
    for number in IGNORED_BY_PYTHON:
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        os._exit(report_failure_to_start(command, error))


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    arguments, status = sys.argv[1:], 1
    try:
        if arguments[:1] == [WITH_WARNING]:
            seconds, name, for_itself = arguments[1:4]
            _exec_with_warning(int(seconds), linux_number(name), for_itself == "1", arguments[4:])
        if arguments[:1] == [_IN_TERMINAL]:
            status = terminal.run_in_terminal(lambda: _exec(arguments[1:]))
        else:
            status = run_step(arguments)
    except (JobmeshError, OSError) as error:
        say(str(error), program="srun")
    os._exit(status)
