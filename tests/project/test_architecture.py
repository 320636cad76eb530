"""docs/architecture.md against the code."""

import re

import pytest

from jobmesh.protocols.transitions import Transitions
from tests.support import state_diagrams
from tests.support.processes import ROOT
from tests.support.state_diagrams import PAGE, TABLES, redrawn


def test_the_manual_shows_every_folder_and_names_no_file_that_is_gone():
    named = set(re.findall(r"`((?:agent|controller|protocols|jobmesh|tests|twisted)/[\w/.]*)`", PAGE.read_text()))
    assert [path for path in named if not (ROOT / path).exists()] == []
    tops = ["agent", "controller", "protocols", "jobmesh"]
    packages = [path.parent for top in tops for path in (ROOT / top).glob("*/__init__.py")]
    assert {f"{path.relative_to(ROOT)}/" for path in packages if not path.is_symlink()} <= named


def test_the_manual_shows_the_tables_as_they_are():
    page = PAGE.read_text()
    assert page == redrawn(page), "run python -m tests.support.state_diagrams"


def test_every_table_of_the_cores_is_drawn():
    values = [*vars(state_diagrams.agent).values(), *vars(state_diagrams.controller).values()]
    assert {id(value) for value in values if isinstance(value, Transitions)} == set(map(id, TABLES.values()))


@pytest.mark.parametrize("title", TABLES)
def test_every_state_can_be_reached_from_the_first(title):
    table = TABLES[title]
    first, _ = next(iter(table))
    reached = {first}
    for _ in table:
        reached |= {after for (state, _), after in table.items() if state in reached}
    assert reached == set(type(first))
