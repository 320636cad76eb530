"""Puts the thumbnails in one folder of this host together on one sheet."""

import sys
from pathlib import Path

from jobmesh.recipes import NodeTask, catch_segfaults


class ContactSheet(NodeTask):
    def run(self, montage, folder, pattern, name, overwrite):
        sheet = Path(folder, name).absolute()
        images = sorted(path for path in sheet.parent.glob(pattern) if path != sheet)
        if not images:
            self.logger.error("nothing in %s matches %s", folder, pattern)
            return 1
        if sheet.exists() and not overwrite:
            self.logger.error("%s exists: --overwrite replaces it", sheet)
            return 1
        self.logger.info("putting %d images on %s", len(images), sheet)
        # Under another name until it is whole, so that a killed job leaves no half sheet.
        draft = sheet.with_name(f".{name}.draft")
        catch_segfaults([montage, *images, "-geometry", "+2+2", f"{sheet.suffix[1:]}:{draft}"], None, None, self.logger)
        draft.replace(sheet)
        self.outputs["sheet"] = str(sheet)
        return 0


if __name__ == "__main__":
    sys.exit(ContactSheet(*sys.argv[1:4]).run_with_stored_arguments())
