"""Pipelines: recipes that run other recipes in turn, and resume where they stopped."""

import contextlib
import functools
import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterable
from typing import Any

from jobmesh.protocols.errors import JobmeshError
from jobmesh.recipes import current_step
from jobmesh.recipes.data_map import places_in
from jobmesh.recipes.ingredient import FileField, FileList, Flag, IngredientError, ListField
from jobmesh.recipes.parset import Parset
from jobmesh.recipes.recipe import STANDARD_INPUTS, BaseRecipe
from jobmesh.recipes.resume.dependencies import StepDependencies, shown
from jobmesh.recipes.resume.state import PipelineState, StepCall, digest, paths_in

# These differ from run to run, or count through the values that they supply.
_INCIDENTAL = ("start_time", "config", "task_files", "runtime_directory", "dry_run")


class PipelineRecipeFailed(JobmeshError):
    """A step has not succeeded."""


class Pipeline(BaseRecipe):
    """Subclass it, and define `pipeline_logic` as a sequence of `run_task` calls."""

    inputs: Any = {"restart": Flag("--restart", default=False, help="run every step, even if it is done")}  # noqa: RUF012
    _state_folder = ""  # below the job's, for a pipeline that is a step of another

    def pipeline_logic(self) -> int | None:
        raise NotImplementedError(f"{self.name} must define pipeline_logic()")

    @functools.cached_property
    def parset(self) -> Parset:
        """The file that the first argument names. It is empty if there is no argument."""
        return Parset(*self.inputs["args"][:1])

    def _default_job_name(self) -> str:
        first = next(iter(self.inputs["args"]), "")
        return os.path.splitext(os.path.basename(os.path.normpath(first)))[0] if first else self._script_name

    def go(self) -> int | None:
        super().go()
        folder = os.path.expanduser(self.config.value("layout", "job_directory"))
        self._state = PipelineState(
            os.path.join(folder, self._state_folder), self.inputs["restart"], read_only=self.inputs["dry_run"]
        )
        try:
            return self.pipeline_logic()
        finally:
            self._state.close()

    def run_task(
        self, task: str | type[BaseRecipe], datafiles: Iterable[object] = (), /, **overrides: object
    ) -> dict[str, Any]:
        """Runs a task of the task files, or a recipe, unless an earlier run has. Returns its outputs."""
        name = task if isinstance(task, str) else task.__name__
        recipe = self._prepare(name, task, {"datafiles": datafiles, **overrides})
        incidental = set(filter(recipe._is_standard, _INCIDENTAL))
        values = {key: value for key, value in recipe.inputs.items() if key not in incidental}
        state = self._state
        call = _describe(name, recipe, values, state)
        dependencies = StepDependencies(recipe)
        reason = state.why_run(call)
        # A pipeline whose inputs are what they were finds out by itself which of its steps to run.
        if isinstance(recipe, Pipeline) and reason is not None and not state.was_begun(call):
            recipe.inputs["restart"] = True
        if reason is None and not (reason := self._change(dependencies)):
            self.logger.info("%s is done already", name)
            dependencies.pass_on(state.next_step.used, state.next_step.files_read)
            return state.skip()
        self.logger.info("running %s%s", name, reason and f" again: {reason}")
        state.begin(call, resumable=isinstance(recipe, Pipeline))
        recipe._step = digest((os.uname().nodename, state.path, state.done))[:24]
        dependencies.note_data_map(places_in(values))
        try:
            with current_step.recording(dependencies):
                _run_step(name, recipe)
        except (PipelineRecipeFailed, KeyboardInterrupt):
            with contextlib.suppress(JobmeshError):  # The step's own failure says more.
                state.fail(call, dependencies.close(state.working_data()))
            raise
        outputs = dict(recipe.outputs)
        step = state.finish(call, outputs, dependencies.close(state.working_data()))
        dependencies.pass_on(step.used, step.files_read)
        return {**dict.fromkeys(recipe.outputs.missing()), **outputs}  # Only a dry run leaves any missing.

    def _change(self, dependencies: StepDependencies) -> str:
        """What the next step used, besides its inputs, that is no longer as it was. Empty if there is nothing."""
        reason, excused = dependencies.change(self._state.next_step.used, self._state.in_doubt())
        if excused:
            self.logger.warning(
                "%s has changed, which is put down to the step that was killed: if it was you, pass --restart",
                shown(next(iter(excused))),
            )
            self._state.accept(excused.items())
        return reason

    def _prepare(self, name: str, task: str | type[BaseRecipe], overrides: dict[str, Any]) -> BaseRecipe:
        section = self._tasks.section_named(name)
        kind = self._find_recipe(self._tasks.value(section, "recipe", name)) if isinstance(task, str) else task
        recipe = kind()
        recipe.config, recipe._tasks, recipe._hosts = self.config, self._tasks, self._hosts
        recipe.logger = self.logger.getChild(name)
        datafiles = overrides.pop("datafiles")
        args = [datafiles] if isinstance(datafiles, str | os.PathLike) else list(datafiles or ())
        if args:
            overrides.setdefault("args", args)
        if self.inputs["dry_run"]:  # A task file's `dry_run = False` must not undo -n.
            overrides["dry_run"] = True
        standard = filter(recipe._is_standard, STANDARD_INPUTS)
        inherited = [(key, self.inputs[key]) for key in standard if key != "args" and key in self.inputs]
        try:
            for key, value in overrides.items():
                recipe.inputs.assign(key, value, "run_task")
            recipe._complete_inputs(name, inherited)
        except IngredientError as error:
            raise IngredientError(f"{name}: {error}") from None
        if isinstance(recipe, Pipeline):
            recipe._state_folder = os.path.join(self._state_folder, f"{self._state.done}-{name}")
        return recipe

    def _find_recipe(self, name: str) -> type[BaseRecipe]:
        here = os.path.dirname(self.__file__)
        listed = ListField().check(self.config.value("DEFAULT", "recipe_directories"))
        folders = [os.path.join(os.path.expanduser(top), below) for top in (*listed, here) for below in ("master", "")]
        for path in (os.path.abspath(os.path.join(folder, f"{name}.py")) for folder in folders):
            if os.path.isfile(path):
                return _load_recipe(path, name)
        raise JobmeshError(f"there is no task or recipe {name}: looked for {name}.py in {', '.join(folders)}")


