"""Turns a rule's command into shell text, in which each file name is one word and the author's text is as written.

An expression may cut names up and mix them with the author's text, as in `${' -i '.join(SOURCES)}`. So if a name is
odd, with characters that mean something to a shell, the command is rendered twice: first with each such character
replaced by a mask. Wherever masks come out, a name went in, and that word is quoted for its place.
"""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import ModuleType

from jobmesh.frontend import quoting
from jobmesh.make.mariofile.reader import Text
from jobmesh.make.mariofile.templates import CODE, GIVEN, Namespace, Template, Values, as_text, items, joined
from jobmesh.make.shell import preprocess
from jobmesh.protocols.errors import JobmeshError, error_context

_ODD_CHARACTERS = [char for char in map(chr, range(128)) if not char.isalnum() and char not in "_./+:@=,%-"]
_ODD = re.compile(f"[{re.escape(''.join(_ODD_CHARACTERS))}]")
# Lone surrogates, of a kind that no decoded file name holds.
_MASKS = {code: 0xD800 + code for code in map(ord, _ODD_CHARACTERS)}
_UNMASKS = {mask: code for code, mask in _MASKS.items()}
_MASK = re.compile("[\ud800-\ud87f]")
_WORD = re.compile("\\$\\w+|~\\w*/|\\\\[ -~]|([\\w./+\ud800-\ud87f-]+)")
_POSIX_SHELLS = re.compile(rb"(?:^|[/ ])(?:ba|da|a|k|mk|z)?sh(?: |$)")
_PURE_CALL = re.compile(
    r"\b(?:re|math|shlex|string|itertools)\.|\bos\.(?:environ|getenv|path\.(?:basename|dirname|split|join|normpath))"
)


class RuleScript:
    def __init__(self, command: Text, namespace: Namespace, shell: tuple[bytes, ...]) -> None:
        self._posix = bool(_POSIX_SHELLS.search(b" ".join(shell)))
        command = preprocess.prepared(command, namespace, self._posix)
        self._template, self._where = Template(command), command.where()
        self._variables = self._template.pick(namespace)
        self.uses_match = "MATCH" in self._template.names
        self.reads_files = _may_read_files(command.text, self._variables)
        self.only_makes_folders = bool(re.fullmatch(r"\s*mkdir\s[^;&|\n<>]*", command.text))

    def render(self, target: str, sources: tuple[str, ...], match: re.Match[str] | None) -> bytes:
        values = {**self._variables, "TARGET": target, "SOURCES": sources, "MATCH": match}
        if _ODD.search(target + "".join(sources)):
            if self._posix:
                return self._render_odd(values)
            if not self._template.names.isdisjoint(GIVEN):
                self._refuse_unquotable((target, *sources))
        text = self._template.render(values)
        if "\0" in text:
            raise JobmeshError(f"{self._where}: a command cannot hold a NUL byte")
        return os.fsencode(text.strip())

    def _render_odd(self, values: Values) -> bytes:
        masked = self._masked_values(values)
        names = _OddNames(filter(_ODD.search, (values["TARGET"], *values["SOURCES"])))

        def show(value: object) -> str:
            parts = list(map(str, items(value)))
            text, candidate = as_text(parts), next(masked, None)
            if "\0" in text:
                raise ValueError("a command cannot hold a NUL byte")
            if candidate is None or not _says_the_same(candidate, text):
                if any(value is variable for variable in self._variables.values()):
                    return text
                candidate = " ".join(map(names.masked_by_guess, parts))
            return _WORD.sub(lambda word: f"\0{word[0]}\0" if _MASK.search(word[0]) else word[0], candidate)

        pieces = os.fsencode(self._template.render(values, show).strip().translate(_UNMASKS)).split(b"\0")
        with error_context(self._where, JobmeshError):
            return quoting.fill(pieces[::2], pieces[1::2])

    def _masked_values(self, values: Values) -> Iterator[str]:
        """What each expression gives for the masked names, as far as the template gets with them."""
        shown: list[str] = []

        def show(value: object) -> str:
            shown.append(joined(value))
            return ""

        with suppress(JobmeshError):  # It may need the real names, as to open a file.
            self._template.render(_with_masked_names(values), show)
        return iter(shown)

    def _refuse_unquotable(self, names: tuple[str, ...]) -> None:
        """For an interpreter whose quoting we do not know, names may hold nothing that could leave a string."""
        for name in names:
            if re.search(r"""['"`\\$\n{]""", name):
                raise JobmeshError(f"{self._where}: {name!r} cannot be quoted for a SHELL that is no Bourne shell")


def render_words(template: Template, values: Values) -> tuple[bytes, ...]:
    """Splits the result as a shell would, but never within a name."""
    return _words(template.render(_with_masked_names(values), joined))


@lru_cache
def _words(masked: str) -> tuple[bytes, ...]:
    if "\0" in masked:
        raise ValueError("a word cannot hold a NUL byte")
    return tuple(os.fsencode(word.translate(_UNMASKS)) for word in shlex.split(masked))


def _with_masked_names(values: Values) -> Values:
    return {name: _masked(value) if name in GIVEN else value for name, value in values.items()}


class _MaskedMatch:
    def __init__(self, match: re.Match[str]) -> None:
        self._match = match

    def __getitem__(self, group: int | str) -> object:
        return _masked(self._match[group])

    def __getattr__(self, method: str) -> object:
        return lambda *arguments: _masked(getattr(self._match, method)(*arguments))


def _masked(value: object) -> object:
    if isinstance(value, re.Match):
        return _MaskedMatch(value)
    if isinstance(value, dict):
        return {name: _masked(item) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_masked, value))
    return value.translate(_MASKS) if isinstance(value, str) else value


def _says_the_same(masked: str, text: str) -> bool:
    if masked.translate(_UNMASKS) == text:
        return True
    try:  # The author may have quoted the name, as with shlex.quote.
        return "'" in masked and [word.translate(_UNMASKS) for word in shlex.split(masked)] == shlex.split(text)
    except ValueError:
        return False


class _OddNames:
    def __init__(self, names: Iterator[str]) -> None:
        self._names = set(names)
        self._lengths = sorted(set(map(len, self._names)), reverse=True)
        self._odd = set(_ODD.findall("".join(self._names)))

    def masked_by_guess(self, text: str) -> str:
        """For a value that depends on the names' real characters. In doubt it is one word of text."""
        if self._odd.isdisjoint(text):
            return text
        parts, at = [], 0
        while at < len(text):
            name = next((part for length in self._lengths if (part := text[at : at + length]) in self._names), "")
            parts.append(name.translate(_MASKS) or text[at])
            at += len(name) or 1
        if (masked := "".join(parts)) == text:
            return text.translate(_MASKS)
        return masked.translate({ord(char): _MASKS[ord(char)] for char in self._odd - {" "}})


def _may_read_files(text: str, variables: Namespace) -> bool:
    """Whether the template's own code may look at its sources, and so must wait until they are made."""
    modules = [name for name, value in variables.items() if isinstance(value, ModuleType)]
    code = _PURE_CALL.sub("", " ".join(CODE.findall(text)))
    return not {"open", "import", "__import__", *modules}.isdisjoint(re.findall(r"\w+", code))
