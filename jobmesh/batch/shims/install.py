"""`jobmesh shims`: commands under the names that other programs call."""

import os
import shlex
import sys
from importlib import import_module
from pathlib import Path

from jobmesh.frontend.arguments import Parser
from jobmesh.protocols.errors import JobmeshError

_CALL = "--call"
_OWN_MODULES = ("squeue", "sacct", "scancel", "sinfo", "scontrol")
SHIMS = {
    "sbatch": "sbatch",
    "srun": "srun",
    **{name: f"shims {_CALL} {name}" for name in _OWN_MODULES},
    "parallel": "run",
    "mario": "make",
}
_HEAD = b"#!/bin/sh\n# Written by `jobmesh shims`.\n"
# Modules in the caller's directory must not take the place of ours.
_START = "import sys; sys.path[:] = filter(None, sys.path); from jobmesh.cli import main; main()"


def main(arguments: list[str]) -> int:
    if len(arguments) > 1 and arguments[0] == _CALL and arguments[1] in _OWN_MODULES:
        status: int = import_module(f"jobmesh.batch.shims.{arguments[1]}").main(arguments[2:])
        return status
    parser = Parser(
        "shims",
        f"Writes commands that call jobmesh into a folder:\n{', '.join(SHIMS)}.",
        'jobmesh shims ~/shims && export PATH="$HOME/shims:$PATH"',
    )
    parser.add_argument("folder", type=Path, metavar="DIR")
    folder = parser.parse_args(arguments).folder
    if foreign := [name for name in SHIMS if os.path.lexists(folder / name) and not _is_shim(folder / name)]:
        raise JobmeshError(
            f"{folder} has a {foreign[0]} that is not a shim, and nothing was written: name another folder"
        )
    folder.mkdir(parents=True, exist_ok=True)
    for name, command in SHIMS.items():
        line = f'exec {shlex.join([sys.executable, "-c", _START])} {command} "$@"\n'
        draft = folder / f".{name}.{os.getpid()}"
        draft.write_bytes(_HEAD + os.fsencode(line))
        draft.chmod(0o755)
        draft.replace(folder / name)
    return 0


def _is_shim(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_HEAD)) == _HEAD
