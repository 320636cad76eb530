"""How the benchmarks judge and publish their figures. Nothing here is timed."""

import math
import re

import pytest

from benchmarks.__main__ import known_benchmarks
from benchmarks.comparison import report
from benchmarks.comparison.rows import JOURNAL, LOCAL, PARALLEL, TLS, Figures
from benchmarks.support import page
from benchmarks.support.common import in_rotation


def figures_of(**rows):
    figures = Figures()
    for row, runs in rows.items():
        figures.add_all(row, runs)
    return figures


def test_a_section_replaces_only_what_is_between_its_own_markers():
    other = "<!-- make -->\nkept\n<!-- /make -->\n"
    spliced = page.splice(f"{other}<!-- run -->\nold\n<!-- /run -->\nend\n", "run", "\n| a \\1 |\n")
    assert spliced == f"{other}<!-- run -->\n\n| a \\1 |\n\n<!-- /run -->\nend\n"
    assert page.splice(spliced, "run", "| a \\1 |") == spliced


@pytest.mark.parametrize("text", ["", "<!-- run -->", "<!-- /run -->", "<!-- /run --><!-- run -->"])
def test_a_page_without_both_markers_is_refused(text):
    with pytest.raises(page.NoMarkers, match="<!-- run -->"):
        page.splice(text, "run", "new")


def test_the_page_has_a_place_for_every_benchmark():
    closed = re.findall(r"(?s)<!-- (\w+) -->.*?<!-- /\1 -->", page.PAGE.read_text())
    assert "peers" in closed and set(known_benchmarks()) <= set(closed)


def test_each_contender_goes_first_in_turn():
    order = []
    in_rotation({name: lambda name=name: order.append(name) for name in "abc"}, runs=3)
    assert "".join(order) == "abcbcacab"


def test_a_rate_is_judged_by_its_median_and_only_peers_can_beat_us():
    runs = {TLS: [1, 900, 950], LOCAL: [2000], JOURNAL: [700], "xargs": [1000], "GNU make": [3000], "Ray": [800]}
    assert report.summary_line("commands", figures_of(commands=runs))[2:] == [
        "≥ 0.8x xargs",
        "0.9x, met",
        "0.7x, **missed**",
        "≥ 1.2x xargs",
        "0.9x, **missed**",
        "GNU make; xargs",
    ]


def test_a_time_is_better_when_it_is_less_and_one_past_the_cap_is_worst():
    figures = figures_of(killed={TLS: [0.5], JOURNAL: [math.inf], "Dask": [0.01], "Parsl": [math.inf]})
    assert report.summary_line("killed", figures)[2:] == [
        "≤ 1 s",
        "0.5 s, met",
        "over 60 s, **missed**",
        "≤ 0.05 s",
        "0.5 s, **missed**",
        "Dask",
    ]


def test_a_tie_is_no_loss():
    line = report.summary_line("left", figures_of(left={TLS: [0], "Ray": [0], "Dask": [2]}))
    assert (line[3], line[-1]) == ("0 processes, met", "none")


def test_a_bar_may_lie_in_another_row_and_one_without_a_figure_is_not_met():
    line = report.summary_line("ssh", figures_of(commands={LOCAL: [4000]}, ssh={LOCAL: [2000], PARALLEL: [10]}))
    assert (line[3], line[6]) == ("200x, met<br>not measured", "0.5x, **missed**")


def test_the_report_gives_the_spread_and_says_who_was_left_out(capsys):
    figures = figures_of(commands={TLS: [1100, 1000, 1500]})
    figures.left_out["commands"]["HyperQueue"] = "no build"
    report.print_report(figures)
    printed = capsys.readouterr().out
    assert f"| **{TLS}** | 1,100 | 1,000 to 1,500 | 3 |\n| HyperQueue | left out: no build |" in printed
