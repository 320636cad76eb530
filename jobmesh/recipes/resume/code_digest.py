"""A digest of a recipe's code: what it uses of its own file, and the user's modules that it imports.

Comments and layout do not count. Nor does the rest of the file, where a later step may be mended without a rerun.
"""

import ast
import functools
import hashlib
import os
import sys
import time
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import NamedTuple

from jobmesh.recipes.dispatch.node_commands import imports_in

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_INSTALLED = (os.path.dirname(os.__file__), "/site-packages", "/dist-packages")


class _Part(NamedTuple):
    """A statement at the top of a module."""

    text: str
    defines: set[str]  # It matters if one of these names does.
    mentions: set[str]
    imports: list[tuple[int, str]]  # as from `imports_in`


def of_file(path: str, name: str, loaded_at: float = float("inf")) -> str:
    """`name` is that of the recipe, at the top of the file. What has been edited since `loaded_at` equals nothing."""
    texts, files, now = [], [path], time.time()
    for file in files:
        try:
            status = os.stat(file)
            parts = _parts(file, status.st_size, status.st_ctime_ns)
        except (OSError, SyntaxError, ValueError, RecursionError):
            texts.append("unreadable")
            continue
        if loaded_at < status.st_ctime <= now:
            return os.urandom(16).hex()
        for part in _needed_for(name, parts) if file is path else parts:
            texts.append(part.text)
            for level, module in part.imports:
                files += [found for found in _files_of(module, level, file) if found not in files]
    return hashlib.sha256(ascii(texts).encode()).hexdigest()


def of_class(recipe: type) -> str:
    """For one that has no file, as in a notebook."""
    own = [parent for parent in recipe.__mro__ if parent.__module__ == recipe.__module__]
    members = [member for parent in own for name, member in vars(parent).items() if name != "_loaded_at"]
    plain = [_plain(getattr(member, "__code__", member)) for member in members]
    return hashlib.sha256(ascii(plain).encode()).hexdigest()


def _plain(value: object) -> object:
    """Without what differs from run to run, such as addresses."""
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, _plain(value.co_consts)
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return value if isinstance(value, str | bytes | int | float) else None


@functools.lru_cache(4096)
def _parts(path: str, *version: int) -> list[_Part]:
    with open(path, "rb") as file:
        statements = ast.parse(file.read()).body
    return [_part(single) for statement in statements for single in _one_import_each(statement)]


def _one_import_each(statement: ast.stmt) -> list[ast.stmt]:
    if isinstance(statement, ast.Import):
        return [ast.Import([alias]) for alias in statement.names]
    if isinstance(statement, ast.ImportFrom):
        return [ast.ImportFrom(statement.module, [alias], statement.level) for alias in statement.names]
    return [statement]


def _part(statement: ast.stmt) -> _Part:
    nodes, text = list(ast.walk(statement)), ast.unparse(statement)
    mentions = {node.id for node in nodes if isinstance(node, ast.Name)}
    defines = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    if isinstance(statement, _DEFINITIONS):
        defines.add(statement.name)
    else:
        defines.update(name for node in nodes for name in _bound_by(node))
        is_plain = isinstance(statement, ast.Assign) and all(isinstance(each, ast.Name) for each in statement.targets)
        if not is_plain and not text.startswith("if __name__ == '__main__'"):
            defines |= mentions  # It may change any of them, as in `TABLE.update(...)`.
    return _Part(text, defines, mentions, list(imports_in(statement)))


def _bound_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return [node.id]
    if isinstance(node, ast.alias):
        return [node.asname or node.name.partition(".")[0]]
    return [node.name] if isinstance(node, _DEFINITIONS) else []


def _needed_for(name: str, parts: list[_Part]) -> Iterable[_Part]:
    if not any(name in part.defines for part in parts):
        return parts
    names = {name, "*"}
    while True:
        needed = [part for part in parts if not part.defines.isdisjoint(names)]
        mentioned = names.union(*(part.mentions for part in needed))
        if mentioned == names:
            return needed
        names = mentioned


def _files_of(module: str, level: int, importer: str) -> Iterator[str]:
    """Those of the module and of the packages above it, unless they belong to Python or an installed library."""
    steps = module.split(".")
    if level:
        folders = [os.path.normpath(os.path.join(importer, *[".."] * level))]
    elif steps[0] == "jobmesh":
        return
    else:
        searched = dict.fromkeys(map(os.path.abspath, [os.path.dirname(importer), *sys.path]))
        folders = [folder for folder in searched if not any(mark in folder for mark in _INSTALLED)]
    for folder in folders:
        for depth in range(1, len(steps) + 1):
            stem = os.path.join(folder, *steps[:depth])
            yield from filter(os.path.isfile, (f"{stem}.py", f"{stem}/__init__.py"))
