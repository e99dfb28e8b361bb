"""Names and numbers as people read them, and tables that the terminal, the page and the paper share."""

from typing import Any, NamedTuple

Summary = dict[str, Any]
# Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = ["#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000", "#999999"]
METRICS = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "precision": "Precision",
    "recall": "Recall",
    "specificity": "Specificity",
    "f1": "F1",
    "auc": "AUC",
}
# For a metric that is undefined on the data, or that a coordinator withholds.
NOT_AVAILABLE = "not available"
_OTHERS = {
    "disease.sensitivity": "Sensitivity",
    "disease.specificity": "Specificity",
    "fairness.mean": "Mean client accuracy",
    "fairness.worst_10": "Worst 10% of clients",
    "fairness.best_10": "Best 10% of clients",
    "fairness.std_points": "Client SD in points",
    "audit.auc": "Membership attack AUC",
    **{f"worst_group.{name}": f"Accuracy of the worst group by {name}" for name in ("sex", "age", "site")},
}


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def title_of(metric: str) -> str:
    level, _, name = metric.partition(".")
    return _OTHERS.get(metric) or f"{METRICS[name]} per {level}"


def format_count(count: int | None) -> str:
    """Returns `count` as text. A coordinator stores None for a count that it withholds."""
    return "withheld" if count is None else f"{count:,}"


def get_confusion(metrics: Summary) -> list[list[int]] | None:
    """Returns the confusion matrix in `metrics`, or None if any of it is withheld."""
    confusion = metrics["confusion"]
    return confusion if confusion and all(row and None not in row for row in confusion) else None


def get_interval(metrics: Summary, metric: str) -> list[float] | None:
    """Returns the interval of `metric` in `metrics`, or None if it is undefined or withheld."""
    interval = (metrics["intervals"] or {}).get(metric)
    return interval if interval and None not in interval else None


def number(metric: str, value: float | None, sign: str = "") -> str:
    if value is None:
        return NOT_AVAILABLE
    return format(value, sign + (".3f" if metric.endswith("auc") else ".1f" if metric.endswith("points") else ".1%"))


def figure(metric: str, value: float | None, interval: list[float] | None, sign: str = "") -> str:
    if value is None or not interval:
        return number(metric, value, sign)
    return "{} [{}, {}]".format(*(number(metric, part, sign) for part in (value, *interval)))


def people_table(people: list[Summary]) -> Table:
    """The columns that the data has. Where a figure rests on fewer than the row's people, it says on how many."""

    def cells(row: Summary) -> dict[str, str]:
        age, sex = row["age"], row["sex"]
        has_age = age and None not in (age["mean"], age["sd"])

        def known(found: Summary) -> str:
            return f", of {found['known']}" if found["known"] not in (None, row["subjects"]) else ""

        return {
            "Site and split": row["split"]
            if row["site"] == "all" == people[0]["site"]
            else f"{row['site']}: {row['split']}",
            "People": format_count(row["subjects"]),
            "Age, mean (SD)": f"{age['mean']:.1f} ({age['sd']:.1f}){known(age)}" if has_age else "",
            "Female": f"{sex['female']} ({sex['female'] / sex['known']:.0%}){known(sex)}"
            if sex and sex["known"] and sex["female"] is not None
            else "",
        }

    rows = [
        [*cells(row).items(), *((name, format_count(count)) for name, count in row["classes"].items())]
        for row in people
    ]
    columns = [column for column in zip(*rows, strict=True) if any(cell for _, cell in column)]
    return Table(
        [column[0][0] for column in columns], [[cell for _, cell in row] for row in zip(*columns, strict=True)]
    )


def score_table(test: dict[str, Any]) -> Table:
    levels = {name: test[name] for name in ("subject", "example")}
    # A summary of format 1 has no F1 and no AUC by disease.
    metrics = {metric: label for metric, label in METRICS.items() if metric in test["subject"]}
    rows = [[label, *(figure(m, v[m], get_interval(v, m)) for v in levels.values())] for m, label in metrics.items()]
    for name, own in (test["subject"].get("auc_by_disease") or {}).items():
        rows.append([f"  {name} against health", figure("auc", own["auc"], own["interval"]), ""])
    rows.insert(
        1, ["  majority baseline", *(number("accuracy", level["majority_baseline"]) for level in levels.values())]
    )
    return Table(["", *(f"Per {name} ({format_count(level['count'])})" for name, level in levels.items())], rows)


def group_table(groups: dict[str, Any]) -> Table:
    rows, metrics = [], ("sensitivity", "specificity", "auc")
    for column, found in groups.items():
        for name, group in found["groups"].items():
            size = f"{format_count(group['patients'])} / {format_count(group['controls'])}"
            if group["too_small_to_judge"]:
                size += ", too few to judge"
            rows.append([f"{column}: {name}", size, *(figure(m, group[m], get_interval(group, m)) for m in metrics)])
        if all(gaps := [found["gaps"][m] for m in metrics]):
            cells = (figure(m, gap["gap"], gap["interval"]) for m, gap in zip(metrics, gaps, strict=True))
            rows.append([f"{column}: widest gap", "", *cells])
    return Table(["Group", "Patients / controls", "Sensitivity", "Specificity", "AUC"], rows)


def format_row_name(row: Summary) -> str:
    """Returns the name of a study's `row`, with what a reader must know about its metrics."""
    models = row.get("models", {})
    name = row["name"]
    if row["subjects_shared"]:
        name += " (subjects shared)"
    if models.get("predict_one_class"):
        name += f" ({models['predict_one_class']} of {models['total']} models predict one class)"
    if models.get("tuned_on_other_clients"):
        name += " (tuned on other sites)"
    return name


def study_table(summary: dict[str, Any]) -> Table:
    metrics, rows = summary["metrics"], []
    for row in summary["rows"]:
        rows.append(row)
        for site, own in row["by_site"].items():
            plain: Summary = {"paper": {}, "difference": None, "shuffled_std_points": None, "subjects_shared": False}
            plain |= {"other_differences": {}, "models": {}}
            rows.append(row | own | plain | {"name": f"  held-out site {site} ({own['test_subjects']} subjects)"})

    def cell(row: dict[str, Any], metric: str) -> str:
        if not (found := row["metrics"][metric]):
            return f"{row['failed']} of {row['runs']} runs failed" if row["failed"] else NOT_AVAILABLE
        paper = f"; paper {number(metric, row['paper'][metric])}" if metric in row["paper"] else ""
        return figure(metric, found["mean"], found["interval"]) + paper

    def difference(row: dict[str, Any], metric: str) -> str:
        found = row["difference"] if metric == metrics[0] else row["other_differences"].get(metric)
        return f"{figure(metric, found['mean'], found['interval'], '+')} {found['verdict']}" if found else ""

    def chance(row: dict[str, Any]) -> str:
        return "{:.1f} to {:.1f}".format(*row["shuffled_std_points"]) if row["shuffled_std_points"] else ""

    references = {row["versus"] for row in rows} - {None}
    against = references.pop() if len(references) == 1 else "its reference"
    columns = {
        "": list(map(format_row_name, rows)),
        **{title_of(metric): [cell(row, metric) for row in rows] for metric in metrics},
        "SD by chance": list(map(chance, rows)),
        **{f"{title_of(m)} against {against}": [difference(row, m) for row in rows] for m in metrics},
    }
    filled = {title: cells for title, cells in columns.items() if any(cells)}
    return Table(list(filled), [list(cells) for cells in zip(*filled.values(), strict=True)])
