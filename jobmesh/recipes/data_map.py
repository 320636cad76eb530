"""Data maps, which say what host holds each file: a parset of `host = [files]`, or a Python list."""

import ast
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jobmesh.protocols.errors import JobmeshError, error_context
from jobmesh.protocols.files.durable_writes import write_atomically
from jobmesh.protocols.files.text_files import Path, read_text
from jobmesh.recipes import current_step
from jobmesh.recipes.parset import Parset

_MARKS = re.compile(r"""'[^'\\\n]*(?:\\.[^'\\\n]*)*'?|"[^"\\\n]*(?:\\.[^"\\\n]*)*"?|#.*|[][(){},]""")
_DEPTH_CHANGES = {"[": 1, "(": 1, "{": 1, "]": -1, ")": -1, "}": -1}
_BLANK = re.compile(r"\s*")
_log = logging.getLogger("jobmesh.recipes")


@dataclass
class DataProduct:
    host: str
    file: str | list[str]
    skip: bool = False
    file_skip: list[bool] | None = None  # for each file, where there are several

    def __iter__(self) -> Iterator[Any]:
        return iter((self.host, self.file))

    def wanted_files(self) -> list[str]:
        if self.skip:
            return []
        files = [self.file] if isinstance(self.file, str) else self.file
        return [file for file, skip in zip(files, self.file_skip or [False] * len(files), strict=True) if not skip]


class DataMap(list[DataProduct]):
    """Skipped entries keep their place, so that maps that belong together line up."""

    def __init__(self, entries: Iterable[object] = ()) -> None:
        """Takes products, tuples of host, file and perhaps skip, or dictionaries of those."""
        super().__init__(entry if isinstance(entry, DataProduct) else _product(entry) for entry in entries)

    @classmethod
    def load(cls, path: Path) -> "DataMap":
        text = read_text(path)
        if not (first := re.search(r"(?m)^[^\S\n]*([^#\s])", text)):
            raise JobmeshError(f"{path} is empty: a data map with no files is written []")
        if first[1] == "[":
            products = _read_list(text, path)
        else:
            parset = Parset(path, text, unique=True)
            products = [DataProduct(host, file) for host in parset for file in parset.names(host)]
        current_step.recorder().note_data_map(places_in(products))
        return cls(products)

    def save(self, path: Path) -> None:
        rows = []
        for product in self:
            row: dict[str, object] = {"host": product.host, "file": product.file, "skip": product.skip}
            if not isinstance(product.file, str):
                row.update(file=repr(product.file), file_skip=product.file_skip or [False] * len(product.file))
            rows.append(repr(row))
        write_atomically(path, ("[" + ",\n ".join(rows) + "]\n").encode())


def _product(entry: object) -> DataProduct:
    if isinstance(entry, tuple | list) and len(entry) in (2, 3):
        entry = dict(zip(("host", "file", "skip"), entry, strict=False))
    if not isinstance(entry, Mapping) or not {"host", "file"} <= set(entry) <= {"host", "file", "skip", "file_skip"}:
        raise ValueError("write each entry as {'host': ..., 'file': ..., 'skip': False}, or as (host, file, False)")
    host, file, skip, file_skip = entry["host"], entry["file"], entry.get("skip", False), entry.get("file_skip")
    if isinstance(file, os.PathLike):
        file = os.fspath(file)
    elif isinstance(file, str) and re.fullmatch(r"\[\s*(u?['\"].*)?\]", file, re.DOTALL):
        file = _literal(file)
    files = file if isinstance(file, list) else [file]
    if not host or not all(isinstance(name, str) for name in (host, *files)):
        raise ValueError("an entry's host and file must be text in quotes")
    if file_skip is not None and (not isinstance(file_skip, list) or len(file_skip) != len(files)):
        raise ValueError("file_skip must have one value for each file")
    if not all(value in (True, False) for value in (skip, *(file_skip or ()))):
        raise ValueError("skip must be True or False, without quotes")
    return DataProduct(host, file, bool(skip), file_skip)


