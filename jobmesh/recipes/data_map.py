"""Data maps, which say what host holds each file: a parset of `host = [files]`, or a Python list."""

import ast
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jobmesh.protocols.errors import JobmeshError
from jobmesh.recipes.files import Path, read_text, write_atomically
from jobmesh.recipes.parset import Parset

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

    def __init__(self, entries: Iterable[Any] = ()) -> None:
        """Takes products, tuples of host, file and perhaps skip, or dictionaries of those."""
        super().__init__(entry if isinstance(entry, DataProduct) else _product(entry, False) for entry in entries)

    @classmethod
    def load(cls, path: Path) -> "DataMap":
        text = read_text(path)
        if re.sub(r"(?m)^[ \t]*#.*", "", text).lstrip().startswith("["):
            return cls(_read_list(text, path))
        parset = Parset(path, text)
        return cls(DataProduct(host, file) for host in parset for file in parset.names(host))

    def save(self, path: Path) -> None:
        rows = []
        for product in self:
            row: dict[str, object] = {"host": product.host, "file": product.file, "skip": product.skip}
            if not isinstance(product.file, str):
                row.update(file=repr(product.file), file_skip=product.file_skip or [False] * len(product.file))
            rows.append(repr(row))
        write_atomically(path, ("[" + ",\n ".join(rows) + "]\n").encode())


def _product(entry: Any, default_skip: bool) -> DataProduct:
    if isinstance(entry, tuple | list) and len(entry) in (2, 3):
        entry = dict(zip(("host", "file", "skip"), entry, strict=False))
    if not isinstance(entry, Mapping) or not {"host", "file"} <= set(entry) <= {"host", "file", "skip", "file_skip"}:
        raise ValueError("write each entry as {'host': ..., 'file': ..., 'skip': False}, or as (host, file, False)")
    host, file, skip, file_skip = entry["host"], entry["file"], entry.get("skip", default_skip), entry.get("file_skip")
    if isinstance(file, os.PathLike):
        file = os.fspath(file)
    elif isinstance(file, str) and re.fullmatch(r"\[\s*(u?['\"].*)?\]", file, re.DOTALL):
        file = ast.literal_eval(file)
    files = file if isinstance(file, list) else [file]
    if not host or not all(isinstance(name, str) for name in (host, *files)):
        raise ValueError("an entry's host and file must be text in quotes")
    if file_skip is not None and (not isinstance(file_skip, list) or len(file_skip) != len(files)):
        raise ValueError("file_skip must have one value for each file")
    if not all(value in (True, False) for value in (skip, *(file_skip or ()))):
        raise ValueError("skip must be True or False, without quotes")
    return DataProduct(host, file, bool(skip), file_skip)


def _read_list(text: str, path: Path) -> Iterator[DataProduct]:
    try:
        tree = ast.parse(text.lstrip(" \t"), mode="eval").body
    except (SyntaxError, ValueError, MemoryError, RecursionError) as error:
        line, cause = getattr(error, "lineno", 1), getattr(error, "msg", "it cannot be parsed")
        raise JobmeshError(f"{path}:{line}: not a data map: {cause}") from None
    if not isinstance(tree, ast.List):
        raise JobmeshError(f"{path}:{tree.lineno}: not a data map: it must be one list")
    # A list of bare pairs dates from before entries could be skipped. In any other, LOFAR skips by default.
    default_skip = not all(isinstance(node, ast.Tuple | ast.List) and len(node.elts) == 2 for node in tree.elts)
    for node in tree.elts:
        try:
            entry = _literal(node)
            product = _product(entry, default_skip)
        except (ValueError, SyntaxError) as error:
            raise JobmeshError(f"{path}:{node.lineno}: {error}") from None
        if product.skip and not _product(entry, False).skip:
            _log.warning("%s:%d: %s is skipped, as its entry does not say skip: False", path, node.lineno, product.file)
        yield product


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError, RecursionError):
        raise ValueError("an entry may hold only text in quotes, lists, True and False") from None


def load_data_map(path: Path) -> list[tuple[str, str]]:
    """The host and name of each file that is not skipped."""
    return [(product.host, file) for product in DataMap.load(path) for file in product.wanted_files()]


def store_data_map(path: Path, entries: Iterable[Any]) -> None:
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