def _describe(name: str, recipe: BaseRecipe, values: dict[str, object], state: PipelineState) -> StepCall:
    try:
        inputs = {key: digest(value) for key, value in values.items()} | {"recipe": recipe.name}
    except Exception as error:
        raise IngredientError(f"{name}: its inputs must be values that can be pickled: {error}") from None
    # A directory counts only where it is declared as data: any other may be a place that steps write to.
    fields = recipe.inputs.fields
    data = [values[key] for key in values if key == "args" or isinstance(fields[key], FileField | FileList)]
    declared = set(paths_in(data))
    paths = [path for path in paths_in(values) if path in declared or not os.path.isdir(path)]
    return StepCall(name, inputs, {path: state.stamp(path) for path in paths}, declared)


def _run_step(name: str, recipe: BaseRecipe) -> None:
    try:
        status = recipe._run()
    except JobmeshError as error:
        raise PipelineRecipeFailed(f"{name} failed: {error}") from error
    except Exception as error:
        recipe.logger.exception("%s failed", name)
        raise PipelineRecipeFailed(f"{name} failed: {type(error).__name__}: {error}") from error
    if status:
        raise PipelineRecipeFailed(f"{name} failed with status {status}")


def _load_recipe(path: str, name: str) -> type[BaseRecipe]:
    # Under a name of its own: a recipe may be called `copy` or `select`.
    module_name = f"jobmesh_recipe_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"
    if module_name not in sys.modules:
        spec = importlib.util.spec_from_file_location(module_name, path)
        assert spec is not None and spec.loader is not None
        if os.path.dirname(path) not in sys.path:
            sys.path.append(os.path.dirname(path))
        module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[module_name]
            raise
    members = vars(sys.modules[module_name])
    recipes = {key: each for key, each in members.items() if isinstance(each, type) and issubclass(each, BaseRecipe)}
    own = [recipes[name]] if name in recipes else [each for each in recipes.values() if each.__module__ == module_name]
    if len(own) != 1:
        raise JobmeshError(f"{path} must define one recipe, or one that is named {name}")
    return own[0]
