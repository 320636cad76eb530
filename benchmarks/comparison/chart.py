"""A panel of bars for each row, in which the peers that beat jobmesh stand out."""

import math
from statistics import median

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.comparison.report import beaten_by, measured_rows, number, ranked
from benchmarks.comparison.rows import CAP_SECONDS, ROWS, is_ours

OURS, AHEAD, BEHIND = "#1f6fb2", "#d9541e", "#b4b8bd"
COLUMNS = 2


def draw_row(axes, key, figures):
    row, names, winners = ROWS[key], ranked(key, figures), beaten_by(key, figures)
    runs = [figures.runs[key][name] for name in names]
    for place, (name, values) in enumerate(zip(names, runs, strict=True)):
        low, middle, high = (CAP_SECONDS if math.isinf(v := pick(values)) else v for pick in (min, median, max))
        axes.barh(place, middle, color=OURS if is_ours(name) else AHEAD if name in winners else BEHIND)
        axes.plot([low, high], [place, place], color="black", linewidth=0.8)
        label = number(median(values))
        axes.annotate(label, (high, place), xytext=(4, 0), textcoords="offset points", va="center", fontsize=8)
    axes.set_yticks(range(len(names)), [name.replace("`", "") for name in names], fontsize=8)
    axes.set(xticks=[], xlim=(0, axes.get_xlim()[1] * 1.15), ylim=(len(names) - 0.4, -0.6))
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    better = "more" if row.more_is_better else "less"
    axes.set_title(f"{row.title.replace('`', '')} ({row.unit}, {better} is better)", loc="left", fontsize=9)


def draw(figures, path):
    keys = measured_rows(figures)
    lines = [keys[first : first + COLUMNS] for first in range(0, len(keys), COLUMNS)]
    heights = [2 + max(len(figures.runs[key]) for key in line) for line in lines]
    figure = Figure(figsize=(11, 0.6 + 0.19 * sum(heights)), layout="constrained")
    grid = figure.add_gridspec(len(lines), COLUMNS, height_ratios=heights)
    for place, key in enumerate(keys):
        draw_row(figure.add_subplot(grid[divmod(place, COLUMNS)]), key, figures)
    legend = {"jobmesh": OURS, "beats the judged form of jobmesh": AHEAD, "other peers": BEHIND}
    patches = [Patch(color=color, label=label) for label, color in legend.items()]
    figure.legend(handles=patches, loc="outside upper center", ncols=len(patches), frameon=False)
    figure.savefig(path, dpi=100)
