"""Follows the rules from the goals down to the files that no rule makes."""

import os
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jobmesh.make.files import shown
from jobmesh.make.planning.rules import Rule, RuleSet
from jobmesh.make.records.targets import Records, TargetRecord, Version
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.files.signatures import Signature, folder_signature, look

MAX_PATTERN_DEPTH = 1000
_MOST_NAME_LENGTH = 4096
_S3 = "s3://"
_IS_IN_S3 = "is in S3, and targets and sources must be files: mount the bucket, or copy from or to it in a command"

MISSING, REGULAR, FOLDER, SPECIAL = range(4)
_UNSEEN, _OPEN, _DONE = range(3)


@dataclass(slots=True, eq=False, repr=False)
class File:
    """A name in the graph. Its path is the same for all the ways in which rules spell it."""

    name: str
    path: str
    rule: Rule | None
    record: TargetRecord | None
    kind: int = MISSING
    _signature: Signature | None = None
    source_names: tuple[str, ...] = ()
    sources: Sequence["File"] = ()
    dependants: list["File"] = field(default_factory=list)
    walk_state: int = _UNSEEN
    problem: str = ""  # why it could not be made
    shell: tuple[bytes, ...] = ()
    is_mkdir: bool = False  # its rule is a lone `mkdir`, so what is in the folder does not count
    # The plan fills in the rest.
    reason: str = ""  # why it is to be made
    command: bytes | None = None
    version: Version = None
    newest: int = 0  # its time, or that of the newest file from which it would be made

    def look(self) -> None:
        status = look(self.path)
        if status is None:
            self.kind, self._signature = MISSING, None
        elif stat.S_ISDIR(status.st_mode):
            self.kind, self._signature = FOLDER, None
        elif stat.S_ISREG(status.st_mode):
            self.kind, self._signature = REGULAR, (status.st_size, status.st_mtime_ns)
        else:
            self.kind, self._signature = SPECIAL, (0, 0)

    @property
    def signature(self) -> Signature | None:
        if self.kind == FOLDER and self._signature is None:
            self._signature = folder_signature(self.path)
        return self._signature

    @property
    def is_group(self) -> bool:
        return self.rule is not None and self.rule.is_group and not self.rule.disabled

    @property
    def is_disabled(self) -> bool:
        return self.rule is not None and self.rule.disabled

    @property
    def priority(self) -> int:
        return self.rule.priority if self.rule else 0

    def holds(self, other: "File") -> bool:
        if self.path.startswith(("/", ".")):  # It may be above the current directory.
            return os.path.abspath(other.path).startswith(os.path.join(os.path.abspath(self.path), ""))
        return other.path.startswith(self.path + "/")


class _Frame(NamedTuple):
    file: File
    sources_left: Iterator[File]
    patterns: int  # pattern rules in the chain so far
    # Below a file that exists, sources may not be needed, so a chain of ever longer names is cut and is no error.
    # For that, the length of each rule's last name since that file. None elsewhere.
    lengths: dict[Rule, int] | None


