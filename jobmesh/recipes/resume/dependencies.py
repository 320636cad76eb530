"""What a step uses besides its inputs: its code, its node scripts, settings, and the files in its data maps.

Each is stamped as the step comes to it, and a rerun compares the stamps.
"""

import functools
import logging
import os
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from jobmesh.protocols.errors import JobmeshError
from jobmesh.recipes import current_step
from jobmesh.recipes.config import Config
from jobmesh.recipes.current_step import NOT_RECORDING, UsageRecorder, recording
from jobmesh.recipes.dispatch import node_commands
from jobmesh.recipes.dispatch.runner import run_jobs
from jobmesh.recipes.jobs import ComputeJob
from jobmesh.recipes.recipe import BaseRecipe
from jobmesh.recipes.resume import code_digest, data_stamps
from jobmesh.recipes.resume.state import Change, DependencyStamps, Key, SettingKind, digest

_OTHER_SCRIPT = re.compile(r".+\.(?:py|sh|bash|pl|R)")


class StepDependencies(UsageRecorder):
    def __init__(self, recipe: BaseRecipe) -> None:
        self._recipe = recipe
        self._outer = current_step.recorder()  # of the step that this step's pipeline is, if it is one
        self._read: dict[Key, str] = {}  # the stamps of what the step only reads
        self._before: dict[Key, str] = {}  # those of its data, as it found them
        self._watched: set[Key] = set()  # the data that it has not made
        self._mapped: dict[str, dict[str, None]] = {}  # by host, the paths that no job has come to yet
        file, self._name, self._code_stamp = _code_of(type(recipe))  # type: ignore[arg-type]
        self._read["code", file, self._name] = self._code_stamp

    def _configs(self) -> dict[SettingKind, Config]:
        return {"setting": self._recipe.config, "task setting": self._recipe._tasks}

    # Comparing.

    def change(self, used: Mapping[Key, str], excused: Collection[Key]) -> tuple[str, dict[Key, Change]]:
        """Why an earlier run no longer stands, if it does not. Changes to `excused` data are returned instead."""
        # By the recipe's name and not its path, so that a project may be moved.
        own = {key for key in used if key[0] == "code" and key[2] == self._name and used[key] == self._code_stamp}
        if used and not own:
            return "its recipe has changed", {}
        with recording(NOT_RECORDING):
            for key, stamp in used.items():
                if key not in own and self._stamp(key) not in (stamp, None):
                    return f"{shown(key)} has changed", {}
        # Data that has gone, as when scratch space is cleared, leaves the result as right as it was.
        found = self._stamp_data(used)
        changed = {key: (used[key], stamp) for key, stamp in found.items() if stamp and stamp != used[key]}
        for key in changed:
            if key not in excused:
                return f"{shown(key)} has changed", {}
        return "", changed

    def _stamp(self, key: Key) -> str | None:
        """None for data, and for code that has no file."""
        match key:
            case "code", file, name if file:
                return code_digest.of_file(file, name)
            case "script", path:
                return _stamp_script(path)
            case "setting" | "task setting" as kind, section, name:
                return digest(self._configs()[kind].as_written(section, name))
        return None

    def _stamp_data(self, keys: Iterable[Key]) -> dict[Key, str]:
        """Leaves out what is no data, and the data on hosts that cannot be asked."""
        by_host: dict[str, list[str]] = {}
        for _, host, path in (key for key in keys if key[0] == "data"):
            by_host.setdefault(host, []).append(path)
        found: dict[Key, str] = {("data", "", path): data_stamps.stamp(path) for path in by_host.pop("", ())}
        hosts, logger = self._recipe._hosts, self._recipe.logger
        if not by_host or hosts is None or self._recipe.inputs["dry_run"]:
            return found
        command = f"python {shlex.quote(data_stamps.__file__)}"
        jobs = {host: ComputeJob(host, command, paths) for host, paths in by_host.items()}
        quiet = logging.Logger(f"{logger.name}: look at the data", logging.CRITICAL)
        with recording(NOT_RECORDING):
            run_jobs(list(jobs.values()), hosts, quiet, max_per_node=0, call_id="")
        for host, job in jobs.items():
            if "stamps" in job.results:
                for path, stamp in zip(job.arguments, job.results["stamps"], strict=True):
                    found["data", host, path] = stamp
            else:
                logger.warning("cannot look at the data on %s, which is taken to be as it was", host)
        return found

    # While the step runs.

    def note_setting(self, config: object, section: str | None, key: str | None) -> None:
        for kind, own in self._configs().items():
            if own is config and (kind, section, key) not in self._read:
                with recording(NOT_RECORDING):
                    values = own.as_written(section, key)
                self._read[kind, section, key] = digest(values)
                if key:
                    self._note_files(filter(os.path.isfile, values.values()))

    def note_data_map(self, places: Iterable[tuple[str, str]]) -> None:
        """This machine may share the files' disk. Their own host is asked only if the step sends it jobs."""
        places = list(places)
        for host, path in places:
            self._mapped.setdefault(host, {})[path] = None
        self._note_files(path for _, path in places)

    def note_jobs(self, jobs: Sequence[ComputeJob], scripts: Mapping[str, str | None]) -> None:
        """`scripts` has the node script that travels with each command."""
        for script in set(filter(None, scripts.values())):
            self._read.setdefault(("script", script), _stamp_script(script))
        others = {command: list(_other_scripts(command, script)) for command, script in scripts.items()}
        self._note_files(path for paths in others.values() for path in paths)
        self._note_data(
            ("data", job.host, path)
            for job in jobs
            if job.host and not self._is_here(job.host)
            for path in (*self._mapped.pop(job.host, ()), *others[job.command])
        )

    def _is_here(self, host: str) -> bool:
        return host == "localhost" and self._recipe._hosts is not None and not self._recipe._hosts.workdir(host)

    def _note_files(self, paths: Iterable[str]) -> None:
        self._note_data(("data", "", os.path.abspath(path)) for path in paths)

    def _note_data(self, keys: Iterable[Key]) -> None:
        self._add(self._stamp_data(key for key in dict.fromkeys(keys) if key not in self._before))

    def _add(self, stamps: Mapping[Key, str]) -> None:
        for key, stamp in stamps.items():
            (self._before if key[0] == "data" else self._read).setdefault(key, stamp)
            if key[0] == "data" and stamp:
                self._watched.add(key)

    # Afterwards.

    def close(self, working_data: Mapping[Key, str]) -> DependencyStamps:
        """`working_data` is what earlier steps have altered. This one may have gone on with it, under any name."""
        before = {**working_data, **self._before}
        after = {**before, **self._stamp_data(before)}
        changed = {key: (before[key], stamp) for key, stamp in after.items() if stamp != before[key]}
        self.pass_on({**self._read, **self._before})
        used = {**self._read, **{key: after[key] for key in self._watched if after[key]}}
        return DependencyStamps(used, changed)

    def pass_on(self, used: Mapping[Key, str], files: Iterable[str] = ()) -> None:
        """A pipeline that is a step of another uses all that its own steps do, also those that it skips."""
        if isinstance(self._outer, StepDependencies):
            self._outer._add(used)
            self._outer._note_files(files)


