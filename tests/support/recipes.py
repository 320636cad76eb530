"""Writing small recipes and node scripts, and running them as users do."""

import subprocess
import sys
import textwrap
from pathlib import Path


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return str(name)


def _indented(body):
    return textwrap.indent(textwrap.dedent(body).strip("\n"), " " * 8)


def node_script(body, name="nodes/task.py", head=""):
    """Returns the command that runs it. `body` is that of `run(self, *arguments)`."""
    write(
        name,
        f"import os, sys, time\nfrom jobmesh.recipes import NodeTask\n{textwrap.dedent(head)}\n"
        f"class Task(NodeTask):\n    def run(self, *arguments):\n{_indented(body)}\n"
        "if __name__ == '__main__':\n    sys.exit(Task(*sys.argv[1:4]).run_with_stored_arguments())\n",
    )
    return f"python {Path(name).absolute()}"


def recipe_script(body, head="", name="recipe.py"):
    """`body` is that of `go(self)`."""
    return write(
        name,
        f"import sys\nfrom jobmesh.recipes import *\n{textwrap.dedent(head)}\n"
        "class Recipe(BaseRecipe, RemoteCommandRecipeMixIn):\n"
        f"    def go(self):\n        super().go()\n{_indented(body)}\n"
        "if __name__ == '__main__':\n    sys.exit(Recipe().main())\n",
    )


def start(*arguments, **options):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, *arguments], text=True, start_new_session=True, **{**pipes, **options})


def finish(process, status=0):
    """Returns its stdout and its log."""
    stdout, log = process.communicate(timeout=120)
    assert process.returncode == status and "Traceback" not in (log or ""), log
    return stdout, log


def run(*arguments, status=0, **options):
    return finish(start(*arguments, **options), status)
