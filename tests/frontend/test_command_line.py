"""What all commands have in common."""

import os
import pty
import re
import subprocess
from pathlib import Path

import pytest

import jobmesh as package
from jobmesh.cli.subcommands import COMMANDS
from tests.support.processes import BIN, ROOT, jobmesh, needs, wait_until
from tests.support.programs import run_program

EVERY_COMMAND = [*(f"jobmesh {name}" for name in COMMANDS), "twistd agent", "twistd controller"]
_ASKERS = "nodes jobs show history dashboard logs wait cancel release retry forget"
SHARED_OPTIONS = {
    "--nodes": "run make up nodes controller",
    "--node-timeout": "run make up controller",
    "--dashboard": "run make up controller",
    "--listen": "up controller agent",
    "--controller": f"run make submit exec {_ASKERS}",
    "--no-requeue": "run make submit exec",
    "--json": "nodes jobs show history",
}
PAGES = {
    "run.md": "run",
    "make.md": "make",
    "batch.md": "submit exec shims",
    "mesh.md": "init agent completion",
    "queue.md": f"up down controller {_ASKERS}",
}


def call(line):
    program, *arguments = line.split()
    return subprocess.run([BIN / program, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True)


@pytest.mark.parametrize("command", EVERY_COMMAND)
def test_one_voice(command):
    name, helped = command.split()[1], call(f"{command} --help")
    assert (helped.returncode, helped.stderr) == (0, "") and "\x1b" not in helped.stdout
    options, examples = helped.stdout.split("\nexamples:\n")
    assert name in examples and all(line.startswith("  ") for line in examples.rstrip().splitlines())
    for option, commands in SHARED_OPTIONS.items():
        assert name not in commands.split() or re.search(rf"{option}(?![\w-])", options), option
    assert ("--nodes" in options) <= ("-S" in options)
    refused = call(f"{command} --no-such-option")
    assert refused.returncode and not refused.stdout
    assert re.fullmatch(r"jobmesh.*: .*\n", refused.stderr)
    assert call(f"{command} --version").stdout == f"jobmesh {package.__version__}\n"
    (page,) = [page for page, names in PAGES.items() if name in names.split()]
    assert re.search(r"^#+ Exit status$", (ROOT / "docs" / page).read_text(), re.MULTILINE), page


@pytest.mark.parametrize("name", ["sbatch", "srun", "squeue"])
def test_the_shims_give_slurms_version(name):
    jobmesh("shims", "shims")
    assert subprocess.check_output([f"shims/{name}", "--version"]).startswith(b"slurm ")


def test_version_help_and_unknown_commands():
    assert jobmesh("--version").stdout == f"jobmesh {package.__version__}\n"
    assert jobmesh("help", "up").stdout.startswith("usage: jobmesh up")
    assert "no command 'rnu'; did you mean `jobmesh run`?" in jobmesh("rnu", status=255).stderr


class Terminal:
    def __init__(self, command, **variables):
        self.descriptor, far_end = pty.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), far_end)
        environment = {**os.environ, "TERM": "xterm", **variables}
        self.process = subprocess.Popen(["setsid", "--ctty", "--wait", *command], env=environment, **streams)
        os.close(far_end)
        os.set_blocking(self.descriptor, False)
        self.seen = b""

    def shows(self, text):
        def read():
            try:
                self.seen += os.read(self.descriptor, 2**16)
            except OSError:
                pass
            return text.encode() in self.seen

        wait_until(read, 60, text)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        os.close(self.descriptor)
        self.process.wait(30)


def test_no_escapes_off_a_terminal_and_no_colour_under_no_color():
    Path("mario.ini").write_text("out:\n    sleep 0.3; false\n")
    script = """export JOBMESH_CONTROLLER=home; jobmesh up; jobmesh run false ::: a; jobmesh make; jobmesh exec false
        jobmesh jobs; jobmesh show 1; jobmesh nodes check; jobmesh history; jobmesh up --help; echo the end"""
    piped = subprocess.run(["bash", "-c", script], stdin=subprocess.DEVNULL, capture_output=True)
    assert b"failed" in piped.stdout and not re.search(rb"[\x1b\r]", piped.stdout + piped.stderr)
    with Terminal(["bash", "-c", script.replace("run", "run --bar")], NO_COLOR="1") as terminal:
        terminal.shows("the end")
    assert b"\x1b[K" in terminal.seen and not re.search(rb"\x1b\[[0-9;]*m", terminal.seen)


@pytest.mark.parametrize("shell", [["bash", "--norc"], ["zsh", "-f"]], ids=["bash", "zsh"])
def test_completion(shell, tmp_path):
    needs(shell[0])
    Path("some-script.sh").touch()
    with Terminal(shell, HOME=str(tmp_path), HISTFILE="", EDITOR="emacs", VISUAL="emacs") as terminal:
        os.write(terminal.descriptor, b'eval "$(jobmesh completion %s)"; echo ready $((1 + 1))\n' % shell[0].encode())
        terminal.shows("ready 2")
        words = {
            "fo": "forget",
            "logs --f": "logs --follow",
            "nodes d": "nodes drain",
            "submit so": "submit some-script.sh",
        }
        for typed, completed in words.items():
            os.write(terminal.descriptor, b"jobmesh %s\t\x01printf '%%s,' \n" % typed.encode())
            terminal.shows(f"jobmesh,{completed.replace(' ', ',')},")


def test_a_table_in_a_locale_that_cannot_spell_it():
    jobmesh("run", "--detach", "echo \u96ea", ":::", "a")
    for command in (["jobs"], ["show", "1"]):
        assert "\\u96ea" in jobmesh(*command, env={**os.environ, "PYTHONIOENCODING": "latin-1"}).stdout


def test_tasks_do_not_inherit_the_locale_that_python_chose():
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("LC_", "LANG"))}
    assert jobmesh("run", "echo ${LC_CTYPE-unset}", ":::", "a", env=environment).stdout == "unset a\n"


def test_a_ctrl_c_that_python_would_swallow():
    program = """
        import signal, weakref
        from jobmesh.cli import subcommands

        def command(arguments):
            dying = set()
            watcher = weakref.ref(dying, lambda _: signal.default_int_handler(signal.SIGINT, None))
            del dying
            return 0

        subcommands.COMMANDS["jobs"] = ("__main__", "command", "")
        subcommands.main()
    """
    run_program(program, "jobs", status=130)
