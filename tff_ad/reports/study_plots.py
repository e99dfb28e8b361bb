"""The plots that compare a study's rows."""

import collections
import math

import numpy as np
from matplotlib.figure import Figure

from tff_ad.reports.formats import COLOURS, Summary, format_row_name, title_of

_MARKERS = "osD^vP*X"


def comparison(summary: Summary) -> Figure:
    rows, metrics = summary["rows"], summary["metrics"][:4]
    figure = Figure((2.8 + 2.3 * len(metrics), min(1.3 + 0.27 * len(rows), 100)))
    panels = figure.subplots(1, len(metrics), sharey=True, squeeze=False)[0]
    for axes, metric in zip(panels, metrics, strict=True):
        for place, row in enumerate(rows):
            if found := row["metrics"][metric]:
                axes.plot(found["interval"], [place] * 2, "-", found["mean"], place, "o", color=COLOURS[0])
            if metric in row["paper"]:
                axes.plot(row["paper"][metric], place, "x", color=COLOURS[3], label="paper" if place == 0 else None)
        axes.set_xlabel(title_of(metric).replace(" by ", "\nby "))
        axes.grid(axis="x", color="0.9")
    names = [format_row_name(row).replace(" (", "\n(", 1) for row in rows]
    panels[0].set_yticks(range(len(rows)), names)
    panels[0].set_ylim(len(rows) - 0.5, -0.5)
    if panels[0].get_legend_handles_labels()[0]:
        panels[0].legend(loc="lower left", bbox_to_anchor=(0, 1))
    return figure


def trends(summary: Summary) -> Figure:
    """The first metric against `plot_x`, with a panel an arm. Each line starts from its reference row."""
    x, metric, named = summary["plot_x"], summary["metrics"][0], {row["name"]: row for row in summary["rows"]}
    arms: dict[str, dict[str, list[Summary]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for row in (row for row in summary["rows"] if x in row["varied"]):
        arms[row["arm"]][", ".join(str(value) for name, value in row["varied"].items() if name != x)].append(row)
    if not arms:
        return comparison(summary)
    columns = min(len(arms), 3)
    figure = Figure((1 + 3 * columns, 0.5 + 2.6 * math.ceil(len(arms) / columns)))
    panels = figure.subplots(math.ceil(len(arms) / columns), columns, sharey=True, squeeze=False).ravel()
    for axes, (arm, lines) in zip(panels, arms.items(), strict=False):
        for index, (label, rows) in enumerate(lines.items()):
            reference = named.get(rows[0]["versus"])
            rows = [reference, *rows] if reference and x not in reference["varied"] else rows
            found = [row["metrics"][metric] or {"mean": np.nan, "interval": [np.nan] * 2} for row in rows]
            places = np.arange(len(rows)) + 0.07 * (index - (len(lines) - 1) / 2)
            (line,) = axes.plot(
                places, [f["mean"] for f in found], marker=_MARKERS[index % 8], markersize=4, label=label
            )
            axes.vlines(places, *np.transpose([f["interval"] for f in found]), line.get_color(), linewidth=0.7)
            axes.set_xticks(range(len(rows)), [str(row["varied"].get(x, "none")) for row in rows])
        axes.set(title=arm, xlabel=x)
    for axes in panels[::columns]:
        axes.set_ylabel(title_of(metric))
    for axes in panels[len(arms) :]:
        axes.remove()
    if any(panels[0].get_legend_handles_labels()[1]):
        panels[0].legend()
    return figure
