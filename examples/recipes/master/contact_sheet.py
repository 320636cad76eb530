import shlex
import sys
from pathlib import Path
from typing import ClassVar

from jobmesh.recipes import BaseRecipe, ComputeJob, RemoteCommandRecipeMixIn, ingredient, load_data_map

SCRIPT = Path(__file__).resolve().parents[1] / "nodes/contact_sheet.py"


class ContactSheet(BaseRecipe, RemoteCommandRecipeMixIn):
    """Makes one sheet of the thumbnails in each folder, on the host that holds the folder."""

    inputs: ClassVar = {
        "folders": ingredient.FileField("--folders", help="a data map of hosts and their folders"),
        "pattern": ingredient.StringField("--pattern", default="*.thumb.png", help="which files are thumbnails"),
        "name": ingredient.StringField("--name", default="sheet.png", help="of the sheet in each folder"),
        "overwrite": ingredient.BoolField("--overwrite", default=False, help="replace a sheet that exists"),
        "montage": ingredient.StringField("--montage", default="montage", help="ImageMagick's program, on the hosts"),
    }
    outputs: ClassVar = {"sheets": ingredient.ListField(help="the host and path of each sheet")}

    def go(self):
        super().go()
        montage, *rest = (self.inputs[name] for name in ("montage", "pattern", "name", "overwrite"))
        jobs = [
            ComputeJob(host, f"python {shlex.quote(str(SCRIPT))}", [montage, folder, *rest])
            for host, folder in load_data_map(self.inputs["folders"])
        ]
        self._schedule_jobs(jobs)
        if self.error.is_set():
            return 1
        self.outputs["sheets"] = [(job.host, job.results.get("sheet")) for job in jobs]
        return 0


if __name__ == "__main__":
    sys.exit(ContactSheet().main())
