"""What a run or a study found, in plain words."""

from typing import Any

from tff_ad.reports.caveats import data_caveats, rare_classes
from tff_ad.reports.formats import figure, get_interval, number, title_of
from tff_ad.reports.people import tested_on
from tff_ad.reports.tuning import describe_study_tuning, list_model_counts

_MOST_NAMED = 6


def run_findings(summary: dict[str, Any]) -> list[str]:
    people = summary["test"]["subject"]
    whom = tested_on(summary)
    accuracy = figure("accuracy", people["accuracy"], get_interval(people, "accuracy"))
    lines = [
        f"On {people['count'] or 'a withheld number of'} {whom}, the model's accuracy is {accuracy}. That of always "
        f"answering the commonest class is {number('accuracy', people['majority_baseline'])}."
    ]
    if people["auc"] is not None:
        interval = get_interval(people, "auc")
        auc = figure("auc", people["auc"], interval)
        lines.append(f"Its AUC for any disease against none is {auc}{_compare_with_chance(interval)}.")
    return lines


def _compare_with_chance(interval: list[float] | None) -> str:
    if interval is None:
        return ""
    if interval[0] > 0.5:
        return ", which is better than chance: the interval lies above 0.5"
    if interval[1] < 0.5:
        return ", which is worse than chance: the interval lies below 0.5"
    return ", which is not clearly better than chance: the interval includes 0.5"


def run_details(summary: dict[str, Any]) -> list[str]:
    lines = []
    if summary.get("kept_round") != summary.get("rounds"):
        lines.append(f"The model of round {summary['kept_round']} is kept, having the lowest validation loss.")
    if sites := summary.get("sites"):
        seen = "only the sum of their updates" if sites["masked"] else "each one's updates, with their consent"
        sent = f" The coordinator saw {seen}." if "rounds" in summary else ""
        lines.append(f"The sites are {', '.join(sites['names'])}.{sent}")
        lines.append(
            f"These figures are of the people at {sites['own']} alone."
            if "own" in sites
            else "Any result that would describe under 5 subjects, or too few sites, is withheld."
        )
        if blocks := sites.get("blocks"):
            lines.append(
                f"Of each site's 10 blocks of subjects, {blocks['train']} are for training, {blocks['validation']} for "
                f"validation and {blocks['test']} for testing, unless its data has a split of its own."
            )
    if summary.get("attack"):
        lines.append(f"{summary['attackers']} simulated faulty clients used the attack {summary['attack']}.")
    if (privacy := summary.get("privacy")) and privacy["accountant"] != "rdp":
        lines.append(
            f"The exported model is differentially private for each subject, at epsilon {privacy['epsilon']:.3g} and "
            f"delta {privacy['delta']:g}. The run's other files, and these figures, are not."
        )
        if lost := privacy["steps"] - summary["rounds"]:
            lines.append(f"Private rounds spent and then lost to an interruption: {lost}.")
    if audit := summary.get("audit"):
        auc = figure("auc", audit["auc"], audit["interval"])
        lines.append(f"A membership attack tells training subjects from others with an AUC of {auc}; 0.5 is chance.")
    if (tuned := summary.get("finetuned")) and (shared := summary["fairness"]):
        lines.append(
            f"Fine-tuned at each client, held-out accuracy has a mean of {tuned['fairness']['mean']:.1%} "
            f"(shared model: {shared['mean']:.1%}) and a worst 10% of {tuned['fairness']['worst_10']:.1%} "
            f"({shared['worst_10']:.1%})."
        )
    return lines


def device_line(summary: dict[str, Any]) -> list[str]:
    devices = summary.get("devices", [])
    more = f", and {len(devices) - _MOST_NAMED} more" if len(devices) > _MOST_NAMED else ""
    return [f"Trained on: {', '.join(devices[:_MOST_NAMED])}{more}."] if devices else []


def study_findings(summary: dict[str, Any]) -> list[str]:
    metric, rows = summary["metrics"][0], summary["rows"]
    lines = [
        f"{title_of(metric)} is {figure(metric, found['mean'], found['interval'])} for {row['name']}, on "
        f"{row['test_subjects']} test subjects."
        for row in rows
        if row["name"] == summary["shown_in_detail"] and (found := row["metrics"][metric])
    ]
    compared = sorted((row for row in rows if row["difference"]), key=lambda row: -abs(row["difference"]["mean"]))
    clear = [row for row in compared if row["difference"]["verdict"] != "inconclusive"]
    for row in clear[:_MOST_NAMED]:
        gap = row["difference"]
        difference = figure(metric, gap["mean"], gap["interval"], "+")
        lines.append(f"For {row['name']} it is {gap['verdict']} than for {row['versus']}, by {difference}.")
    if compared:
        lines.append(
            f"Differences whose interval excludes 0: {len(clear)} of {len(compared)}. Any others are inconclusive."
        )
    for row in (row for row in rows if row["chosen"]):
        chosen = "; ".join(f"{name or 'no change'} ({count}x)" for name, count in row["chosen"].items())
        lines.append(f"{row['name']}: of {row['candidates']} candidates, {summary['choose_on']} chose {chosen}.")
    return lines + device_line(summary)


def study_caveats(summary: dict[str, Any]) -> list[str]:
    rows, lines = summary["rows"], data_caveats(summary["data"])
    if any(row["subjects_shared"] for row in rows):
        lines.append(
            "SUBJECTS ARE SHARED between training and test in the rows so marked. These say nothing of new patients."
        )
    if constant_rows := list_model_counts(summary, "predict_one_class"):
        lines.append(
            f"ONE CLASS FOR EVERYONE: these models give all their test subjects the same class: {constant_rows}."
        )
    lines += describe_study_tuning(summary)
    own_data = [row["name"] for row in rows if row["within_subject"]]
    if own_data and any(metric.startswith("fairness") for metric in summary["metrics"]):
        lines.append(
            f"One-subject clients are measured on their own data, NOT on unseen people: {'; '.join(own_data)}."
        )
    if failed := [row["name"] for row in rows if row["failed"]]:
        lines.append(
            f"{len(summary['failures'])} runs failed, and results.csv says why. They belong to: {'; '.join(failed)}."
        )
    if summary["format_version"] == 1:
        lines.append(
            "These figures are from a release that ranked different folds' scores together, and whose intervals were "
            "too narrow. Repeat the study's command, which trains nothing again, to renew them."
        )
    return [*lines, *rare_classes(summary["test"])]


def study_method(summary: dict[str, Any]) -> str:
    folds, seeds = summary["folds"], " or ".join(sorted({str(row["seeds"]) for row in summary["rows"]}))
    split = {0: "one split a seed", "site": "each site left out in turn"}.get(folds, f"{folds} folds")
    if summary["format_version"] == 1:
        return f"Means over {seeds} seed(s), with {split}. Brackets are 95% intervals."
    has_single_seed = any(row["seeds"] == 1 for row in summary["rows"])
    limitation = " With one seed, they do not cover the variation from training again." if has_single_seed else ""
    return (
        f"Means over {seeds} seed(s), with {split}. An AUC ranks subjects within their fold. Brackets are 95% "
        "intervals that resample subjects, and allow for seeds and for shared training data (Nadeau and Bengio, "
        f"2003).{limitation} Differences are paired, and their intervals are widened for the number of comparisons."
    )
