"""Renders a MarioFile's variables, and finds the rule for a name."""

import os
import re
import sys
from collections import ChainMap
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from jobmesh.make.mariofile import TOP, RuleText, Section, Text
from jobmesh.make.scripts import Script, is_posix, render_words
from jobmesh.make.templates import GIVEN, Namespace, Template, UndefinedName
from jobmesh.protocols.errors import JobmeshError

DEFAULT_SHELL = "/bin/bash"
_PATTERN, _SOURCES, _SHELL = ":pattern", ":sources", ":shell"  # kept among the variables, none of which has a colon
_PLAIN_CHARACTER = r"\\[^\w]|[^\\^$*+?{}\[\]|()]"
_PLAIN_NAME = re.compile(rf"\^?((?:{_PLAIN_CHARACTER})+)\$?")
_FLAGS = re.compile(r"\(\?[aimsx]+\)")


class Rule:
    def __init__(self, name: str, text: RuleText, own: dict[str, Text], namespace: Namespace) -> None:
        self.name, self.where = name, text.pattern.where()
        self.pattern: str = namespace[_PATTERN]
        self.is_group = not text.command.text
        self._text, self._namespace = text, namespace
        self._sources: list[str] = namespace[_SOURCES].split()
        self._sources_are_plain = "\\" not in namespace[_SOURCES]
        plain = _PLAIN_NAME.fullmatch(self.pattern)
        # In a plain name, NUL stands for each unescaped dot: as a regex's dot it matches any character.
        self.plain = re.sub(r"\\(.)|\.", lambda found: found[1] or "\0", plain[1]) if plain else ""
        numbers = {key: _whole_number(key, namespace[key], own[key]) for key in own if _is_number(key)}
        self.priority = numbers.get("priority", 0)
        self.timeout = numbers.get("worker_timeout") or None
        self.disabled = bool(numbers.get("disabled"))
        self.resources = {key.partition("_")[2]: n for key, n in numbers.items() if key.startswith("RESOURCES_") and n}
        self._fixed_shell: tuple[bytes, ...] | None = None
        self._scripts: dict[tuple[bytes, ...], Script] = {}

    @cached_property
    def regex(self) -> re.Pattern[str]:
        flags = found[0] if (found := _FLAGS.match(self.pattern)) else ""
        try:
            re.compile(self.pattern)  # by itself, so that no bracket pairs with ours and positions are the user's
            return re.compile(rf"{flags}(?<![^/])(?:{self.pattern[len(flags) :]})\Z", re.DOTALL)
        except (re.error, OverflowError, RecursionError) as error:
            raise JobmeshError(f"{self.where}: the target {self.pattern} is no regular expression: {error}") from None

    def sources(self, target: str) -> tuple[str, ...]:
        """The folder in front of the match is kept on every relative source."""
        if self.plain and self._sources_are_plain:
            folder = target[: -len(self.plain)]
            return tuple([source if source[0] == "/" else folder + source for source in self._sources])
        match = self.regex.search(target)
        assert match is not None
        folder = target[: match.start()]
        try:
            names = [self.regex.sub(s, target, 1)[len(folder) :] if "\\" in s else s for s in self._sources]
        except (re.error, IndexError) as error:
            raise JobmeshError(f"{self.where}: in the sources: {error}") from None
        return tuple([name if name.startswith("/") else folder + name for name in names])

    def shell(self, target: str, sources: tuple[str, ...]) -> tuple[bytes, ...]:
        if self._fixed_shell is not None:
            return self._fixed_shell
        template = Template(self._namespace.get(_SHELL) or self._text.pattern._replace(text=DEFAULT_SHELL))
        values = template.pick(self._namespace)
        if varies := not GIVEN.isdisjoint(template.names):
            values.update(TARGET=target, SOURCES=sources, MATCH=self.regex.search(target))
        try:
            words = render_words(template, values)
        except ValueError as error:
            raise JobmeshError(f"{template.source.where()}: in SHELL: {error}") from None
        if not words:
            raise JobmeshError(f"{template.source.where()}: SHELL is empty")
        self._fixed_shell = None if varies else words
        return words

    def script(self, shell: tuple[bytes, ...]) -> Script:
        if shell not in self._scripts:
            self._scripts[shell] = Script(self._text.command, self._namespace, is_posix(os.fsdecode(b" ".join(shell))))
        return self._scripts[shell]

    def command(self, target: str, sources: tuple[str, ...], shell: tuple[bytes, ...]) -> bytes:
        script = self.script(shell)
        return script.render(target, sources, self.regex.search(target) if script.uses_match else None)


def _is_number(name: str) -> bool:
    return name in ("priority", "worker_timeout", "disabled") or name.startswith("RESOURCES_")


