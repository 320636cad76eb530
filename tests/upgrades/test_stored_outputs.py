"""A pipeline's state names our classes: in the pickles of steps' outputs, and through the digests of their inputs.

Each sample is the state that PIPELINE left under the version in its name. Never change one.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import ROOT

PIPELINE = """
from jobmesh.recipes import *

def values():
    job = ComputeJob("north", "true", [1], {"cores": 2})
    return [Parset(text="a = [1..3]"), DataMap([("north", "a.ms", True)]), ClusterDesc("cluster.desc"), job]

class Step(BaseRecipe):
    inputs = {"given": ingredient.Field()}
    outputs = {"made": ingredient.Field()}

    def go(self):
        print("ran")
        self.outputs["made"] = values()

class Line(Pipeline):
    def pipeline_logic(self):
        outputs = self.run_task(Step, given=values(), runtime_directory="/", working_directory="/")
        parset, data_map, cluster, job = outputs["made"]
        print(parset.getIntVector("a", expandable=True), parset.where("a"), get_compute_nodes(cluster))
        print(type(data_map) is DataMap, data_map == [DataProduct("north", "a.ms", True)], job.host, job.resources)

run_recipe(Line, {"runtime_directory": "."})
"""
PRINTED = ["[1, 2, 3] the parset:1 ['n1', 'n2']", "True True north {'cores': 2}"]


def pipeline():
    Path("cluster.desc").write_text("ClusterName = c\nCompute.Nodes = [n1..2]\n")
    Path("pipeline.py").write_text(PIPELINE)
    return subprocess.check_output([sys.executable, "pipeline.py"], text=True).splitlines()


@pytest.mark.parametrize("sample", sorted(os.listdir(ROOT / "tests/stored/pipelines")))
def test_a_step_that_was_given_our_classes_and_returned_them_stays_done(sample):
    os.makedirs("jobs/pipeline")
    shutil.copy(ROOT / "tests/stored/pipelines" / sample, "jobs/pipeline/statefile")
    assert pipeline() == PRINTED


def test_new_state_names_only_the_public_modules():
    assert pipeline() == ["ran", *PRINTED]
    state = Path("jobs/pipeline/statefile").read_bytes()
    assert b"jobmesh.recipes.parset" in state and b"jobmesh.frontend" not in state