@functools.lru_cache(256)
def _code_of(recipe: type[BaseRecipe]) -> tuple[str, str, str]:
    """Its file, its name there, and its stamp. They are found once, since the class stays as it was loaded."""
    if not os.path.isfile(recipe._module_file):
        return "", recipe.__qualname__, code_digest.of_class(recipe)
    name = recipe.__qualname__.partition(".")[0]
    return recipe._module_file, name, code_digest.of_file(recipe._module_file, name, recipe._loaded_at)


def _stamp_script(path: str) -> str:
    try:
        return digest(node_commands.files_of(path))
    except JobmeshError:
        return ""


def shown(key: Key) -> str:
    if key[0] == "data":
        _, host, path = key
        return f"{path} on {host}" if host else path
    if key[0] == "code" or key[0] == "script":
        return f"the code of {key[1]}"
    kind, section, name = key
    where = "the configuration" if kind == "setting" else "the task files"
    return " in ".join(filter(None, (name, section and f"[{section}]", where)))


def _other_scripts(command: str, travelling: str | None) -> Iterator[str]:
    """Those that do not travel with the job: they are in another language, or only the host has them."""
    for position, word in enumerate(node_commands.words_of(command)):
        is_script = _OTHER_SCRIPT.fullmatch(word) or (position == 0 and travelling is None and "/" in word)
        if is_script and os.path.realpath(os.path.expanduser(word)) != travelling:
            yield word
