"""A worker's copies of one variable of the caller's script."""

from typing import Any

from jobmesh.protocols.calls import rebuild
from jobmesh.protocols.calls.script_state import ABSENT, Key, PackedVersion


class VersionCopy:
    """One version of a variable, as calls have left it."""

    def __init__(
        self, number: int, version: PackedVersion, value: object, memo: Any, sources: list["VersionCopy"]
    ) -> None:
        self.number, self.is_first, self.earlier = number, version.is_first, version.earlier
        self.is_imported = bool(version.module)  # All its versions are one object, so it is true only while shown.
        self.value = value  # up to date only while another copy, or none, is in its place
        self.unassigned = value  # what it is without the assignments of calls
        self.assigned_through: dict[str, int] = {}  # the `def`s of the call that last assigned it, as they were then
        self._memo, self._sources = memo, sources
        self._objects: dict[int, object] | None = None

    def object_at(self, index: int) -> object:
        if self.is_imported:
            return self.unassigned
        if self._objects is None:
            self._objects = self._memo.copy()
        return self._objects[index]


class _Hidden:
    """Stands for a class attribute, so that a base's does not show through."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, cls: type) -> object:
        raise NameError(
            f"the class attribute {cls.__name__}.{self._name} is large or will not pickle, "
            f"and so reaches only calls whose code names {cls.__name__}"
        )


class Variable:
    def __init__(self, key: Key) -> None:
        scope, self._name = key
        self._scope = rebuild.scopes[scope]
        self._table = vars(self._scope) if isinstance(self._scope, type) else self._scope
        self.copies: dict[int, VersionCopy] = {}  # by number
        self.shown: VersionCopy | None = None  # the one that is in the script's namespace

    def get(self) -> object:
        return self._table.get(self._name, ABSENT)

    def set(self, value: object) -> None:
        if value is self.get():
            return
        if self._table is not self._scope:
            if value is ABSENT:
                delattr(self._scope, self._name)
            else:
                setattr(self._scope, self._name, value)
        elif value is ABSENT:
            del self._table[self._name]
        else:
            self._table[self._name] = value

    def show(self, copy: VersionCopy | None) -> None:
        """Given none, it hides the variable."""
        before = self.get()
        hidden = ABSENT if self._table is self._scope else _Hidden(self._name)
        self.set(copy.value if copy else hidden)
        if self.shown is not None:
            self.shown.value = before
            if copy is not None and copy.is_imported:
                self.copies.clear()
        self.shown = copy
        if copy is not None:
            copy.value = None
            self.copies[copy.number] = copy
            newest = self.copies[max(self.copies)]
            wanted = copy.number, newest.number, *newest.earlier
            self.copies = {number: kept for number, kept in self.copies.items() if number in wanted}
