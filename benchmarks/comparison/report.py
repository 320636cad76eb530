"""Judges the figures, and prints them as Markdown."""

import math
from statistics import median

from benchmarks.comparison.rows import CAP_SECONDS, JOURNAL, ROWS, is_ours
from benchmarks.support.common import print_table


def number(value):
    if math.isinf(value):
        return f"over {CAP_SECONDS}"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def ranked(key, figures):
    """The row's contenders, best first."""
    runs = figures.runs[key]
    return sorted(runs, key=lambda name: median(runs[name]), reverse=ROWS[key].more_is_better)


def beaten_by(key, figures):
    """The peers whose median is better than that of the judged form of jobmesh."""
    row, runs = ROWS[key], figures.runs[key]
    sign = 1 if row.more_is_better else -1
    ours = sign * median(runs[row.judged])
    return [name for name in ranked(key, figures) if not is_ours(name) and sign * median(runs[name]) > ours]


def verdict(key, bar, figures, ours):
    """Our figure, as a multiple if the bar is one, and whether it clears the bar. None if the peer has no figure."""
    row, value = ROWS[key], median(figures.runs[key][ours])
    if bar.contender:
        theirs = figures.runs.get(bar.row or key, {}).get(bar.contender)
        if not theirs:
            return None
        value /= median(theirs)
    return value, value >= bar.amount if row.more_is_better else value <= bar.amount


def wanted(key, bar):
    row = ROWS[key]
    amount = f"{'≥' if row.more_is_better else '≤'} {number(bar.amount)}"
    if not bar.contender:
        return f"{amount} {row.unit}"
    return f"{amount}x {'the local rate' if bar.row else bar.contender}"


def outcome(key, bar, figures, ours):
    if not (found := verdict(key, bar, figures, ours)):
        return "not measured"
    value, met = found
    return f"{number(value)}{'x' if bar.contender else ' ' + ROWS[key].unit}, {'met' if met else '**missed**'}"


def summary_line(key, figures):
    row = ROWS[key]

    def aims(bars):
        return "<br>".join(wanted(key, bar) for bar in bars)

    def outcomes(bars, ours):
        return "<br>".join(outcome(key, bar, figures, ours) for bar in bars if ours in figures.runs[key])

    return [
        row.title,
        row.judged,
        aims(row.targets),
        outcomes(row.targets, row.judged),
        outcomes(row.targets, JOURNAL),
        aims(row.goals),
        outcomes(row.goals, row.judged),
        "; ".join(beaten_by(key, figures)) or "none",
    ]


def measured_rows(figures):
    return [key for key in ROWS if figures.runs.get(key)]


def print_row(key, figures):
    lines = []
    for name in ranked(key, figures):
        values = figures.runs[key][name]
        extent = f"{number(min(values))} to {number(max(values))}" if min(values) != max(values) else ""
        lines.append([f"**{name}**" if is_ours(name) else name, number(median(values)), extent, len(values)])
    lines += [[name, f"left out: {reason}", "", 0] for name, reason in figures.left_out[key].items()]
    print_table(f"#### {ROWS[key].title}", ["", f"Median, {ROWS[key].unit}", "Range", "Runs"], lines)


def print_report(figures):
    for key in measured_rows(figures):
        print_row(key, figures)
    headings = ["Work", "Judged", "Target", "Ours", "With the journal", "Goal", "Ours", "Who beats us"]
    print_table("#### Summary", headings, [summary_line(key, figures) for key in measured_rows(figures)])
