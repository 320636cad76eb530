"""The values of a parset: quotes, booleans, nested lists, ranges and repeats. Bad ones raise ValueError."""

import contextlib
import copy
import itertools
import math
import re

from jobmesh.protocols.files.text_files import MAX_FILE_BYTES

Items = list["str | Items"]

MAX_DEPTH = 32
MAX_RANGED_LENGTH = 4096  # of an item with a range in it, which is a name or a path
QUOTED = r"""(?:"[^"]*"|'[^']*')"""
_CLOSERS = {"[": "]", "(": ")"}
_MARKS = re.compile(rf"""{QUOTED}|[][(),;"']""")
_TOO_DEEP = f"it nests deeper than the limit of {MAX_DEPTH}"
_REPEAT = re.compile(r"([0-9]+)\s*\*\s*(.+)", re.DOTALL)
# The first number of a range, a suffix that the last one must repeat, and the dots.
_RANGE_START = re.compile(rf"{QUOTED}|(?<![0-9])([0-9]+)([^0-9/\s'\"]{{0,64}}?)\s*\.\.\s*")
_DIGITS = re.compile("[0-9]+")
_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0", "none", ""), False),
}


def unquote(text: str) -> str:
    """Text that is only partly in quotes keeps them."""
    if re.fullmatch(f"{QUOTED}+", text):
        return "".join(piece[1:-1] for piece in re.findall(QUOTED, text))
    return text


def parse_bool(text: str) -> bool:
    try:
        return _BOOLEANS[unquote(text.strip()).lower()]
    except KeyError:
        raise ValueError("write true or false, yes or no, on or off, 1 or 0") from None


def parse_list(text: str, expand: bool = False) -> Items:
    """Text without brackets is a list of itself, and is never expanded."""
    if (pieces := _inside(text, "[", ",")) is not None:
        return _Expansion(expand).items(pieces, 1)
    return [unquote(text)] if text else []


def _split(text: str, separators: str) -> list[str]:
    """At the separators that no quote or bracket protects."""
    pieces, start = [], 0
    awaited: list[str] = []
    for match in _MARKS.finditer(text):
        mark = match[0]
        if mark in separators:
            if not awaited:
                pieces.append(text[start : match.start()].strip())
                start = match.end()
        elif mark in _CLOSERS:
            awaited.append(_CLOSERS[mark])
            if len(awaited) > MAX_DEPTH:
                raise ValueError(_TOO_DEEP)
        elif mark in ("]", ")"):
            if not awaited or awaited.pop() != mark:
                raise ValueError(f"a {mark} closes nothing")
        elif mark in ("'", '"'):
            raise ValueError(f"a {mark} is not closed")
    if awaited:
        raise ValueError(f"a {awaited[-1]} is missing")
    # Only a last item may be left out: lists that belong together must keep their places.
    return [*pieces, last] if (last := text[start:].strip()) else pieces


def _inside(text: str, opener: str, separators: str) -> list[str] | None:
    """The items in one pair of brackets, if that pair encloses the whole text."""
    if not text.startswith(opener):
        return None
    if text.endswith(_CLOSERS[opener]):
        with contextlib.suppress(ValueError):
            return _split(text[1:-1], separators)
    _split(text, "")  # It names the mistake, unless the text is sound, as [a]b[c] is.
    return None


class _Expansion:
    """Counts what it is about to make, so that a few characters cannot ask for all memory."""

    def __init__(self, expand: bool) -> None:
        self._expand = expand
        self._size = 0

    def _grow(self, size: int) -> None:
        self._size += size
        if self._size > MAX_FILE_BYTES:
            raise ValueError("it expands past the limit of 16 MiB")

    def items(self, pieces: list[str], depth: int) -> Items:
        return [item for piece in pieces for item in self._item(piece, depth)]

    def _item(self, text: str, depth: int) -> Items:
        if depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if (pieces := _inside(text, "[", ",")) is not None:
            self._grow(2)
            return [self.items(pieces, depth + 1)]
        if self._expand and (repeat := _REPEAT.fullmatch(text)):
            return self._repeat(int(repeat[1]), repeat[2], depth + 1)
        if self._expand and ".." in text:
            return self._ranges(text)
        self._grow(len(text) + 1)
        return [unquote(text)]

    def _repeat(self, count: int, text: str, depth: int) -> Items:
        before, group = self._size, _inside(text, "(", ",;")
        items = self._item(text, depth) if group is None else self.items(group, depth)
        self._grow(max(1, self._size - before) * max(0, count - 1))
        if count > 1 and any(isinstance(item, list) for item in items):
            return [item for _ in range(count) for item in copy.deepcopy(items)]
        return items * count

    def _ranges(self, text: str) -> Items:
        ranges: list[tuple[str, int, int, int]] = []  # the text before it, its first and last number, its width
        done = 0
        for start in _RANGE_START.finditer(text):
            if start[1] is None or start.start() < done:
                continue
            if len(text) > MAX_RANGED_LENGTH:
                raise ValueError(f"an item with a range is longer than the limit of {MAX_RANGED_LENGTH} characters")
            before = text[done : start.start()]
            if last := _last_number(text, before, start):
                done = last.end()
                outside, brace, stem = before.rpartition("{")
                if brace and text.startswith("}", done):
                    before, done = outside + stem, done + 1
                ranges.append((before, int(start[1]), int(last[0]), len(start[1])))
        self._grow(math.prod(abs(last - first) + 1 for _, first, last, _ in ranges) * (len(text) + 1))
        choices = [
            [f"{before}{number:0{width}}" for number in _inclusive(first, last)]
            for before, first, last, width in ranges
        ]
        return [unquote("".join(parts) + text[done:]) for parts in itertools.product(*choices)]


def _last_number(text: str, before: str, start: re.Match[str]) -> re.Match[str] | None:
    """The name before the first number may be repeated before the last: all of it, or its last part."""
    name = re.split("[/{]", before)[-1]
    for stem in (before, f"/{name}", name, ""):
        if before.endswith(stem) and text.startswith(stem, start.end()):
            last = _DIGITS.match(text, start.end() + len(stem))
            if last and text.startswith(start[2], last.end()):
                return last
    return None


def _inclusive(first: int, last: int) -> range:
    return range(first, last + 1) if first <= last else range(first, last - 1, -1)
