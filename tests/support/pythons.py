"""Finds a second Python. It needs no packages."""

import glob
import os
import shutil
import subprocess
import sys

from tests.support.processes import missing


def other_python():
    """The path and the minor version of one that jobmesh supports, and that differs from this one."""
    pyenv = os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv")
    on_path = [shutil.which(f"python3.{minor}") for minor in range(10, 20)]
    for path in ["/usr/bin/python3", *sorted(glob.glob(f"{pyenv}/versions/3.*/bin/python3")), *on_path]:
        if path and os.access(path, os.X_OK):
            ask = "import sys; print(sys.version_info[1], sys.executable)"
            minor, _, real = subprocess.run([path, "-Sc", ask], capture_output=True, text=True).stdout.partition(" ")
            if minor and 10 <= int(minor) != sys.version_info[1]:
                return real.strip(), f"3.{minor}"
    return missing("a second Python of version 3.10 or later")
