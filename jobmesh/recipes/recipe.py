"""Recipes: one step of a pipeline, which declares its inputs and outputs and sends jobs to hosts."""

import configparser
import contextlib
import itertools
import logging
import os
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any

from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.quantities import parse_integer
from jobmesh.recipes import command_line
from jobmesh.recipes import ingredient as fields
from jobmesh.recipes.command_line import PipelineQuit
from jobmesh.recipes.config import FRAMEWORK_SECTIONS, Config, fill, fill_from, find_config
from jobmesh.recipes.dispatch.hosts import Hosts, RecipeOptions
from jobmesh.recipes.dispatch.runner import run_jobs
from jobmesh.recipes.ingredient import IngredientError, Ingredients
from jobmesh.recipes.jobs import ComputeJob, NoResult, pretend
from jobmesh.recipes.parset import Parset

BAD_INPUT_STATUS = 2
STANDARD_INPUTS: dict[str, fields.Field] = {
    "job_name": fields.StringField("-j", "--job-name", optional=True, help="a name for this run"),
    "config": fields.FileField(
        "-c", "--config", optional=True, help="(default: pipeline.cfg beside the script, or ~/.pipeline.cfg, or none)"
    ),
    "task_files": fields.FileList("-t", "--task-file", optional=True, help="files with the inputs of tasks"),
    "runtime_directory": fields.FileField(
        "-r", "--runtime-directory", optional=True, help="where a pipeline keeps its state (default: here)"
    ),
    "working_directory": fields.StringField(
        "-w", "--working-directory", optional=True, help="a scratch directory, for the recipe to use"
    ),
    "start_time": fields.StringField("--start-time", optional=True, help="(default: now)"),
    "dry_run": fields.Flag("-n", "--dry-run", default=False, help="log jobs, and run none"),
    "args": fields.ListField(default=[]),
}


class _ErrorFlag(threading.Event):
    def isSet(self) -> bool:
        """The spelling that recipes use, which Python has deprecated."""
        return self.is_set()


