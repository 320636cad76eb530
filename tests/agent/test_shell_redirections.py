"""A line that only redirects does without its shell, and nobody can tell."""

import os
import subprocess

from jobmesh.agent.keeper.shell import redirected
from tests.support.builds import tree, write
from tests.support.processes import jobmesh

WITHOUT_SHELL = [
    "cat in > a",
    "tr a-z A-Z < in > b",
    "cat in >> log",
    "cat in > c > d",
    "echo 'x  y' 2 > e",
    "cat in > absent/f",
    "cat < absent > g",
    "no-such-program > h",
    "cat in > /dev/stderr",
    "cat in > link",
]
WITH_SHELL = [
    "echo -n x > i",
    "echo 'a\\n' > j",
    "cat absent 2> k",
    "echo 'a > l'",
    "cat in > *.txt",
    "pwd > /dev/null",
]


def test_redirections_do_what_the_shell_would(tmp_path):
    assert all(redirected(line.encode(), {}) for line in WITHOUT_SHELL)
    assert not any(redirected(line.encode(), {}) for line in WITH_SHELL)
    for side in ("bash", "ours"):
        write({f"{side}/{name}": "text\n" for name in ("in", "log", "a", "only.txt")})
        os.symlink("linked", f"{side}/link")
    lines = WITHOUT_SHELL + WITH_SHELL
    runs = [subprocess.run(["/bin/bash", "-c", line], cwd="bash", capture_output=True, text=True) for line in lines]
    done = jobmesh("run", "-k", ":::", *lines, cwd="ours", status=sum(run.returncode != 0 for run in runs))
    assert done.stdout == "".join(run.stdout for run in runs)
    assert done.stderr == "".join(run.stderr for run in runs)
    assert tree(tmp_path / "ours") == tree(tmp_path / "bash")


def test_a_fifo_is_left_to_the_shell():
    os.mkfifo("fifo")
    assert "time limit" in jobmesh("run", "--timeout", "0.2", ":::", "cat < fifo", status=1).stderr
