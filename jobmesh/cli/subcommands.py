"""Finds the subcommand and runs it. Its module is loaded only when it is used."""

import gc
import os
import sys

from jobmesh.frontend.notices import USAGE_STATUS, say
from jobmesh.protocols.release import __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

# Name: the module, its function, and a summary. The function takes the arguments and may return a status.
COMMANDS = {
    "run": ("jobmesh.run.command", "main", "run a command once per value, as GNU parallel does"),
    "submit": ("jobmesh.batch.submit", "main", "queue a batch script, as sbatch does"),
    "exec": ("jobmesh.batch.execute", "main", "run one command and stream its input and output, as srun does"),
    "shims": (
        "jobmesh.batch.shims.install",
        "main",
        "write sbatch, squeue, parallel, mario and the like into a folder",
    ),
    "make": ("jobmesh.make.command", "main", "build the targets of a MarioFile"),
    "init": ("jobmesh.cli.init_up_down", "init", "make or renew the mesh's credentials"),
    "up": ("jobmesh.cli.init_up_down", "up", "start your standing controller"),
    "down": ("jobmesh.cli.init_up_down", "down", "stop your standing controller"),
    "nodes": ("jobmesh.cli.nodes", "main", "list, check, drain, resume, add or remove nodes"),
    "jobs": ("jobmesh.cli.listing", "jobs", "list jobs"),
    "show": ("jobmesh.cli.listing", "show", "show a job's tasks, their attempts, and why they wait"),
    "history": ("jobmesh.cli.listing", "history", "run time and peak memory, by job name and rule"),
    "dashboard": ("jobmesh.cli.listing", "dashboard", "print the address of the dashboard"),
    "logs": ("jobmesh.cli.job_control", "logs", "print a job's output"),
    "wait": ("jobmesh.cli.job_control", "wait", "wait for jobs, and exit with their status"),
    "cancel": ("jobmesh.cli.job_control", "cancel", "cancel jobs or tasks"),
    "release": ("jobmesh.batch.shims.scontrol", "release", "let held jobs start"),
    "retry": ("jobmesh.cli.job_control", "retry", "run a job's failed tasks again"),
    "forget": ("jobmesh.cli.job_control", "forget", "delete finished jobs and their output"),
    "completion": ("jobmesh.cli.completion", "main", "print the shell's completion script"),
}
SLURM_NAMES = {"sbatch": "submit", "srun": "exec"}  # for the shims, which give Slurm's version and not ours


def _usage() -> str:
    lines = [f"  {name:12}{summary}" for name, (_, _, summary) in COMMANDS.items()]
    heading = ["usage: jobmesh COMMAND [options]", "", *lines, "", "`jobmesh COMMAND --help` says more.", ""]
    return "\n".join([*heading, "examples:", "  jobmesh run gzip ::: *.log", "  jobmesh submit --array 1-16 job.sh"])


def _unknown(name: str) -> str:
    from difflib import get_close_matches

    close = get_close_matches(name, COMMANDS, 1)
    advice = f"did you mean `jobmesh {close[0]}`?" if close else "`jobmesh --help` lists them"
    return f"there is no command {name!r}; {advice}"


def _dispatch(arguments: list[str]) -> int:
    name, *rest = arguments or [""]
    if name == "help" and rest:
        name, rest = rest[0], ["--help"]
    if name == "--version" or (rest == ["--version"] and name in COMMANDS):
        print("jobmesh", __version__)
    elif entry := COMMANDS.get(SLURM_NAMES.get(name, name)):
        module, function, _ = entry
        gc.disable()  # Importing makes no garbage, and looking for it takes a twentieth of the start-up.
        command = getattr(__import__(module, fromlist=[function]), function)
        gc.freeze()
        gc.enable()
        return command(rest) or 0
    elif name in ("-h", "--help", "help"):
        print(_usage())
    else:
        say(_unknown(name) if name else f"name a command\n{_usage()}")
        return USAGE_STATUS
    return 0


def _unraisable(report: "sys.UnraisableHookArgs") -> None:
    """Python swallows a Ctrl-C that lands in a callback, as it may while modules load."""
    if report.exc_type is KeyboardInterrupt:
        os._exit(130)
    sys.__unraisablehook__(report)


def main() -> "NoReturn":
    sys.unraisablehook = _unraisable
    from jobmesh.protocols.errors import JobmeshError
    from jobmesh.protocols.system.startup import restore_locale

    restore_locale()
    for descriptor in (0, 1, 2):  # If one is closed, a link would take its number, and be written to.
        try:
            os.fstat(descriptor)
        except OSError:
            os.open(os.devnull, os.O_RDONLY)
    try:
        try:
            status = _dispatch(sys.argv[1:])
        except SystemExit as leaving:
            status = int(leaving.code or 0)
        if sys.stdout is not None:
            sys.stdout.flush()
    except JobmeshError as error:
        say(str(error))
        status = USAGE_STATUS
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:
        status = 141
    except OSError as error:
        say(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error))
        status = USAGE_STATUS
    os._exit(status)  # All is written and closed, and tearing the interpreter down would only take time.
