"""What a rule's `RESOURCES_` variables ask of the mesh, given the capacities in Luigi's configuration."""

import os
from collections.abc import Collection
from typing import NamedTuple

from jobmesh.make.planning.rules import MOST_NUMBER, Rule
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.quantities import parse_integer

CONFIGURATIONS = ("/etc/luigi/client.cfg", "/etc/luigi/luigi.cfg", "client.cfg", "luigi.cfg")
_Capacities = dict[str, tuple[int, str]]  # each with the file that declares it


class RuleDemand(NamedTuple):
    """What each of a rule's tasks takes. The fields are those of `Profile`."""

    cpus: int = 1
    counters: tuple[tuple[str, int, int], ...] = ()
    resources: tuple[tuple[str, int], ...] = ()


def demands(rules: Collection[Rule]) -> dict[Rule, RuleDemand]:
    capacities = _read_capacities() if any(rule.resources for rule in rules) else {}
    return {rule: _demand(rule, capacities) for rule in rules}


def _demand(rule: Rule, capacities: _Capacities) -> RuleDemand:
    cpus, counters, resources = 1, [], []
    for spelling, amount in rule.resources.items():
        name = spelling.lower()
        if name in capacities:
            capacity, path = capacities[name]
            if amount > capacity:
                raise JobmeshError(
                    f"{rule.where}: [{rule.name}] needs {amount} of {spelling}, and {path} declares only {capacity}"
                )
            counters.append((name, amount, capacity))
        elif name == "cpus":
            cpus = amount
        elif name == "gpus":
            resources.append((name, amount))
        else:
            counters.append((name, 1, 1))
    return RuleDemand(cpus, tuple(counters), tuple(resources))


def _read_capacities() -> _Capacities:
    capacities = {}
    for path in filter(os.path.isfile, (*CONFIGURATIONS, os.environ.get("LUIGI_CONFIG_PATH", ""))):
        for name, value in _declarations(path):
            complaint = f"{path}: the capacity of {name} must be a whole number, and is {value!r}"
            capacities[name] = parse_integer(value, complaint, most=MOST_NUMBER), path
    return capacities


def _declarations(path: str) -> list[tuple[str, str]]:
    import configparser

    # No section stands in for the others, so that the settings in [DEFAULT] are not taken for resources.
    parser = configparser.ConfigParser(
        interpolation=None, strict=False, inline_comment_prefixes=("#", ";"), default_section=""
    )
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            parser.read_file(file)
    except configparser.Error as error:
        raise JobmeshError(f"cannot read {path}: {' '.join(str(error).split())}") from None
    return [item for section in parser.sections() if section.lower() == "resources" for item in parser.items(section)]