class BaseRecipe:
    """Subclass it, declare `inputs` and `outputs` as dictionaries of fields, and define `go`."""

    # Fields in the class, and their values in an instance.
    inputs: Any = STANDARD_INPUTS
    outputs: Any = {}  # noqa: RUF012

    # Where its code came from, and when: the file may be edited while a pipeline runs.
    _module_file, _loaded_at = "", 0.0

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        file = getattr(sys.modules.get(cls.__module__), "__file__", None)
        cls._module_file, cls._loaded_at = os.path.abspath(file) if file else "", time.time()

    def __init__(self) -> None:
        kind = type(self)
        self.name = kind.__name__
        self.__file__ = kind._module_file or os.path.abspath(sys.argv[0])
        declared = [vars(parent).get("inputs", {}) for parent in reversed(kind.__mro__)]
        self.inputs = Ingredients({name: field for each in declared for name, field in each.items()}, "input")
        self.outputs = Ingredients(kind.outputs, "output")
        self.config = Config()
        self.logger = logging.getLogger(self.name)
        self.error = _ErrorFlag()
        self._tasks = Config()
        self._hosts: Hosts | None = None
        self._step = ""  # names a step of a pipeline, the same in each run
        self._calls = itertools.count()

    def go(self) -> int | None:
        """Override it, call this one first, and return 0 for success."""
        if self._hosts is None:  # It is called without `main`.
            self._prepare_hosts(RecipeOptions())
        return 0

    def main(self, arguments: Sequence[str] | None = None) -> int:
        """Runs the recipe as a program, and returns its exit status."""
        try:
            with command_line.quitting_on_signals():
                options = self._read_command_line(sys.argv[1:] if arguments is None else arguments)
                hosts = self._prepare_hosts(options)
                with command_line.logging_to(self.config, self.logger, options.debug), contextlib.closing(hosts):
                    return self._run_and_report()
        except JobmeshError as error:
            print(f"{self.name}: {error}", file=sys.stderr)
            return BAD_INPUT_STATUS
        except KeyboardInterrupt as interrupt:
            print(f"{self.name}: interrupted", file=sys.stderr)
            return getattr(interrupt, "status", PipelineQuit.status)

    def _read_command_line(self, arguments: Sequence[str]) -> RecipeOptions:
        standard = [*STANDARD_INPUTS.values()]
        options = command_line.parse(arguments, self.inputs, standard, vars(type(self)).get("__doc__"))
        for name in dict.fromkeys((self.name, self._script_name)):
            # A pipeline's own parset may have that name too, and holds no options.
            path = f"{name}.parset"
            if os.path.isfile(path) and os.path.realpath(path) not in map(os.path.realpath, self.inputs["args"]):
                parset = Parset(path)
                fill(self.inputs, ((key, parset[key], parset.where(key)) for key in parset))
        return options

    def _prepare_hosts(self, options: RecipeOptions) -> Hosts:
        """Reads the configuration first, which has a say in how they are reached."""
        self._configure(find_config(self.__file__))
        _, method, place = self.config.setting("remote", "method") or ("", "ssh", "")
        if method.lower() not in ("ssh", "local"):
            raise JobmeshError(f"{place}: the method must be ssh or local; for other nodes use -S, as in -S slurm://")
        self._hosts = Hosts(options, self.logger.warning, all_local=method.lower() == "local")
        return self._hosts

    @property
    def _script_name(self) -> str:
        return os.path.splitext(os.path.basename(self.__file__))[0]

    def _default_job_name(self) -> str:
        return self._script_name

    def _configure(self, usual_files: list[str], runtime_directory: str = "") -> None:
        """Reads the configuration and the task files, and completes the inputs from them."""
        inputs = self.inputs
        config = self.config = Config([inputs["config"]] if self._given("config") else usual_files)
        config.predefine(cwd=os.getcwd())
        for name, default in (
            ("job_name", self._default_job_name()),
            ("start_time", time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime())),
            ("runtime_directory", runtime_directory or os.getcwd()),
            ("working_directory", os.getcwd()),
        ):
            if self._given(name):
                config.predefine(**{name: str(inputs[name])})
            elif name not in config.defaults():
                config.predefine(**{name: default})
        if not config.has_option("layout", "job_directory"):
            config.read_dict({"layout": {"job_directory": "%(runtime_directory)s/jobs/%(job_name)s"}})
        fill(inputs, config.settings("DEFAULT", ["task_files"]))
        self._tasks = Config(inputs.get("task_files") or (), config.defaults())
        self._complete_inputs(self._own_task())

    def _is_standard(self, name: str) -> bool:
        """False if the recipe has declared an input of its own under that name."""
        return self.inputs.fields[name] is STANDARD_INPUTS[name]

    def _given(self, name: str) -> bool:
        """Whether a standard input has a value. A recipe may declare its own `config`, for another purpose."""
        return bool(self.inputs.is_set(name) and self.inputs[name] and (self._is_standard(name) or name != "config"))

    def _own_task(self) -> str:
        """The section of the task files that is about this recipe, when it runs by itself."""
        names, tasks = (self.name, self._script_name), self._tasks
        found = [name for name in names if tasks.has_section(tasks.section_named(name))][:1] or [
            task for task in tasks.sections() if tasks.get(task, "recipe", raw=True, fallback="") in names
        ]
        if len(found) > 1:
            raise JobmeshError(f"the tasks {' and '.join(found)} both use this recipe: name one [{self.name}]")
        return found[0] if found else ""

    def _complete_inputs(self, task: str, inherited: Iterable[tuple[str, Any]] = ()) -> None:
        inputs = self.inputs
        fill_from(inputs, self._tasks, task)
        fill_from(inputs, self._tasks, "DEFAULT")
        fill(inputs, ((name, value, "the pipeline") for name, value in inherited))
        for section in (self.name, self._script_name):
            if section.lower() not in FRAMEWORK_SECTIONS:
                fill_from(inputs, self.config, section)
        fill_from(inputs, self.config, "DEFAULT")
        fill(inputs, self.config.settings("DEFAULT", filter(self._is_standard, STANDARD_INPUTS)))
        if missing := inputs.missing():
            names = [f"{name} ({command_line.options_of(name, inputs.fields[name])[-1]})" for name in missing]
            noun = "inputs" if len(names) > 1 else "input"
            raise IngredientError(f"no value was given for the {noun} {', '.join(names)}")
        dict(inputs)  # Reading a default checks it.

    def _run(self) -> int:
        """Calls `go`, and checks its outputs."""
        try:
            returned = self.go()
        except NoResult as missing_result:
            self.logger.info("the dry run of %s ends where it needs a job's result %s", self.name, missing_result)
            return 0
        if returned is None:
            returned = int(self.error.is_set())
        if returned == 0 and (missing := self.outputs.missing()) and not self.inputs["dry_run"]:
            raise IngredientError(f"{self.name} ended without setting its output {', '.join(missing)}")
        if not isinstance(returned, int):
            raise JobmeshError(f"{self.name}.go() must return 0 for success, not {returned!r:.200}")
        return int(returned) if 0 <= returned < 256 else 1

    def _run_and_report(self) -> int:
        try:
            status = self._run()
            for name, value in self.outputs.items() if status == 0 else ():
                self.logger.info("output %s = %.1000r", name, value)
            return status
        except JobmeshError as error:
            self.logger.error("%s", error)
        except configparser.Error as error:
            self.logger.error("the configuration: %s", error)
        except Exception:
            self.logger.exception("%s failed", self.name)
        self.outputs = Ingredients(self.outputs.fields, "output")
        return 1


class RemoteCommandRecipeMixIn:
    """Lets a recipe send jobs to hosts."""

    def _schedule_jobs(self, jobs: Iterable[ComputeJob], max_per_node: int | None = None) -> dict[int, ComputeJob]:
        """Blocks until all have ended. A job that fails sets `error`, and the others go on."""
        assert isinstance(self, BaseRecipe)
        hosts = self._hosts or self._prepare_hosts(RecipeOptions())
        jobs = list(jobs)
        limit: object = max_per_node or 0
        name = "max_per_node"
        if not limit and (setting := self.config.setting("remote", name)):
            _, limit, place = setting
            name = f"{place}: {name}"
        most = parse_integer(str(limit), f"{name} must be a whole number, not {limit!r}")
        if self.inputs["dry_run"]:
            pretend(jobs, self.logger)
        else:
            call_id = self._step and f"{self._step}-{next(self._calls)}"
            run_jobs(jobs, hosts, self.logger, most, call_id)
        if any(job.results["returncode"] for job in jobs):
            self.error.set()
        return dict(enumerate(jobs))
