"""The user's recipe, or pipeline, for the cells that need one. It reads the file `order`."""

import pickle
import shlex
import sys
from typing import ClassVar

from jobmesh.recipes import BaseRecipe, ComputeJob, Pipeline, RemoteCommandRecipeMixIn, ingredient


class Jobs(BaseRecipe, RemoteCommandRecipeMixIn):
    def go(self):
        super().go()
        command = shlex.join(order["argv"])
        resources = [{"cores": cpus, "memory": f"{mib}M"} for cpus, mib, _ in order["needs"] or ()]
        self._schedule_jobs(ComputeJob(None, command, [n], *resources[n : n + 1]) for n in range(order["count"]))


class Step(BaseRecipe, RemoteCommandRecipeMixIn):
    inputs: ClassVar = {"number": ingredient.IntField("--number")}
    outputs: ClassVar = {"next": ingredient.IntField()}

    def go(self):
        super().go()
        self._schedule_jobs([ComputeJob(None, "/bin/true")])
        self.outputs["next"] = self.inputs["number"] + 1


class Chain(Pipeline):
    def pipeline_logic(self):
        number = 0
        while number < order["steps"]:
            print(number)
            number = self.run_task(Step, number=number)["next"]


if __name__ == "__main__":
    with open("order", "rb") as file:
        order = pickle.load(file)
    sys.exit((Chain if order["steps"] else Jobs)().main())
