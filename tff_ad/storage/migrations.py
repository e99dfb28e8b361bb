"""Brings what an earlier release stored to today's format, in memory. Figures stay as they are."""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tff_ad.errors import UserError, listed
from tff_ad.settings import RunSettings
from tff_ad.storage.tables import read_table

Summary = dict[str, Any]
# Every release's flags.cfg has all of these, and no command that a person types does.
_FLAG_FILE_MARKERS = frozenset({"resplit", "dirichlet_alpha", "dp_sampling", "finetune_epochs", "alone", "precision"})


def migrated(summary: Summary) -> Summary:
    return _from_format_1(summary) if summary["format_version"] == 1 else summary


def _from_format_1(summary: Summary) -> Summary:
    data = {"labels": {}, "losses": {}, "subject_doubt": "", **summary["data"]}
    if data["subject_origin"] != "given":
        data["subject_origin"] = "unknown"
        data["subject_doubt"] = (
            "The release that made these figures could take one person for several. "
            "Repeat the command that made them, which trains nothing again, to have that checked."
        )
    data["confounds"] = {
        name: {"interval": None, "verdict": "confounded" if check["predicts"] else "not shown"} | check
        if "auc" in check
        else check
        for name, check in data.get("confounds", {}).items()
    }
    changed: Summary = {"data": data}
    if "rows" in summary:
        added: Summary = {"by_site": {}, "other_differences": {}}
        changed["rows"] = [added | {"within_subject": row["own_stretch"], **row} for row in summary["rows"]]
    if summary.get("fairness") and summary["fairness"]["measured_on"] != "test":
        changed["fairness"] = summary["fairness"] | {"measured_on": "within_subject"}
    return summary | changed


def with_todays_options(settings: Summary, split: Path | None = None) -> Summary:
    """Format 1 found speech by its level, and did not register volumes. A model keeps the input it was trained on.

    `split` is a run's split.csv, which can show that it had only images.
    """
    if settings["task"] == "speech":
        then: Summary = {"detector": "level", "encoder": "tiny", "encoder_layer": None}
        if settings.get("dp_epsilon"):
            # A private run from before these limits resumes on the recordings that it began with.
            then |= {"min_bandwidth": 0.0, "min_snr": 0.0}
        return settings | {"task_options": then | settings["task_options"]}
    if settings["task"] != "mri":
        return settings
    settings = settings | {"task_options": {"t1_series": "", **settings["task_options"]}}
    if "register" in settings["task_options"]:
        return settings
    paths = [row["path"] for _, row in read_table(split, ["path"])] if split and split.is_file() else [""]
    only_images = all(path.lower().endswith((".jpg", ".jpeg", ".png", ".tif", ".tiff")) for path in paths)
    return settings | {"task_options": {"register": only_images, "plane": "axial", **settings["task_options"]}}


def validate_flag_file(flag_names: Collection[str], settings: RunSettings, task_options: Summary) -> None:
    """Raises `UserError` if an earlier release's flags.cfg omits a setting whose default differs from its behaviour.

    Args:
      flag_names: The flags that were given, including those from a flag file.
      settings: The settings that they give for a new run.
      task_options: The task's options, with their defaults.
    """
    if not _FLAG_FILE_MARKERS.issubset(flag_names):
        return
    general_defaults = {field.name: field.default for field in dataclasses.fields(RunSettings) if field.metadata}
    earlier_options = with_todays_options({"task": settings.task, "task_options": settings.task_options})
    current_values = {name: getattr(settings, name) for name in general_defaults} | task_options
    changes = [
        f"--{name}={value} as in that release, or --{name}={current_values[name]}, the default"
        for name, value in (general_defaults | earlier_options["task_options"]).items()
        if name not in flag_names and value != current_values[name]
    ]
    if changes:
        raise UserError(
            "--flagfile is from an earlier release, and may train other weights than its run has. To continue that "
            "run, give its directory as --out. To train a new one, whose subjects and class order this release "
            f"determines, add:{listed(changes)}"
        )


def without_exact_count(privacy: Summary | None) -> Summary | None:
    """A budget that was planned in format 1 holds the exact number of subjects, which no export may."""
    if privacy and privacy["accountant"] == "rdp":
        return privacy | {"expected_subjects": None}
    return privacy
