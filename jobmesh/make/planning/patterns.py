"""The targets of rules, and an index that finds the last of them that matches a name by trying few."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property

from jobmesh.protocols.errors import error_context

_ANY = "\0"  # in a plain name, an unescaped dot: it matches any character
_PLAIN_NAME = re.compile(r"\^?((?:\\\W|[^\\^$*+?{}\[\]|()])+)\$?")
_FLAGS = re.compile(r"\(\?[aimsx]+\)")
_TOKEN = re.compile(
    r"(?P<quantifier>[*+?]|\{\d*,?\d*\})|\\(?P<escaped>\W)|\\\w+|\[\^?\]?(?:\\.|[^\]\\])*\]|(?P<plain>[^.^$|(){])|.",
    re.DOTALL,
)
_NOT_READ_HERE = re.compile(r"\(\?#|\(\?[a-z-]*x|\\N")  # comments and named characters, which may hold anything


class Pattern:
    def __init__(self, text: str, where: str) -> None:
        self.text, self._where = text, where
        found = _PLAIN_NAME.fullmatch(text)
        self.plain = re.sub(r"\\(.)|\.", lambda dot: dot[1] or _ANY, found[1]) if found else ""

    @property
    def name(self) -> str:
        """The one file that it stands for, if it is a plain name."""
        return self.plain.replace(_ANY, ".")

    @cached_property
    def regex(self) -> re.Pattern[str]:
        """It matches from the start of a name, or from just after a slash, to the end."""
        flags = found[0] if (found := _FLAGS.match(self.text)) else ""
        complaint = f"{self._where}: the target {self.text[:200]} is no regular expression"
        with error_context(complaint, re.error, OverflowError, RecursionError, ValueError):
            re.compile(self.text)  # by itself, so that no bracket pairs with ours and positions are the user's
            return re.compile(rf"{flags}(?<![^/])(?:{self.text[len(flags) :]})\Z", re.DOTALL)


class PatternIndex:
    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self._patterns = patterns
        self._plain: dict[str, int] = {}
        self._dots: dict[int, set[tuple[int, ...]]] = {}  # by length: where plain names have them
        required = {}
        for number, pattern in enumerate(patterns):
            if plain := pattern.plain:
                self._plain[plain] = number
                dots = tuple([at for at, char in enumerate(plain) if char == _ANY]) if _ANY in plain else ()
                self._dots.setdefault(len(plain), set()).add(dots)
            else:
                required[number] = _required_texts(pattern)
        # Each regex is filed under the rarest text that its matches must hold.
        self._by_text: dict[int, dict[str, list[int]]] = {}  # by length, and then by text
        counts = Counter(text for texts in required.values() for text in texts)
        for number, texts in required.items():
            rarest = min(texts, key=lambda text: (counts[text], -len(text)), default="")
            self._by_text.setdefault(len(rarest), {}).setdefault(rarest, []).append(number)

    def last_match(self, name: str) -> int:
        """Its position among the patterns, or -1."""
        best = -1
        start = 0  # of the name, and then of what follows each of its slashes
        for part in name.split("/"):
            for dots in self._dots.get(len(name) - start, ()):
                plain = name[start:]
                for dot in dots:
                    plain = f"{plain[:dot]}{_ANY}{plain[dot + 1 :]}"
                best = max(best, self._plain.get(plain, -1))
            start += len(part) + 1
        for length, by_text in self._by_text.items():
            if len(by_text) <= len(name):
                held: Iterable[str] = [text for text in by_text if text in name]
            else:
                held = by_text.keys() & {name[at : at + length] for at in range(len(name) - length + 1)}
            for text in held:
                for number in reversed(by_text[text]):
                    if number > best and self._patterns[number].regex.search(name):
                        best = number
        return best


def _required_texts(pattern: Pattern) -> list[str]:
    """The runs of plain text outside its groups."""
    if pattern.regex.flags & re.IGNORECASE or _NOT_READ_HERE.search(pattern.text):
        return []
    runs: list[list[str]] = [[]]
    depth = 0
    for token in _TOKEN.finditer(pattern.text):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if depth == 0 and token[0] == "|":
            return []
        if depth == 0 and (char := token["escaped"] or token["plain"]):
            runs[-1].append(char)
        elif runs[-1]:
            if token["quantifier"]:
                runs[-1].pop()
            runs.append([])
    return ["".join(run) for run in runs if run]
