"""What a step uses besides its inputs: its code, its node scripts, settings, and the files in its data maps.

Each is stamped as the step comes to it, and a rerun compares the stamps.
"""

import functools
import logging
import os
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from jobmesh.protocols.errors import JobmeshError
from jobmesh.recipes import current_step
from jobmesh.recipes.data_map import DataProduct
from jobmesh.recipes.dispatch import node_commands
from jobmesh.recipes.jobs import ComputeJob, run_jobs
from jobmesh.recipes.recipe import BaseRecipe
from jobmesh.recipes.resume import code_digest, data_stamps
from jobmesh.recipes.resume.state import Changed, Key, Usage, digest
from jobmesh.recipes.watched_config import WatchedConfig

# The first item of a key, and what follows it.
CODE = "code"  # the file, and the recipe's name in it
SCRIPT = "script"  # the path
SETTING, TASK_SETTING = "setting", "task setting"  # the section and the key, each None for all
DATA = "data"  # the host, which is empty for this machine, and the path
_OTHER_SCRIPT = re.compile(r".+\.(?:py|sh|bash|pl|R)")


class Footprint:
    def __init__(self, recipe: BaseRecipe) -> None:
        self._recipe, self._outer = recipe, current_step.footprint()
        self._fixed: dict[Key, str] = {}  # what the step only reads
        self._before: dict[Key, str] = {}  # its data, as it found them
        self._watched: set[Key] = set()  # those of them that it has not made
        self._mapped: dict[str, dict[str, None]] = {}  # by host, the paths that no job has come to yet
        self._code, stamp = _code_of(type(recipe))  # type: ignore[arg-type]
        self._fixed[self._code] = stamp

    # Comparing.

    def change(self, used: Mapping[Key, str], excused: Collection[Key]) -> tuple[str, Changed]:
        """Why an earlier run no longer stands, if it does not. Changes to `excused` data are returned instead."""
        # By the recipe's name and not its path, so that a project may be moved.
        own = {
            key for key in used if key[0] == CODE and key[2] == self._code[2] and used[key] == self._fixed[self._code]
        }
        if used and not own:
            return "its recipe has changed", {}
        with current_step.recording(None):
            for key, stamp in used.items():
                if key[0] != DATA and key not in own and self._stamp(key) not in (stamp, None):
                    return f"{shown(key)} has changed", {}
        found = self._stamp_data([key for key in used if key[0] == DATA])
        # Data that has gone, as when scratch space is cleared, leaves the result as right as it was.
        changed: Changed = {key: (used[key], stamp) for key, stamp in found.items() if stamp and stamp != used[key]}
        for key in found:
            if key in changed and key not in excused:
                return f"{shown(key)} has changed", {}
        return "", changed

    def _stamp(self, key: Key) -> str | None:
        kind, *place = key
        if kind == CODE:
            return code_digest.of_file(*place) if place[0] else None
        if kind == SCRIPT:
            try:
                return digest(node_commands.files_of(*place))
            except JobmeshError:
                return ""
        return digest((self._recipe.config if kind == SETTING else self._recipe._tasks).as_written(*place))

    def _stamp_data(self, keys: Iterable[Key]) -> dict[Key, str]:
        """Without those on hosts that cannot be asked."""
        by_host: dict[str, list[str]] = {}
        for _, host, path in keys:
            by_host.setdefault(host, []).append(path)
        found: dict[Key, str] = {(DATA, "", path): data_stamps.stamp(path) for path in by_host.pop("", ())}
        hosts, logger = self._recipe._hosts, self._recipe.logger
        if not by_host or hosts is None or self._recipe.inputs["dry_run"]:
            return found
        command = f"python {shlex.quote(data_stamps.__file__)}"
        jobs = [ComputeJob(host, command, paths) for host, paths in by_host.items()]
        with current_step.recording(None):
            run_jobs(jobs, hosts, logging.Logger(f"{logger.name}: look at the data", logging.CRITICAL), 0, "")
        for job in jobs:
            if "stamps" in job.results:
                found.update(
                    zip(((DATA, job.host, path) for path in job.arguments), job.results["stamps"], strict=True)
                )
            else:
                logger.warning("cannot look at the data on %s, which is taken to be as it was", job.host)
        return found

    # While the step runs.

    def note_setting(self, config: WatchedConfig, section: str | None, key: str | None) -> None:
        kinds = {id(self._recipe.config): SETTING, id(self._recipe._tasks): TASK_SETTING}
        if id(config) not in kinds or (kinds[id(config)], section, key) in self._fixed:
            return
        with current_step.recording(None):
            values = config.as_written(section, key)
        self._fixed[kinds[id(config)], section, key] = digest(values)
        if key:
            self.note_files(filter(os.path.isfile, values.values()))

    def note_files(self, paths: Iterable[str]) -> None:
        self._note_data((DATA, "", os.path.abspath(path)) for path in paths)

    def note_products(self, products: Iterable[DataProduct]) -> None:
        """This machine may share their disk. Their own host is asked only if the step sends it jobs."""
        places = [(product.host, path) for product in products for path in product.wanted_files()]
        for host, path in places:
            self._mapped.setdefault(host, {})[path] = None
        self.note_files(path for _, path in places)

    def note_jobs(self, jobs: Sequence[ComputeJob], commands: Mapping[str, node_commands.NodeCommand]) -> None:
        for script in {command.script for command in commands.values() if command.script}:
            self._fixed.setdefault((SCRIPT, script), self._stamp((SCRIPT, script)) or "")
        others = {text: list(_other_scripts(text, command.script)) for text, command in commands.items()}
        self.note_files(path for paths in others.values() for path in paths)
        self._note_data(
            (DATA, job.host, path)
            for job in jobs
            if job.host and not self._is_here(job.host)
            for path in (*self._mapped.pop(job.host, ()), *others[job.command])
        )

    def _is_here(self, host: str) -> bool:
        return host == "localhost" and self._recipe._hosts is not None and not self._recipe._hosts.workdir(host)

    def _note_data(self, keys: Iterable[Key]) -> None:
        self._take(self._stamp_data(key for key in dict.fromkeys(keys) if key not in self._before))

    def _take(self, stamps: Mapping[Key, str]) -> None:
        for key, stamp in stamps.items():
            (self._before if key[0] == DATA else self._fixed).setdefault(key, stamp)
            if key[0] == DATA and stamp:
                self._watched.add(key)

    # Afterwards.

    def close(self, working_data: Mapping[Key, str]) -> Usage:
        """`working_data` is what earlier steps have altered. This one may have gone on with it, under any name."""
        before = {**working_data, **self._before}
        after = {**before, **self._stamp_data(before)}
        changed: Changed = {key: (before[key], stamp) for key, stamp in after.items() if stamp != before[key]}
        if self._outer is not None:
            self._outer._take({**self._fixed, **self._before})
        used = {**self._fixed, **{key: after[key] for key in self._watched if after[key]}}
        return Usage(used, {key for key in used if key in changed}, changed)

    def pass_on(self, used: Mapping[Key, str], files: Iterable[str]) -> None:
        """A pipeline that is a step of another uses all that its own steps do, also those that it skips."""
        if self._outer is not None:
            self._outer._take(used)
            self._outer.note_files(files)


