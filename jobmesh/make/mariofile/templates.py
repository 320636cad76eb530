"""Mako templates. Those that hold only text and expressions do without Mako, which is slow to load and compile."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any

from jobmesh.make.mariofile.reader import EXPRESSION, Text
from jobmesh.protocols.errors import JobmeshError

Namespace = Mapping[str, Any]  # the MarioFile's own variables and modules
Values = dict[str, Any]  # those that one template is rendered with
Show = Callable[[object], str]  # turns an expression's value into text
_Render = Callable[[Values, Show], str]

GIVEN = frozenset(("TARGET", "SOURCES", "MATCH"))  # to commands and to SHELL
CODE = re.compile(rf"{EXPRESSION}|<%(?:(?!<%).)*?%>|^[ \t]*%[^\n]*", re.DOTALL | re.MULTILINE)
_EXPRESSIONS = re.compile(f"({EXPRESSION})")
_LOOK_UP = re.compile(r"\w+(?:\[[-0-9: ]*\])?")
_MAKO_SYNTAX = re.compile(r"\$\{|</?%|^[^\S\n]*%", re.MULTILINE)
# In an expression: a filter, what Mako reads in its own way, and the names that only Mako provides.
_MAKO_ONLY = re.compile(r"[|#\n]|\b(?:context|capture|caller|self|local|locals|globals|pageargs|UNDEFINED)\b")
_MAKO_COMMENT = re.compile(rf"({CODE.pattern})|^([ \t]*)##", re.DOTALL | re.MULTILINE)
_NO_NAMES = frozenset[str]()
_NO_BUILTINS: Values = {"__builtins__": {}}


class UndefinedName(JobmeshError):
    def __init__(self, message: str, name: str) -> None:
        super().__init__(message)
        self.name = name


def items(value: object) -> Iterable[object]:
    return value if isinstance(value, Iterable) and not isinstance(value, str | bytes) else (value,)


def joined(value: object) -> str:
    return value if type(value) is str else " ".join(map(str, items(value)))


def as_text(value: object) -> str:
    """Raises if no file name or command could hold it, as with half of a surrogate pair."""
    text = joined(value)
    if not text.isascii():
        os.fsencode(text)
    return text


class Template:
    def __init__(self, source: Text) -> None:
        self.source = source
        try:
            self._render, self.names = _compile(source.text)
        except Exception as error:
            # Mako's messages end with a position in the template, which the file and line replace.
            message = re.sub(r" (?:in file '.*' )?at line: \d+ char: \d+$", "", str(error))
            message = message or "an expression is nested too deeply"
            line = 0 if isinstance(error, SyntaxError) else (getattr(error, "lineno", 0) or 1) - 1
            raise JobmeshError(f"{source.where(line)}: {message}") from None

    def pick(self, namespace: Namespace) -> Values:
        """The part of the namespace that the template mentions."""
        return {name: namespace[name] for name in self.names if name in namespace}

    def render(self, values: Values, show: Show = as_text) -> str:
        try:
            return self._render(values, show)
        except NameError as error:
            raise self._undefined(error) from None
        except (Exception, SystemExit) as error:
            raise JobmeshError(f"{self.source.where()}: {type(error).__name__}: {error}") from None

    def _undefined(self, error: NameError) -> UndefinedName:
        """Mako gives the name only in its message."""
        name = found[1] if (found := re.search(r"'(\w+)'", str(error))) else str(error)
        text = self.source.text
        at = next((code.start() for code in CODE.finditer(text) if name in re.findall(r"\w+", code[0])), 0)
        hint = ""
        if name in GIVEN:
            hint = "; only a command and SHELL can use it"
        elif name.upper() in GIVEN:
            hint = f"; write {name.upper()}"
        elif name.isupper():
            hint = f"; for the shell's variable write ${name}"
        where = self.source.where(text.count("\n", 0, at))
        return UndefinedName(f"{where}: {name} is not defined{hint}", name)


@cache
def _compile(text: str) -> tuple[_Render, frozenset[str]]:
    """Also returns every word that may be the name of a variable."""
    if "$" not in text and "%" not in text and "\\\n" not in text:
        return lambda values, show: text, _NO_NAMES
    if not text.isascii():  # Python's source cannot hold the stand-ins for bytes that are not of the locale's encoding.
        text = CODE.sub(lambda code: code[0].encode(errors="backslashreplace").decode(), text)
    pieces = _EXPRESSIONS.split(text)
    expressions = [piece[2:-1].strip() for piece in pieces[1::2]]
    gaps = list(filter(None, map(_compile_expression, expressions)))
    if len(gaps) < len(expressions) or _MAKO_SYNTAX.search("x".join(pieces[::2])):
        return _compile_with_mako(text), frozenset(re.findall(r"\w+", text))
    first, *literals = [piece.replace("\\\n", "") for piece in pieces[::2]]
    rest = list(zip(gaps, literals, strict=True))

    def render(values: Values, show: Show) -> str:
        return first + "".join([show(evaluate(values)) + literal for evaluate, literal in rest])

    return render, frozenset(re.findall(r"\w+", " ".join(expressions)))


@cache
def _compile_expression(expression: str) -> Callable[[Values], object] | None:
    """None if it takes Mako, be it only to say what is wrong."""
    is_look_up = _LOOK_UP.fullmatch(expression)
    if not is_look_up and _MAKO_ONLY.search(expression):
        return None
    try:
        code = compile(expression, "<expression>", "eval")
    except SyntaxError:
        return None
    # So that `${input}` is a variable, which may be set further down or be missing, and never Python's function.
    return partial(eval, code, _NO_BUILTINS) if is_look_up else partial(eval, code)


def _compile_with_mako(text: str) -> _Render:
    from mako.template import Template as MakoTemplate  # type: ignore[import-untyped]

    # Mako would drop a line that starts with ##, even from a here-document.
    text = _MAKO_COMMENT.sub(lambda found: found[1] or found[2] + "${'##'}", text)
    template = MakoTemplate(text, strict_undefined=True, default_filters=["context.get('_show')"])
    return lambda values, show: str(template.render_unicode(**values, _show=show))
