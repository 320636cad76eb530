"""Prepares a rule's command for its template: comments, here-documents, and GNU make's `$(NAME)`."""

import os
import re
from collections.abc import Iterator
from itertools import pairwise

from jobmesh.frontend import quoting
from jobmesh.make.mariofile.reader import Text
from jobmesh.make.mariofile.templates import CODE, GIVEN, Namespace
from jobmesh.protocols.errors import JobmeshError

_COMMENT_MARK = re.compile(r"(?<=\\)[ \t]+#|(?<!\S)#")
_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-?[ \t]*['"\\]?(\w[\w.-]*)""")
_SUBSTITUTION = re.compile(r"(?<!\\)\$\((\w+)\)")


def prepared(command: Text, namespace: Namespace, posix: bool) -> Text:
    if posix and "$(" in command.text:
        _refuse_variables_as_commands(command, namespace)
    text = _without_troublesome_comments(command.text)
    if not posix or _has_here_document(text):
        text = _dedented(text)
    return Text(text, command.path, command.numbers)


def _without_troublesome_comments(text: str) -> str:
    """The shell ignores a comment. But Mako would evaluate what is in it, and one after a backslash undoes that."""
    if "#" not in text:
        return text
    shell_text = CODE.sub(lambda code: "x" * len(code[0]), text)
    kept, kept_to, line_end = [], 0, 0
    for mark, quoter in _with_quoters(shell_text, _COMMENT_MARK):
        if mark.start() >= line_end and _is_in_comment(quoter):
            newline = text.find("\n", mark.end())
            line_end = len(text) if newline < 0 else newline
            if mark[0] != "#" or re.search(r"\$\{|<%", text[mark.start() : line_end]):
                kept.append(text[kept_to : mark.start()].rstrip(" \t"))
                kept_to = line_end
    return "".join(kept) + text[kept_to:]


def _with_quoters(shell_text: str, pattern: re.Pattern[str]) -> Iterator[tuple[re.Match[str], quoting.Quoter]]:
    """Each match, with what would quote a value just after it."""
    found = list(pattern.finditer(shell_text))
    cuts = [0, *(match.end() for match in found), len(shell_text)]
    try:
        quoters = quoting.quoters([os.fsencode(shell_text[start:end]) for start, end in pairwise(cuts)])
    except JobmeshError:
        quoters = []
    return zip(found, quoters, strict=False)


def _spelling(quoter: quoting.Quoter, value: bytes) -> bytes:
    """The value itself where the quoter refuses it."""
    try:
        return quoter(value)
    except JobmeshError:
        return value


def _is_in_comment(quoter: quoting.Quoter) -> bool:
    """Only in a comment does a quoter drop a value's newline."""
    return b"\n" not in _spelling(quoter, b"a\nb")


def _refuse_variables_as_commands(command: Text, namespace: Namespace) -> None:
    """GNU make's `$(NAME)` would come out empty, and `rm -r $(NAME)/tmp` go on without it."""
    text = command.text
    for found, quoter in _with_quoters(text, _SUBSTITUTION):
        name = found[1]
        is_expanded = _spelling(quoter, b"$") != b"$" and not _is_in_comment(quoter)
        if (name in namespace or name in GIVEN) and is_expanded:
            import shutil

            if not shutil.which(name) and not re.search(rf"\b{name}\s*\(\)|\bfunction\s+{name}\b", text):
                where = command.where(text.count("\n", 0, found.start()))
                raise JobmeshError(
                    f"{where}: {found[0]} would run a program {name}; for the variable write ${{{name}}}"
                )


def _has_here_document(text: str) -> bool:
    return "<<" in text and not set(_HERE_DOCUMENT.findall(text)).isdisjoint(map(str.strip, text.split("\n")))


def _dedented(text: str) -> str:
    """Takes the first line's indentation from every line but those that a backslash joins to the one before."""
    body = text.lstrip("\n")
    indentation = body.removesuffix(body.lstrip(" \t"))
    return re.sub(rf"(?<!\\\n)^{indentation}", "", text, flags=re.MULTILINE)
