"""Which validation subjects a run may use, and whether they are enough for early stopping and calibration."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from tff_ad.metrics.validation import MIN_SUBJECTS_TO_TUNE, has_enough_validation_subjects
from tff_ad.runs.federation import Federation
from tff_ad.settings import RunSettings
from tff_ad.storage.run_folder import RunFolder

TUNING_SETTINGS = ("early_stopping", "calibrate")
_FIRST_FORMAT_WITH_MINIMUM = 3


@dataclasses.dataclass(frozen=True)
class Tuning:
    """What a run does with its validation subjects.

    Attributes:
      early_stopping: The value in effect, which is False if the subjects are too few.
      calibrate: Likewise.
      skipped: The settings that are on and not in effect.
      has_enough_subjects: If False and a setting is in effect, the run was begun before there was a minimum.
      uses_other_clients: True for an `--alone` run that was begun when it validated on all clients' subjects.
    """

    early_stopping: bool
    calibrate: bool
    skipped: tuple[str, ...]
    has_enough_subjects: bool
    uses_other_clients: bool

    @classmethod
    def from_counts(cls, settings: RunSettings, counts_by_class: Sequence[int], is_legacy: bool = False) -> Self:
        """Applies the minimum to `settings`.

        Args:
          settings: The run's.
          counts_by_class: The number of validation subjects of each class.
          is_legacy: The result of `is_legacy_run`. Such a run tunes on any validation subjects, as it began to.
        """
        has_enough_subjects = has_enough_validation_subjects(counts_by_class)
        may_tune = has_enough_subjects or (is_legacy and any(counts_by_class))
        return cls(
            early_stopping=settings.early_stopping and may_tune,
            calibrate=settings.calibrate and may_tune,
            skipped=() if may_tune else tuple(name for name in TUNING_SETTINGS if getattr(settings, name)),
            has_enough_subjects=has_enough_subjects,
            uses_other_clients=is_legacy and bool(settings.alone),
        )

    @property
    def is_applied(self) -> bool:
        """Whether the model depends on validation subjects."""
        return self.early_stopping or self.calibrate

    def describe(self) -> dict[str, Any]:
        """Returns a summary's `tuning`, which holds no count of subjects."""
        return dataclasses.asdict(self) | {"skipped": list(self.skipped), "min_subjects": MIN_SUBJECTS_TO_TUNE}


@dataclasses.dataclass(frozen=True)
class ValidationSet:
    """The validation examples of a simulated run.

    Attributes:
      rows: Their indices in the cohort.
      counts_by_class: The number of subjects of each class. A subject counts once, under their worst diagnosis.
      counts_by_client: The number of subjects of each client that has any.
      tuning: What the run does with them.
    """

    rows: np.ndarray
    counts_by_class: list[int]
    counts_by_client: list[int]
    tuning: Tuning

    @classmethod
    def select(cls, federation: Federation, settings: RunSettings, is_legacy: bool = False) -> Self:
        """Takes all of `federation`'s, or with `settings.alone` that client's. `is_legacy` is as for `Tuning`."""
        partition = federation.partition
        rows = federation.rows("validation")
        if settings.alone and not is_legacy:
            rows = rows[partition.client[rows] == partition.names.index(settings.alone)]
        examples = federation.cohort.examples.iloc[rows]
        targets = examples.groupby("subject")["target"].max()
        counts_by_class = np.bincount(targets, minlength=len(federation.cohort.classes)).tolist()
        counts_by_client = examples["subject"].groupby(partition.client[rows]).nunique().tolist()
        return cls(rows, counts_by_class, counts_by_client, Tuning.from_counts(settings, counts_by_class, is_legacy))

    def describe_counts(self) -> str:
        """Returns the numbers of controls and patients as text."""
        return f"{self.counts_by_class[0]} control(s) and {sum(self.counts_by_class[1:])} patient(s)"


def is_legacy_run(run_directory: RunFolder) -> bool:
    """Returns whether the run in `run_directory` was begun in format 1 or 2, whose round and temperature it keeps."""
    return run_directory.get_initial_format_version() < _FIRST_FORMAT_WITH_MINIMUM
