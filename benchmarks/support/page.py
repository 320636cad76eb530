"""Puts a benchmark's tables between its markers in docs/performance.md."""

from benchmarks.support.common import ROOT

PAGE = ROOT / "docs/performance.md"


class NoMarkers(Exception):
    pass


def splice(text, name, section):
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = text.partition(opening)
    _, closed, after = rest.partition(closing)
    if not closed:
        raise NoMarkers(f"the page needs {opening} and then {closing}")
    return f"{before}{opening}\n\n{section.strip()}\n\n{closing}{after}"


def write_section(name, section):
    PAGE.write_text(splice(PAGE.read_text(), name, section))
