"""Finds the node script in a job's command, and puts a launcher in front of it that brings the script along."""

import ast
import functools
import glob
import marshal
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from jobmesh.frontend import caller
from jobmesh.frontend.quoting import SHELL_WORD
from jobmesh.protocols.errors import JobmeshError, error_context
from jobmesh.protocols.files.text_files import MAX_FILE_BYTES
from jobmesh.protocols.messages.tasks import blank

# Every job compiles this, so it is short. Its syntax is old enough for any Python to give the message.
_LAUNCHER = """\
import sys
if sys.version_info < (3, 10):
    sys.exit("node scripts need Python 3.10 or later, and %s is %s" % (sys.executable, sys.version.split()[0]))
try:
    import jobmesh.recipes
except ImportError:
    sys.path += sys.argv[1].split(":")
from jobmesh.recipes.node import run_script
run_script({files!r}, {compiled!r})
"""
_PYTHON = r"""(?:[^\s;&|<>()'"]*/)?(?:python|pypy)[0-9.]*t?|'[^']*/python[0-9.]*'|"[^"]*/python[0-9.]*\""""
_OPTIONS = r"(?:\s+-[WX]\s*\S+|\s+-[bBdEIOPqsSuv]+)*"
_CALL = re.compile(rf"(?P<python>{_PYTHON})(?P<options>{_OPTIONS})[ \t]+(?!-)(?P<script>{SHELL_WORD})")
_SHELL_SYNTAX = re.compile(r"[$`|&;<>()*?[\]{}~#!\n]|^\w+=|^(exec|time|command|echo|exit)\b")
_PLACES = ("__jobmesh_python", "__jobmesh_launcher", "__jobmesh_imports")


class NodeCommand(NamedTuple):
    words: Sequence[str]  # some of which may be `_PLACES`
    launcher: bytes  # empty if the command runs no Python script
    script: str | None  # the one that the launcher brings along

    def line(self, blob: int) -> list[bytes]:
        """`blob` holds the launcher."""
        blanks = dict(zip(_PLACES, (blank("PYTHON"), blank(str(blob)), blank("IMPORTS")), strict=True))
        return [blanks.get(word) or os.fsencode(word) for word in self.words]


def prepare(commands: Iterable[str]) -> dict[str, NodeCommand]:
    """Each script is read once, however many of the commands run it."""
    launcher_for = functools.cache(_launcher)
    return {command: _prepare(command, launcher_for) for command in commands}


def _launcher(script: str | None) -> bytes:
    files = files_of(script) if script else {}
    compiled = _compile(script, next(iter(files.values()))) if script else {}
    return _LAUNCHER.format(files=files, compiled=compiled).encode()


def _prepare(command: str, launcher_for: Callable[[str | None], bytes]) -> NodeCommand:
    text = _with_interpreter(command.strip())
    call = next(filter(None, (_CALL.match(text, word.start()) for word in re.finditer(SHELL_WORD, text))), None)
    script = _local_path(call["script"], text[: call.start()]) if call else None
    launcher = launcher_for(script) if call else b""
    if not _SHELL_SYNTAX.search(text):
        return NodeCommand(_split(_launching(text, call, _PLACES)), launcher, script)
    # The node's paths reach the shell as arguments, so no character in them can be taken for syntax.
    places = _PLACES if call else ()
    head = "".join(f"{name}=$1; shift; " for name in places)
    line = head + _launching(text, call, [f'"${name}"' for name in places]) + ' "$@"'
    return NodeCommand([*map(os.fsdecode, caller.shell()), "-c", line, "jobmesh", *places], launcher, script)


def words_of(command: str) -> list[str]:
    """Roughly: without their quotes, and with no regard for the shell's operators."""
    return [re.sub(r"""['"\\]""", "", word) for word in re.findall(SHELL_WORD, _with_interpreter(command.strip()))]


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise JobmeshError(f"cannot read the command {text!r}: {str(error).lower()}") from None


def _launching(text: str, call: re.Match[str] | None, places: Sequence[str]) -> str:
    if call is None:
        return text
    python = places[0] if call["python"] == "python" else call["python"]
    return f"{text[: call.start()]}{python}{call['options']} {places[1]} {places[2]} {text[call.start('script') :]}"


def _with_interpreter(text: str) -> str:
    """Spells out what a script's #! line says, and quotes a path that was pasted in with spaces in it."""
    program, _, rest = text.partition(" ")
    if re.fullmatch(_PYTHON, program) and os.path.isfile(rest):
        return f"{program} {shlex.quote(rest)}"
    path = text if os.path.isfile(text) else program
    if "/" in path and os.path.isfile(path) and os.access(path, os.R_OK):
        with open(path, "rb") as file:
            first_line = os.fsdecode(file.readline(256)).removeprefix("\ufeff").strip()
        if shebang := re.fullmatch(rf"#!\s*(?:\S*/env\s+)?((?:{_PYTHON}){_OPTIONS})", first_line):
            return f"{shebang[1]} {shlex.quote(path)}{text[len(path) :]}"
    return text


def _local_path(word: str, before: str) -> str | None:
    """The script, if this machine has it and the word can mean no other file on the node."""
    path = os.path.expanduser(_split(word)[0])
    moved = not os.path.isabs(path) and re.search(r"\b(cd|pushd)\b", before)
    return os.path.realpath(path) if os.path.isfile(path) and not moved else None


def files_of(script: str) -> dict[str, bytes]:
    """The script, and then the modules and packages beside it that it imports, however indirectly."""
    folder, name = os.path.split(script)
    files: dict[str, bytes] = {}
    seen: set[str] = set()
    pending, room = [name], MAX_FILE_BYTES
    for name in pending:
        path = os.path.join(folder, name)
        with error_context(f"cannot read {path}", OSError), open(path, "rb") as file:
            files[name] = file.read(room + 1)
        if (room := room - len(files[name])) < 0:
            raise JobmeshError(f"{script} and the modules beside it are larger than the limit of 16 MiB")
        for module in _top_modules(files[name]) - seen - {"jobmesh"}:
            seen.add(module)
            for pattern in (f"{module}.py", f"{module}/**/*.py"):
                found = glob.glob(pattern, root_dir=folder, recursive=True)
                pending += [each for each in found if each not in files]
    return files


def _compile(path: str, source: bytes) -> dict[tuple[str, str, int], bytes]:
    """The script's code, under what it is good for. Compiling would add a tenth to each job's start."""
    try:
        return {(path, sys.version, 0): marshal.dumps(compile(source, path, "exec", dont_inherit=True, optimize=0))}
    except (SyntaxError, ValueError):
        return {}


def _top_modules(source: bytes) -> set[str]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return set()  # The node's Python may be newer, and will otherwise say what is wrong.
    return {module.partition(".")[0] for level, module in imports_in(tree) if not level}


def imports_in(tree: ast.AST) -> Iterator[tuple[int, str]]:
    """For each name that is imported, the number of its leading dots and the rest of it."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.level, f"{node.module or ''}.{alias.name}".lstrip(".")) for alias in node.names)
