"""The plots of one model, and the files for every plot. Lines differ in dash or marker as well as in colour."""

import functools
import io
from collections.abc import Callable, Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import MaxNLocator

from tff_ad.helpers import map_in_helpers
from tff_ad.reports.escaping import escape_control_characters
from tff_ad.reports.formats import COLOURS, Summary, get_confusion, number
from tff_ad.reports.study_plots import comparison, trends

PLOT_NAMES = ("comparison", "learning", "roc", "confusion", "calibration", "clients", "label-mix", "attention")
Curves = dict[str, dict[str, list[float]]]
_HATCHES = ["", "//", "..", "xx"]
_MOST_LABELLED = 20
_STYLE: Any = {
    "axes.prop_cycle": cycler(color=COLOURS, linestyle=["-", "--", "-.", ":"] * 2),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "pdf.fonttype": 42,
    "svg.hashsalt": "tff-ad",
    "text.parse_math": False,
}


def render(summary: Summary, curves: Curves) -> Iterator[tuple[str, bytes, bytes]]:
    """Each plot's name, SVG and PDF. `curves` has the columns of rounds.csv for each line to draw."""
    summary = _escape_strings(summary)
    curves = _escape_strings(curves)
    people = summary["test"]["subject"]
    available = {
        "comparison": "rows" in summary,
        "learning": curves,
        "roc": _is_complete(people["roc"]),
        "confusion": get_confusion(people),
        "calibration": _is_complete(people["calibration"]),
        "clients": summary["fairness"],
        "label-mix": summary["clients"],
        "attention": summary.get("attention"),
    }
    return map_in_helpers(functools.partial(_files, summary, curves), filter(available.get, PLOT_NAMES))


def _is_complete(curve: dict[str, list[float] | None] | None) -> bool:
    """Returns whether `curve` has points, and no part of it is withheld."""
    return curve is not None and all(values and None not in values for values in curve.values())


def _escape_strings(value: Any) -> Any:
    """Returns a copy of the JSON `value` without control characters, which an SVG file cannot hold."""
    if isinstance(value, dict):
        return {_escape_strings(key): _escape_strings(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_escape_strings, value))
    return escape_control_characters(value) if isinstance(value, str) else value


def _files(summary: Summary, curves: Curves, name: str) -> tuple[str, bytes, bytes]:
    shared = name != "comparison" and summary["test"]["shared_subjects"]
    marks = ["synthetic data"] * summary["data"]["synthetic"] + ["subjects shared with training"] * bool(shared)
    marks += ["subjects unknown"] * (summary["data"]["subject_origin"] == "unknown")
    svg, pdf = io.BytesIO(), io.BytesIO()
    with matplotlib.rc_context(_STYLE):
        figure = _figure(summary, curves, name)
        if marks:
            figure.suptitle("; ".join(marks), x=0.99, ha="right", fontsize=8, color=COLOURS[3])
        figure.tight_layout()
        figure.set_layout_engine(None)
        figure.savefig(svg, format="svg", metadata={"Date": None})
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return name, svg.getvalue(), pdf.getvalue()


def _figure(summary: Summary, curves: Curves, name: str) -> Figure:
    if name == "comparison":
        return (trends if summary["plot_x"] else comparison)(summary)
    if name == "attention":
        return _attention(summary["attention"])
    people, figure = summary["test"]["subject"], Figure((4.2, 3.3))
    panels: dict[str, Callable[[Axes], None]] = {
        "learning": lambda axes: _learning(axes, curves),
        "roc": lambda axes: _roc(axes, people),
        "confusion": lambda axes: _confusion(axes, summary),
        "calibration": lambda axes: _calibration(axes, people["calibration"]),
        "clients": lambda axes: _clients(axes, summary["fairness"]),
        "label-mix": lambda axes: _label_mix(axes, summary),
    }
    panels[name](figure.subplots())
    return figure


def _attention(maps: dict[str, Summary]) -> Figure:
    figure = Figure((4.2 * len(maps), 3.6))
    for axes, (view, found) in zip(figure.subplots(1, len(maps), squeeze=False)[0], maps.items(), strict=True):
        axes.imshow(found["anatomy"], cmap="gray", interpolation="bicubic")
        effect = np.array(found["effect"])
        drawn = axes.imshow(effect, cmap="inferno", vmin=0, vmax=1, alpha=0.8 * effect, interpolation="bicubic")
        figure.colorbar(drawn, ax=axes, label="Effect, as a share of the greatest")
        axes.set_title(view, fontsize=9)
        axes.set_axis_off()
    return figure


