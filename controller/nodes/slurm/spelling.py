"""What a `slurm://` spelling asks for."""

import math
import re
from typing import NamedTuple
from urllib.parse import unquote

from jobmesh.controller.settings import MAX_NODES, MAX_SLOTS
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.quantities import parse_duration, parse_integer
from jobmesh.protocols.slurm_values import minutes

IDLE_SECONDS = 30.0
# An allocation is one task on one node, which runs our script and logs where we look.
_OURS = (
    *("array", "chdir", "cpus-per-task", "error", "input", "job-name", "ntasks", "ntasks-per-node", "output"),
    *("parsable", "requeue", "test-only", "wait", "wrap", "clusters", "help", "usage", "version"),
)


class AllocationSpec(NamedTuple):
    options: tuple[str, ...]  # for sbatch
    nodes: int = 1
    cpus: int | None = None
    gpus: int | None = None
    seconds: float | None = None
    idle: float = IDLE_SECONDS
    listen: str = ""
    python: str = ""


def parse_allocation(spelling: str) -> AllocationSpec:
    partition, _, query = spelling.removeprefix("slurm://").partition("?")
    spec = AllocationSpec((f"--partition={unquote(partition.rstrip('/'))}",) if partition.rstrip("/") else ())
    try:
        for setting in filter(None, query.split("&")):
            name, equals, value = setting.partition("=")
            spec = _with_setting(spec, name.strip().lower(), unquote(value.strip()) if equals else None)
    except JobmeshError as error:
        raise JobmeshError(f"{spelling}: {error}") from None
    return spec


def _with_setting(spec: AllocationSpec, name: str, value: str | None) -> AllocationSpec:
    text = value or ""
    is_ours = name != "cpus" and any(option.startswith(name) for option in _OURS)  # sbatch completes names
    if not re.fullmatch(r"[a-z][a-z0-9-]*", name) or is_ours or not text.isprintable():
        raise JobmeshError(f"{name!r} cannot be set; the settings are nodes, cpus, gpus, time, idle and sbatch's own")
    if name == "nodes":
        return spec._replace(nodes=_count(name, text, MAX_NODES))
    if name == "idle":
        return spec._replace(idle=parse_duration(text))
    if name == "listen":
        return spec._replace(listen=text)
    if name == "python":
        return spec._replace(python=text)
    option = f"--{name}" if value is None else f"--{name}={value}"
    if name == "cpus":
        spec, option = spec._replace(cpus=_count(name, text, MAX_SLOTS)), f"--cpus-per-task={text}"
    elif name == "gpus":
        count = _count(name, text.rpartition(":")[2], MAX_SLOTS)
        spec, option = spec._replace(gpus=count), f"--gres=gpu:{text}"
    elif name == "time":
        limit = _minutes(text)
        spec, option = spec._replace(seconds=limit * 60 or None), f"--time={limit}"
    return spec._replace(options=(*spec.options, option))


def _minutes(text: str) -> int:
    """As Slurm writes a time, or with a unit, as `idle` is written."""
    if re.fullmatch(r"[0-9].*[smhd]", text):
        return math.ceil(parse_duration(text) / 60)
    try:
        return minutes(text)
    except ValueError as advice:
        raise JobmeshError(f"{text!r} is not a time: {advice}") from None


def _count(name: str, text: str, most: int) -> int:
    return parse_integer(text, f"{name} must be a whole number from 1 to {most}, not {text!r}", 1, most)
