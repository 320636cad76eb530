"""Array indices, and the ids by which jobs and their tasks go."""

from bisect import bisect
from collections.abc import Iterable
from math import lcm
from typing import NamedTuple

from jobmesh.batch.option_values import matched
from jobmesh.protocols.messages.tasks import MAX_ARRAY_TASKS

# Scripts expect each task of an array to have a job id of its own, and to be a number. Here it is the array's
# id followed by the index in so many digits.
INDEX_DIGITS = 8
INDEX_BOUND = 10**INDEX_DIGITS


class Array(NamedTuple):
    ranges: list[range]  # rising, with no index twice
    step: int
    limit: int  # tasks at once; 0 for no limit


def parse_array(text: str) -> Array:
    advice = "write indices and ranges, as in 1-16, 2,10-22:6 or 0-99%4"
    body, limit = matched(r"\[?([-0-9:,]+)\]?(?:%([0-9]{1,9}))?\]?", text, advice).groups()
    ranges, steps = [], []
    for part in body.split(","):
        first, last, step = matched(r"([0-9]{1,18})(?:-([0-9]{1,18})(?::0*([1-9][0-9]{0,8}))?)?", part, advice).groups()
        ranges.append(range(int(first), int(last or first) + 1, int(step or 1)))
        steps += [int(step)] if step else []
        if not ranges[-1]:
            raise ValueError(f"the range {part} runs backwards")
    if (total := sum(map(len, ranges))) > MAX_ARRAY_TASKS:
        raise ValueError(f"an array of {total:,} tasks is past the limit of {MAX_ARRAY_TASKS:,}")
    if max(indices[-1] for indices in ranges) >= INDEX_BOUND:
        raise ValueError(f"the highest index is {INDEX_BOUND - 1:,}")
    return Array(merged(ranges), steps[0] if steps else 1, int(limit or 0))


def merged(ranges: Iterable[range]) -> list[range]:
    """The same numbers in rising order, each once. Only ranges with steps that overlap others are expanded."""
    done: list[range] = []
    group: list[range] = []
    end = -1
    for numbers in sorted(filter(None, ranges), key=lambda numbers: numbers.start):
        if numbers.start > end:
            _extend(done, group)
            group = []
        group.append(numbers)
        end = max(end, numbers[-1])
    _extend(done, group)
    return done


def _extend(done: list[range], group: list[range]) -> None:
    pieces: Iterable[range] = group
    if len(group) > 1 and all(numbers.step == 1 for numbers in group):
        pieces = [range(group[0].start, max(numbers.stop for numbers in group))]
    elif len(group) > 1:
        pieces = (range(number, number + 1) for number in sorted(set().union(*group)))
    for numbers in pieces:
        steps = {part.step for part in (*done[-1:], numbers) if len(part) > 1}
        gap = numbers.start - done[-1][-1] if done else 0
        if gap and steps <= {gap}:  # The two make one progression.
            done[-1] = range(done[-1].start, numbers[-1] + 1, gap)
        else:
            done.append(numbers)


def common(ours: range, theirs: range) -> range:
    """The numbers in both."""
    coarse, fine = sorted((ours, theirs), key=lambda numbers: -numbers.step)
    inside = coarse[max(0, -((coarse.start - fine.start) // coarse.step)) :]
    inside = range(inside.start, min(inside.stop, fine.stop), inside.step)
    first = next((at for at, number in enumerate(inside[: fine.step]) if number in fine), len(inside))
    return inside[first :: lcm(coarse.step, fine.step) // coarse.step]


def covers(whole: list[range], part: list[range]) -> bool:
    """Whether each number of `part` is in `whole`. Both rise."""
    starts, missing = [numbers.start for numbers in whole], sum(map(len, part))
    for ours in part:
        near = whole[max(0, bisect(starts, ours.start) - 1) : bisect(starts, ours[-1])]
        missing -= sum(len(common(ours, theirs)) for theirs in near)
    return not missing


def spelled(ranges: Iterable[range]) -> str:
    """As `parse_array` reads them."""

    def spell(numbers: range) -> str:
        if len(numbers) == 1 or (len(numbers) == 2 and numbers.step > 1):
            return ",".join(map(str, numbers))
        return f"{numbers[0]}-{numbers[-1]}" + (f":{numbers.step}" if numbers.step > 1 else "")

    return ",".join(map(spell, ranges))


def parse_id(text: str) -> tuple[int, list[range] | None]:
    """The job, and the tasks if it names some: `12`, `12_3`, `12_[3-5]`, or a task's own number."""
    pattern = r"([0-9]{1,18})(?:_(?:\*|([-0-9:,%\[\]]+)))?(?:\.batch)?"
    number, indices = matched(pattern, text, f"{text!r} is not a job: write 12, or 12_3 for a task").groups()
    if indices:
        return int(number), parse_array(indices).ranges
    job, index = divmod(int(number), INDEX_BOUND)
    return (job, [range(index, index + 1)]) if job else (index, None)