def _learning(axes: Axes, curves: Curves) -> None:
    for name, columns in list(curves.items())[: len(COLOURS)]:
        kinds = [kind for kind in ("validation", "train") if f"{kind}_loss" in columns]
        for kind in kinds if len(curves) == 1 else kinds[:1]:
            dot = "o" if len(columns["round"]) == 1 else ""
            axes.plot(columns["round"], columns[f"{kind}_loss"], marker=dot, label=f"{name} ({kind})" if name else kind)
    axes.set(xlabel="Round", ylabel="Loss")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.legend(fontsize=8 if len(curves) == 1 else 6)


def _roc(axes: Axes, people: Summary) -> None:
    axes.plot(*people["roc"].values(), label=f"AUC {number('auc', people['auc'])}", clip_on=False)
    axes.plot([0, 1], [0, 1], ":", color="grey", label="chance")
    axes.set(xlabel="Share of controls called ill", ylabel="Share of patients called ill")
    axes.legend(loc="lower right")


def _confusion(axes: Axes, summary: Summary) -> None:
    counts, names = np.array(summary["test"]["subject"]["confusion"]), _short(summary["test"]["subjects_by_class"])
    axes.pcolormesh(range(len(names)), range(len(names)), counts, cmap="Blues", vmin=0)
    for (true, predicted), count in np.ndenumerate(counts):
        axes.text(predicted, true, str(count), ha="center", va="center", color="w" if count > counts.max() / 2 else "k")
    axes.set_xticks(range(len(names)), names, rotation=25, ha="right")
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="Predicted", ylabel="True", ylim=(len(names) - 0.5, -0.5))


def _calibration(axes: Axes, bins: dict[str, list[float]]) -> None:
    axes.plot(bins["predicted"], bins["observed"], marker="o")
    axes.plot([0, 1], [0, 1], ":", color="grey")
    for x, y, count in zip(bins["predicted"], bins["observed"], bins["subjects"], strict=True):
        axes.annotate(f"n={count}", (x, y), (0, 6), textcoords="offset points", ha="center", fontsize=7)
    axes.set(xlabel="Predicted probability of disease", ylabel="Share of subjects who have it", ylim=(-0.05, 1.1))


def _clients(axes: Axes, fairness: Summary) -> None:
    ranked = dict(sorted(fairness["accuracy_by_client"].items(), key=lambda pair: pair[1]))
    axes.stairs(list(ranked.values()), np.arange(len(ranked) + 1) - 0.5, fill=True)
    axes.axhline(fairness["mean"], color="k", linestyle="--", label=f"mean {fairness['mean']:.1%}")
    _client_axis(axes, ranked, "Client, worst first")
    axes.set(ylabel="Accuracy on held-out examples", ylim=(0, 1.12))
    axes.legend(loc="upper left")


def _label_mix(axes: Axes, summary: Summary) -> None:
    counts = np.array(list(summary["clients"].values()))
    edges, tops = np.arange(len(counts) + 1) - 0.5, counts.cumsum(1)
    for index, name in enumerate(_short(summary["data"]["classes"])):
        style: Any = {"hatch": _HATCHES[index % 4], "facecolor": COLOURS[index % 8], "edgecolor": "w", "linewidth": 0}
        axes.stairs(tops[:, index], edges, baseline=tops[:, index] - counts[:, index], fill=True, label=name, **style)
    _client_axis(axes, summary["clients"], "Client")
    axes.set(ylabel="Training examples", ylim=(0, 1.3 * tops.max()))
    axes.legend(loc="upper left", ncols=2)


def _client_axis(axes: Axes, clients: dict[str, Any], label: str) -> None:
    names = _short(clients) if len(clients) <= _MOST_LABELLED else []
    axes.set_xticks(range(len(names)), names, rotation=30 if max(map(len, names), default=0) > 6 else 0)
    axes.vlines(np.arange(len(names) - 1) + 0.5, 0, 1, "w", linewidth=4, transform=axes.get_xaxis_transform())
    axes.set_xlabel(label)


def _short(names: Any) -> list[str]:
    return [name if len(name) <= 20 else f"{name[:19]}…" for name in names]
