"""What --help and --version print."""

from jobmesh.batch.options import SRUN, SlurmOptions
from jobmesh.protocols.errors import JobmeshError

# Programs that drive Slurm read this to choose their options. It is the release that the tests compare with.
SLURM_VERSION = "slurm 22.05.8"

_SHARED = """\
resources, all on one node:
  -n, --ntasks N           tasks, which srun starts
  -c, --cpus-per-task N    CPUs for each task
  --mem SIZE               memory, as in 500M or 8G; also --mem-per-cpu and --mem-per-gpu
  --gres gpu:N,NAME:N      GPUs, and counters that a node declares; also --gpus and --gpus-per-task
  -L, --licenses NAME:N    counters of the whole mesh, declared in $JOBMESH_LICENSES
  --exclusive              the whole of the largest node
  -t, --time TIME          a limit: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S
  --signal [B:]SIG[@S]     signal the steps, or with B: the script, S seconds before the limit

where and when:
  -p, --partition GROUP    a group of nodes
  -w, --nodelist NODE      this node; -x, --exclude NODES: not these
  -d, --dependency LIST    afterok:ID, afternotok:ID, afterany:ID, after:ID[+MIN], aftercorr:ID, singleton
  -b, --begin TIME         now+2hours, 16:00, tomorrow or 2030-01-20T12:34
  -H, --hold               wait for `jobmesh release`
  --nice[=N]               go after jobs with a lower N
  --no-requeue             never start again after a lost node
  --test-only              check the job, and submit nothing
  --controller HOST:PORT   a standing controller (default: $JOBMESH_CONTROLLER, or your own)

surroundings:
  -J, --job-name NAME
  -D, --chdir DIR
  -o, --output FILE        %j is the job, %A its array, %a the index, %x the name, %u the user, %N the node
  -e, --error FILE         the default is to go with the output
  -i, --input FILE
  --open-mode append       keep what the files hold
  --export LIST            ALL, NONE, or names and NAME=VALUE
  --propagate=LIST         which of your ulimits it gets: ALL (the default), NONE, or as in STACK,NOFILE
  -Q, --quiet              print no warnings

Site options such as --account, --qos and --mail-type are accepted, and have no effect."""

SUBMIT = f"""\
usage: jobmesh submit [options] [SCRIPT [ARGUMENTS]]

Queues a batch script, as sbatch does. Without a SCRIPT it is read from stdin. Options come from the
command line, then from SBATCH_* variables, then from the script's #SBATCH lines.

  --wrap COMMAND           run this with sh, in place of a script
  -a, --array INDICES      one task for each: 1-16, 2,10-22:6, or 0-99%4 for four at a time
  --parsable               print only the job's id
  --export-file FILE       the variables in this file, in place of yours
  -W, --wait               wait for the job, and exit with its highest status

{_SHARED}

examples:
  id=$(jobmesh submit --parsable --array 1-16 map.sh)
  jobmesh submit -d afterok:$id reduce.sh"""

EXEC = f"""\
usage: jobmesh exec [options] COMMAND [ARGUMENTS]

Runs a command on the mesh, as srun does: it waits its turn, streams its input and output, and exits
with its status. No shell reads the command. Inside a job it runs on that job's own CPUs.

  -l, --label              start each line with the number of its task
  -u, --unbuffered         pass on the output of several tasks without waiting for whole lines
  -K, --kill-on-bad-exit   when one task fails, kill the others
  --pty                    give the first task a terminal, as for a shell
  --overlap                inside a job, share CPUs with its other steps

{_SHARED}

examples:
  jobmesh exec -o f.log -e f.err python3 filter.py part1.data
  jobmesh exec -c 8 --mem 16G sort < big.txt > sorted.txt"""


def print_help_or_version(options: SlurmOptions, usage: str) -> bool:
    """Prints the help or the version, if that is what the options ask for."""
    if "help" in options or "usage" in options:
        print(usage, flush=True)
    elif "version" in options:
        print(SLURM_VERSION, flush=True)
    return not options.keys().isdisjoint({"help", "usage", "version"})


def parse_command(arguments: list[str]) -> tuple[SlurmOptions, list[str]]:
    """There is no command if the options asked for help, which has then been printed."""
    options, command = SRUN.parse(arguments)
    if print_help_or_version(options, EXEC):
        return options, []
    if not command:
        raise JobmeshError("name a command to run (see `jobmesh exec --help`)")
    return options, command
