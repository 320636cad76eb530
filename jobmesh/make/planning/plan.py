"""Decides which targets are to be made, and why. It changes no file."""

import os
from collections.abc import Iterator, Sequence

from jobmesh.make import files
from jobmesh.make.files import shown
from jobmesh.make.planning import resources
from jobmesh.make.planning.graph import FOLDER, MISSING, REGULAR, SPECIAL, File, Graph
from jobmesh.make.planning.rules import Rule
from jobmesh.make.records.targets import PendingTarget, Records, TargetRecord, Version
from jobmesh.protocols.errors import JobmeshError

_ANY_CONTENTS = 0  # the version of a folder whose contents do not count
_UNKNOWN_COMMAND = b"?"  # differs from every digest


class BuildPlan:
    def __init__(self, graph: Graph, build: str) -> None:
        self.graph, self.build = graph, build
        self.adopted: Records = {}
        for file in graph.files:
            if file.rule is not None:
                self._find_reason(file)
        for file in _through_groups(graph.goals):
            if file.kind == MISSING and file.problem:
                raise JobmeshError(file.problem)
            if file.kind == MISSING and not file.is_group:
                file.reason = "it is missing"
        for file in _through_groups(list(graph.forced)):
            if file.rule is not None:
                file.reason = "it is forced"
        self._spread([file for file in graph.files if file.reason])
        self.scheduled = self._schedule()  # a task for each, after those that it needs
        self.targets = [file for file in self.scheduled if not file.is_group]
        for file in self.scheduled:
            self.adopted.pop(file.path, None)
            if file.is_group:
                file.version = group_version(file)
                continue
            file.version = _ANY_CONTENTS if file.is_mkdir else build
            if not file.is_disabled and not is_deferred(file):
                render(file)

    def _find_reason(self, file: File) -> None:
        if file.is_group:
            file.version = group_version(file)
            file.newest = max(_newest(file, file.sources), _time(file) if file.kind == REGULAR else 0)
            return
        if file.is_disabled or (file.is_mkdir and file.kind != MISSING) or (file.problem and file.record is None):
            return
        if file.kind == MISSING and not file.is_mkdir:
            file.newest = _newest(file, file.sources)
        file.reason = _newer_source(file) if file.record is None else _change(file, file.record)
        # Also a missing intermediate gets a record, through which later changes of its sources are seen.
        is_adoptable = file.kind in (REGULAR, FOLDER) or (file.kind == MISSING and file.dependants)
        if file.record is None and not file.reason and is_adoptable:
            version = _ANY_CONTENTS if file.is_mkdir else _own_version(file) or f"before {self.build}"
            command = command_digest(file) if _can_render(file) else b""
            record = TargetRecord(command, _paths(file), source_versions(file), version, file.signature)
            file.record = self.adopted[file.path] = record

    def _spread(self, due: list[File]) -> None:
        """All that depends on a target is made after it, and what it needs is made first if that is missing."""
        groups: set[File] = set()
        for file in due:
            if file.problem:
                raise JobmeshError(file.problem)
            for dependant in () if file.is_mkdir or file.is_disabled else file.dependants:
                if not dependant.reason and not (dependant.is_mkdir and dependant.kind != MISSING):
                    dependant.reason = f"{shown(file.name)} is to be made"
                    due.append(dependant)
            for source in () if file.is_group else _through_groups(file.sources, groups):
                if source.kind == MISSING and not source.reason and not source.is_group:
                    source.reason = f"it is missing, and {shown(file.name)} needs it"
                    due.append(source)
                elif source.is_disabled and not source.reason:  # As in mariobros, that holds back its dependants.
                    source.reason = f"{shown(file.name)} needs it"

    def _schedule(self) -> list[File]:
        """A group needs a task only where it stands between commands."""
        for file in self.graph.files:
            if file.is_group:
                file.reason = next((source.reason for source in file.sources if source.reason), "")
        scheduled: dict[File, None] = {}
        for file in reversed(self.graph.files):
            if file.reason and (not file.is_group or any(f in scheduled for f in file.dependants)):
                scheduled[file] = None
        return list(reversed(scheduled))

    def demands(self) -> dict[Rule, resources.RuleDemand]:
        return resources.demands(
            dict.fromkeys(file.rule for file in self.targets if file.rule and not file.is_disabled)
        )

    def pending_targets(self) -> dict[File, PendingTarget]:
        fixed = self._made_in_place()
        return {
            file: PendingTarget(
                self.build,
                number,
                file.path,
                file not in fixed,
                file.kind != MISSING,
                _UNKNOWN_COMMAND if file.command is None else command_digest(file),
                _paths(file),
                source_versions(file),
            )
            for number, file in enumerate(self.targets)
        }

    def _made_in_place(self) -> set[File]:
        """Setting a folder aside would take along whatever is in it and is not made after it."""
        here = os.getcwd() + "/"
        fixed = {
            file
            for file in self.targets
            if file.is_mkdir
            or file.kind == SPECIAL
            or (file.kind == FOLDER and (here.startswith(_real(file.path)) or os.path.ismount(file.path)))
        }
        by_path = {file.path: file for file in self.targets}
        follows: set[tuple[File, File]] = set()  # a file, and a folder around it on which it depends
        for file in self.graph.files:
            path = file.path
            while path := path.rpartition("/")[0]:
                if (folder := by_path.get(path)) is not None:
                    if any(source is folder or (source, folder) in follows for source in file.sources):
                        follows.add((file, folder))
                    else:
                        fixed.add(folder)
        return fixed