def _entries(text: str, path: Path) -> Iterator[tuple[int, str]]:
    """The line and text of each entry. Parsing the list as a whole would take a hundred times its size in memory."""
    depth, start = 0, 0  # `start` is where the current entry begins.
    line, counted = 1, 0  # the line at the offset `counted`
    for mark in _MARKS.finditer(text):
        sign = mark[0]
        depth += _DEPTH_CHANGES.get(sign, 0)
        if sign[0] == "#" and depth <= 1 and _BLANK.fullmatch(text, start, mark.start()):
            start = mark.end()
        elif (depth, sign) == (1, "[") and not counted:
            start = counted = mark.end()
            line += text.count("\n", 0, start)
        elif (depth == 1 and sign == ",") or (depth == 0 and sign in "])}"):
            entry = text[start : mark.start()].lstrip()
            begin = mark.start() - len(entry)
            line += text.count("\n", counted, begin)
            start, counted = mark.end(), begin
            if entry:
                yield line, entry
            if depth == 0:
                if sign == "]" and not re.sub("#.*", "", text[start:]).strip():
                    return
                break
    line += text.count("\n", counted, len(text) - len(text[start:].lstrip()))
    raise JobmeshError(f"{path}:{line}: not a data map: it must be one list, whose brackets and quotes are closed")


def _read_list(text: str, path: Path) -> list[DataProduct]:
    products, without_skip, all_pairs = [], [], True
    for line, source in _entries(text, path):
        with error_context(f"{path}:{line}", ValueError):
            entry = _literal(source)
            product = _product(entry)
        products.append(product)
        is_pair = not isinstance(entry, Mapping) and len(entry) == 2
        all_pairs &= is_pair
        if is_pair or (isinstance(entry, Mapping) and "skip" not in entry):
            without_skip.append((line, product))
    # A list of bare pairs dates from before entries could be skipped. In any other, LOFAR skips by default.
    if without_skip and not all_pairs:
        for _, product in without_skip:
            product.skip = True
        line, product = without_skip[0]
        others = f", and so are {len(without_skip) - 1} more" if len(without_skip) > 1 else ""
        _log.warning("%s:%d: %s is skipped, as its entry does not say skip: False%s", path, line, product.file, others)
    return products


def _literal(source: str) -> Any:
    try:
        return ast.literal_eval(f"({source}\n)")
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        raise ValueError("an entry may hold only text in quotes, lists, True and False, with commas between") from None


def places_in(value: object) -> Iterator[tuple[str, str]]:
    """The host and name of each wanted file of the data maps in a value. They may be pairs already."""
    if isinstance(value, DataProduct):
        yield from ((value.host, file) for file in value.wanted_files())
    elif isinstance(value, tuple) and len(value) == 2 and all(isinstance(item, str) for item in value):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from places_in(item)


def load_data_map(path: Path) -> list[tuple[str, str]]:
    """The host and name of each file that is not skipped."""
    return list(places_in(DataMap.load(path)))


def store_data_map(path: Path, entries: Iterable[object]) -> None:
    DataMap(entries).save(path)


def align_data_maps(*maps: DataMap) -> None:
    """Checks that the maps line up, host by host, and skips in all what any of them skips."""
    if len({len(data_map) for data_map in maps}) > 1:
        raise JobmeshError(f"the data maps differ in length: {', '.join(str(len(each)) for each in maps)}")
    for number, row in enumerate(zip(*maps, strict=True), 1):
        if len(hosts := dict.fromkeys(product.host for product in row)) > 1:
            raise JobmeshError(f"the data maps differ in the host of entry {number}: {', '.join(hosts)}")
    for row in zip(*maps, strict=True):
        if any(product.skip for product in row):
            for product in row:
                product.skip = True
