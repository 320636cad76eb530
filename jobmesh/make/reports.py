"""A plan as text: its reasons, its commands, or its graph."""

import os
import re
from collections.abc import Iterator

from jobmesh.frontend.quoting import quote
from jobmesh.make.files import shown
from jobmesh.make.planning.graph import MISSING, File
from jobmesh.make.planning.plan import BuildPlan, is_deferred, render
from jobmesh.make.planning.rules import DEFAULT_SHELL

_LEAVES_ITS_SHELL_ALONE = re.compile(rb"(?!(?:cd|exit|exec|export|set|source|\.|trap|umask|unset) )[^\n;&|=]*")


def explanation(file: File) -> bytes:
    return os.fsencode(f"# {shown(file.name)}: {file.reason}\n")


def script(plan: BuildPlan, explain: bool) -> Iterator[bytes]:
    """What a shell would have to be given to make the same files."""
    folders = {""}
    for file in plan.targets:
        if explain:
            yield explanation(file)
        if file.is_disabled or is_deferred(file):
            why = "its rule is disabled" if file.is_disabled else "its command is known once its sources are made"
            yield os.fsencode(f"# {shown(file.name)}: {why}\n")
            continue
        if (folder := os.path.dirname(file.path)) not in folders and not os.path.isdir(folder):
            yield b"mkdir -p -- %s\n" % quote(os.fsencode(folder))
        folders.update((folder, file.path))
        command = render(file)
        if file.shell != (DEFAULT_SHELL.encode(),):
            yield b" ".join(map(quote, (*file.shell, b"-c", command))) + b"\n"
        else:
            yield (b"%s\n" if _LEAVES_ITS_SHELL_ALONE.fullmatch(command) else b"(\n%s\n)\n") % command


def dot(plan: BuildPlan) -> Iterator[bytes]:
    """Boxes are targets, filled if they are to be made. Dashed ones are groups or deleted intermediates."""
    numbers = {file: number for number, file in enumerate(plan.graph.files)}
    yield b"digraph build {\n    rankdir=LR\n"
    for file, number in numbers.items():
        label = shown(file.name).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
        style = "dashed" if file.kind == MISSING else "solid"
        if file.reason and not file.is_group:
            style = "filled"
        yield f'    n{number} [label="{label}", shape={"box" if file.rule else "note"}, style={style}]\n'.encode()
        yield from (b"    n%d -> n%d\n" % (numbers[source], number) for source in file.sources)
    yield b"}\n"
