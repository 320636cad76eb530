"""The file names of --output, --error and --input."""

import re
from collections.abc import Callable, Mapping

from jobmesh.batch.option_values import appends, read
from jobmesh.batch.options import SlurmOptions

JOB_OUTPUT, ARRAY_OUTPUT = "slurm-%j.out", "slurm-%A_%a.out"  # by default
NO_INDEX = 4294967294  # what %a is outside an array
MOST_DIGITS = 10

Number = int | Callable[[int], str]  # the latter, given a width, for one that only the node knows
Fields = Mapping[str, str | Number]


def fields(
    job: Number, array: Number, index: Number | None, step: str | int, node: str, user: str, name: str
) -> Fields:
    def job_and_step(width: int) -> str:
        return _spell(job, width) + ("" if step == "batch" else f".{step}")

    numbers: Fields = {"j": job, "J": job_and_step, "A": array, "a": NO_INDEX if index is None else index}
    return {**numbers, "s": step, "n": 0, "t": 0, "N": node, "u": user, "x": name}


def _spell(value: str | Number, width: int) -> str:
    if isinstance(value, int):
        return f"{value:0{width}}"
    return value if isinstance(value, str) else value(width)


def expand(pattern: str, fields: Fields) -> str:
    if "\\" in pattern:
        return re.sub(r"\\(.?)", r"\1", pattern)

    def replace(match: re.Match[str]) -> str:
        return _spell({"%": "%", **fields}.get(match[2], match[0]), min(int(match[1] or 0), MOST_DIGITS))

    return re.sub(r"%([0-9]{0,9})(.)", replace, pattern)


def redirects(options: SlurmOptions, fields: Fields) -> list[tuple[int, str, bool]]:
    """Descriptor, file, and whether to append. Errors go where output does, unless they have a file of their own."""
    append = read(options, "open-mode", appends, False)
    output = options.get("output")
    patterns = {0: options.get("input"), 1: output, 2: options.get("error") or output}
    return [
        (number, "/dev/null" if pattern.lower() == "none" else expand(pattern, fields), append)
        for number, pattern in patterns.items()
        if pattern and (number, pattern) != (0, "all")
    ]
