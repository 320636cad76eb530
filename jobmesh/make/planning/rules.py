"""A MarioFile's rules, with their variables rendered."""

import re
from functools import cached_property

from jobmesh.make.mariofile import variables
from jobmesh.make.mariofile.reader import TOP, RuleText, Section, Text
from jobmesh.make.mariofile.templates import GIVEN, Namespace, Template
from jobmesh.make.planning.patterns import Pattern, PatternIndex
from jobmesh.make.shell.rule_script import RuleScript, render_words
from jobmesh.protocols.errors import JobmeshError, error_context
from jobmesh.protocols.quantities import parse_integer

DEFAULT_SHELL = "/bin/bash"
MOST_NUMBER = 10**15 - 1  # of a priority, a timeout or a resource
_PATTERN, _SOURCES = ":pattern", ":sources"  # kept among the variables, none of which has a colon
_DEFAULT_SHELL_TEXT = Text(DEFAULT_SHELL, "", [0])


class Rule:
    def __init__(self, name: str, text: RuleText, own: dict[str, Text], namespace: Namespace) -> None:
        self.name, self.where = name, text.pattern.where()
        self.pattern = Pattern(namespace[_PATTERN], self.where)
        self.is_group = not text.command.text
        self.has_default_shell = variables.SHELL_TEXT not in namespace
        self._command, self._namespace = text.command, namespace
        self._sources: list[str] = namespace[_SOURCES].split()
        self._sources_are_plain = "\\" not in namespace[_SOURCES]
        numbers = {key: _whole_number(key, namespace[key], own[key]) for key in own if _is_number(key)}
        self.priority = numbers.get("priority", 0)
        self.timeout = numbers.get("worker_timeout") or None
        self.disabled = bool(numbers.get("disabled"))
        self.resources = {key.partition("_")[2]: n for key, n in numbers.items() if key.startswith("RESOURCES_") and n}
        self._fixed_shell: tuple[bytes, ...] | None = None
        self._scripts: dict[tuple[bytes, ...], RuleScript] = {}

    def sources(self, target: str) -> tuple[str, ...]:
        """The folder in front of the match is kept on every relative source."""
        if self.pattern.plain and self._sources_are_plain:
            folder = target[: -len(self.pattern.plain)]
            return tuple([source if source[0] == "/" else folder + source for source in self._sources])
        match = self.pattern.regex.search(target)
        assert match is not None
        folder = target[: match.start()]
        try:
            names = [self.pattern.regex.sub(s, target, 1)[len(folder) :] if "\\" in s else s for s in self._sources]
        except (re.error, IndexError) as error:
            raise JobmeshError(f"{self.where}: in the sources: {error}") from None
        return tuple([name if name.startswith("/") else folder + name for name in names])

    def shell(self, target: str, sources: tuple[str, ...]) -> tuple[bytes, ...]:
        if self._fixed_shell is not None:
            return self._fixed_shell
        template = Template(self._namespace.get(variables.SHELL_TEXT) or _DEFAULT_SHELL_TEXT)
        values = template.pick(self._namespace)
        if varies := not GIVEN.isdisjoint(template.names):
            values.update(TARGET=target, SOURCES=sources, MATCH=self.pattern.regex.search(target))
        with error_context(f"{template.source.where()}: in SHELL", ValueError):
            words = render_words(template, values)
        if not words:
            raise JobmeshError(f"{template.source.where()}: SHELL is empty")
        self._fixed_shell = None if varies else words
        return words

    def script(self, shell: tuple[bytes, ...]) -> RuleScript:
        if shell not in self._scripts:
            self._scripts[shell] = RuleScript(self._command, self._namespace, shell)
        return self._scripts[shell]

    def command(self, target: str, sources: tuple[str, ...], shell: tuple[bytes, ...]) -> bytes:
        script = self.script(shell)
        return script.render(target, sources, self.pattern.regex.search(target) if script.uses_match else None)


def _is_number(name: str) -> bool:
    return name in ("priority", "worker_timeout", "disabled") or name.startswith("RESOURCES_")


def _whole_number(name: str, value: str, source: Text) -> int:
    complaint = f"{source.where()}: {name} must be a whole number, and is {value!r}"
    least, signs = (-MOST_NUMBER, "-+") if name == "priority" else (0, "+")
    return parse_integer(value.strip(), complaint, least, MOST_NUMBER, signs)


class RuleSet:
    def __init__(self, sections: dict[str, Section]) -> None:
        shared = variables.render(sections[TOP].variables, {})
        self.rules: list[Rule] = []
        for name, (own, text) in sections.items():
            # The rule's line goes first, as in mariobros: it sees a global in preference to the section's own.
            line = {} if text is None else {_PATTERN: text.pattern, _SOURCES: text.sources}
            namespace = variables.render(line if name == TOP else {**line, **own}, shared)
            if text is not None:
                self.rules.append(Rule(name, text, own, namespace))
        self._index = PatternIndex([rule.pattern for rule in self.rules])

    def find(self, name: str) -> Rule | None:
        """The last rule that matches."""
        number = self._index.last_match(name)
        return self.rules[number] if number >= 0 else None

    def near_miss(self, name: str) -> str:
        """For a name that no rule makes: a remark on the rule that may have been meant for it, if there is one."""
        if "*" in name:
            return " (sources are not expanded: write ${glob.glob(...)}, and IMPORT_MODULES = glob)"
        return self._near_misses.get(name) or self._near_misses.get("%", "")

    @cached_property
    def _near_misses(self) -> dict[str, str]:
        remarks = {}
        for rule in self.rules:
            if rule.name != TOP:
                remarks[rule.name] = f" ([{rule.name}] is a section, and its target is {rule.pattern.text})"
            if len(words := rule.pattern.text.split()) > 1:
                remarks.update(
                    dict.fromkeys(words, f" (the rule at {rule.where} has one target: for several write a|b)")
                )
            if "%" in rule.pattern.plain:
                remarks["%"] = f" (the target at {rule.where} is a regular expression: for % write (.*))"
        return remarks

    def default_target(self) -> str:
        """Empty if there is none."""
        if self.find(TOP):
            return TOP
        return self.rules[0].pattern.name if self.rules else ""
