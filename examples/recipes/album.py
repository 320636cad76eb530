import sys

from jobmesh.recipes import Pipeline


class Album(Pipeline):
    """Shrinks each host's pictures, then makes its sheet. Run it again after a crash, and it resumes.

    Its argument is a parset with `folders` (a data map), and perhaps `pattern`, `size` and `montage`.
    """

    def pipeline_logic(self):
        parset = self.parset
        folders, montage = parset.getString("folders"), parset.getString("montage", "montage")
        shrunk = self.run_task(
            "shrink", folders=folders, pattern=parset.getString("pattern", "*.jpg"), size=parset.getInt("size", 128)
        )
        made = self.run_task("contact_sheet", folders=folders, montage=montage, overwrite=True)
        self.logger.info("%d pictures are on %d sheets", shrunk["count"], len(made["sheets"]))


if __name__ == "__main__":
    sys.exit(Album().main())
