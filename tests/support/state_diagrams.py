"""Draws the cores' tables of transitions into docs/architecture.md.

python -m tests.support.state_diagrams
"""

from pathlib import Path

from jobmesh.agent.core import states as agent
from jobmesh.controller.core import states as controller

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"
BEGIN, END = "<!-- drawn by tests/support/state_diagrams.py -->\n", "<!-- end of the drawings -->\n"
TABLES = {
    "A task, in the controller": controller.TASK_TRANSITIONS,
    "An attempt, in the controller": controller.ATTEMPT_TRANSITIONS,
    "A node, in the controller": controller.NODE_TRANSITIONS,
    "An attempt, in the agent": agent.ATTEMPT_TRANSITIONS,
    "A controller's session, in the agent": agent.SESSION_TRANSITIONS,
}


def diagram(table):
    arrows = {}
    for (state, event), after in table.items():
        arrows.setdefault((state.name, after.name), []).append(event)
    sources = [source for source, _ in arrows]
    finals = dict.fromkeys(target for _, target in arrows if target not in sources)
    lines = [f"[*] --> {sources[0]}"]
    lines += [f"{source} --> {target}: {', '.join(events)}" for (source, target), events in arrows.items()]
    lines += [f"{final} --> [*]" for final in finals]
    return "```mermaid\nstateDiagram-v2\n" + "".join(f"    {line}\n" for line in lines) + "```\n"


def redrawn(page):
    before, rest = page.split(BEGIN)
    _, after = rest.split(END)
    drawings = "".join(f"\n### {title}\n\n{diagram(table)}" for title, table in TABLES.items())
    return f"{before}{BEGIN}{drawings}\n{END}{after}"


if __name__ == "__main__":
    PAGE.write_text(redrawn(PAGE.read_text()))
