"""Packs `srun` into one executable file. It travels with each job, since a node may have no jobmesh installed."""

import os

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
# Each imports only those before it, and the last has `main`.
_MODULES = """
    protocols/errors protocols/quantities protocols/slurm_values protocols/stop_grace
    protocols/system/gpus protocols/system/signals
    frontend/lines frontend/notices frontend/option_scanner
    batch/options batch/usage batch/option_values batch/ulimits batch/step_environment batch/file_patterns
    batch/resources batch/steps/allocation batch/steps/processes batch/steps/terminal batch/steps/srun
"""
# To the shell the second line is a command, and to Python a string. Compiling takes a third of the time, so the
# first call on a node keeps the code, in the job's own folder.
_PROGRAM = """#!/bin/sh
"exec" "$JOBMESH_PYTHON" "-I" "-S" "$0" "$@"
import marshal, os, sys
kept = sys.argv[0] + ".code"
try:
    with open(kept, "rb") as file:
        codes = marshal.loads(file.read())
except OSError:
    codes = {{name: compile(source, name, "exec") for name, source in {sources!a}.items()}}
    try:
        with open(f"{{kept}}.{{os.getpid()}}", "wb") as file:
            marshal.dump(codes, file)
        os.rename(file.name, kept)
    except OSError:
        pass
for name, code in codes.items():
    module = sys.modules[name] = type(sys)(name)
    exec(code, vars(module))
module.main()
"""


def step_program() -> bytes:
    sources = {"jobmesh": b"", "jobmesh.batch": b"", "jobmesh.batch.steps": b""}
    for path in _MODULES.split():
        with open(f"{_PACKAGE}/{path}.py", "rb") as file:
            sources["jobmesh." + path.replace("/", ".")] = file.read()
    return _PROGRAM.format(sources=sources).encode()
