"""What a function's code does with globals, read from its bytecode."""

import dis
import functools
import inspect
import marshal
import re
from collections.abc import Iterator
from types import CodeType

_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_INLINE = {"<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"}
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class CodeSummary:
    """Of a function, with the functions and classes that are nested in it."""

    def __init__(self, code: CodeType) -> None:
        self.marshalled = marshal.dumps(code, 2)  # Version 2 gives equal code equal bytes.
        self.globals: dict[str, None] = {}  # that it names, in order
        self.assigned: set[str] = set()  # of those
        self.passed_on: set[str] = set()  # of those: not just called, and so perhaps kept somewhere
        self.deferred: set[str] = set()  # of those: named by a part that may run after the function has returned
        self.words: set[str] = set()  # every name of an attribute, a module or a global
        self.assigned_attributes: set[str] = set()
        self.imports: set[str] = set()  # top-level modules
        self.assigns_captured = False
        for part in nested_code(code):
            is_deferred = bool(code.co_flags & _RESUMABLE) if part is code else part.co_name not in _INLINE
            self._read(part, is_deferred, code.co_freevars)
        self.globals.pop("__builtins__", None)

    def _read(self, code: CodeType, is_deferred: bool, captured: tuple[str, ...]) -> None:
        self.words.update(code.co_names)
        named = list(_named_in_text(code))
        for instruction in dis.get_instructions(code):
            operation, name = instruction.opname, instruction.argval
            if operation in _LOADS and (operation == "LOAD_GLOBAL" or not name.startswith("__")):
                named.append(name)
                if "NULL" not in instruction.argrepr.split():  # which, from Python 3.11 on, marks a call
                    self.passed_on.add(name)
            elif operation in ("STORE_GLOBAL", "DELETE_GLOBAL"):
                named.append(name)
                self.assigned.add(name)
            elif operation in ("STORE_ATTR", "DELETE_ATTR"):
                self.assigned_attributes.add(name)
            elif operation in ("STORE_DEREF", "DELETE_DEREF"):
                self.assigns_captured |= name in captured
            elif operation == "IMPORT_NAME":
                self.imports.add(name.partition(".")[0])
                named.append("__package__")  # for a relative import
        self.globals.update(dict.fromkeys(named))
        if is_deferred:
            self.deferred.update(named)


def _named_in_text(code: CodeType) -> Iterator[str]:
    """The globals in `eval("x + 1")`, `globals()["x"]`, `__main__.x` and pandas' `query("y > @x")`."""
    words = set(code.co_names)
    if "__main__" in words:
        yield from (word for word in code.co_names if not word.startswith("__"))
    if words & {"eval", "exec", "globals", "query"}:
        pattern = r"\b[^\W\d]\w*" if words & {"eval", "exec", "globals"} else r"(?<=@)[^\W\d]\w*"
        for constant in code.co_consts:
            if type(constant) is str:
                yield from re.findall(pattern, constant)


def read(code: CodeType) -> CodeSummary:
    return _summary(code, code.co_filename)


@functools.lru_cache(maxsize=4096)
def _summary(code: CodeType, filename: str) -> CodeSummary:
    """The file is part of the key, since code from two files may compare equal."""
    return CodeSummary(code)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from nested_code(constant)
