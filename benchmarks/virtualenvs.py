"""The peers that come from PyPI, each in a virtualenv of its own. They are made once, and kept."""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.common import ROOT

FOLDER = Path(os.environ.get("JOBMESH_BENCH_PEERS", ROOT / ".venv-peers")).absolute()
# The first is the one whose version is reported.
REQUIREMENTS = {
    "dask": ["distributed", "numpy"],
    "ray": ["ray", "numpy"],
    "parsl": ["parsl"],
    "mariobros": ["mariobros==0.4.4", "setuptools"],
    "snakemake": ["snakemake"],
}


def install(peer):
    folder = FOLDER / peer
    if not (folder / "ready").exists():
        print(f"Installing {peer} in {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pip = [folder / "bin/pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*pip, *REQUIREMENTS[peer]], check=True)
        (folder / "ready").touch()


def program(peer, name="python"):
    if not (FOLDER / peer / "ready").exists():
        raise RuntimeError(f"{peer} is not installed in {FOLDER}")
    return FOLDER / peer / "bin" / name
