"""Replacement strings: turns a task's values into its command, its tag, or the names of its files."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from jobmesh.frontend.quoting import Quoter, is_outside_quotes, quote, quoters
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.tasks import blank
from jobmesh.run.replacement_modifiers import ANY_WITH_ARGUMENTS, PLUS, USUAL, modifier

SLOT = blank("SLOT")
ANY_SLOT = re.compile(rb"\0SLOT:([0-9]+)\0")  # with the width that it is padded to
_MOST_LAYOUTS_KEPT = 64
_COUNTERS = (b"#", b"%", b"##", b"0#", b"0%")  # the kinds of field that hold no value
_UNSUPPORTED = re.compile(rb"(?<!\$)\{(host|sshlogin|hgrp|agrp)\}")


class Totals:
    """What `{##}` shows, and `{0#}` and `{0%}` are padded to. They are known only after the templates are made."""

    tasks = slots = 1

    def counter(self, kind: bytes, number: int, slot: bytes) -> bytes:
        if kind == b"0%":
            width = len(str(self.slots))
            return blank("SLOT", width) if slot == SLOT else slot.zfill(width)
        if kind == b"0#":
            return b"%0*d" % (len(str(self.tasks)), number)
        return slot if kind == b"%" else b"%d" % (number if kind == b"#" else self.tasks)


class Placeholder(NamedTuple):
    position: int  # from 1, or from -1 backwards; 0 for every value
    kind: bytes  # a modifier or a counter

    @property
    def repeats(self) -> bool:
        return not self.position and self.kind not in _COUNTERS


class TemplateSyntax(NamedTuple):
    whole: bytes = b"{}"
    names: Sequence[bytes] = ()  # of the columns
    repeat_words: bool = False  # with several values, the word around {} is repeated for each
    plus: bool = False
    totals: Totals = Totals()

    def parts(self, text: bytes) -> list[bytes | Placeholder]:
        if (perl := re.search(rb"\{(?:-?\d+\s*)?=", text)) and (end := text.find(b"=}", perl.end())) >= 0:
            expression = text[perl.start() : end + 2].decode(errors="replace")
            raise JobmeshError(f"Perl expressions are not supported: write {expression} in the shell's terms")
        if b"\0" in text:
            raise JobmeshError("a template cannot hold a NUL byte")
        if self.plus and (found := _UNSUPPORTED.search(text)) and found[1] not in self.names:
            raise JobmeshError(f"{found[0].decode()} is not supported: a task finds its node's name in $JOBMESH_NODE")
        kinds = [*USUAL, *PLUS] if self.plus else [*USUAL]
        endings = {kind + b"}": kind for kind in kinds if kind}
        if self.whole.startswith(b"{"):
            endings[self.whole[1:]] = b""
        plain = {b"{" + ending: kind for ending, kind in endings.items()}
        plain |= {b"{#}": b"#", b"{%}": b"%", self.whole: b""}
        if self.plus:
            plain |= {b"{%s}" % kind: kind for kind in _COUNTERS} | {b"{slot}": b"%"}
        named = {
            b"{" + name + kind + b"}": Placeholder(position, kind)
            for kind in reversed(kinds)
            for position, name in reversed(list(enumerate(self.names, 1)))
            if name
        }
        known = {spelling: Placeholder(0, kind) for spelling, kind in plain.items()} | named
        pattern = rb"(%s)|\{(-?[0-9]{1,9})\s*(%s)" % tuple(
            b"|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) for spellings in (known, endings)
        )
        if self.plus:
            pattern += rb"|\{(?:(-?[0-9]{1,9})\s*)?(%s)\}" % ANY_WITH_ARGUMENTS
        parts: list[bytes | Placeholder] = []
        end = 0
        for found in re.finditer(pattern, text):
            if found[1]:
                field = known[found[1]]
            elif found[2]:
                field = Placeholder(int(found[2]), endings[found[3]])
            else:
                field = Placeholder(int(found[4] or 0), found[5])
                modifier(field.kind)  # which refuses a bad pattern before anything runs
            parts += [text[end : found.start()], field]
            end = found.end()
        return [*parts, text[end:]]


# A template laid out for some number of values: text, a field with its position made definite, or None
# between one value and the next.
_Layout = list[bytes | Placeholder | None]


def _lay_out(parts: Sequence[bytes | Placeholder], count: int, repeat_words: bool) -> _Layout:
    layout: _Layout = []
    for word in _words(parts) if repeat_words else ([part] for part in parts):
        repeats = any(isinstance(part, Placeholder) and part.repeats for part in word)
        for turn in range(1, max(count, 1) + 1 if repeats else 2):
            if turn > 1:
                layout.append(None)
            for part in word:
                if isinstance(part, bytes) or part.kind in _COUNTERS:
                    layout.append(part)
                    continue
                position = part.position + count + 1 if part.position < 0 else part.position or turn
                if 0 < position <= count:
                    layout.append(Placeholder(position, part.kind))
    return layout


def _words(parts: Sequence[bytes | Placeholder]) -> list[list[bytes | Placeholder]]:
    """The space between words counts as a word too."""
    words: list[list[bytes | Placeholder]] = [[]]
    for part in parts:
        for at, piece in enumerate(re.split(rb"(\s+)", part) if isinstance(part, bytes) else [part]):
            if at:
                words.append([])
            words[-1].append(piece)
    return words


class TextTemplate:
    """Text in which values are not quoted."""

    def __init__(self, text: bytes, syntax: TemplateSyntax) -> None:
        self.parts, self._syntax = syntax.parts(text), syntax
        self.fields = [part for part in self.parts if isinstance(part, Placeholder)]
        self.needs_slot = any(field.kind in (b"%", b"0%") for field in self.fields)

    def words(self, values: Sequence[bytes], number: int, slot: bytes = SLOT) -> list[bytes]:
        """It is cut between one value and the next."""
        return self._fill(_lay_out(self.parts, len(values), self._syntax.repeat_words), values, number, slot)

    def fill(self, values: Sequence[bytes], number: int, slot: bytes = SLOT) -> bytes:
        return b" ".join(self.words(values, number, slot))

    def names(self, values: Sequence[bytes], number: int) -> list[bytes]:
        """With `{}` in it, the whole of it once for each value."""
        names = []
        for turn in range(1, len(values) + 1) if any(field.repeats for field in self.fields) else [1]:
            parts = [p._replace(position=turn) if isinstance(p, Placeholder) and p.repeats else p for p in self.parts]
            names += self._fill(_lay_out(parts, len(values), False), values, number, SLOT)
        return names

    def _fill(self, layout: _Layout, values: Sequence[bytes], number: int, slot: bytes) -> list[bytes]:
        words = [b""]
        for part in layout:
            if part is None:
                words.append(b"")
            elif isinstance(part, bytes):
                words[-1] += part
            elif part.position:
                words[-1] += modifier(part.kind)(values[part.position - 1])
            else:
                words[-1] += self._syntax.totals.counter(part.kind, number, slot)
        return words


class CommandTemplate:
    """Shell text in which each value stays one word of text, unless the values are the command."""

    def __init__(self, words: Sequence[bytes], syntax: TemplateSyntax, quote_words: bool, append: bool) -> None:
        whole = TextTemplate(b" ".join(words), syntax)
        if append and not whole.fields:
            words = [*words, syntax.whole]
            whole = TextTemplate(b" ".join(words), syntax)
        self._parts, self._syntax = whole.parts, syntax
        self._arguments = [TextTemplate(word, syntax) for word in words] if quote_words else None
        first = self._parts[0]
        self.values_are_code = not quote_words and isinstance(first, bytes) and not re.search(rb"[\s=]", first)
        self.needs_slot, self.fields = whole.needs_slot, whole.fields
        self._layout = lru_cache(_MOST_LAYOUTS_KEPT)(self._prepare)

    def fill(self, values: Sequence[bytes], number: int, slot: bytes = SLOT) -> bytes:
        if self._arguments is not None:
            return b" ".join([quote(word) for each in self._arguments for word in each.words(values, number, slot)])
        start, gaps = self._layout(len(values))
        pieces = [start]
        for (position, kind), quoter, following in gaps:
            if position:
                value = values[position - 1]
                pieces.append(quoter(modifier(kind)(value) if kind else value))
            else:
                pieces.append(quoter(b"1").replace(b"1", self._syntax.totals.counter(kind, number, slot)))
            pieces.append(following)
        return b"".join(pieces)

    def pieces(self, count: int) -> list[bytes]:
        """The text around the fields, with that many values."""
        start, gaps = self._layout(count)
        return [start, *(following for _, _, following in gaps)]

    def inserted(self, values: Sequence[bytes]) -> list[bytes]:
        """What the command holds of the values, before quoting."""
        _, gaps = self._layout(len(values))
        return [modifier(kind)(values[position - 1]) for (position, kind), _, _ in gaps if position]

    def _prepare(self, count: int) -> tuple[bytes, list[tuple[Placeholder, Quoter, bytes]]]:
        pieces, fields = [b""], []
        for part in _lay_out(self._parts, count, self._syntax.repeat_words):
            if isinstance(part, Placeholder):
                fields.append(part)
                pieces.append(b"")
            else:
                pieces[-1] += b" " if part is None else part
        found = quoters(pieces)
        if self.values_are_code:
            found = [bytes if is_outside_quotes(quoter) else quoter for quoter in found]
        return pieces[0], list(zip(fields, found, pieces[1:], strict=True))

    def growth(self) -> tuple[int, int]:
        """How many bytes of text each further value brings, and how often it is inserted."""
        one, two = self.pieces(100), self.pieces(101)
        return sum(map(len, two)) - sum(map(len, one)), len(two) - len(one)
