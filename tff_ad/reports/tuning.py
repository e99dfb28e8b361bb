"""What a run or a study chose on validation subjects, and what it did not choose because they were too few."""

from tff_ad.metrics.validation import MIN_SUBJECTS_TO_TUNE
from tff_ad.reports.formats import Summary

_CONSEQUENCES = {"early_stopping": "the last round is kept", "calibrate": "the temperature is 1 (not calibrated)"}
_TOO_FEW = f"under {MIN_SUBJECTS_TO_TUNE} controls or under {MIN_SUBJECTS_TO_TUNE} patients"
_LEGACY_REMEDY = "An earlier release began the training. Train into a new --out."


def describe_run_tuning(summary: Summary) -> list[str]:
    """Returns the caveats on the stopping round and the temperature of the run with this `summary`."""
    tuning = summary.get("tuning") or _infer_stored_tuning(summary)
    if not tuning:
        return []
    shortage = f"the validation set has {_TOO_FEW}"
    if counts := tuning.get("counts_by_class"):
        shortage += f" ({counts[0]} and {sum(counts[1:])})"
    lines = []
    if tuning["skipped"]:
        consequences = " and ".join(_CONSEQUENCES[name] for name in tuning["skipped"])
        lines.append(f"Not tuned: {shortage}, so {consequences}. A higher --validation_fraction holds out more.")
    is_applied = tuning["early_stopping"] or tuning["calibrate"]
    if is_applied and not tuning["has_enough_subjects"]:
        lines.append(f"The round or the temperature was chosen although {shortage}. {_LEGACY_REMEDY}")
    if is_applied and tuning["uses_other_clients"]:
        lines.append(f"NOT ALONE: the round or the temperature was chosen on all clients' subjects. {_LEGACY_REMEDY}")
    return lines


def describe_study_tuning(summary: Summary) -> list[str]:
    """Returns the same caveats for the rows of the study with this `summary`."""
    templates = {
        "not_tuned": f"Not tuned: with {_TOO_FEW} to validate on, the last round and temperature 1 stay: {{}}.",
        "tuned_on_too_few": f"Settings, round or temperature were chosen on too few subjects: {{}}. {_LEGACY_REMEDY}",
        "tuned_on_other_clients": f"NOT ALONE: tuned on all clients' validation subjects: {{}}. {_LEGACY_REMEDY}",
    }
    lines = [template.format(rows) for key, template in templates.items() if (rows := list_model_counts(summary, key))]
    if any("models" not in row for row in summary["rows"]):
        lines.append(
            "The release that made this table tuned on any number of validation subjects, tuned a site alone on all "
            "sites' subjects, and did not check for models that predict one class. Repeat the study's command to have "
            "the affected rows named."
        )
    return lines


def list_model_counts(summary: Summary, key: str) -> str:
    """Returns the rows of a study's `summary` that have models counted under `key`, with their numbers."""
    models_by_row = {row["name"]: row.get("models", {}) for row in summary["rows"]}
    return "; ".join(
        f"{name} ({models[key]} of {models['total']} models)"
        for name, models in models_by_row.items()
        if models.get(key)
    )


def _infer_stored_tuning(summary: Summary) -> Summary | None:
    """A summary of format 1 or 2 has only the total of validation subjects. A site's is of that site alone."""
    subject_count = summary.get("validation_subjects")
    if subject_count is None or summary["format_version"] > 2 or "own" in summary.get("sites", {}):
        return None
    return {
        "early_stopping": summary["kept_round"] != summary["rounds"],
        "calibrate": summary["temperature"] != 1,
        "skipped": [],
        "has_enough_subjects": subject_count >= 2 * MIN_SUBJECTS_TO_TUNE,
        "uses_other_clients": False,
    }
