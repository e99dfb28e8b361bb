"""Every statement on whether the people tested on were unseen. Each follows from the summary's `subject_origin`."""

from tff_ad.reports.formats import Summary

_ORIGINS = {
    "given": "The data or the user said whose each file is.",
    "inferred": "The data names no subjects, so they were inferred from the files' content.",
    "unknown": "It is not known whose each file is, so a subject here may be only a part of a person.",
}


def origin_line(data: Summary) -> str:
    return _ORIGINS[data["subject_origin"]]


def are_unseen(summary: Summary) -> bool:
    """True only if no person can have been both trained and tested on."""
    return not (_has_unknown_overlap(summary) or summary["test"].get("shared_subjects"))


def _has_unknown_overlap(summary: Summary) -> bool:
    is_unverified = summary.get("trained_on_unknown_subjects") or summary.get("same_family_as_training")
    return bool(is_unverified or summary["data"]["subject_origin"] == "unknown")


def tested_on(summary: Summary) -> str:
    """Whom the test figures are of, after their number."""
    if summary["data"]["subject_origin"] == "unknown":
        return "new files or groups of files, which may be of people it trained on"
    if _has_unknown_overlap(summary):
        return "subjects, some of whom it may have trained on"
    if not are_unseen(summary):
        return "subjects, other files of whom it trained on"
    return "subjects whom their sites held out" if "sites" in summary else "subjects it has never seen"


def separation_line(summary: Summary) -> str:
    if _has_unknown_overlap(summary):
        return "One person may be in both training and test."
    if are_unseen(summary):
        return "No subject is in both training and test" + (" at one site." if "sites" in summary else ".")
    return f"{summary['test']['shared_subjects']} test subjects also have files in training."


def data_caveats(data: Summary) -> list[str]:
    if data["subject_origin"] == "unknown":
        cause = data["subject_doubt"]
        return [f"SUBJECTS ARE UNKNOWN, so no figure on this data says anything about new patients. {cause}".strip()]
    return [origin_line(data)] if data["subject_origin"] == "inferred" else []


def result_caveats(summary: Summary) -> list[str]:
    lines = _overlap_caveats(summary)
    if summary.get("disjoint_subjects_stated"):
        lines.append("That the model has seen none of these subjects rests on the user's --disjoint_subjects.")
    elif "blocks" in summary.get("sites", {}):
        lines.append(
            "A subject who attends two sites is on one side of the split only if both use the same ID, and neither "
            "has a split of its own."
        )
    elif "sites" in summary:
        lines.append("Sites do not compare their subjects, so one who attends two may be both trained and tested on.")
    return lines


def _overlap_caveats(summary: Summary) -> list[str]:
    if summary.get("trained_on_unknown_subjects"):
        return ["It is not known whom the run trained on, so some of them may not have been recognised and left out."]
    if not (shared := summary["test"].get("shared_subjects")):
        return []
    return [
        f"SUBJECTS ARE SHARED: {shared} of {summary['test']['subject']['count']} test subjects are also in training. "
        "These figures show how well the model knows them, not how it does on new patients."
    ]
