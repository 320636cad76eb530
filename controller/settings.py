"""How a mesh is described: the spellings of its nodes, and the controller's options."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypedDict

from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.net.addresses import AGENT_PORT, parse_address

LOCAL_NAME = "local"
MAX_NODES = 1000
MAX_SLOTS = 4096
UNLIMITED_SLOTS = 250  # what `-j 0` means


class NodeSpec(NamedTuple):
    text: str  # as the user wrote it
    spelling: str  # the same without slots and groups
    reach: str  # "local", "ssh", "agent" or "slurm"
    slots: int | None
    groups: tuple[str, ...]


class Settings(NamedTuple):
    nodes: Sequence[NodeSpec] = ()
    slots: str = ""  # on each node that has no count of its own; see `count_slots`
    node_timeout: float | None = None
    listen: str = ""
    ssh: str = ""  # the command that stands in for `ssh`
    dashboard: int | None = None  # its port
    open_ended: bool = False  # it goes on though no node can be reached
    identity: str = ""  # by which agents know it; a new one by default
    held_open: Sequence[int] = ()  # descriptors that its agents on this machine keep open until they end
    on_node_used: Callable[[str, str], object] | None = None  # given a node's spelling and reach, before it gets tasks


class StandingOptions(TypedDict, total=False):
    """The settings that a standing controller takes. One that is left out stays as the last controller had it."""

    nodes: Sequence[str]
    listen: str
    node_timeout: float | None
    dashboard: int | None


def parse_node(text: str) -> NodeSpec:
    """Reads `[@group+group/][slots/]where`."""
    match = re.fullmatch(r"(?:@([^/]*)/)?(?:([0-9]{1,9})/)?(.*)", text.strip(), re.DOTALL)
    assert match is not None
    groups, slots, where = match[1], match[2], match[3].strip()
    scheme, separator, rest = where.partition("://")
    is_named_local = scheme == "local" and rest and rest.isprintable()  # one more node on this machine
    if where == ":" or is_named_local:
        reach = "local"
    elif not separator and where and where.isprintable() and not re.match(r"(?i)[-@]|(agent|slurm):", where):
        reach = "ssh"
    elif separator and scheme.lower() in ("agent", "slurm"):
        reach = scheme.lower()
        where = f"{reach}://{rest.rstrip('/')}"
        if reach == "agent":
            parse_address(where.removeprefix("agent://"), AGENT_PORT)
    else:
        raise JobmeshError(f"{text!r} is not a node: write :, [USER@]HOST, agent://HOST[:PORT] or slurm://PARTITION")
    if groups is not None and not all(name and name.isprintable() for name in groups.split("+")):
        raise JobmeshError(f"{text!r} has a group with no name: write @GROUP/ or @GROUP+GROUP/ before the node")
    if slots is not None and not 0 < int(slots) <= MAX_SLOTS:
        raise JobmeshError(f"{text!r}: a node has from 1 to {MAX_SLOTS} slots")
    group_names = tuple(groups.split("+")) if groups else ()
    return NodeSpec(text.strip(), where, reach, int(slots) if slots else None, group_names)


def parse_nodes(lists: str | Iterable[str]) -> list[NodeSpec]:
    """Each list is separated by commas or line ends. A node that is named twice counts once."""
    texts = [text for entry in ([lists] if isinstance(lists, str) else lists) for text in re.split("[,\n]", entry)]
    specs = {spec.spelling: spec for spec in (parse_node(text) for text in texts if text.strip())}
    check_node_count(len(specs))
    return list(specs.values())


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise JobmeshError(f"{count} nodes are named, and one controller takes at most {MAX_NODES}")


def count_slots(rule: str, cpus: int) -> int:
    """Applies `N`, `N%`, `+N` or `-N` to a node's CPUs. Zero stands for as many as is sensible."""
    match = re.fullmatch(r"([+-]?)([0-9]{1,9}(?:\.[0-9]+(?=%))?)(%?)", rule.strip() or "100%")
    if not match:
        raise JobmeshError(f"{rule!r} is not a number of slots: write N, N%, +N or -N")
    sign, number, percent = match.groups()
    amount = int(cpus * float(number) / 100) if percent else int(number)
    if not sign and not percent and amount > MAX_SLOTS:
        raise JobmeshError(f"{rule} slots are too many: a node has at most {MAX_SLOTS}")
    if sign:
        amount = cpus + amount if sign == "+" else cpus - amount
    elif not amount and not percent:
        amount = UNLIMITED_SLOTS
    return max(1, min(MAX_SLOTS, amount))
