"""Options that several commands share, and the client that those options ask for."""

import argparse
import os
import re
from collections.abc import Callable
from typing import NoReturn, TypeVar

from jobmesh.controller.client import embed
from jobmesh.controller.client.client import Client
from jobmesh.frontend.notices import say
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import requests
from jobmesh.protocols.net.addresses import parse_port
from jobmesh.protocols.quantities import parse_integer, parse_node_timeout

_T = TypeVar("_T")


class Parser(argparse.ArgumentParser):
    def __init__(
        self, command: str, description: str, examples: str = "", add_help: bool = True, conflict_handler: str = "error"
    ) -> None:
        super().__init__(
            prog=f"jobmesh {command}",
            description=description,
            epilog=examples and "examples:\n" + "\n".join(f"  {line}" for line in examples.splitlines()),
            formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, width=100),
            add_help=add_help,
            conflict_handler=conflict_handler,
        )

    def error(self, message: str) -> NoReturn:
        raise JobmeshError(f"{message} (see `{self.prog} --help`)")


def checked(parse: Callable[[str], _T]) -> Callable[[str], _T]:
    """Has argparse name the option whose value `parse` refuses."""

    def convert(text: str) -> _T:
        try:
            return parse(text)
        except JobmeshError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


@checked
def whole_number(text: str) -> int:
    return parse_integer(text.strip(), f"{text!r} is not a whole number")


def add_controller_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--controller",
        metavar="HOST:PORT",
        default="",
        help="a standing controller, or `home` for your own (default: $JOBMESH_CONTROLLER)",
    )


def add_nodes_option(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument("-S", "--nodes", "--sshlogin", action="append", default=[], metavar="NODES", help=meaning)


def add_node_options(parser: argparse.ArgumentParser) -> None:
    add_nodes_option(parser, "where tasks run, separated by commas (default: `:`, this machine)")
    parser.add_argument(
        "--node-timeout",
        type=checked(parse_node_timeout),
        metavar="DURATION",
        help="the silence after which a node's tasks may move (default: 7 s to 5 min, by their age)",
    )
    parser.add_argument(
        "--dashboard",
        type=checked(parse_port),
        metavar="PORT",
        help="serve the dashboard on this port of 127.0.0.1, and print its address; 0 picks a free port",
    )


def is_standing(options: argparse.Namespace) -> bool:
    """Whether the options send a job to a standing controller. `-S` overrides JOBMESH_CONTROLLER."""
    return bool(
        options.controller
        or getattr(options, "detach", False)
        or (os.environ.get("JOBMESH_CONTROLLER") and not options.nodes)
    )


def open_client(options: argparse.Namespace, settings: embed.Settings) -> Client:
    """For a command that has the node options and `--controller`. `settings` are for an embedded controller."""
    if is_standing(options):
        refuse_nodes_for_standing(options)
        client = embed.connect(options.controller, start=getattr(options, "detach", False), own_process=True)
    else:
        nodes, dashboard = embed.parse_nodes(options.nodes or ":"), getattr(options, "dashboard", None)
        settings = settings._replace(nodes=nodes, node_timeout=options.node_timeout, dashboard=dashboard)
        client = embed.embed(settings, own_process=True)
    try:
        announce_dashboard(client, options)
    except BaseException:
        client.close()
        raise
    return client


def announce_dashboard(client: Client, options: argparse.Namespace) -> None:
    if (port := getattr(options, "dashboard", None)) is not None:
        say(f"the dashboard is at {client.ask(requests.OpenDashboard(port))}")


def refuse_nodes_for_standing(options: argparse.Namespace) -> None:
    if options.nodes or options.node_timeout:
        option = "-S" if options.nodes else "--node-timeout"
        raise JobmeshError(f"a standing controller has its own nodes: give {option} to `jobmesh up`")


def open_standing(options: argparse.Namespace, start: bool = False) -> Client:
    """For a command that only asks questions. Notices go to stderr. `start` starts the controller if need be."""
    client = embed.connect(options.controller, start=start, own_process=True)
    client.on_notice = say
    return client


@checked
def job_and_task(text: str) -> tuple[int, int | None]:
    match = re.fullmatch(r"([0-9]{1,18})(?:_([0-9]{1,18}))?", text.strip())
    if not match:
        raise JobmeshError(f"{text!r} is not a job: write its number, as in 12, or 12_3 for one task")
    return int(match[1]), None if match[2] is None else int(match[2])
