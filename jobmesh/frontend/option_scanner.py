"""Scans a command line as getopt_long and Perl's Getopt::Long both do. It is packed into `srun`.

argparse will not do: it takes a value such as `-1` or `--` for an option, and goes on past the first other word.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from jobmesh.protocols.errors import JobmeshError


class KnownOption(NamedTuple):
    name: str  # as messages show it
    takes: str  # "=" for a value, "?" for one that is attached or left out, and "" for none
    apply: Callable[[str], object]  # is given the value, which is empty if there is none
    hint: str = ""  # ends the message about a missing value


def scan_options(words: Iterable[str], find: Callable[[str], KnownOption]) -> list[str]:
    """Returns the words after the options. `find` is given `-x` or `--name` as it was typed, and may refuse it."""
    rest = iter(words)
    for word in rest:
        if word == "--":
            break
        if word == "-" or not word.startswith("-"):
            return [word, *rest]
        if word.startswith("--"):
            typed, equals, attached = word.partition("=")
            option = find(typed)
            if equals and not option.takes:
                raise JobmeshError(f"{option.name} takes no value")
            option.apply(attached if equals else _separate_value(option, rest))
            continue
        for at, letter in enumerate(word[1:], 2):
            option = find(f"-{letter}")
            if option.takes and word[at:]:
                option.apply(word[at:])
                break
            option.apply(_separate_value(option, rest))
    return list(rest)


def _separate_value(option: KnownOption, rest: Iterator[str]) -> str:
    value = next(rest, None) if option.takes == "=" else ""
    if value is None:
        raise JobmeshError(f"{option.name} needs a value{option.hint}")
    return value
