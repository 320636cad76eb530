"""`jobmesh nodes check`."""

import time
from typing import Any

from jobmesh import __version__
from jobmesh.cli.options import Parser, add_controller_option, add_node_options, open_client, open_standing
from jobmesh.cli.tables import print_json, print_table
from jobmesh.protocols.startup import python_tag

SETTLE_SECONDS = 60.0
CLOCK_TOLERANCE_SECONDS = 5.0


def main(arguments: list[str]) -> int:
    parser = Parser(
        "nodes check",
        "Tries each node's reach, credentials, versions and clock. Exits 1 if anything is wrong.",
        "jobmesh nodes check -S agent://a,user@b",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_node_options(parser)
    add_controller_option(parser)
    options = parser.parse_args(arguments)
    with (open_client if options.nodes else open_standing)(options) as client:
        nodes, details = client.ask("nodes", settled=SETTLE_SECONDS), client.ask("diagnose")
    rows = []
    for node in nodes:
        row = {name: node[name] for name in ("name", "address", "slots", "python")}
        row |= details.get(node["name"], dict.fromkeys(("version", "clock", "expires")))
        rows.append({**row, "problems": _problems(node, row)})
    if options.json:
        print_json(rows)
    else:
        print_table(("NAME", "ADDRESS", "SLOTS", "JOBMESH", "PYTHON", "CLOCK", "PROBLEMS"), map(_cells, rows))
    return int(any(row["problems"] for row in rows))


def _cells(row: dict[str, Any]) -> list[object]:
    clock = None if row["clock"] is None else f"{row['clock']:+.1f}s"
    names = ("name", "address", "slots", "version", "python")
    return [*(row[name] for name in names), clock, "; ".join(row["problems"]) or "none"]


def _problems(node: dict[str, Any], row: dict[str, Any]) -> list[str]:
    if row["version"] is None or node["state"] in ("away", "lost"):
        return [node["reason"] or "it has not answered"]
    problems = []
    if row["version"] != __version__:
        problems.append(f"this machine has jobmesh {__version__}")
    if row["python"] != python_tag():
        problems.append(f"it can run commands, but no functions from this machine's {python_tag()}")
    if abs(row["clock"]) > CLOCK_TOLERANCE_SECONDS:
        problems.append(
            f"its clock says {time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(time.time() + row['clock']))}"
        )
    if row["expires"] is not None:
        from jobmesh.protocols.credentials import expiry_warning

        problems += filter(None, [expiry_warning("its certificate", row["expires"])])
    return problems
