"""A set of task numbers that costs as much as its ranges, however many numbers they hold."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable


class TaskNumbers:
    """Hands its numbers out in the order of its ranges, which must not overlap."""

    def __init__(self, ranges: Iterable[tuple[int, int, int]] = ()) -> None:
        self._ranges = [numbers for numbers in (range(*row) for row in ranges) if numbers]
        self._ranges.reverse()  # so that the next number is at the cheap end

    def __bool__(self) -> bool:
        return bool(self._ranges)

    def __len__(self) -> int:
        return sum(map(len, self._ranges))

    def __contains__(self, number: int) -> bool:
        return any(number in numbers for numbers in self._ranges)

    def rows(self) -> list[tuple[int, int, int]]:
        return [(numbers.start, numbers.stop, numbers.step) for numbers in reversed(self._ranges)]

    def upward_of(self, start: int) -> list[range]:
        """Its ranges, without the numbers below `start`."""
        tails = (numbers[max(0, -((numbers.start - start) // numbers.step)) :] for numbers in self._ranges)
        return [tail for tail in tails if tail]

    def cut(self, first: int, last: int) -> "TaskNumbers":
        """Takes out those from `first` to `last`, and returns them. Its ranges must rise, unless all go."""
        passed, taken = [], []
        while self._ranges and self._ranges[-1][0] <= last:
            numbers = self._ranges.pop()
            low, high = bisect_left(numbers, first), bisect_right(numbers, last)
            passed += [part for part in (numbers[:low], numbers[high:]) if part]
            taken.append(numbers[low:high])
        self._ranges += reversed(passed)
        return TaskNumbers((part.start, part.stop, part.step) for part in taken)

    def first(self) -> int:
        return self._ranges[-1][0]

    def first_run(self) -> int:
        """How many numbers its first range holds."""
        return len(self._ranges[-1]) if self._ranges else 0

    def discard(self, number: int) -> bool:
        """Returns whether it was there."""
        for index in range(len(self._ranges) - 1, -1, -1):
            numbers = self._ranges[index]
            if number in numbers:
                at = numbers.index(number)
                self._ranges[index : index + 1] = [part for part in (numbers[at + 1 :], numbers[:at]) if part]
                return True
        return False
