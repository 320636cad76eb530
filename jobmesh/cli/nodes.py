"""`jobmesh nodes`."""

from jobmesh.controller.client import embed
from jobmesh.frontend.arguments import Parser, add_controller_option, add_nodes_option, open_standing
from jobmesh.frontend.notices import say
from jobmesh.frontend.tables import duration, print_json, print_table
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.views import NodeView


def main(arguments: list[str]) -> int:
    parser = Parser(
        "nodes",
        "Lists a standing controller's nodes, or changes them.\n\n"
        "  drain   start nothing more there; running tasks finish\n"
        "  resume  undo `drain`, or end a benching\n"
        "  add     use these nodes too, from now on\n"
        "  remove  stop using them; their tasks move at once\n"
        "  check   report on reach, credentials, versions and clocks, and exit 1 if anything is wrong;\n"
        "          nodes that you name are tried from here, with no standing controller",
        "jobmesh nodes add agent://c\njobmesh nodes drain c\njobmesh nodes check -S agent://a,user@b",
    )
    actions = ["list", "check", "drain", "resume", "add", "remove"]
    parser.add_argument("action", nargs="?", choices=actions, default="list", metavar="ACTION", help="default: list")
    parser.add_argument("named", nargs="*", metavar="NODE")
    add_nodes_option(parser, "the same, separated by commas")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_controller_option(parser)
    options = parser.parse_intermixed_args(arguments)
    names = [name for entry in (*options.nodes, *options.named) for name in entry.split(",") if name]
    if options.action == "check":
        from jobmesh.cli.check import check

        if names and options.controller:
            parser.error("check either the nodes that you name, or those of --controller")
        return check(names, options)
    if (options.action == "list") == bool(names):
        parser.error("`list` takes no nodes, and `check` does" if names else f"name the nodes to {options.action}")
    with open_standing(options) as client:
        if options.action in ("drain", "resume"):
            client.ask(requests.DrainNodes(names, draining=options.action == "drain"))
        elif options.action != "list":
            client.ask(requests.AddNodes(names) if options.action == "add" else requests.RemoveNodes(names))
        found = client.ask(requests.ListNodes(settled=3.0 if options.action == "add" else 0.0))
    if options.json:
        print_json(found)
    elif options.action == "list":
        print_table(("NAME", "STATE", "SLOTS", "BUSY", "ADDRESS", "HEARD", "WHY"), map(_row, found))
    elif options.action == "add":
        added = {spec.spelling for spec in embed.parse_nodes(names)}
        for node in found:
            if node["address"] in added and node["state"] == "unreachable":
                say(f"added {node['address']}, but cannot reach it yet: {node['reason']}")
    return 0


def _row(node: NodeView) -> list[object]:
    heard = duration(node["heartbeat_age"])
    return [node["name"], node["state"], node["slots"], node["busy"], node["address"], heard, node["reason"]]
