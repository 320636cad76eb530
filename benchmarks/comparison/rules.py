"""The rows of the build tools."""

import functools
import os
import shutil
from pathlib import Path

from benchmarks import make
from benchmarks.comparison.command_lines import our_options
from benchmarks.support.common import in_rotation, sized, timed
from benchmarks.support.virtualenvs import program

RULES, UP_TO_DATE_RULES = sized(3000, 60), sized(1000, 20)
# These two slow down as a build grows, so a small one does them no harm.
FEWER_RULES = dict.fromkeys(("mariobros", "Snakemake"), sized(300, 10))


def build_lines(options):
    snakemake = "--cores 2 --scheduler greedy --max-jobs-per-timespan 100000/1s --drop-metadata --nolock --quiet all"
    lines = {
        **{name: f"jobmesh make {option.replace('-j', '--workers ')}" for name, option in options.items()},
        "GNU make": make.GNU_MAKE,
        "Ninja": "ninja -j2",
        "mariobros": f"{program('mariobros', 'mario')} --local-scheduler --workers 2",
        "Snakemake": f"{program('snakemake', 'snakemake')} {snakemake}",
    }
    return {name: f"{line} >/dev/null 2>&1" for name, line in lines.items()}


def rules(figures):
    def build(name, count):
        """In a new folder. Returns it, and the seconds."""
        folder = make.new_project(make.describe, count, make.COPY)
        return folder, make.checked_build(folder, lines[name], count, make.COPY)

    def rate(name):
        count = FEWER_RULES.get(name, RULES)
        return count / build(name, count)[1]

    def find_nothing_to_do(name, folder):
        def changes():
            return {path.name: path.stat().st_mtime_ns for path in os.scandir(Path(folder, "out"))}

        before, seconds = changes(), timed(f"cd {folder} && {lines[name]}")
        assert changes() == before, f"{name} built something again"
        return seconds

    with our_options() as options:
        lines = build_lines(options)
        if not shutil.which("ninja"):
            del lines["Ninja"]
            figures.left_out["rules"]["Ninja"] = figures.left_out["up_to_date"]["Ninja"] = "it is not on the `PATH`"
        figures.add_all("rules", in_rotation({name: functools.partial(rate, name) for name in lines}))
        built = {name: functools.partial(find_nothing_to_do, name, build(name, UP_TO_DATE_RULES)[0]) for name in lines}
        figures.add_all("up_to_date", in_rotation(built, sized(5, 1)))
