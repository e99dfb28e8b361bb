"""What a reader must know before quoting a figure, in words."""

from typing import Any

from tff_ad.metrics.classification import find_constant_prediction
from tff_ad.reports import confounds, people, tuning
from tff_ad.reports.formats import format_count, get_confusion, number

UNSOUND_PRIVACY = (
    "THE STATED EPSILON DOES NOT HOLD: this run was begun by a release in which one person could change how others "
    "were trained, and whose noise had a short seed. Train a new one."
)


def data_caveats(data: dict[str, Any]) -> list[str]:
    lines = ["The data is SYNTHETIC: it says nothing about patients."] if data["synthetic"] else []
    lines += confounds.describe_confounded(data["confounds"])
    lines += confounds.describe_lost_files(data["losses"])
    return [*lines, *people.data_caveats(data), *data["notes"]]


def describe_constant_prediction(test: dict[str, Any], model: str = "the model") -> list[str]:
    """Returns a caveat if `model` gives every subject of a summary's `test` the same class, or none of them health."""
    metrics = test["subject"]
    classes = list(test["subjects_by_class"])
    confusion = get_confusion(metrics)
    # A coordinator that withholds the confusion matrix states the class itself.
    index = metrics.get("constant_prediction") if confusion is None else find_constant_prediction(confusion)
    if index is not None:
        count = f"all {metrics['count']}" if metrics["count"] else "all"
        return [
            f"ONE CLASS FOR EVERYONE: {model} predicts {classes[index]} for {count} test subjects. Its accuracy is "
            "that class's fraction of them, and its predicted classes tell nobody apart, whatever its AUC."
        ]
    if confusion is not None and sum(confusion[0]) > 1 and not any(row[0] for row in confusion):
        return [f"DISEASE FOR EVERYONE: {model} predicts {classes[0]} for no test subject, so its specificity is 0."]
    return []


def result_caveats(summary: dict[str, Any]) -> list[str]:
    test = summary["test"]
    lines = people.result_caveats(summary)
    if summary.get("same_family_as_training"):
        lines.append(
            f"NOT AN EXTERNAL TEST: this data and the training data both draw on the {summary['data']['family']} "
            "corpus, so the model may have seen the same people under other ids."
        )
    lines += describe_constant_prediction(test)
    if finetuned := summary.get("finetuned"):
        lines += describe_constant_prediction(finetuned["test"], "each fine-tuned copy")
    lines += tuning.describe_run_tuning(summary)
    if summary.get("trained_on_synthetic"):
        lines.append("The model was trained on SYNTHETIC data.")
    if (seen := summary.get("left_out_as_seen")) and seen["files"] != 0:
        ways = ", ".join(f"{format_count(count)} by {way}" for way, count in seen["recognised_by"].items())
        lines.append(
            f"Left out because the run has seen them: {format_count(seen['subjects'])} subjects, "
            f"{format_count(seen['files'])} files ({ways})."
        )
    if (summary.get("privacy") or {}).get("accountant") == "rdp":
        lines.append(UNSOUND_PRIVACY)
    if changed := test.get("subjects_who_changed"):
        lines.append(f"Test subjects whose diagnosis changed: {changed}. They count once under each diagnosis.")
    if test.get("diseases_merged"):
        lines.append("A disease has so few test subjects that its figures are withheld. All diseases count as one.")
    lines += rare_classes(test)
    if empty := sum(set(counts) == {0} for counts in summary.get("clients", {}).values()):
        lines.append(f"Clients without training data, which took no part: {empty} of {len(summary['clients'])}.")
    if (left_out := summary.get("clients_left_out")) and (left_out["non_finite"] or left_out["dropped"]):
        lines.append(
            f"Clients left out of a round: {format_count(left_out['non_finite'])} times for an update that was not "
            f"finite, {format_count(left_out['dropped'])} times for dropping out."
        )
    return [*lines, *data_caveats(summary["data"])]


def rare_classes(test: dict[str, Any]) -> list[str]:
    sizes = test["subjects_by_class"]
    counts = ", ".join(f"{name} ({format_count(sizes[name])})" for name in test["too_few_to_judge"])
    return (
        [f"Too few test subjects to judge: {counts}. Each class counts equally in means over classes."]
        if counts
        else []
    )


def confound_line(data: dict[str, Any]) -> str:
    return confounds.describe_checks(data["confounds"])


def method_line(test: dict[str, Any]) -> str:
    return (
        f"Brackets: {test['intervals']}. A subject's probability is the mean of their examples'. Predicted: "
        f"{test['threshold']}. Precision, recall, specificity and F1 are {test['averaging']}; AUC is any disease "
        "against none."
    )


def fairness_line(summary: dict[str, Any]) -> str:
    fairness = summary["fairness"]
    own = fairness["measured_on"] == "within_subject"
    basis = "the end of their own subject's data, NOT on unseen people" if own else "their share of the test set"
    mean, worst, best, deviation = (number(key, fairness[key]) for key in ("mean", "worst_10", "best_10", "std_points"))
    line = (
        f"Accuracy of {len(fairness['accuracy_by_client'])} of {len(summary['clients'])} clients on {basis}: mean "
        f"{mean}, worst 10% {worst}, best 10% {best}, standard deviation {deviation} points"
    )
    if chance := fairness["shuffled_std_points"]:
        line += f" (chance alone gives {chance[0]:.1f} to {chance[1]:.1f})"
    return f"{line}."
