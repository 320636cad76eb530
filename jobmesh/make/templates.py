"""Mako templates. Those that only look values up are rendered without Mako, which is slow to load and compile."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from types import CodeType
from typing import Any

from jobmesh.make.mariofile import EXPRESSION, Text
from jobmesh.protocols.errors import JobmeshError

Namespace = Mapping[str, Any]
Show = Callable[[Any], str]  # turns an expression's value into text
_Render = Callable[[dict[str, Any], Show], str]

CODE = re.compile(rf"{EXPRESSION}|<%.*?%>|^[ \t]*%[^\n]*", re.DOTALL | re.MULTILINE)
_LOOK_UP = re.compile(r"\$\{ *(\w+(?:\[[-0-9: ]*\])?|MATCH\.group\([0-9]\)) *\}")
_MAKO_SYNTAX = re.compile(r"\$\{|</?%|^\s*%", re.MULTILINE)
_MAKO_COMMENT = re.compile(rf"({CODE.pattern})|^([ \t]*)##", re.DOTALL | re.MULTILINE)
_NO_BUILTINS: dict[str, Any] = {"__builtins__": {}}


class UndefinedName(JobmeshError):
    def __init__(self, message: str, name: str) -> None:
        super().__init__(message)
        self.name = name


def items(value: Any) -> Iterable[Any]:
    return value if isinstance(value, Iterable) and not isinstance(value, str | bytes) else (value,)


def joined(value: Any) -> str:
    return value if type(value) is str else " ".join(map(str, items(value)))


class Template:
    def __init__(self, source: Text) -> None:
        self.source = source
        try:
            self._render, self.names = _compile(source.text)
        except Exception as error:
            # Mako's messages end with a position in the template, which the file and line replace.
            message = re.sub(r" (?:in file '.*' )?at line: \d+ char: \d+$", "", str(error))
            line = 0 if isinstance(error, SyntaxError) else getattr(error, "lineno", 1) - 1
            raise JobmeshError(f"{source.where(line)}: {message}") from None

    def pick(self, namespace: Namespace) -> dict[str, Any]:
        """The part of the namespace that the template mentions."""
        return {name: namespace[name] for name in self.names if name in namespace}

    def render(self, values: dict[str, Any], show: Show = joined) -> str:
        try:
            return self._render(values, show)
        except NameError as error:
            raise self._undefined(error) from None
        except (Exception, SystemExit) as error:
            raise JobmeshError(f"{self.source.where()}: {type(error).__name__}: {error}") from None

    def _undefined(self, error: NameError) -> UndefinedName:
        name = found[1] if (found := re.search(r"'(\w+)'", str(error))) else str(error)
        text = self.source.text
        at = next((code.start() for code in CODE.finditer(text) if name in re.findall(r"\w+", code[0])), 0)
        hint = f"; for the shell's variable write ${name}" if name.isupper() and name not in GIVEN else ""
        where = self.source.where(text.count("\n", 0, at))
        return UndefinedName(f"{where}: {name} is not defined{hint}", name)


GIVEN = frozenset(("TARGET", "SOURCES", "MATCH"))  # to commands and to SHELL


@cache
def _compile(text: str) -> tuple[_Render, frozenset[str]]:
    pieces = _LOOK_UP.split(text)
    if _MAKO_SYNTAX.search("x".join(pieces[::2])):
        return _compile_with_mako(text), frozenset(re.findall(r"\w+", text))
    first, *literals = [piece.replace("\\\n", "") for piece in pieces[::2]]
    gaps = list(zip(map(_compile_look_up, pieces[1::2]), literals, strict=True))

    def render(values: dict[str, Any], show: Show) -> str:
        return first + "".join([show(eval(code, _NO_BUILTINS, values)) + literal for code, literal in gaps])

    return render, frozenset(code.co_names[0] for code, _ in gaps if code.co_names)


@cache
def _compile_look_up(expression: str) -> CodeType:
    return compile(expression, f"${{{expression}}}", "eval")


def _compile_with_mako(text: str) -> _Render:
    from mako.template import Template as MakoTemplate  # type: ignore[import-untyped]

    # Mako would drop a line that starts with ##, even from a here-document.
    text = _MAKO_COMMENT.sub(lambda found: found[1] or found[2] + "${'##'}", text)
    template = MakoTemplate(text, strict_undefined=True, default_filters=["context.get('_show')"])
    return lambda values, show: str(template.render_unicode(**values, _show=show))
