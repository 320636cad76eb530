"""Gathers rows into the values of one task: -n, -N, -L, -m and -X."""

from collections.abc import Callable, Iterable, Iterator

from jobmesh.frontend.quoting import quote
from jobmesh.run.input.rows import Values
from jobmesh.run.options import RunOptions
from jobmesh.run.replacement_strings import CommandTemplate

# Half of what Linux takes in one argument, which leaves room for quoting that turns out longer.
LINE_BYTES = 2**16


def gather_rows(
    rows: Iterable[Values], options: RunOptions, command: CommandTemplate, slots: Callable[[], int]
) -> Iterator[Values]:
    """`slots` gives the number of tasks that can run at once."""
    counts = [n for n in (options.replace_args, options.max_args, options.max_lines) if n is not None]
    fills = options.multiple or options.context
    most = next(iter(counts), None if fills else 1)
    if most == 0:
        return (() for _ in rows)
    return iter(rows) if most == 1 else _gathered(rows, most, command, slots if fills else None)


def _gathered(
    rows: Iterable[Values], most: int | None, command: CommandTemplate, slots: Callable[[], int] | None
) -> Iterator[Values]:
    text, copies = command.growth()
    room = LINE_BYTES - sum(map(len, command.pieces(0)))
    batch: list[Values] = []
    used = 0
    for row in rows:
        size = sum([text + copies * len(quote(value)) for value in row]) or 1
        if batch and (len(batch) == most or (used + size > room and (copies or not most))):
            yield _joined(batch)
            batch, used = [], 0
        batch.append(row)
        used += size
        if len(batch) == most and not slots:
            yield _joined(batch)
            batch, used = [], 0
    if batch:
        # The last batch is spread over the slots, so that a short list keeps them all busy.
        each = -(-len(batch) // slots()) if slots else len(batch)
        yield from (_joined(batch[at : at + each]) for at in range(0, len(batch), each))


def _joined(rows: list[Values]) -> Values:
    return tuple([value for row in rows for value in row])
