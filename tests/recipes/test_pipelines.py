"""Which steps a pipeline runs again."""

import os
import sys
from pathlib import Path
from typing import ClassVar

import pytest

from jobmesh import JobmeshError
from jobmesh.recipes import BaseRecipe, DataMap, Pipeline, PipelineRecipeFailed, ingredient, run_recipe
from tests.support.recipes import run, write


class Step(BaseRecipe):
    ran: ClassVar = []
    actions: ClassVar = {}
    inputs: ClassVar = {
        "label": ingredient.StringField(),
        "value": ingredient.Field(default=None),
        "data": ingredient.FileField(optional=True),
    }
    outputs: ClassVar = {"value": ingredient.Field()}

    def go(self):
        self.ran.append(self.inputs["label"])
        self.outputs["value"] = self.inputs["value"]
        return self.actions.pop(self.inputs["label"], lambda: 0)()


def play(logic, actions=None, **inputs):
    """Returns the labels of the steps that ran."""
    Step.ran.clear()
    Step.actions.update(actions or {})
    try:
        run_recipe(type("Line", (Pipeline,), {"pipeline_logic": logic}), {"runtime_directory": ".", **inputs})
    except PipelineRecipeFailed:
        Step.ran.append("!")
    return "".join(Step.ran)


def steps(**inputs):
    def logic(self):
        for label, values in inputs.items():
            assert self.run_task(Step, label=label, **values) == {"value": values.get("value")}

    return logic


def test_a_failed_or_changed_step_runs_again_with_all_after_it():
    value = {"x": {1, 2}, "map": DataMap([("a", "b")])}
    first, second = (steps(a={"value": value}, b={"value": number}, c={}) for number in (1, 2))
    assert play(first, {"b": lambda: 1 / 0}) == "ab!"
    assert play(first, {"c": lambda: 3}) == "bc!"
    assert [play(first), play(first), play(second), play(second, restart=True)] == ["c", "", "bc", "abc"]
    # Half of what b wrote may now be for the other value.
    assert [play(first, {"b": lambda: 1}), play(second)] == ["b!", "bc"]
    value["map"][0].skip = True
    assert [play(second, dry_run=True), play(second), play(second, job_name="other")] == ["abc", "abc", "abc"]


def test_files_that_inputs_name():
    write("notes", "1"), write("set/table", "1")
    logic = steps(a={"value": ["notes"]}, b={"data": "set"}, c={"value": "product"})
    making = {"c": lambda: write("product", "1") and 0}
    assert play(logic, making) == "abc"
    write("notes", "1"), write("product", "edited")
    assert play(logic) == ""
    os.unlink("product")
    assert play(logic, making) == "c"
    write("set/more", "")
    assert play(logic) == "bc"
    write("notes", "2")
    assert play(logic) == "abc"


def test_what_the_steps_do_to_their_own_files_is_no_change():
    write("table", "0")
    logic = steps(a={"data": "table"}, b={"data": "table"}, c={"data": "."})
    assert play(logic, {label: lambda label=label: write("table", label) and 0 for label in "ab"}) == "abc"
    assert play(logic) == ""
    write("table", "0")
    assert play(logic) == "abc"


def test_a_pipeline_as_a_step():
    inner = type("Inner", (Pipeline,), {"pipeline_logic": steps(x={}, y={})})

    def outer(value):
        def logic(self):
            self.run_task(Step, label="a", value=value)
            self.run_task(inner)

        return logic

    assert [play(outer(1), {"y": lambda: 1}), play(outer(1)), play(outer(1)), play(outer(2))] == [
        "axy!",
        "y",
        "",
        "axy",
    ]


def test_damaged_state_is_refused_and_kept():
    logic = steps(a={})
    play(logic, job_name="j")
    state = Path("jobs/j/statefile")
    whole = state.read_bytes()
    damages = [(whole[:size], "is damaged") for size in range(0, len(whole), 23)]
    for data, message in [*damages, (whole.replace(b"state 3", b"state 4"), "another version")]:
        state.write_bytes(data)
        with pytest.raises(JobmeshError, match=f"{message}.*--restart"):
            play(logic, job_name="j")
        assert state.read_bytes() == data
    assert play(logic, job_name="j", restart=True) == "a"


