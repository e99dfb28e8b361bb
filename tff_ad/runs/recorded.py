"""A run keeps the subjects and classes that it was started with, also where this release would choose others."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from tff_ad.cohorts.cohort import Cohort, examples_of
from tff_ad.cohorts.labels import DROPPED, Classes, label_key
from tff_ad.cohorts.subjects import People
from tff_ad.errors import UserError
from tff_ad.runs.format_2_cohort import load_format_2_cohort
from tff_ad.settings import DataSettings
from tff_ad.storage.tables import read_table
from tff_ad.task import Task

_FORMAT_1_STAGES = ("verymild", "mci", "mild", "moderate", "severe")
_FORMAT_2_NOTE = (
    "This run keeps the files, labels, sexes and ages that an earlier release gave it. A new run reads this data "
    "differently or refuses it, so these results may be wrong. `tff-ad inspect` shows the difference."
)


def load_recorded_cohort(
    load_cohort: Callable[[], Cohort],
    task: Task,
    settings: DataSettings,
    split_path: Path,
    is_recorded: Callable[[Cohort], bool],
) -> Cohort:
    """Returns the cohort as a stored run had it. If the data has changed since, `load_cohort` returns or raises.

    Args:
      load_cohort: Loads the data as for a new run.
      task: The run's task.
      settings: The run's settings.
      split_path: The run's split.csv.
      is_recorded: Tells whether a cohort has the run's fingerprint.
    """

    def restore_format_2_cohort() -> Cohort | None:
        with contextlib.suppress(UserError):
            restored = as_recorded(load_format_2_cohort(task, settings), split_path, is_recorded)
            if is_recorded(restored):
                return dataclasses.replace(restored, notes=(_FORMAT_2_NOTE, *restored.notes))
        return None

    try:
        cohort = as_recorded(load_cohort(), split_path, is_recorded)
    except UserError:
        if restored := restore_format_2_cohort():
            return restored
        raise
    if is_recorded(cohort):
        return cohort
    return restore_format_2_cohort() or cohort


def as_recorded(cohort: Cohort, split: Path, is_recorded: Callable[[Cohort], bool]) -> Cohort:
    """The cohort as a stored run had it, if `is_recorded` confirms that. `split` is the run's split.csv."""
    if is_recorded(cohort):
        return cohort
    for ordered in (cohort, _in_format_1_order(cohort)):
        for candidate in (ordered, _with_subjects(ordered, split)):
            if is_recorded(candidate):
                return candidate
    return cohort


def _in_format_1_order(cohort: Cohort) -> Cohort:
    def rank(name: str) -> tuple[int, str]:
        key = label_key(name)
        return next((n for n, word in enumerate(_FORMAT_1_STAGES) if key.startswith(word)), len(_FORMAT_1_STAGES)), key

    names = (cohort.classes[0], *sorted(cohort.classes[1:], key=rank))
    moved = {DROPPED: DROPPED} | {old: names.index(name) for old, name in enumerate(cohort.classes)}
    numbers = {label: moved[number] for label, number in cohort.labels.numbers.items()}
    return _with_files(cohort, cohort.files.assign(target=cohort.files["target"].map(moved)), Classes(names, numbers))


def _with_subjects(cohort: Cohort, split: Path) -> Cohort:
    if not split.is_file():
        return cohort
    rows = (row for _, row in read_table(split, ("path", "subject")))
    stored = {row["path"].removeprefix("'"): row["subject"].removeprefix("'") for row in rows}
    subjects: pd.Series = cohort.files["path"].map(stored).fillna("")
    people = cohort.people
    if divided := subjects.groupby(cohort.files["subject"]).nunique().gt(1).sum():
        doubt = f"This run keeps the subjects that it was started with, which divide {divided} people. Train a new one."
        people = People("unknown", doubt, people.names)
    changed = _with_files(cohort, cohort.files.assign(subject=subjects), cohort.labels)
    return dataclasses.replace(changed, people=people)


def _with_files(cohort: Cohort, files: pd.DataFrame, labels: Classes) -> Cohort:
    examples = examples_of(files, cohort.examples["file"].to_numpy())
    return dataclasses.replace(cohort, files=files, examples=examples, labels=labels)