def _whole_number(name: str, value: str, source: Text) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,15}" if name == "priority" else r"\+?[0-9]{1,15}", value.strip()):
        raise JobmeshError(f"{source.where()}: {name} must be a whole number, and is {value!r}")
    return int(value)


def _render(texts: dict[str, Text], outer: Namespace) -> Namespace:
    """In passes, until all are done. A name that is not done yet stands for the outer one, if there is one."""
    done: dict[str, Any] = {}
    namespace = ChainMap(done, outer)  # type: ignore[arg-type]
    if "SHELL" in texts:
        done["SHELL"], done[_SHELL] = texts["SHELL"].text, texts["SHELL"]  # It is rendered for each target.
    pending = {name: Template(text) for name, text in texts.items() if name != "SHELL"}
    while pending:
        undefined = {}
        for name, template in pending.items():
            try:
                done.setdefault(name, template.render(template.pick(namespace)))
            except UndefinedName as error:
                undefined[name] = error
                continue
            if name == "IMPORT_MODULES":
                done.update(_import(done[name].split(), template.source))
        if len(undefined) == len(pending):
            raise _cause(undefined, texts)
        pending = {name: pending[name] for name in undefined}
    return namespace


def _cause(undefined: dict[str, UndefinedName], texts: dict[str, Text]) -> JobmeshError:
    chain = dict.fromkeys([name := next(iter(undefined))])
    while (needed := undefined[name].name) in undefined:
        if needed in chain:
            cycle = [*list(chain)[list(chain).index(needed) :], needed]
            return JobmeshError(f"{texts[needed].where()}: the variables form a cycle: {' -> '.join(cycle)}")
        chain[name := needed] = None
    return undefined[name]


def _import(names: list[str], source: Text) -> Iterator[tuple[str, Any]]:
    for name in names:
        sys.path.append(os.getcwd())
        bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True  # a dry run touches nothing
        try:
            yield name.partition(".")[0], __import__(name)
        except (Exception, SystemExit) as error:
            raise JobmeshError(f"{source.where()}: cannot import {name}: {type(error).__name__}: {error}") from None
        finally:
            sys.dont_write_bytecode = bytecode


class Rulebook:
    """Rules are indexed by the plain text at their ends, so that a name is tried against few of them."""

    def __init__(self, sections: dict[str, Section]) -> None:
        shared = _render(sections[TOP].variables, {})
        self.rules: list[Rule] = []
        for name, (variables, text) in sections.items():
            # The rule's line goes first, as in mariobros: it sees a global in preference to the section's own.
            line = {} if text is None else {_PATTERN: text.pattern, _SOURCES: text.sources}
            namespace = _render(line if name == TOP else {**line, **variables}, shared)
            if text is not None:
                self.rules.append(Rule(name, text, variables, namespace))
        self._plain: dict[str, int] = {}
        self._dots: dict[int, set[tuple[int, ...]]] = {}  # by length: where plain names have them
        self._by_end: dict[tuple[bool, int], dict[str, list[int]]] = {}  # by which end and length, then by text
        for number, rule in enumerate(self.rules):
            self._index(number, rule)

    def _index(self, number: int, rule: Rule) -> None:
        if rule.plain:
            self._plain[rule.plain] = number
            dots = tuple(found.start() for found in re.finditer("\0", rule.plain))
            self._dots.setdefault(len(rule.plain), set()).add(dots)
            return
        head = tail = ""
        if not rule.regex.flags & (re.IGNORECASE | re.VERBOSE) and "|" not in rule.pattern:
            head = found[0] if (found := re.match(r"[\w/-]+(?![*?{])", rule.pattern)) else ""
            escapes = re.sub(r"\\\.", "\0", re.sub(r"\\[^.]\w*", "()", rule.pattern))
            tail = re.split(r"[^\w\0/-]", escapes)[-1].replace("\0", ".")
        end = max(tail, head, key=len)
        self._by_end.setdefault((end is tail, len(end)), {}).setdefault(end, []).append(number)

    def find(self, name: str) -> Rule | None:
        """The last rule that matches."""
        starts = [0, *(found.end() for found in re.finditer("/", name))] if "/" in name else [0]
        best = -1
        for start in starts:
            for dots in self._dots.get(len(name) - start, ()):
                plain = name[start:]
                for dot in dots:
                    plain = f"{plain[:dot]}\0{plain[dot + 1 :]}"
                best = max(best, self._plain.get(plain, -1))
        for (is_tail, length), by_text in self._by_end.items():
            for start in [len(name) - length] if is_tail else starts:
                for number in reversed(by_text.get(name[start : start + length], ())):
                    if number > best and self.rules[number].regex.search(name):
                        best = number
        return self.rules[best] if best >= 0 else None

    def default_target(self) -> str | None:
        if self.find(TOP):
            return TOP
        return self.rules[0].plain.replace("\0", ".") or None if self.rules else None
