"""The validation subjects of a study's runs, and whether they are enough to choose among settings."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tff_ad.cohorts.cohort import Cohort
from tff_ad.errors import UserError
from tff_ad.metrics.validation import MIN_SUBJECTS_TO_CHOOSE, has_enough_validation_subjects
from tff_ad.runs.federation import Federation
from tff_ad.runs.tuning import TUNING_SETTINGS, ValidationSet, is_legacy_run
from tff_ad.settings import SplitSettings, names_of
from tff_ad.storage.run_folder import RunFolder
from tff_ad.studies.jobs import Job

_KEY_SETTINGS = (*sorted(names_of(SplitSettings)), "alone", *TUNING_SETTINGS)


def select_validation_sets(jobs: Sequence[Job], study_directory: Path, cohort: Cohort) -> dict[str, ValidationSet]:
    """Returns, by run name, the validation set of each of `jobs` that tunes or chooses on one.

    Args:
      jobs: Those that train.
      study_directory: Holds the runs that have begun.
      cohort: The study's.
    """
    by_split: dict[tuple[Any, ...], ValidationSet] = {}
    by_name = {}
    for job in jobs:
        settings = job.settings
        if not (job.row.chooses or settings.early_stopping or settings.calibrate):
            continue
        is_legacy = is_legacy_run(RunFolder(job.folder(study_directory)))
        key = (is_legacy, *(getattr(settings, name) for name in _KEY_SETTINGS))
        # A run whose split is invalid fails with the same error, which the study then lists.
        with contextlib.suppress(UserError):
            if key not in by_split:
                by_split[key] = ValidationSet.select(Federation.divide(cohort, settings), settings, is_legacy)
            by_name[job.name] = by_split[key]
    return by_name


def describe_shortage(validation_set: ValidationSet, criterion: str) -> str:
    """Returns what `validation_set` lacks for a choice by `criterion`, or "" if it is large enough."""
    if not has_enough_validation_subjects(validation_set.counts_by_class, MIN_SUBJECTS_TO_CHOOSE):
        return (
            f"needs {MIN_SUBJECTS_TO_CHOOSE} controls and as many patients, and has {validation_set.describe_counts()}"
        )
    smallest_count = min(validation_set.counts_by_client)
    if criterion == "validation_worst_client_loss" and smallest_count < MIN_SUBJECTS_TO_CHOOSE:
        return f"by {criterion} needs {MIN_SUBJECTS_TO_CHOOSE} subjects at each client, and one has {smallest_count}"
    return ""


def validate_choices(
    jobs: Sequence[Job], validation_sets: Mapping[str, ValidationSet], study_directory: Path, criterion: str
) -> None:
    """Raises UserError if a row would choose on too few subjects, or compare candidates on different ones.

    Args:
      jobs: Those that train.
      validation_sets: From `select_validation_sets`.
      study_directory: Its runs of formats 1 and 2 keep the choice that was made among them.
      criterion: The study's `choose_on`.
    """
    rows_by_choice: dict[tuple[Any, ...], np.ndarray] = {}
    for job in jobs:
        if not job.row.chooses or job.name not in validation_sets:
            continue
        if is_legacy_run(RunFolder(job.folder(study_directory))):
            continue
        validation_set = validation_sets[job.name]
        if shortage := describe_shortage(validation_set, criterion):
            raise UserError(_format_shortage_error(job, shortage))
        choice = (job.row.name, job.settings.seed, job.fold, job.settings.alone)
        if not np.array_equal(rows_by_choice.setdefault(choice, validation_set.rows), validation_set.rows):
            raise UserError(
                f"{job.row.name}: the candidates of choose have different validation subjects, so they cannot be "
                "compared. List the settings of the split under grid."
            )


def _format_shortage_error(job: Job, shortage: str) -> str:
    location = f"seed {job.settings.seed}" + (f", fold {job.fold}" if job.fold else "")
    remedy = "list the values under grid, which reports every one"
    if job.settings.alone:
        location += f", client {job.settings.alone}"
        remedy = "put an arm without choose first, since baselines take the first row's settings"
    return (
        f"{job.row.name}: too few validation subjects ({location}): choose {shortage}. "
        f"Raise validation_fraction above {job.settings.validation_fraction}, or {remedy}."
    )
