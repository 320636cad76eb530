"""Reads a batch script: its interpreter, and its #SBATCH lines."""

import codecs
import os
import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from jobmesh.batch.options import SBATCH, SlurmOptions
from jobmesh.protocols.errors import JobmeshError

MAX_SCRIPT_BYTES = 16 * 2**20
_FIRST_COMMAND = re.compile(rb"^[^\S\n]*[^#\s]", re.MULTILINE)
_DIRECTIVE = re.compile(rb"^#SBATCH(.*)", re.MULTILINE)
_IN_LOWER_CASE = re.compile(rb"^#(?!SBATCH)(?i:sbatch)[ \t]+-", re.MULTILINE)
_TYPESET = tuple("\N{EN DASH}\N{EM DASH}\N{MINUS SIGN}\N{LEFT DOUBLE QUOTATION MARK}\N{LEFT SINGLE QUOTATION MARK}")
_PIECE = re.compile(r"""(\s+)|(#)|\\(.?)|"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|([^\s#\\"']+)|(["'])""")


class BatchScript(NamedTuple):
    text: bytes
    interpreter: list[str]  # and its flags, which are one word, as the kernel passes them
    options: SlurmOptions
    warnings: list[str]


def read_script(file: BinaryIO, name: str) -> BatchScript:
    text = file.read(MAX_SCRIPT_BYTES + 1)
    if len(text) > MAX_SCRIPT_BYTES:
        raise JobmeshError(f"{name} is larger than the limit of 16 MiB")
    if b"\0" in text:
        raise JobmeshError(f"{name} holds NUL bytes: it must be a script, saved as UTF-8 and not as UTF-16")
    whole = text.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    text = whole.lstrip()
    if not text:
        raise JobmeshError(f"{name} is empty")
    first_line = text.partition(b"\n")[0].rstrip()
    if b"\r" in first_line:
        raise JobmeshError(f"the lines of {name} end in CR alone: save it with LF or CRLF")
    if not first_line.startswith(b"#!") or not (interpreter := first_line[2:].split(None, 1)):
        raise JobmeshError(f"{name} must start with #! and an interpreter, as in #!/bin/bash")
    command = _FIRST_COMMAND.search(whole)
    header_end = command.start() if command else len(whole)
    warnings = []
    if late := _DIRECTIVE.search(whole, header_end):
        line, first = (whole.count(b"\n", 0, at) + 1 for at in (late.start(), header_end))
        warnings.append(f"{name}, line {line}: #SBATCH has no effect below the first command, on line {first}")
    if misspelt := _IN_LOWER_CASE.search(whole, 0, header_end):
        line = whole.count(b"\n", 0, misspelt.start()) + 1
        warnings.append(f"{name}, line {line}: this is a comment, since #SBATCH must be in capitals")
    return BatchScript(text, list(map(os.fsdecode, interpreter)), _directives(whole[:header_end], name), warnings)


def _directives(header: bytes, name: str) -> SlurmOptions:
    at = 0

    def words() -> Iterator[str]:
        nonlocal at
        for directive in _DIRECTIVE.finditer(header):
            at = directive.start()
            for word in _split(os.fsdecode(directive[1])):
                if word.startswith(_TYPESET) or word.partition("=")[2].startswith(_TYPESET):
                    raise JobmeshError(
                        f"{word[:80]!r} has a typeset dash or quote, as web pages have: type a plain one"
                    )
                starts.append(at)
                yield word

    starts: list[int] = []
    try:
        options, stray = SBATCH.parse(words())
        if stray:
            at = starts[-len(stray)]
            if stray[0] in ("hetjob", "packjob"):
                raise JobmeshError("heterogeneous jobs are not supported")
            raise JobmeshError(f"{stray[0][:80]!r} is not an option; write --name=value, and quote a value with spaces")
        if "wrap" in options:
            raise JobmeshError("--wrap belongs on the command line")
    except JobmeshError as error:
        line = header.count(b"\n", 0, at) + 1
        raise JobmeshError(f"{name}, line {line}: {error}") from None
    return options


def _split(line: str) -> Iterator[str]:
    word: list[str] = []
    for piece in _PIECE.finditer(line):
        space, comment, escaped, double, single, plain, unclosed = piece.groups()
        if unclosed:
            raise JobmeshError(f"the quote {unclosed} is never closed")
        if not space and not comment:
            word.append(plain or escaped or re.sub(r"\\(.)", r"\1", double or single or ""))
            continue
        if word:
            yield "".join(word)
        if comment:
            return
        word = []
    if word:
        yield "".join(word)
