"""The options of sbatch and srun, read as getopt_long reads them.

In the tables, `name,x` has the short form -x, a final `=` takes a value, and `?` may take one that is attached.
"""

import re
from collections.abc import Iterable, Mapping
from functools import partial

from jobmesh.frontend.option_scanner import KnownOption, scan_options
from jobmesh.protocols.errors import JobmeshError

SlurmOptions = dict[str, str]  # by long name; a flag's value is empty

_SHARED = """
    begin,b= chdir,D= comment= controller= cpus-per-gpu= cpus-per-task,c= dependency,d= error,e= exclude,x=
    exclusive? export= gpus,G= gpus-per-node= gpus-per-task= gres= help,h hold,H input,i= job-name,J= licenses,L=
    mem= mem-per-cpu= mem-per-gpu= mincpus= nice? no-requeue nodelist,w= nodes,N= ntasks,n= ntasks-per-gpu=
    ntasks-per-node= open-mode= output,o= overcommit,O partition,p= priority= quiet,Q requeue signal= test-only
    propagate? time,t= usage verbose,v version,V
"""
# These describe a site or its hardware, and change nothing here.
_SITE = """
    account,A= acctg-freq= bb= bbf= cluster-constraint= clusters,M= constraint,C= contiguous core-spec,S=
    cores-per-socket= cpu-freq= deadline= delay-boot= distribution,m= extra-node-info,B= gpu-bind= gpu-freq=
    gpus-per-socket= gres-flags= hint= mail-type= mail-user= mcs-label= mem-bind= network= no-kill,k?
    ntasks-per-core= ntasks-per-socket= oversubscribe,s power= prefer= profile= qos,q= reboot
    reservation= sockets-per-node= spread-job switches= thread-spec= threads-per-core= time-min= tmp=
    use-min-nodes wckey=
"""
_SBATCH_SITE = "batch= get-user-env? kill-on-invalid-dep= wait-all-nodes="
_SRUN_SITE = """
    accel-bind= bcast? compress? cpu-bind= disable-status,X immediate,I? mpi= msg-timeout= relative,r=
    resv-ports? slurmd-debug= threads,T= wait,W= x11?
"""
_SBATCH = "array,a= export-file= ignore-pbs parsable wait,W wrap="
_SRUN = "exact kill-on-bad-exit,K? label,l overlap preserve-env,E pty quit-on-interrupt unbuffered,u"
# To ignore these would run something other than what was asked for.
_REFUSED = "container= gid= nodefile,F= uid="
_SRUN_REFUSED = "epilog= het-group= jobid= multi-prog prolog= task-epilog= task-prolog="

_OLD_NAMES = {"workdir": "chdir", "tasks-per-node": "ntasks-per-node", "cluster": "clusters", "cpu_bind": "cpu-bind"}
_OPPOSITES = {"requeue": "no-requeue", "no-requeue": "requeue"}
# These may be given as variables too: SBATCH_JOB_NAME for --job-name.
_IN_VARIABLES = """
    account clusters constraint container cpus-per-gpu distribution error exclusive export gpus gpus-per-node
    gpus-per-task gres gres-flags hint input job-name mem-per-cpu mem-per-gpu no-requeue open-mode output
    overcommit partition qos requeue reservation signal wait wckey
"""
_VARIABLES = {"ARRAY_INX": "array", "TIMELIMIT": "time", "MEM_PER_NODE": "mem"}
_VARIABLES |= {name.upper().replace("-", "_"): name for name in _IN_VARIABLES.split()}


def _entries(table: str) -> list[tuple[str, str, str]]:
    return re.findall(r"([a-z0-9-]+)(?:,(\w))?([=?]?)", table)


class SlurmSyntax:
    def __init__(self, working: str, site: str, refused: str) -> None:
        entries = _entries(f"{working} {site} {refused}")
        self._takes = {name: takes for name, _, takes in entries}
        self._short = {f"-{letter}": name for name, letter, _ in entries if letter}
        spellings = {name: name for name in self._takes} | _OLD_NAMES
        self._long = {f"--{spelling}": name for spelling, name in spellings.items() if name in self._takes}
        self._refused = {name for name, _, _ in _entries(refused)}
        self.site = {name for name, _, _ in _entries(site)}

    def parse(self, words: Iterable[str]) -> tuple[SlurmOptions, list[str]]:
        """The options, and the words from the first that is not one."""
        options: SlurmOptions = {}

        def find(typed: str) -> KnownOption:
            name = self._short.get(typed) or self._complete(typed)
            if name in self._refused:
                raise JobmeshError(f"--{name} is not supported")
            return KnownOption(f"--{name}", self._takes[name], partial(_set, options, name))

        return options, scan_options(words, find)

    def _complete(self, typed: str) -> str:
        if typed in self._long:
            return self._long[typed]
        names = sorted({name for known, name in self._long.items() if typed != "--" and known.startswith(typed)})
        if len(names) > 1:
            raise JobmeshError(f"{typed} could be any of --{', --'.join(names)}")
        if not names:
            raise JobmeshError(f"there is no option {typed[:82]}")
        return names[0]


SBATCH = SlurmSyntax(f"{_SHARED} {_SBATCH}", f"{_SITE} {_SBATCH_SITE}", _REFUSED)
SRUN = SlurmSyntax(f"{_SHARED} {_SRUN}", f"{_SITE} {_SRUN_SITE}", f"{_REFUSED} {_SRUN_REFUSED}")


def overlaid(*sources: SlurmOptions) -> SlurmOptions:
    """Each source overrides those before it."""
    options: SlurmOptions = {}
    for source in sources:
        for name, value in source.items():
            _set(options, name, value)
    return options


def _set(options: SlurmOptions, name: str, value: str) -> None:
    options.pop(_OPPOSITES.get(name, ""), None)
    options[name] = value


def srun_variables(environment: Mapping[str, str]) -> SlurmOptions:
    """What the variables say that srun reads outside a job, and that no job sets."""
    names = {"SLURM_PARTITION": "partition", "SLURM_ACCOUNT": "account", "SLURM_QOS": "qos", "SLURM_TIMELIMIT": "time"}
    return {name: environment[variable] for variable, name in names.items() if environment.get(variable)}


def sbatch_variables(environment: Mapping[str, str]) -> SlurmOptions:
    options = {}
    for variable, name in _VARIABLES.items():
        value = environment.get(f"SBATCH_{variable}")
        if name in ("wait", "requeue", "no-requeue", "overcommit", "exclusive"):
            if value is not None and value.lower() not in ("0", "no"):
                options[name] = ""
        elif value and name == "container":
            raise JobmeshError("--container is not supported, and SBATCH_CONTAINER asks for it")
        elif value:
            options[name] = value
    return options
