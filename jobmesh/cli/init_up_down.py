"""The commands that make a mesh's credentials, and start and stop its controller."""

import time

from jobmesh.controller.client import embed
from jobmesh.frontend.arguments import Parser, add_node_options, announce_dashboard, open_standing
from jobmesh.frontend.notices import say
from jobmesh.frontend.tables import print_lines
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import requests
from jobmesh.protocols.net.addresses import home, parse_listen
from jobmesh.protocols.release import __version__


def init(arguments: list[str]) -> None:
    parser = Parser(
        "init",
        "Makes the mesh's credentials in JOBMESH_HOME. Only --renew overwrites any.",
        "jobmesh init\njobmesh init --renew",
    )
    parser.add_argument("--renew", action="store_true", help="replace client.pem and agent.pem, for the same mesh")
    options = parser.parse_args(arguments)
    from jobmesh.protocols.net.credentials import create_mesh, renew_mesh

    paths = (renew_mesh if options.renew else create_mesh)(home())
    uses = [
        "signs the other two; keep it here",
        "gives orders; for wherever you run jobmesh",
        "takes orders; for each node",
    ]
    print_lines(f"{path:{len(paths[0])}}  {use}" for path, use in zip(paths, uses[-len(paths) :], strict=True))
    if options.renew:
        say("daemons keep the old ones until they restart; old and new work side by side")


def up(arguments: list[str]) -> None:
    parser = Parser(
        "up",
        "Starts your standing controller in the background. An option that you leave out stays as it was\n"
        "the last time.",
        "jobmesh up\njobmesh up -S :,agent://a --listen tcp:7810",
    )
    add_node_options(parser)
    parser.add_argument("--listen", metavar="tcp:PORT", help="take agents and clients over TLS")
    parser.add_argument("--reset", action="store_true", help="give each option that you leave out its default")
    options = parser.parse_args(arguments)
    if options.nodes and not embed.parse_nodes(options.nodes):
        parser.error("-S names no node")
    if options.listen:
        parse_listen(options.listen)
    settings = {"nodes": [":"], "listen": "", "node_timeout": None, "dashboard": None} if options.reset else {}
    for name in ("nodes", "listen", "node_timeout", "dashboard"):
        if getattr(options, name) not in (None, []):
            settings[name] = getattr(options, name)
    started = embed.start_standing(dict(settings))
    if not started and set(settings) - {"dashboard"}:
        raise JobmeshError(
            f"a controller runs on {home()} already: change its nodes with `jobmesh nodes`, or `jobmesh down` first"
        )
    options.controller = "home"
    with open_standing(options) as client:
        if not started and (version := client.ask(requests.GetInfo())["version"]) != __version__:
            say(f"the controller that is up is jobmesh {version}: `jobmesh down; jobmesh up` makes it {__version__}")
        elif not started:
            say("the controller is up already")
        announce_dashboard(client, options)
        for node in client.ask(requests.ListNodes(settled=3.0)):
            if node["state"] == "unreachable":
                say(f"cannot reach {node['address']}: {node['reason']}")
        for warning in client.ask(requests.GetInfo())["warnings"]:
            say(warning)


def down(arguments: list[str]) -> None:
    parser = Parser(
        "down",
        "Stops your standing controller. The queue is kept, and the running tasks go on.",
        "jobmesh down\njobmesh down --kill",
    )
    parser.add_argument("--kill", action="store_true", help="kill the running tasks; they start again after `up`")
    options = parser.parse_args(arguments)
    if not embed.standing_runs():
        advice = "; to kill tasks that one has left, run `jobmesh up` first" if options.kill else ""
        say(f"no controller runs on {home()}{advice}")
        return
    with embed.connect("home", own_process=True) as client:
        client.on_notice = say
        answer = client.ask(requests.StopController(kill=options.kill))
    deadline = time.monotonic() + 30
    while embed.standing_runs():
        if time.monotonic() > deadline:
            raise JobmeshError(f"the controller has not stopped after 30 s: see controller.log in {home()}")
        time.sleep(0.01)
    for name in answer.get("away", ()):
        say(f"{name} cannot be told to run on, so it suspends the tasks that may move until `jobmesh up`")
    if held := answer.get("held"):
        say(f"{held} running task{'s go' if held > 1 else ' goes'} on; the nodes wait 24 hours for `jobmesh up`")
