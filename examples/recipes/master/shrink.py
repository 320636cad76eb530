import shlex
import sys
from pathlib import Path
from typing import ClassVar

from jobmesh.recipes import BaseRecipe, ComputeJob, RemoteCommandRecipeMixIn, ingredient, load_data_map

SCRIPT = Path(__file__).resolve().parents[1] / "nodes/shrink.py"


class Shrink(BaseRecipe, RemoteCommandRecipeMixIn):
    """Makes thumbnails beside the pictures in each folder."""

    inputs: ClassVar = {
        "folders": ingredient.FileField("--folders", help="a data map of hosts and their folders"),
        "pattern": ingredient.StringField("--pattern", default="*.jpg", help="which files are pictures"),
        "size": ingredient.IntField("--size", default=128, help="of a thumbnail's longer side, in pixels"),
    }
    outputs: ClassVar = {"count": ingredient.IntField(help="how many thumbnails were made")}

    def go(self):
        super().go()
        command, settings = f"python {shlex.quote(str(SCRIPT))}", [self.inputs["pattern"], self.inputs["size"]]
        places = load_data_map(self.inputs["folders"])
        jobs = self._schedule_jobs(ComputeJob(host, command, [folder, *settings]) for host, folder in places)
        self.outputs["count"] = sum(job.results.get("count", 0) for job in jobs.values())
        return 1 if self.error.is_set() else 0


if __name__ == "__main__":
    sys.exit(Shrink().main())
