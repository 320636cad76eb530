"""Makes a thumbnail of each picture in one folder of this host."""

import sys
from pathlib import Path

from jobmesh.recipes import NodeTask, catch_segfaults


class Shrink(NodeTask):
    def run(self, folder, pattern, size):
        pictures = [path for path in Path(folder).absolute().glob(pattern) if not path.match("*.thumb.png")]
        for picture in pictures:
            thumbnail = f"{picture}.thumb.png"
            catch_segfaults(["convert", picture, "-thumbnail", f"{size}x{size}", thumbnail], None, None, self.logger)
        self.logger.info("shrank %d pictures in %s", len(pictures), folder)
        self.outputs["count"] = len(pictures)


if __name__ == "__main__":
    sys.exit(Shrink(*sys.argv[1:4]).run_with_stored_arguments())
