"""Packs `step` into one executable file. It travels with each job, since a node may have no jobmesh installed."""

import io
import zipfile
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
_MODULES = ("allocation", "copies", "options", "patterns", "shape", "step", "values", "variables")
# Python reads an archive from its end, and the shell stops at `exec`. The padding keeps the archive's NUL bytes
# out of the part in which shells look for them.
_HEAD = b'#!/bin/sh\nexec "$JOBMESH_PYTHON" -I -S "$0" "$@"\n' + b"\n" * 512


def step_program() -> bytes:
    sources = {f"jobmesh/{folder}__init__.py": b"" for folder in ("", "batch/", "protocols/")}
    sources["__main__.py"] = b"from jobmesh.batch.step import main\nmain()\n"
    for path in ("protocols/errors.py", *(f"batch/{name}.py" for name in _MODULES)):
        sources[f"jobmesh/{path}"] = (_PACKAGE / path).read_bytes()
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, source in sources.items():
            archive.writestr(name, source)
    return _HEAD + packed.getvalue()
