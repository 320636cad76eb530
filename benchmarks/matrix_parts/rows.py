"""What the matrix holds: its tables, their rows, and why some cells are empty."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.matrix_parts import front_ends as front
from benchmarks.matrix_parts import inputs, structures
from benchmarks.matrix_parts.links import LOCAL, SSH, STANDING, TLS

MB = 10**6
ALWAYS_STANDING = {STANDING: "`submit` and `exec` always use a standing controller: the link is that to its node"}
ONLY_TLS = dict.fromkeys((LOCAL, SSH, STANDING), "PB is served only on the TLS port of a `twistd agent`")


class Row(NamedTuple):
    name: str
    prepare: Callable  # from a size and a link to a `Trial`
    family: str = "commands"  # rows of one table and family do the same work, and are compared
    gaps: dict | None = None  # the cause, by link or by size, of each cell that is not run

    def gap(self, link, size):
        return self.gaps and (self.gaps.get(link) or self.gaps.get(size))

    def without(self, gaps):
        return self._replace(gaps={**(self.gaps or {}), **gaps})


class Table(NamedTuple):
    title: str
    unit: str
    sizes: tuple
    rows: list


# Until `given` has been applied, these take `Work` in place of a size.
RUN = Row("`run`", front.run)
SUBMIT = Row("`submit`", front.submit, gaps=ALWAYS_STANDING)
EXEC = Row("`exec`", front.execute, gaps=ALWAYS_STANDING)
ONE_EXEC = Row("`exec`, one task", lambda work, link: front.execute(work._replace(count=1), link), "", ALWAYS_STANDING)
MAKE = Row("`make`", front.make)
RECIPE = Row("recipe", front.recipe)
NODE_SCRIPTS = Row("recipe, Python node scripts", front.recipe_with_node_script)
SPAWN = Row("`spawn`", front.from_python("spawn"))
PB = Row("PB", front.from_python("broker"), gaps=ONLY_TLS)
CALLS = Row("`Cluster.submit`", front.from_python("submit_calls"), "calls")
MAP = Row("`Cluster.map`", front.from_python("map_calls"), "calls")


def given(work, *rows):
    return [row._replace(prepare=lambda size, link, row=row: row.prepare(work(size), link)) for row in rows]


def short_tasks():
    slow_exec = EXEC.without({100_000: "each call of `exec` starts an interpreter and loads Twisted: hours in all"})
    slow_scripts = NODE_SCRIPTS.without({100_000: "each job starts an interpreter: a quarter of an hour for each cell"})
    rows = given(inputs.short_tasks, RUN, SUBMIT, slow_exec, MAKE, RECIPE, slow_scripts, SPAWN, PB, CALLS, MAP)
    return Table("Short tasks", "tasks", (1, 1000, 100_000), rows)


def large_environments():
    make = MAKE.without(dict.fromkeys((TLS, SSH), "`make` sends no variables to other machines"))
    rows = given(inputs.large_environment, RUN, SUBMIT, ONE_EXEC, make, RECIPE, SPAWN, PB, CALLS, MAP)
    return Table(f"Large environments, {inputs.TASKS_PER_SHAPE} tasks", "bytes", (100_000, MB), rows)


def long_commands():
    rows = given(inputs.long_commands, RUN, SUBMIT, ONE_EXEC, MAKE, RECIPE, SPAWN, PB, CALLS, MAP)
    return Table(f"Long commands, {inputs.TASKS_PER_SHAPE} tasks", "bytes", (10_000, 100_000), rows)


def much_output():
    rows = given(inputs.much_output, RUN, SUBMIT, EXEC, MAKE, RECIPE, SPAWN, PB, CALLS)
    return Table("Output of one task", "bytes", (100 * MB, 1000 * MB), rows)


def small_files():
    rows = [
        Row("`run`, one each way for each task", structures.run_with_a_file_each),
        Row("`spawn`, one each way for each task", structures.spawn_with_a_file_each),
        Row("`spawn`, one folder each way", structures.spawn_with_a_folder, "folder"),
        Row("`make`, sources of one rule", structures.make_from_many_sources, "sources"),
        Row("`make`, included files", structures.make_with_includes, "includes"),
    ]
    return Table("Many small files", "files", (300, 3000), rows)


def chains():
    rows = [
        Row("`make`", structures.make_chain),
        Row("`submit`", structures.submit_chain, gaps=ALWAYS_STANDING),
        Row("pipeline", structures.pipeline),
    ]
    return Table("A chain of dependencies", "deep", (100, 1000), rows)


def fans():
    rows = [Row("`make`", structures.make_fan), Row("`submit`", structures.submit_fan, gaps=ALWAYS_STANDING)]
    return Table("A fan of dependencies, out and in", "wide", (300, 3000), rows)


def mixed_resources():
    rows = given(inputs.mixed_resources, SUBMIT, MAKE, RECIPE, SPAWN, PB, CALLS)
    return Table("Mixed resources, no two tasks alike", "tasks", (100, 1000), rows)


def skewed_times():
    rows = given(inputs.skewed_times, RUN, SUBMIT, MAKE, RECIPE, SPAWN, PB, CALLS, MAP)
    title = f"Skewed run times, one task in {inputs.SLOW_EVERY} of {inputs.SLOW_SECONDS} s"
    return Table(title, "tasks", (100, 1000), rows)


TABLES = [
    table()
    for table in (
        short_tasks,
        large_environments,
        long_commands,
        much_output,
        small_files,
        chains,
        fans,
        mixed_resources,
        skewed_times,
    )
]
