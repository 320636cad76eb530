"""Combines the sources into rows of values: pairs, products, columns and their names."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, zip_longest

from jobmesh.frontend.notices import counted
from jobmesh.protocols.errors import JobmeshError
from jobmesh.run.input.columns import BETWEEN_COLUMNS, cut_into_columns, is_table
from jobmesh.run.input.read_ahead import SpooledList
from jobmesh.run.options import SEPARATORS, RunOptions
from jobmesh.run.value_sources import Entry, ValueSource, file_source, word_source

Values = tuple[bytes, ...]


def open_sources(options: RunOptions) -> list[ValueSource]:
    """Those that the command line names."""
    words, delimiter, table = options.words, options.delimiter, is_table(options)
    starts = [at for at, word in enumerate(words) if word in SEPARATORS]
    files = [*options.arg_files]
    sources = [file_source(path, delimiter, is_table=table) for path in files]
    for start, end in zip(starts, [*starts[1:], len(words)], strict=False):
        paired, following = words[start].endswith(b"+"), words[start + 1 : end]
        if words[start].startswith(b"::::"):
            files += map(os.fsdecode, following)
            sources += [file_source(os.fsdecode(path), delimiter, paired, table) for path in following]
        else:
            sources.append(word_source(following, delimiter, paired))
    if files.count("-") > 1:
        raise JobmeshError("stdin is named as a source twice")
    if starts and not sources:
        raise JobmeshError(":::: needs the name of a file")
    return sources


class ValueRows:
    """Reads the header at once, and the rest as it is iterated over."""

    def __init__(self, sources: list[ValueSource], options: RunOptions) -> None:
        self.blank_lines = self.unpaired_lines = 0  # skipped so far
        self.names: list[bytes] = []
        self._sources, self._options = sources, options
        self.width = 0 if is_table(options) else len(sources)  # values in a row, if all rows have the same number
        if options.max_lines:
            for source in sources:
                source.entries = _continued(source.entries)
        self._titles = cut_into_columns(sources, options) if is_table(options) else []
        if options.skip_first_line and not options.csv:  # A CSV table has lost it already.
            next(self._values(sources[0]), None)
        if options.header is not None:
            firsts = [next(self._values(source), b"") for source in sources]
            self.names = [name.strip() for name in _columns(firsts)] if any(firsts) else []
            self.width = len(self.names)

    def __iter__(self) -> Iterator[Values]:
        groups: list[list[ValueSource]] = []
        for source in self._sources:
            if groups and (source.paired or self._options.link):
                groups[-1].append(source)
            else:
                groups.append([source])
        streams = [self._paired(group) if len(group) > 1 else zip(self._values(group[0])) for group in groups]
        rows = _product(streams, [len(group) for group in groups]) if len(groups) > 1 else streams[0]
        if self._options.no_run_if_empty:
            rows = (row for row in rows if all(map(bytes.strip, row)))
        return map(_columns, rows) if is_table(self._options) else rows

    def _values(self, source: ValueSource) -> Iterator[bytes]:
        for entry in source.entries:
            if entry is None:
                self.blank_lines += 1
            else:
                yield entry

    def _paired(self, sources: list[ValueSource]) -> Iterator[Values]:
        """Line by line, for as long as the sources have their blank lines in the same places."""
        recycle = self._options.link
        streams = [_Recycler(source.entries, recycle) for source in sources]
        while True:
            entries = [stream.take() for stream in streams]
            if (all if recycle else any)(stream.ended for stream in streams):
                return
            live = [entry for stream, entry in zip(streams, entries, strict=True) if not stream.ended]
            if None not in live:
                yield tuple([stream.keep(entry) for stream, entry in zip(streams, entries, strict=True)])
            elif live.count(None) == len(live):
                self.blank_lines += len(live)
            else:
                rests = [[] if s.ended else [entry, *s.entries] for s, entry in zip(streams, entries, strict=True)]
                for stream, rest in zip(streams, self._realigned(sources, rests), strict=True):
                    stream.entries = iter(rest)

    def _realigned(self, sources: list[ValueSource], rests: list[list[Entry]]) -> list[list[bytes]]:
        """A blank line in one source alone is a stray one if that makes the counts agree, or else a missing value."""
        for rest in rests:
            self.blank_lines += rest.count(None)
            while rest and rest[-1] is None:
                rest.pop()
        cleaned = [[entry for entry in rest if entry is not None] for rest in rests]
        if cleaned == rests:
            return cleaned
        same_count = len({len(values) for values in cleaned if values}) <= 1
        same_length = len({len(rest) for rest in rests if rest}) == 1
        if same_count and not same_length:
            return cleaned
        if same_count or (self._options.link and not same_length):
            raise JobmeshError(
                f"{' and '.join(source.name for source in sources)} have blank lines in different places, so their "
                "pairs are in doubt: remove the blank lines, or add -d '\\n' to take them as empty values"
            )
        whole = [None not in row for row in zip_longest(*rests, fillvalue=b"")]
        self.unpaired_lines += whole.count(False)
        return [[entry or b"" for entry, kept in zip(rest, whole, strict=False) if kept] for rest in rests]

    def skipped(self) -> str:
        """What to tell the user once the input has been read."""
        if not self.blank_lines:
            return "; ".join(self._titles)
        text = f"skipped {counted(self.blank_lines, 'blank line')}"
        if self.unpaired_lines:
            text += f", and {counted(self.unpaired_lines, 'pair')} that lacked a value"
        return "; ".join([*self._titles, text])


def _columns(values: Sequence[bytes]) -> Values:
    return tuple(BETWEEN_COLUMNS.join(values).split(BETWEEN_COLUMNS))


class _Recycler:
    """One of several paired sources, which starts over when it has ended if it is to be recycled."""

    def __init__(self, entries: Iterator[Entry], recycle: bool) -> None:
        self.entries, self.ended = entries, False
        self._seen: SpooledList[bytes] | None = SpooledList() if recycle else None
        self._again: Iterator[bytes] = iter(())

    def take(self) -> Entry:
        if not self.ended:
            for entry in self.entries:
                return entry
            self.ended = True
        return None

    def keep(self, entry: Entry) -> bytes:
        if entry is not None:
            if self._seen is not None:
                self._seen.append(entry)
            return entry
        for value in self._again:
            return value
        self._again = iter(self._seen or ())
        return next(self._again, b"")


def _continued(entries: Iterator[Entry]) -> Iterator[Entry]:
    """With -L, a line that ends in a space goes on in the next."""
    begun: list[bytes] = []
    for entry in entries:
        if entry is None:
            yield None
            continue
        begun.append(entry)
        if not entry[-1:].isspace():
            yield b"".join(begun)
            begun = []
    if begun:
        yield b"".join(begun)


def _product(groups: list[Iterator[Values]], widths: list[int]) -> Iterator[Values]:
    """The last varies fastest. An empty group counts as one row of empty values, unless all are empty."""
    firsts = [next(group, None) for group in groups]
    if any(firsts):
        whole = [chain([first or (b"",) * n], group) for first, group, n in zip(firsts, groups, widths, strict=True)]
        rows: Iterator[Values] = whole[0]
        for group in whole[1:]:
            rows = _times(rows, group)
        yield from rows


def _times(heads: Iterable[Values], tails: Iterable[Values]) -> Iterator[Values]:
    seen: SpooledList[Values] = SpooledList()
    for head in heads:
        for tail in seen:
            yield head + tail
        for tail in tails:  # only the first time round
            seen.append(tail)
            yield head + tail
