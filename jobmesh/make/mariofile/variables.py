"""Renders the variables of a section, each of which may use the others."""

import heapq
import os
import sys
from collections import ChainMap

from jobmesh.make.mariofile.reader import Text
from jobmesh.make.mariofile.templates import Namespace, Template, UndefinedName, Values
from jobmesh.protocols.errors import JobmeshError

SHELL_TEXT = ":shell"  # SHELL as it was written, since it is rendered for each target


def render(texts: dict[str, Text], outer: Namespace) -> Namespace:
    """In passes from top to bottom. A name that is not done yet stands for the outer one, if there is one.

    A variable that lacks a name sits out the passes until that name has come.
    """
    done: Values = {}
    namespace = ChainMap(done, outer)  # type: ignore[arg-type]
    if "SHELL" in texts:
        done["SHELL"], done[SHELL_TEXT] = texts["SHELL"].text, texts["SHELL"]
    due = [(0, position, name) for position, name in enumerate(texts) if name != "SHELL"]
    waiting: dict[str, list[tuple[int, str]]] = {}  # by the name that they lack
    undefined: dict[str, UndefinedName] = {}
    while due:
        turn, position, name = heapq.heappop(due)
        template = Template(texts[name])
        try:
            new: Values = {name: template.render(template.pick(namespace))}
        except UndefinedName as error:
            undefined[name] = error
            waiting.setdefault(error.name, []).append((position, name))
            continue
        undefined.pop(name, None)
        if name == "IMPORT_MODULES":
            new.update({module.partition(".")[0]: _import(module, texts[name]) for module in new[name].split()})
        elif name in done:  # A module has taken the name.
            continue
        done.update(new)
        for key in new:
            for place, waiter in waiting.pop(key, ()):
                its_turn = turn + 1 if place < position else turn  # This pass has gone by those above.
                heapq.heappush(due, (its_turn, place, waiter))
    if undefined:
        raise _cause(undefined, texts)
    return namespace


def _cause(undefined: dict[str, UndefinedName], texts: dict[str, Text]) -> JobmeshError:
    name = next(iter(undefined))
    chain: dict[str, int] = {}  # each name's position in it
    while undefined[name].name in undefined:
        if name in chain:
            cycle = [*list(chain)[chain[name] :], name]
            return JobmeshError(f"{texts[name].where()}: the variables form a cycle: {' -> '.join(cycle)}")
        chain[name] = len(chain)
        name = undefined[name].name
    return undefined[name]


def _import(module: str, source: Text) -> object:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True  # a dry run touches nothing
    try:
        return __import__(module)
    except (Exception, SystemExit) as error:
        raise JobmeshError(f"{source.where()}: cannot import {module}: {type(error).__name__}: {error}") from None
    finally:
        sys.dont_write_bytecode = bytecode
