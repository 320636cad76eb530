"""`jobmesh jobs --watch`: the dashboard's overview, in a terminal."""

import sys
from collections.abc import Callable
from typing import NoReturn

from jobmesh.controller.client.client import Client
from jobmesh.frontend.tables import duration, print_lines, shorten, table_lines
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.views import JobView, Overview

_BAR_CELLS = 12
_MOST_NODES = 8


def watch(client: Client, finished: int) -> NoReturn:
    """Into a pipe or file it prints a new picture whenever that has changed."""
    if not sys.stdout.isatty():
        _follow(client, finished, lambda lines: print_lines([*lines, ""]))
    from rich.live import Live
    from rich.text import Text

    def draw(lines: list[str]) -> None:
        live.update(Text("\n".join(lines), no_wrap=True, overflow="ellipsis"), refresh=True)

    with Live(auto_refresh=False, vertical_overflow="ellipsis") as live:
        client.on_notice = lambda text: live.console.print(Text(f"jobmesh: {text}"))
        _follow(client, finished, draw)


def _follow(client: Client, finished: int, draw: Callable[[list[str]], object]) -> NoReturn:
    overview, shown = client.ask(requests.GetOverview(finished=finished)), None
    while True:
        if (lines := _picture(overview)) != shown:
            draw(lines)
            shown = lines
        overview = client.ask(requests.GetOverview(finished=finished, paced=True))


def _picture(overview: Overview) -> list[str]:
    nodes = sorted(overview["nodes"], key=lambda node: node["state"] == "up")
    up = [node for node in nodes if node["state"] == "up"]
    busy, slots = sum(node["busy"] for node in up), sum(node["slots"] for node in up)
    node_rows = [[node["name"], node["state"], f"{node['busy']}/{node['slots']}", node["reason"]] for node in nodes]
    return [
        f"{overview['running_tasks']:,} tasks running, {overview['waiting_tasks']:,} waiting; "
        f"{busy} of {slots} slots in use",
        "",
        *table_lines(("NODE", "STATE", "SLOTS", "WHY"), node_rows[:_MOST_NODES]),
        *([f"and {len(nodes) - _MOST_NODES} more"] if len(nodes) > _MOST_NODES else []),
        "",
        *table_lines(("JOB", "NAME", "STATE", "DONE", "FAILED", "LEFT", "WHY"), map(_job_row, overview["jobs"])),
    ]


def _job_row(job: JobView) -> list[object]:
    done = job["succeeded"] + job["failed"] + job["cancelled"]
    bar = ("#" * (_BAR_CELLS * done // max(1, job["total"]))).ljust(_BAR_CELLS, ".")
    progress = f"{bar} {done}/{job['total']}{'' if job['sealed'] else '+'}"
    left = duration(job["seconds_left"])
    return [job["id"], shorten(job["name"], 24), job["state"], progress, job["failed"], left, job["why"]]
