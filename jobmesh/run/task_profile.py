"""What a run's tasks share: their shell, environment, directory and limits."""

import os

from jobmesh.frontend import caller
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.tasks import Environment, Profile, blank
from jobmesh.run.nodes import is_local
from jobmesh.run.options import RunOptions
from jobmesh.run.replacement_strings import SLOT

_BOURNE_SHELLS = (b"sh", b"ash", b"bash", b"dash", b"ksh", b"ksh93", b"mksh", b"posh", b"yash", b"zsh")


def profile(options: RunOptions) -> Profile:
    return caller.profile()._replace(
        cpus=options.cpus,
        memory=options.memory,
        free_memory=options.free_memory,
        resources=tuple(sorted(dict(options.resources).items())),
        priority=options.priority,
        niceness=options.niceness,
        timeout=options.timeout.seconds,
        retries=options.retries - 1,
        requeue=not options.no_requeue,
        prefetchable=options.halt is None and not options.free_memory,
        login_cwd=True,
        nodes=tuple(f"@{group}" for group in options.groups),
        setup=os.fsencode(options.setup),
        shell=_shell(options),
        env=(*_copied(options), (b"PARALLEL_SEQ", blank("TASK_ID")), (b"PARALLEL_JOBSLOT", SLOT)),
    )


def _shell(options: RunOptions) -> tuple[bytes, ...]:
    if named := os.environb.get(b"PARALLEL_SHELL"):
        if os.path.basename(named) not in _BOURNE_SHELLS:
            raise JobmeshError(f"PARALLEL_SHELL is {os.fsdecode(named)}, and values are quoted for shells like sh only")
        return (named,)
    try:
        parent = os.readlink(b"/proc/%d/exe" % os.getppid())
    except OSError:  # Not every system has /proc.
        return caller.shell()
    # Under a plain sh, bash is still the better choice: it alone takes in exported functions.
    is_richer = os.path.basename(parent).startswith((b"zsh", b"ksh")) and os.path.exists(parent)
    return (parent,) if is_richer and is_local(options) else caller.shell()


def _copied(options: RunOptions) -> Environment:
    """--env names a variable, or a function that bash has exported."""
    copied = {}
    for name in (os.fsencode(name.strip()) for names in options.env for name in names.split(",")):
        if name == b"_":
            raise JobmeshError("GNU parallel's `--env _` is not supported: name each variable")
        for key in (name, b"BASH_FUNC_%s%%%%" % name):
            if key in os.environb:
                copied[key] = os.environb[key]
    return tuple(copied.items())