def test_a_failure_while_saving_keeps_the_earlier_state(monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    logic = steps(a={}, b={})
    with monkeypatch.context() as patch, pytest.raises(JobmeshError, match=r"statefile: No space"):
        play(logic, {"b": lambda: patch.setattr(os, "fsync", full)}, job_name="j")
    assert sorted(os.listdir("jobs/j")) == ["statefile"]
    assert play(logic, job_name="j") == "b"


def test_what_a_crash_leaves_of_an_unfinished_save_is_ignored():
    play(steps(a={}), job_name="j")
    with open("jobs/j/statefile", "ab") as state:
        state.write(b"half an entry")
    assert [play(steps(a={}, b={}, c={}), job_name="j") for _ in range(2)] == ["bc", ""]


def test_a_step_that_deletes_the_state_loses_nothing():
    logic = steps(a={}, b={}, c={})
    assert [play(logic, {"b": lambda: os.unlink("jobs/j/statefile")}, job_name="j"), play(logic, job_name="j")] == [
        "abc",
        "",
    ]


def test_a_step_writes_no_more_for_the_steps_before_it():
    def bytes_written(count):
        def so_far():
            return int(Path("/proc/thread-self/io").read_text().partition("wchar:")[2].split()[0])

        before = so_far()
        play(steps(**{str(number): {} for number in range(count)}), job_name=f"j{count}")
        return so_far() - before

    assert bytes_written(200) < 12 * bytes_written(20)


def test_only_one_run_at_a_time():
    def second_run(self):
        with pytest.raises(JobmeshError, match="running already"):
            play(steps(a={}))
        self.run_task(Step, label="b")

    assert play(second_run) == "b"


def test_tasks_come_from_the_task_files(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write(
        "library/master/copy.py",
        "from jobmesh.recipes import BaseRecipe, ingredient\n"
        "class copy(BaseRecipe):\n"
        "    inputs = {'a': ingredient.IntField(), 'b': ingredient.StringField(), "
        "'c': ingredient.IntField(default=3)}\n"
        "    outputs = {'seen': ingredient.DictField()}\n"
        "    def go(self):\n"
        "        self.outputs['seen'] = dict(self.inputs)\n",
    )
    write("tasks.cfg", "[first]\nrecipe = copy\na = 1\nb = %(job_name)s\n[bad]\nrecipe = copy\na = x\n")
    write("site.cfg", "[DEFAULT]\nrecipe_directories = [library]\ntask_files = [tasks.cfg]\n")

    class Line(Pipeline):
        def pipeline_logic(self):
            seen = self.run_task("first", ["x.ms"], a=self.parset.getInt("a"))["seen"]
            assert [seen[key] for key in ("a", "b", "c", "args", "working_directory")] == [7, "obs", 3, ["x.ms"], "/w"]
            for task, message in [("bad", r"bad: .* a cannot be 'x' \(tasks.cfg:7\)"), ("gone", "no task or recipe")]:
                with pytest.raises(JobmeshError, match=message):
                    self.run_task(task)
            return 5

    assert Line().main([write("obs.parset", "a = 7"), "-c", "site.cfg", "-w", "/w"]) == 5
    assert Path("jobs/obs/statefile").exists()


def test_equal_inputs_are_recognised_by_another_process():
    script = write(
        "line.py",
        "import dataclasses, sys\nfrom jobmesh.recipes import *\n"
        "@dataclasses.dataclass\nclass Beam:\n    stations: set\n"
        "class Echo(BaseRecipe):\n    inputs = outputs = {'beam': ingredient.Field()}\n"
        "    def go(self):\n        print('ran')\n        self.outputs['beam'] = self.inputs['beam']\n"
        "class Line(Pipeline):\n    def pipeline_logic(self):\n"
        "        beam = Beam(set('abcdefgh'))\n        assert self.run_task(Echo, beam=beam)['beam'] == beam\n"
        "sys.exit(Line().main())\n",
    )
    assert [run(script, env={**os.environ, "PYTHONHASHSEED": seed})[0] for seed in "12"] == ["ran\n", ""]
