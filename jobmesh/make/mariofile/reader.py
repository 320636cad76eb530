"""Reads a MarioFile and its includes into sections. Nothing is rendered here."""

import codecs
import io
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.files.text_files import read_text_bytes

MAX_INCLUDE_DEPTH = 32
TOP = "DEFAULT"  # the section before the first header

EXPRESSION = r"\$\{(?:[^{}]|\{[^{}]*\})*\}"
_UP_TO_COMMENT = re.compile(rf"""{EXPRESSION}|\\\S|'[^']*'|"(?:[^"\\]|\\.)*"|(?<!\S)(#)""")
_RULE_TOKEN = re.compile(rf"{EXPRESSION}|\\[^:]|\(\?[a-zA-Z-]*:|\[\^?:\]|(:)")
_ASSIGNMENT = re.compile(r"([\w.-]+)(\s*)=(\s*)(.*)")
_INDENTATION = re.compile(r"^[ \t\xa0]+", re.MULTILINE)
_STRAY_INDENT = "this line is indented, but no rule or assignment is above it"
_INCLUDE = re.compile(r"include\s+([^=:\s].*)")


class Text(NamedTuple):
    """A piece of a MarioFile, which knows where each of its lines came from."""

    text: str
    path: str
    numbers: Sequence[int]

    def where(self, line: int = 0) -> str:
        return f"{self.path}:{self.numbers[min(line, len(self.numbers) - 1)]}"


class RuleText(NamedTuple):
    pattern: Text
    sources: Text
    command: Text


class Section(NamedTuple):
    variables: dict[str, Text]
    rule: RuleText | None


class _Statement(NamedTuple):
    lines: list[str]  # the first has lost its comment
    numbers: list[int]


class _File(NamedTuple):
    includes: list[str]  # real paths
    sections: list[tuple[str, Section]]  # its own


def read(path: str) -> dict[str, Section]:
    """The sections in their order of precedence, lowest first."""
    files: dict[str, _File] = {}
    last_included = list(_from_the_end(_read(path, "", {}, files), files, set()))[::-1]
    # Where a file is first included gives its names their places, and where it is last included their values.
    # So it is merged twice, however often it is included.
    sections: dict[str, Section] = {}
    for file in (*files.values(), *last_included) if len(files) > 1 else last_included:
        for name, section in file.sections:
            _merge(sections, name, section)
    return sections


def _from_the_end(identity: str, files: dict[str, _File], seen: set[str]) -> Iterator[_File]:
    if identity not in seen:
        seen.add(identity)
        yield files[identity]
        for included in reversed(files[identity].includes):
            yield from _from_the_end(included, files, seen)


def _read(path: str, site: str, chain: dict[str, str], files: dict[str, _File]) -> str:
    """Adds the file to `files` after those that it includes, and returns its real path.

    `site` is the include line that names the file, and `chain` the files that led to that line, by their real paths.
    """
    identity = os.path.realpath(path)
    if identity in chain:
        raise JobmeshError(f"{site}the includes form a cycle: {' -> '.join((*chain.values(), path))}")
    if len(chain) > MAX_INCLUDE_DEPTH:
        raise JobmeshError(f"{site}includes are nested deeper than the limit of {MAX_INCLUDE_DEPTH}")
    if identity in files:
        return identity
    file = _File([], [])
    name, body = TOP, list[_Statement]()  # of the section that is being read
    for statement in _statements(path, _lines(path, site)):
        first, where = statement.lines[0], f"{path}:{statement.numbers[0]}: "
        if not body and not file.sections and (include := _INCLUDE.fullmatch(first)):
            _refuse_indented(path, statement)
            included = os.path.join(os.path.dirname(path), include[1])
            file.includes.append(_read(included, where, {**chain, identity: path}, files))
            continue
        if first.startswith("[") and ((first.endswith("]") and ": " not in first) or _colon(first) is None):
            _refuse_indented(path, statement)
            file.sections.append((name, _section(path, name, body)))
            name, body = first[1:-1].strip(), []
            if not first.endswith("]") or not name.isidentifier():
                raise JobmeshError(f"{where}a header is [NAME] alone on its line, with letters, digits and _ in NAME")
        else:
            body.append(statement)
    file.sections.append((name, _section(path, name, body)))
    files[identity] = file
    return identity


def _lines(path: str, site: str) -> Iterable[str]:
    try:
        data = read_text_bytes(path)
    except JobmeshError as error:
        raise JobmeshError(f"{site}{error}") from None
    text = os.fsdecode(data.removeprefix(codecs.BOM_UTF8))  # as file names are, to keep the bytes
    if "\xa0" in text:  # what a web page gives for spaces
        text = _INDENTATION.sub(lambda found: found[0].replace("\xa0", " "), text)
    return io.StringIO(text, newline=None)


def _statements(path: str, lines: Iterable[str]) -> list[_Statement]:
    """Blank lines belong to a statement only if an indented line follows them."""
    statements: list[_Statement] = []
    blanks = 0
    for number, line in enumerate(map(str.rstrip, lines), 1):
        if not line:
            blanks += 1
        elif line[0].isspace() and statements:
            statements[-1].lines.extend([""] * blanks + [line])
            statements[-1].numbers.extend(range(number - blanks, number + 1))
            blanks = 0
        elif not line.lstrip().startswith("#"):
            if line[0].isspace():
                raise JobmeshError(f"{path}:{number}: {_STRAY_INDENT}")
            statements.append(_Statement([_without_comment(line)], [number]))
            blanks = 0
    return statements


