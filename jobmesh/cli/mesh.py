"""The commands that set a mesh up and look after its nodes."""

import time

from jobmesh.cli import say
from jobmesh.cli.options import Parser, add_controller_option, add_node_options, announce_dashboard, open_standing
from jobmesh.cli.tables import duration, print_json, print_table
from jobmesh.controller import embed
from jobmesh.protocols.addresses import home, parse_listen
from jobmesh.protocols.errors import JobmeshError


def init(arguments: list[str]) -> int:
    parser = Parser("init", "Makes the mesh's credentials in JOBMESH_HOME. It never overwrites any.")
    parser.add_argument("--renew", action="store_true", help="replace client.pem and agent.pem, for the same mesh")
    options = parser.parse_args(arguments)
    from jobmesh.protocols.credentials import create_mesh, renew_mesh

    if options.renew:
        print(*renew_mesh(home()), sep="\n")
        return 0
    authority, client, agent = create_mesh(home())
    print(f"{authority}  signs the other two; keep it here")
    print(f"{client}     gives orders; for wherever you run jobmesh")
    print(f"{agent}      takes orders; for each node")
    return 0


def up(arguments: list[str]) -> int:
    parser = Parser(
        "up",
        "Starts your standing controller in the background. With no options it takes those of the last time.",
        "jobmesh up\njobmesh up -S :,agent://a --listen tcp:7810",
    )
    add_node_options(parser)
    parser.add_argument("--listen", default="", metavar="tcp:PORT", help="take agents and clients over TLS")
    options = parser.parse_args(arguments)
    embed.parse_nodes(options.nodes)
    if options.listen:
        parse_listen(options.listen)
    settings = {
        "nodes": options.nodes or [":"],
        "listen": options.listen,
        "node_timeout": options.node_timeout,
        "dashboard": options.dashboard,
    }
    if not embed.start_standing(settings if arguments else None):
        if arguments:
            raise JobmeshError(
                f"a controller runs on {home()} already: change its nodes with `jobmesh nodes`, or `jobmesh down` first"
            )
        say("the controller is up already")
    options.controller = "home"
    with open_standing(options) as client:
        announce_dashboard(client, options)
        for node in client.ask("nodes", settled=3.0):
            if node["state"] == "unreachable":
                say(f"cannot reach {node['address']}: {node['reason']}")
    return 0


def down(arguments: list[str]) -> int:
    parser = Parser(
        "down",
        "Stops your standing controller. The queue is kept, and so are the running tasks, by their nodes.",
    )
    parser.add_argument("--kill", action="store_true", help="kill the running tasks; they start again after `up`")
    options = parser.parse_args(arguments)
    if not embed.standing_runs():
        say(
            f"no controller runs on {home()}"
            + "; to kill tasks that one has left, run `jobmesh up` first" * options.kill
        )
        return 0
    with embed.connect("home", own_process=True) as client:
        held = client.ask("stop", kill=options.kill)["held"]
    deadline = time.monotonic() + 30
    while embed.standing_runs():
        if time.monotonic() > deadline:
            raise JobmeshError(f"the controller has not stopped after 30 s: see controller.log in {home()}")
        time.sleep(0.01)
    if held:
        say(f"{held} running task{'s stay' if held > 1 else ' stays'} on the nodes for 24 hours, until `jobmesh up`")
    return 0


def nodes(arguments: list[str]) -> int:
    if arguments[:1] == ["check"]:
        from jobmesh.cli.check import main

        return main(arguments[1:])
    parser = Parser(
        "nodes",
        "Lists a standing controller's nodes, or changes them.\n\n"
        "  drain   start nothing more there; running tasks finish\n"
        "  resume  undo `drain`, or end a benching\n"
        "  add     use these nodes too, from now on\n"
        "  remove  stop using them; their tasks move at once\n"
        "  check   try the nodes that -S names, with no standing controller",
        "jobmesh nodes add agent://c\njobmesh nodes drain c",
    )
    parser.add_argument("action", nargs="?", choices=["list", "drain", "resume", "add", "remove"], default="list")
    parser.add_argument("nodes", nargs="*", metavar="NODE")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_controller_option(parser)
    options = parser.parse_intermixed_args(arguments)
    names = [name for entry in options.nodes for name in entry.split(",") if name]
    if (options.action == "list") == bool(names):
        parser.error("`list` takes no nodes" if names else f"name the nodes to {options.action}")
    with open_standing(options) as client:
        if options.action in ("drain", "resume"):
            client.ask("drain", nodes=names, draining=options.action == "drain")
        elif options.action != "list":
            client.ask(f"{options.action}_nodes", nodes=names)
        found = client.ask("nodes", settled=3.0 if options.action == "add" else 0.0)
    if options.json:
        print_json(found)
    elif options.action == "list":
        columns = ("name", "state", "slots", "busy", "address")
        rows = ([*(node[c] for c in columns), duration(node["heartbeat_age"]), node["reason"]] for node in found)
        print_table([*map(str.upper, columns), "HEARD", "WHY"], rows)
    elif options.action == "add":
        added = {spec.spelling for spec in embed.parse_nodes(names)}
        for node in found:
            if node["address"] in added and node["state"] == "unreachable":
                say(f"added {node['address']}, but cannot reach it yet: {node['reason']}")
    return 0
