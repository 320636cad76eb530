"""The sinfo shim. The partition `all` holds every node, and each group of nodes is another."""

import os
from collections.abc import Callable
from typing import NamedTuple

from jobmesh.batch import option_values
from jobmesh.batch.records import SETTLING_SECONDS
from jobmesh.batch.shims import columns
from jobmesh.batch.shims.columns import Specifier
from jobmesh.batch.stored_details import DEFAULT_PARTITION
from jobmesh.controller.client.client import Client
from jobmesh.frontend.arguments import open_standing
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.views import NodeView

DEFAULT = "%9P %.5a %.10l %.6D %.6t %N"
BY_NODE = "%{width}N %.6D %.9P %6t"
SUMMARY = "%9P %.5a %.10l %.16F %N"
LONG = "%{width}N %.6D %.9P %.11T %4c %.6m %.8G %20E"
_SHORT_STATES = {"mixed": "mix", "allocated": "alloc", "drained": "drain", "draining": "drng"}


class SinfoLine(NamedTuple):
    partition: str
    nodes: list[NodeView]


def node_state(node: NodeView) -> str:
    if node["state"] in ("up", "benched"):
        if not node["busy"]:
            return "idle"
        return "mixed" if node["busy"] < node["slots"] else "allocated"
    return node["state"] if node["state"] in ("drained", "draining") else "down"


def _short_state(node: NodeView) -> str:
    return _SHORT_STATES.get(node_state(node), node_state(node))


def _usage_counts(line: SinfoLine, busy: Callable[[NodeView], int], all_of: Callable[[NodeView], int]) -> str:
    """Allocated, idle, other and total."""
    usable = [node for node in line.nodes if node_state(node) in ("idle", "mixed", "allocated")]
    used, total = sum(map(busy, usable)), sum(map(all_of, line.nodes))
    offered = sum(map(all_of, usable))
    return f"{used}/{offered - used}/{total - offered}/{total}"


def _node_counts(line: SinfoLine) -> str:
    return _usage_counts(line, lambda node: bool(node["busy"]), lambda node: 1)


def _marked(partition: str) -> str:
    return f"{partition}*" if partition == DEFAULT_PARTITION else partition


def gres(node: NodeView) -> str:
    resources = node["resources"].items()
    return ",".join(f"{'gpu' if name == 'gpus' else name}:{n}" for name, n in resources if n) or "(null)"


# Nodes share a line if they agree in all of these that are shown.
_GROUPING_FIELDS: list[Specifier[SinfoLine]] = [
    Specifier("P", "partition", "PARTITION", lambda line: _marked(line.partition)),
    Specifier("R", "partitionname", "PARTITION", lambda line: line.partition),
    Specifier("a", "available", "AVAIL", lambda line: "up"),
    Specifier("l", "time", "TIMELIMIT", lambda line: "infinite"),
    Specifier("t", "statecompact", "STATE", lambda line: _short_state(line.nodes[0])),
    Specifier("T", "statelong", "STATE", lambda line: node_state(line.nodes[0])),
    Specifier("n", "nodehost", "HOSTNAMES", lambda line: line.nodes[0]["host"] or line.nodes[0]["name"]),
    Specifier("c", "cpus", "CPUS", lambda line: line.nodes[0]["slots"]),
    Specifier("m", "memory", "MEMORY", lambda line: line.nodes[0]["memory"] >> 20),
    Specifier("G", "gres", "GRES", lambda line: gres(line.nodes[0])),
    Specifier("f", "features", "AVAIL_FEATURES", lambda line: "(null)"),
    Specifier("E", "reason", "REASON", lambda line: line.nodes[0]["reason"] or "none"),
]
FIELDS: list[Specifier[SinfoLine]] = [
    *_GROUPING_FIELDS,
    Specifier("D", "nodes", "NODES", lambda line: len(line.nodes)),
    Specifier("N", "nodelist", "NODELIST", lambda line: ",".join(node["name"] for node in line.nodes)),
    Specifier(
        "C", "cpusstate", "CPUS(A/I/O/T)", lambda line: _usage_counts(line, lambda n: n["busy"], lambda n: n["slots"])
    ),
    Specifier("F", "nodeaiot", "NODES(A/I/O/T)", _node_counts),
    Specifier("A", "nodeai", "NODES(A/I)", lambda line: _node_counts(line).rsplit("/", 2)[0]),
]


def fetch_nodes(client: Client) -> list[NodeView]:
    return sorted(client.ask(requests.ListNodes(settled=SETTLING_SECONDS)), key=lambda node: node["name"])


def partitions(nodes: list[NodeView]) -> dict[str, list[NodeView]]:
    groups = sorted({name for node in nodes for name in node["groups"]} - {DEFAULT_PARTITION})
    return {DEFAULT_PARTITION: nodes} | {name: [node for node in nodes if name in node["groups"]] for name in groups}


def main(arguments: list[str]) -> int:
    parser = columns.parser_for("sinfo", "Lists the nodes, by group and state.", "sinfo -N -o '%N %c %m %T'")
    parser.add_argument("-h", "--noheader", action="store_true")
    parser.add_argument("-o", "--format", help="as in '%%P %%D %%c'")
    parser.add_argument("-O", "--Format", dest="long_format", metavar="FORMAT", help="as in nodelist,cpus:6")
    parser.add_argument("-N", "--Node", action="store_true", help="a line for each node")
    parser.add_argument("-s", "--summarize", action="store_true")
    parser.add_argument("-l", "--long", action="store_true")
    parser.add_argument("-p", "--partition", help="only these partitions")
    parser.add_argument("-n", "--nodes", help="only these nodes")
    parser.add_argument("-t", "--states", help="only nodes in these states")
    parser.add_argument("-a", "--all", "-e", "--exact", "--noconvert", action="store_true", help="has no effect")
    options = parser.parse_args(arguments)
    with open_standing(options, start=True) as client:
        nodes = fetch_nodes(client)
    presets = [(LONG, options.long), (BY_NODE, options.Node), (SUMMARY, options.summarize)]
    preset = next((text for text, is_asked in presets if is_asked), DEFAULT)
    preset = preset.format(width=max([9, *(len(node["name"]) for node in nodes)]))
    layout = columns.parse_layout(options, os.environ.get("SINFO_FORMAT") or preset, FIELDS)
    named = set(option_values.read(columns.given(options), "nodes", option_values.hosts, list[str]()))
    nodes = [node for node in nodes if not named or node["name"] in named]
    shared_values = [column.field.value for column in layout[1] if column.field in _GROUPING_FIELDS]
    lines: dict[object, SinfoLine] = {}
    for partition, members in partitions(nodes).items():
        for node in members:
            asked = (
                (options.partition, {partition}),
                ((options.states or "").lower(), {node_state(node), _short_state(node), "all"}),
            )
            if all(not text or names & set(text.split(",")) for text, names in asked):
                key = (options.Node and node["name"], *(value(SinfoLine(partition, [node])) for value in shared_values))
                line = lines.setdefault(key, SinfoLine(partition, []))
                if node not in line.nodes:
                    line.nodes.append(node)
    columns.print_rows(layout, lines.values(), options)
    return 0