@functools.lru_cache(256)
def _code_of(recipe: type[BaseRecipe]) -> tuple[Key, str]:
    """Once, since the class stays as it was loaded."""
    if not os.path.isfile(recipe._module_file):
        return (CODE, "", recipe.__qualname__), code_digest.of_class(recipe)
    name = recipe.__qualname__.partition(".")[0]
    return (CODE, recipe._module_file, name), code_digest.of_file(recipe._module_file, name, recipe._loaded_at)


def shown(key: Key) -> str:
    kind, *place = key
    if kind == DATA:
        return f"{place[1]} on {place[0]}" if place[0] else str(place[1])
    if kind in (CODE, SCRIPT):
        return f"the code of {place[0]}"
    section, name = place
    where = "the configuration" if kind == SETTING else "the task files"
    return " in ".join(filter(None, (name, section and f"[{section}]", where)))


def products_in(value: Any) -> Iterator[DataProduct]:
    """Those of a data map that is passed as a value, perhaps as the pairs that `load_data_map` gives."""
    if isinstance(value, DataProduct):
        yield value
    elif isinstance(value, tuple) and len(value) == 2 and all(isinstance(item, str) for item in value):
        yield DataProduct(*value)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from products_in(item)


def _other_scripts(command: str, travelling: str | None) -> Iterator[str]:
    """Those that do not travel with the job: they are in another language, or only the host has them."""
    for position, word in enumerate(node_commands.words_of(command)):
        is_script = _OTHER_SCRIPT.fullmatch(word) or (position == 0 and travelling is None and "/" in word)
        if is_script and os.path.realpath(os.path.expanduser(word)) != travelling:
            yield word
