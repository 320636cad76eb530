"""`jobmesh nodes check`."""

import argparse
import time
from typing import Any

from jobmesh import __version__
from jobmesh.controller.client import embed
from jobmesh.frontend.arguments import open_standing
from jobmesh.frontend.tables import moment, print_json, print_table
from jobmesh.protocols.system.startup import python_tag

SETTLE_SECONDS = 60.0
CLOCK_TOLERANCE_SECONDS = 5.0
_UNHEARD = dict.fromkeys(("version", "clock", "expires"))
# For `agent://` nodes, by words of the reason.
_ADVICE = {
    "Connection refused": "start `twistd agent` there, or mend the port",
    "another mesh": "copy this mesh's agent.pem there, and restart its agent",
    "TLS handshake": "see that the port is an agent's",
    "does not speak TLS": "see that the port is an agent's",
}


def check(names: list[str], options: argparse.Namespace) -> int:
    """Tries the named nodes. With none, it reports on a standing controller and its nodes."""
    settings = embed.Settings(embed.parse_nodes(names), open_ended=True)
    with embed.embed(settings, own_process=True) if names else open_standing(options) as client:
        nodes, details = client.ask("nodes", settled=SETTLE_SECONDS), client.ask("diagnose")
        rows = [] if names else [_controller_row(client.ask("info"))]
    rows += [_node_row(node, details.get(node["name"], _UNHEARD)) for node in nodes]
    if options.json:
        print_json(rows)
    else:
        print_table(("NAME", "ADDRESS", "SLOTS", "JOBMESH", "PYTHON", "CLOCK", "PROBLEMS"), map(_cells, rows))
    return int(any(row["problems"] for row in rows))


def _cells(row: dict[str, Any]) -> list[object]:
    clock = None if row["clock"] is None else f"{round(row['clock'], 1) + 0:+.1f}s"
    names = ("name", "address", "slots", "version", "python")
    return [*(row[name] for name in names), clock, "; ".join(row["problems"]) or "none"]


def _controller_row(info: dict[str, Any]) -> dict[str, Any]:
    row = {"name": "(controller)", "address": info["host"], "slots": None, "python": None}
    row |= {"version": info["version"], "clock": info["time"] - time.time(), "expires": info["expires"]}
    return {**row, "problems": _mismatches(row)}


def _node_row(node: dict[str, Any], details: dict[str, Any]) -> dict[str, Any]:
    row = {name: node[name] for name in ("name", "address", "slots", "python")} | details
    if node["state"] == "on demand":
        problems = []
    elif row["version"] is None or node["state"] in ("away", "lost"):
        problems = [reason := node["reason"] or "it has not answered"]
        if node["address"].startswith("agent://"):
            problems += [advice for words, advice in _ADVICE.items() if words in reason]
    else:
        problems = _mismatches(row)
    return {**row, "problems": problems}


def _mismatches(row: dict[str, Any]) -> list[str]:
    problems = []
    if row["version"] != __version__:
        problems.append(f"this machine has jobmesh {__version__}: install the same on both, and restart it")
    if row["python"] not in (None, python_tag()):
        problems.append(f"it can run commands, but no functions from this machine's {python_tag()}")
    if abs(row["clock"]) > CLOCK_TOLERANCE_SECONDS:
        problems.append(f"its clock says {moment(time.time() + row['clock'])}: set the clocks by NTP")
    if row["expires"] is not None:
        from jobmesh.protocols.net.credentials import expiry_warning

        problems += filter(None, [expiry_warning("its certificate", row["expires"])])
    return problems
