"""`jobmesh nodes check`."""

import argparse
import time

from jobmesh.controller.client import embed
from jobmesh.frontend.arguments import open_standing
from jobmesh.frontend.tables import moment, print_json, print_table
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.views import ControllerInfo, Installation, NodeDiagnosis
from jobmesh.protocols.release import __version__
from jobmesh.protocols.system.startup import python_tag

SETTLE_SECONDS = 60.0
CLOCK_TOLERANCE_SECONDS = 5.0
# For `agent://` nodes, by `Link.cause`.
_ADVICE = {
    "connection refused": "start `twistd agent` there, or mend the port",
    "other mesh": "copy this mesh's agent.pem there, and restart its agent",
    "not tls": "see that the port is an agent's",
}


class _Finding(Installation):
    name: str
    address: str
    slots: int | None
    python: str | None
    problems: list[str]


def check(names: list[str], options: argparse.Namespace) -> int:
    """Tries the named nodes. With none, it reports on a standing controller and its nodes."""
    settings = embed.Settings(embed.parse_nodes(names), open_ended=True)
    with embed.embed(settings, own_process=True) if names else open_standing(options) as client:
        nodes = client.ask(requests.DiagnoseNodes(settled=SETTLE_SECONDS))
        rows = [] if names else [_controller_row(client.ask(requests.GetInfo()))]
    rows += map(_node_row, nodes)
    if options.json:
        print_json(rows)
    else:
        print_table(("NAME", "ADDRESS", "SLOTS", "JOBMESH", "PYTHON", "CLOCK", "PROBLEMS"), map(_cells, rows))
    return int(any(row["problems"] for row in rows))


def _cells(row: _Finding) -> list[object]:
    clock = None if row["clock"] is None else f"{round(row['clock'], 1) + 0:+.1f}s"  # Adding 0 makes -0.0 positive.
    problems = "; ".join(row["problems"]) or "none"
    return [row["name"], row["address"], row["slots"], row["version"], row["python"], clock, problems]


def _controller_row(info: ControllerInfo) -> _Finding:
    found = Installation(version=info["version"], clock=info["time"] - time.time(), expires=info["expires"])
    problems = _mismatches(found, None)
    return _Finding(name="(controller)", address=info["host"], slots=None, python=None, **found, problems=problems)


def _node_row(node: NodeDiagnosis) -> _Finding:
    found, address, python = node["installation"], node["address"], node["python"]
    if node["state"] == "on demand":
        problems = []
    elif found["version"] is None or node["state"] in ("away", "lost"):
        problems = [node["reason"] or "it has not answered"]
        if address.startswith("agent://") and node["cause"] in _ADVICE:
            problems.append(_ADVICE[node["cause"]])
    else:
        problems = _mismatches(found, python)
    return _Finding(name=node["name"], address=address, slots=node["slots"], python=python, **found, problems=problems)


def _mismatches(row: Installation, python: str | None) -> list[str]:
    problems = []
    if row["version"] != __version__:
        problems.append(f"this machine has jobmesh {__version__}: install the same on both, and restart it")
    if python not in (None, python_tag()):
        problems.append(f"it can run commands, but no functions from this machine's {python_tag()}")
    if row["clock"] and abs(row["clock"]) > CLOCK_TOLERANCE_SECONDS:
        problems.append(f"its clock says {moment(time.time() + row['clock'])}: set the clocks by NTP")
    if row["expires"] is not None:
        from jobmesh.protocols.net.credentials import expiry_warning

        problems += filter(None, [expiry_warning("its certificate", row["expires"])])
    return problems