def _without_comment(line: str) -> str:
    if "#" not in line:
        return line
    return next((line[: token.start()].rstrip() for token in _UP_TO_COMMENT.finditer(line) if token[1]), line)


def _continuation(statement: _Statement) -> list[tuple[str, int]]:
    """The indented lines that are more than a comment, with their numbers."""
    lines = zip(map(_without_comment, statement.lines[1:]), statement.numbers[1:], strict=True)
    return [(line, number) for line, number in lines if line]


def _refuse_indented(path: str, statement: _Statement) -> None:
    for _, number in _continuation(statement):
        raise JobmeshError(f"{path}:{number}: {_STRAY_INDENT}")


def _colon(line: str) -> int | None:
    """Where a rule's pattern ends: at the last colon before a space or the end, or else the last not of a URL."""
    colons = [token.start() for token in _RULE_TOKEN.finditer(line) if token[1]]
    spaced = [at for at in colons if not line[at + 1 : at + 2].strip()]
    return max(spaced or [at for at in colons if not line.startswith("://", at)], default=None)


def _could_be_rule(name: str, statement: _Statement, assignment: re.Match[str]) -> bool:
    """For a line such as `year=2020/out: in`, which reads as an assignment too."""
    line = statement.lines[0]
    colon = _colon(line)
    if assignment[2] or assignment[3] or colon is None or line[colon + 1 : colon + 2].strip():
        return False
    return len(line[:colon].split()) == 1 and (name != TOP or "/" in line[:colon] or bool(_continuation(statement)))


def _section(path: str, name: str, body: list[_Statement]) -> Section:
    assignments = [_ASSIGNMENT.fullmatch(statement.lines[0]) for statement in body]
    if all(assignments):
        for index in reversed(range(len(body))):
            if (assignment := assignments[index]) and _could_be_rule(name, body[index], assignment):
                assignments[index] = None
                break
    variables = {}
    rule: RuleText | None = None
    for statement, assignment in zip(body, assignments, strict=True):
        if assignment:
            lines, numbers = zip((assignment[4], statement.numbers[0]), *_continuation(statement), strict=True)
            variables[assignment[1]] = Text("\n".join(lines).strip(), path, numbers)
            continue
        earlier, rule = rule, _rule(path, statement)
        if rule.pattern.text == ".PHONY":
            raise JobmeshError(f"{rule.pattern.where()}: leave .PHONY out: a rule that makes no file runs every time")
        if earlier is not None:
            raise JobmeshError(
                f"{rule.pattern.where()}: a section has one rule, and [{name}] has its own at line "
                f"{earlier.pattern.numbers[0]}: put a [NAME] header above this one"
            )
    return Section(variables, rule)


def _rule(path: str, statement: _Statement) -> RuleText:
    statement = _with_sources_joined(statement)
    line, first = statement.lines[0], statement.numbers[:1]
    colon = _colon(line)
    if colon is None or not line[:colon].strip():
        if _INCLUDE.fullmatch(line):
            raise JobmeshError(f"{path}:{first[0]}: an include must stand above all other statements")
        raise JobmeshError(f"{path}:{first[0]}: {line[:80]!r} is neither `NAME = VALUE` nor `TARGET: SOURCES`")
    if line[colon + 1 :].startswith("=") and line[:colon].strip().isidentifier():
        raise JobmeshError(f"{path}:{first[0]}: write `=` to assign; a MarioFile has no `:=`")
    pattern, sources = line[:colon].strip(), line[colon + 1 :].strip()
    if pattern.startswith(("%", "*")) or sources.startswith("%"):
        wildcard = "*" if pattern.startswith("*") else "%"
        raise JobmeshError(
            f"{path}:{first[0]}: a target is a regular expression: for {wildcard} write (.*), and \\1 in the sources"
        )
    command = "\n".join(statement.lines[1:]) if _continuation(statement) else ""
    command_numbers = statement.numbers[1:] or first
    return RuleText(Text(pattern, path, first), Text(sources, path, first), Text(command, path, command_numbers))


def _with_sources_joined(statement: _Statement) -> _Statement:
    """A backslash at the end of a rule's line carries it on in the next."""
    if not statement.lines[0].endswith("\\"):
        return statement
    parts = statement.lines[:1]
    while len(parts) < len(statement.lines) and (len(parts[-1]) - len(parts[-1].rstrip("\\"))) % 2:
        parts[-1] = parts[-1][:-1].rstrip()
        parts.append(_without_comment(statement.lines[len(parts)].lstrip()))
    rest = slice(len(parts), None)
    return _Statement([" ".join(parts), *statement.lines[rest]], [statement.numbers[0], *statement.numbers[rest]])


def _merge(sections: dict[str, Section], name: str, later: Section) -> None:
    variables, rule = sections.get(name) or Section({}, None)
    variables.update(later.variables)
    sections[name] = Section(variables, later.rule or (rule if name == TOP else None))


def unparse(sections: dict[str, Section]) -> str:
    """One MarioFile that does what the sections do."""
    blocks = []
    for name, (variables, rule) in sections.items():
        lines = [] if name == TOP else [f"[{name}]"]
        lines += [f"{variable} = {value.text}".rstrip() for variable, value in variables.items()]
        if rule is not None:
            lines += filter(None, [f"{rule.pattern.text}: {rule.sources.text}".rstrip(), rule.command.text])
        blocks.append("".join(f"{line}\n" for line in lines))
    return "\n".join(filter(None, blocks))