def _newer_source(file: File) -> str:
    """Why a target that has no record is to be made. Empty if it is not."""
    for source in () if file.kind == MISSING else file.sources:
        if _newest(file, [source]) > _time(file):
            through = "a source of " if source.kind == MISSING else ""
            return f"it has no record, and {through}{shown(source.name)} is newer"
    return ""


def _change(file: File, record: TargetRecord) -> str:
    """How a target differs from its record. Empty if it does not."""
    if not record.finished:
        return "its last attempt did not finish"
    if file.kind == REGULAR and file.signature and record.signature:
        size, time = file.signature
        recorded_size, recorded_time = record.signature
        if time == recorded_time and size < recorded_size:
            return "it has lost data since it was made"
    if _paths(file) != record.sources:
        return "its list of sources has changed"
    for source, version, recorded in zip(file.sources, source_versions(file), record.versions, strict=True):
        if version != recorded and not (source.kind == MISSING and (source.rule is None or source.problem)):
            return f"{shown(source.name)} has changed"
    if record.command and _can_render(file) and command_digest(file) != record.command:
        return "its command has changed"
    return ""


def is_deferred(file: File) -> bool:
    """Whether its command can be rendered only once its sources are made."""
    return _reads_files(file) and any(source.reason for source in file.sources)


def render(file: File) -> bytes:
    assert file.rule is not None
    if file.command is None:
        try:
            file.command = file.rule.command(file.name, file.source_names, file.shell)
        except JobmeshError as error:
            raise JobmeshError(f"{error} (in the command for {shown(file.name)})") from None
    return file.command


def command_digest(file: File) -> bytes:
    return files.digest(b"\0".join((*file.shell, render(file))))


def source_versions(file: File) -> tuple[Version, ...]:
    return tuple([_version(source, file) for source in file.sources])


def group_version(group: File) -> Version:
    """A file of the group's name counts too: its members' commands may write it on the side."""
    own = _own_version(group) if group.kind == REGULAR else None
    return files.digest(ascii((own, source_versions(group))).encode())


def _reads_files(file: File) -> bool:
    return bool(file.shell) and file.rule is not None and file.rule.script(file.shell).reads_files


def _can_render(file: File) -> bool:
    return not _reads_files(file) or all(source.kind != MISSING for source in file.sources)


def _real(path: str) -> str:
    return os.path.realpath(path).rstrip("/") + "/"


def _paths(file: File) -> tuple[str, ...]:
    return tuple([source.path for source in file.sources])


def _own_version(file: File) -> Version:
    signature = file.signature
    return signature and (*signature, files.checksum(file.path, signature[0]))


def _version(source: File, dependant: File) -> Version:
    """A made file keeps the version that its build gave it, even when it is deleted, until it is changed."""
    record = source.record
    if source.is_mkdir:
        return _ANY_CONTENTS
    if source.kind == FOLDER and not source.is_group and source.holds(dependant):
        if isinstance(source.version, str):  # the id of this build, which makes the folder
            return source.version
        return _ANY_CONTENTS if record is None else record.version
    if source.version is None:
        unchanged = record is not None and source.signature in (None, record.signature)
        source.version = record.version if record is not None and unchanged else _own_version(source)
    return source.version


def _time(file: File) -> int:
    return file.signature[1] if file.signature else 0


def _newest(dependant: File, sources: Sequence[File]) -> int:
    """Looks through groups and missing intermediates."""
    times = [
        source.newest if source.kind == MISSING or source.is_group else _time(source)
        for source in sources
        if not source.is_mkdir and not (source.kind == FOLDER and source.holds(dependant))
    ]
    return max(times, default=0)


def _through_groups(start: Sequence[File], seen: set[File] | None = None) -> Iterator[File]:
    """The files, and the members of each group that has not been `seen`."""
    seen = set() if seen is None else seen
    todo = list(start)
    for file in todo:
        yield file
        if file.is_group and file not in seen:
            seen.add(file)
            todo += file.sources
