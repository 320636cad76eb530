"""LOFAR's parameter sets: files of `key = value`, whose values stay text until a getter reads them."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar, cast

from jobmesh.frontend.parsets.value_syntax import QUOTED, Items, parse_bool, parse_list, unquote
from jobmesh.protocols.errors import JobmeshError, error_context
from jobmesh.protocols.files.text_files import Path, read_text

_MARKS = re.compile(rf"""{QUOTED}|["'#=]""")
_REQUIRED = object()
_T = TypeVar("_T")
_List = list[Any]  # nested as the user's file has it
_log = logging.getLogger("jobmesh.recipes")


class MissingKey(JobmeshError, KeyError):
    __str__ = JobmeshError.__str__


class _Entry(NamedTuple):
    text: str
    line: int


def _split_line(line: str) -> tuple[str | None, str]:
    """Its key, if it has one, and its value without the comment."""
    equals, end = -1, len(line)
    for mark in _MARKS.finditer(line):
        if mark[0] == "#":
            end = mark.start()
            break
        if mark[0] in ("'", '"'):
            raise ValueError(f"a {mark[0]} is not closed")
        if mark[0] == "=" and equals < 0:
            equals = mark.start()
    value = line[equals + 1 : end].strip().removesuffix("\\").rstrip()
    return (line[:equals].strip() if equals >= 0 else None), value


def _parse(text: str, path: str, unique: bool) -> dict[str, _Entry]:
    found: dict[str, tuple[list[str], int]] = {}
    pieces: list[str] | None = None
    for number, line in enumerate(text.split("\n"), 1):
        if not line:
            continue
        try:
            key, value = _split_line(line)
            if key == "":
                raise ValueError("there is no key before the =")
            if unique and key in found:
                raise ValueError(f"{key} is on line {found[key][1]} too: write all of its values in one list")
            if key is None and value and pieces is None:
                raise ValueError(f"expected KEY = VALUE, not {value[:60]!r}")
        except ValueError as error:
            raise JobmeshError(f"{path}:{number}: {error}") from None
        if key is not None:
            if key in found:
                _log.warning("%s:%d: %s replaces its value from line %d", path, number, key, found[key][1])
            pieces = [value]
            found[key] = pieces, number
        elif value and pieces is not None:
            pieces.append(value if value[0] in "'\"" else f" {value}")
    return {key: _Entry("".join(pieces).strip(), line) for key, (pieces, line) in found.items()}


def _bool(text: str) -> bool:
    """In a parset, the first letter decides."""
    if not text:
        raise ValueError("it is empty")
    return parse_bool(text if text.lower() in ("on", "off") else text[0])


class Parset(Mapping[str, str]):
    """The getters keep LOFAR's names. Without a default, a missing key is an error."""

    def __init__(self, path: Path | None = None, text: str | None = None, *, unique: bool = False) -> None:
        """Reads the file, unless given its text. A repeated key takes the later value, unless keys are `unique`."""
        self.path = "the parset" if path is None else str(path)
        if text is None:
            text = "" if path is None else read_text(path)
        self._entries = _parse(text, self.path, unique)

    def __getitem__(self, key: str) -> str:
        return self.getString(key)

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"<Parset {self.path}>"

    def where(self, key: str) -> str:
        return f"{self.path}:{self._entries[key].line}"

    isDefined = __contains__

    def makeSubset(self, prefix: str, new_prefix: str = "") -> "Parset":
        subset = Parset(self.path, "")
        subset._entries = {
            new_prefix + key.removeprefix(prefix): entry
            for key, entry in self._entries.items()
            if key.startswith(prefix)
        }
        return subset

    def _read(self, key: str, default: object, kind: str, convert: Callable[[str], _T]) -> _T:
        if key not in self._entries:
            if default is _REQUIRED:
                raise MissingKey(f"{self.path} has no key {key}")
            return cast(_T, default)  # The caller answers for its own default.
        with error_context(f"{self.where(key)}: {key} is not {kind}", ValueError):
            return convert(self._entries[key].text)

    def _read_one(self, key: str, default: object, kind: str, convert: Callable[[str], _T]) -> _T:
        return self._read(key, default, kind, lambda text: convert(unquote(text)))

    def _read_list(self, key: str, default: object, expand: bool, kind: str, convert: Callable[[str], object]) -> _List:
        def each(items: Items) -> _List:
            return [each(item) if isinstance(item, list) else convert(item) for item in items]

        return self._read(key, default, kind, lambda text: each(parse_list(text, expand)))

    def getString(self, key: str, default: object = _REQUIRED) -> str:
        return self._read_one(key, default, "text", str)

    def getInt(self, key: str, default: object = _REQUIRED) -> int:
        return self._read_one(key, default, "a whole number", int)

    def getFloat(self, key: str, default: object = _REQUIRED) -> float:
        return self._read_one(key, default, "a number", float)

    def getBool(self, key: str, default: object = _REQUIRED) -> bool:
        return self._read_one(key, default, "a boolean", _bool)

    def getStringVector(self, key: str, default: object = _REQUIRED, expandable: bool = False) -> _List:
        return self._read_list(key, default, expandable, "a list", str)

    def getIntVector(self, key: str, default: object = _REQUIRED, expandable: bool = False) -> _List:
        return self._read_list(key, default, expandable, "a list of whole numbers", int)

    def getFloatVector(self, key: str, default: object = _REQUIRED, expandable: bool = False) -> _List:
        return self._read_list(key, default, expandable, "a list of numbers", float)

    def getBoolVector(self, key: str, default: object = _REQUIRED, expandable: bool = False) -> _List:
        return self._read_list(key, default, expandable, "a list of booleans", _bool)

    getDouble, getDoubleVector = getFloat, getFloatVector

    def names(self, key: str, expandable: bool = False) -> list[str]:
        """A flat list of hosts or paths. A bare value stands for a list of one."""
        text = self._entries[key].text
        items = self.getStringVector(key, expandable=expandable)
        # Otherwise a stray line would pass as part of a name, since it continues the value above.
        bare = re.sub(QUOTED, "", text)
        if (bare.startswith("[") and not bare.endswith("]")) or (bare[:1] != "[" and re.search(r"[][,\s]", bare)):
            raise JobmeshError(f"{self.where(key)}: write {key} as [one, two], not as {text[:80]!r}")
        if not all(isinstance(item, str) for item in items):
            raise JobmeshError(f"{self.where(key)}: {key} may not hold a list inside its list")
        return [item for item in items if item]
