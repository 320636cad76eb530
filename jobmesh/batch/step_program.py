"""Packs `step` into one executable file. It travels with each job, since a node may have no jobmesh installed."""

import os

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
# Each needs only those before it.
_OWN = ("options", "usage", "values", "variables", "patterns", "shape", "allocation", "copies", "terminal", "step")
_MODULES = ("protocols/errors", "protocols/slurm_values", *(f"batch/{name}" for name in _OWN))
# To the shell the second line is a command, and to Python a string.
_PROGRAM = """#!/bin/sh
"exec" "$JOBMESH_PYTHON" "-I" "-S" "$0" "$@"
import sys
for name, source in {sources!a}.items():
    module = sys.modules[name] = type(sys)(name)
    exec(compile(source, name, "exec"), vars(module))
module.main()
"""


def step_program() -> bytes:
    sources = {"jobmesh": b"", "jobmesh.batch": b""}
    for path in _MODULES:
        with open(f"{_PACKAGE}/{path}.py", "rb") as file:
            sources["jobmesh." + path.replace("/", ".")] = file.read()
    return _PROGRAM.format(sources=sources).encode()
