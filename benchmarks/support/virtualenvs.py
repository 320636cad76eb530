"""The peers that come from PyPI, each in a virtualenv of its own. They are made once, and kept."""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.support.common import ROOT

FOLDER = Path(os.environ.get("JOBMESH_BENCH_PEERS", ROOT / ".venv-peers")).absolute()
REQUIREMENTS = {
    "dask": ["dask[distributed]", "numpy"],
    "ray": ["ray", "numpy"],
    "parsl": ["parsl"],
    "mariobros": ["mariobros==0.4.4", "setuptools"],
    "snakemake": ["snakemake"],
    "hyperqueue": ["hyperqueue", "--only-binary=hyperqueue"],
}
NOT_BUILT_EVERYWHERE = {"hyperqueue"}


def is_installed(peer):
    return (FOLDER / peer / "ready").exists()


def install(peer):
    if is_installed(peer):
        return
    folder = FOLDER / peer
    print(f"Installing {peer} in {folder}", file=sys.stderr)
    if not (folder / "bin/pip").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    done = subprocess.run([folder / "bin/pip", "install", *REQUIREMENTS[peer]], capture_output=True, text=True)
    if done.returncode == 0:
        (folder / "ready").touch()
    elif peer in NOT_BUILT_EVERYWHERE and "No matching distribution" in done.stderr:
        print(f"pip found no build of {peer} for this machine, so it is left out", file=sys.stderr)
    else:
        raise RuntimeError(f"pip could not install {peer}:\n{done.stderr}")


def program(peer, name="python"):
    if not is_installed(peer):
        raise RuntimeError(f"{peer} is not installed in {FOLDER}")
    return FOLDER / peer / "bin" / name


def version(peer):
    ask = f"from importlib.metadata import version; print(version({peer!r}))"
    return f"{peer} {subprocess.check_output([program(peer), '-I', '-c', ask], text=True).strip()}"