class Graph:
    def __init__(self, rules: RuleSet, records: Records, goals: Sequence[str], forced: Sequence[str]) -> None:
        self._rules, self._records = rules, records
        self._here = os.getcwd().rstrip("/") + "/"
        self._by_path: dict[str, File] = {}
        self._order: list[File] = []
        self.notes: list[str] = []
        self.goals = [self._goal(name) for name in (*goals, *forced)]
        self.forced = dict.fromkeys(self.goals[len(goals) :])
        for goal in self.goals:
            if goal.rule is None and (goal.kind == MISSING or goal in self.forced):
                raise JobmeshError(f"no rule makes {shown(goal.name)}{rules.near_miss(goal.name)}")
            if goal.rule is None and goal.walk_state == _UNSEEN:
                self.notes.append(f"no rule makes {shown(goal.name)}, which is left as it is")
            self._walk(goal)
        self.files = self._reachable()  # each after its sources

    def _path(self, name: str) -> str:
        if "./" not in name and "//" not in name and not name.endswith(("/", ".")):
            return name.removeprefix(self._here)
        # A `..` after a link does not lead back, so only the file system can shorten such a path.
        folder, last = os.path.split(name.rstrip("/") or "/")
        path = os.path.normpath(os.path.join(os.path.realpath(folder), last) if ".." in folder.split("/") else name)
        return path.removeprefix(self._here) or "."

    def _goal(self, name: str) -> File:
        """`./a` gets the command that `a` does, so that a change of spelling rebuilds nothing."""
        path = self._path(name)
        if name.startswith(_S3):
            raise JobmeshError(f"{shown(name)} {_IS_IN_S3}")
        return self._file(path if "://" not in name and self._rules.find(path) is self._rules.find(name) else name)

    def _file(self, name: str) -> File:
        path = self._path(name)
        file = self._by_path.get(path)
        if file is None:
            rule = self._rules.find(name)
            if rule is None and path != name and (rule := self._rules.find(path)):
                name = path
            file = self._by_path[path] = File(name, path, rule, self._records.get(path))
            file.look()
        return file

    def _walk(self, goal: File) -> None:
        stack: list[_Frame] = []
        if goal.walk_state == _UNSEEN:
            self._enter(goal, stack)
        while stack:
            source = next(stack[-1].sources_left, None)
            if source is None:
                self._leave(stack.pop().file)
            elif source.walk_state == _UNSEEN:
                self._enter(source, stack)
            elif source.walk_state == _OPEN:
                self._break_cycle(source, stack)

    def _enter(self, file: File, stack: list[_Frame]) -> None:
        rule = file.rule
        if rule is None or rule.disabled:
            self._leave(file)
            return
        patterns, lengths = (stack[-1].patterns, stack[-1].lengths) if stack else (0, None)
        if (file.kind != MISSING and file not in self.forced) or (lengths is not None and file.record is not None):
            lengths = {}
        if not rule.pattern.plain:
            patterns += 1
            if patterns > MAX_PATTERN_DEPTH or (len(file.name) > _MOST_NAME_LENGTH and stack):
                raise JobmeshError(_endless(rule, [frame.file for frame in stack]))
            if lengths is not None and lengths.get(rule, _MOST_NAME_LENGTH) < len(file.name):
                file.problem = _endless(rule, [stack[-1].file, file])
                self._leave(file)
                return
            lengths = None if lengths is None else {**lengths, rule: len(file.name)}
        file.source_names = rule.sources(file.name)
        if not all(file.source_names) or "\0" in "".join(file.source_names):
            raise JobmeshError(f"{rule.where}: a source of {shown(file.name)} is empty, or holds a NUL byte")
        for name in file.source_names:
            if name.startswith(_S3):
                raise JobmeshError(f"{rule.where}: {shown(name)} {_IS_IN_S3}")
        file.sources = list(dict.fromkeys(map(self._file, file.source_names)))
        if not rule.is_group:
            file.shell = rule.shell(file.name, file.source_names)
            file.is_mkdir = rule.script(file.shell).only_makes_folders
        file.walk_state = _OPEN
        stack.append(_Frame(file, iter(file.sources), patterns, lengths))

    def _leave(self, file: File) -> None:
        file.walk_state = _DONE
        self._order.append(file)
        rule = file.rule
        lacking = next((s for s in file.sources if s.kind == MISSING and (s.rule is None or s.problem)), None)
        if rule is None or lacking is None:
            return
        file.problem = lacking.problem or (
            f"{rule.where}: {shown(file.name)} needs {shown(lacking.name)}, which does not exist and has no rule"
            + self._rules.near_miss(lacking.name)
        )
        if file.kind == MISSING or file in self.forced:
            return
        if rule.pattern.plain or (file.record is not None and lacking.record is None):
            self.notes.append(f"{shown(file.name)} could not be made again: {file.problem}")
        if file.record is None or file.is_group:
            _treat_as_source(file)

    def _break_cycle(self, first: File, stack: list[_Frame]) -> None:
        """Rules that convert both ways form a cycle, which ends at the file that the user has put there."""
        start = next(index for index, frame in enumerate(stack) if frame.file is first)
        cycle = [frame.file for frame in stack[start:]]
        given = [f for f in cycle if f.kind != MISSING and f.record is None and f.rule and not f.rule.pattern.plain]
        if not given or given[0] in self.forced:
            assert first.rule is not None
            raise JobmeshError(f"{first.rule.where}: the rules form a cycle: {_chain([*cycle, first], 20)}")
        for file in given:
            _treat_as_source(file)
        while (file := stack.pop().file) is not given[0]:
            file.walk_state = _UNSEEN
        self._leave(file)

    def _reachable(self) -> list[File]:
        """Leaves out what was reached only through files that were then treated as sources."""
        goals = set(self.goals)
        reached = []
        for file in reversed(self._order):
            if file.dependants or file in goals:
                reached.append(file)
                for source in file.sources:
                    source.dependants.append(file)
        return reached[::-1]


def _treat_as_source(file: File) -> None:
    file.rule, file.sources, file.problem = None, (), ""


def _chain(chain: Sequence[File], most: int) -> str:
    text = " -> ".join(shown(file.name) for file in chain[:most])
    return f"{text} -> ..." if len(chain) > most else text


def _endless(rule: Rule, chain: Sequence[File]) -> str:
    return (
        f"{rule.where}: the chain of pattern rules has no end, or is longer than the limit of {MAX_PATTERN_DEPTH}: "
        f"{_chain(chain, 4)}"
    )
