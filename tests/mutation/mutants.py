"""Every small change that can be made to the functions of a module, and how to make one in a running process."""

import ast
import copy
import inspect
from collections import Counter
from pathlib import Path

OPPOSITES = {ast.Eq: ast.NotEq, ast.Is: ast.IsNot, ast.In: ast.NotIn, ast.Lt: ast.GtE, ast.Gt: ast.LtE}
OFF_BY_ONE = {ast.Lt: ast.LtE, ast.Gt: ast.GtE}
for table in (OPPOSITES, OFF_BY_ONE):
    table.update({value: key for key, value in table.items()})
OPERATORS = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.FloorDiv, ast.FloorDiv: ast.Mult, ast.Div: ast.Mult}
NAMES = {"min": "max", "max": "min", "any": "all", "all": "any"}
DROPPED = (ast.AugAssign, ast.Delete, ast.Continue, ast.Break, ast.Raise)


def _but(node, **fields):
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _stores_state(node):
    targets = [part for target in node.targets for part in ast.walk(target)]
    return any(isinstance(part, ast.Attribute | ast.Subscript) for part in targets)


def _is_droppable(node):
    if isinstance(node, ast.Expr):
        return not isinstance(node.value, ast.Constant)
    if isinstance(node, ast.Return):
        return node.value is None
    return isinstance(node, DROPPED) or (isinstance(node, ast.Assign) and _stores_state(node))


def _changes(node):
    """What may stand in the node's place."""
    if _is_droppable(node):
        yield ast.Pass()
    if isinstance(node, ast.If | ast.IfExp):
        yield _but(node, test=ast.UnaryOp(ast.Not(), node.test))
    elif isinstance(node, ast.BoolOp):
        for index in range(len(node.values)):
            rest = node.values[:index] + node.values[index + 1 :]
            yield _but(node, values=rest) if len(rest) > 1 else rest[0]
    elif isinstance(node, ast.Compare):
        # Two readings of a clock are never equal, so there `<` and `<=` mean the same.
        is_of_times = any(isinstance(part, ast.Name) and part.id == "now" for part in ast.walk(node))
        for index, operator in enumerate(node.ops):
            for table in (OPPOSITES,) if is_of_times else (OPPOSITES, OFF_BY_ONE):
                if other := table.get(type(operator)):
                    yield _but(node, ops=[*node.ops[:index], other(), *node.ops[index + 1 :]])
    elif isinstance(node, ast.BinOp | ast.AugAssign) and type(node.op) in OPERATORS:
        yield _but(node, op=OPERATORS[type(node.op)]())
    elif isinstance(node, ast.Constant) and isinstance(node.value, bool):
        yield ast.Constant(not node.value)
    elif isinstance(node, ast.Name) and node.id in NAMES:
        yield _but(node, id=NAMES[node.id])


def _places(node):
    """Each node below this one, with its parent, and the field and index under which the parent holds it."""
    for field, value in ast.iter_fields(node):
        if field in ("annotation", "returns") or isinstance(value, ast.arguments):
            continue
        for index, child in enumerate(value) if isinstance(value, list) else [(None, value)]:
            if isinstance(child, ast.AST) and not isinstance(child, ast.Assert):
                yield child, node, field, index
                yield from _places(child)


def _first_line(node):
    return ast.unparse(node).partition("\n")[0]


class Mutant:
    def __init__(self, module, tree, path, definition, place, replacement):
        self._module, self._tree, self._path, self._place, self._replacement = module, tree, path, place, replacement
        node = place[0]
        self.file, self.line = module.__file__, node.lineno
        self.lines_of_function = range(definition.lineno, definition.end_lineno + 1)
        self.name = f"{module.__name__} {'.'.join(path)}: {_first_line(node)}  ->  {_first_line(replacement)}"

    def plant(self):
        """For good, so only in a process that will be thrown away."""
        node, parent, field, index = self._place
        replacement = ast.copy_location(self._replacement, node)
        if index is None:
            setattr(parent, field, replacement)
        else:
            getattr(parent, field)[index] = replacement
        code, owner = compile(ast.fix_missing_locations(self._tree), self.file, "exec"), self._module
        for name in self._path:
            code = next(inner for inner in code.co_consts if inspect.iscode(inner) and inner.co_name == name)
            owner = vars(owner)[name]
        getattr(owner, "fget", owner).__code__ = code


def _functions(node, path=()):
    for child in node.body:
        if isinstance(child, ast.ClassDef):
            yield from _functions(child, (*path, child.name))
        elif isinstance(child, ast.FunctionDef) and child.name != "validate":
            yield (*path, child.name), child


def mutants_of(module):
    """Their names do not depend on line numbers, so most of them outlast an edit."""
    tree, seen = ast.parse(Path(module.__file__).read_text()), Counter()
    for path, definition in _functions(tree):
        for place in _places(definition):
            for replacement in _changes(place[0]):
                mutant = Mutant(module, tree, path, definition, place, replacement)
                seen[mutant.name] += 1
                mutant.name += f" ({seen[mutant.name]})" if seen[mutant.name] > 1 else ""
                yield mutant
