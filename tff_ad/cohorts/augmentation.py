"""Training examples together with the task's augmented copies of them."""

from collections.abc import Collection

import numpy as np

from tff_ad.cohorts.cohort import Cohort
from tff_ad.cohorts.preparation import map_cached
from tff_ad.errors import UserError
from tff_ad.storage.cache import RowFile, append_rows
from tff_ad.task import Task


class TrainingExamples:
    """Only files with a row in `trained_on` are augmented, and a copy goes wherever its original goes.

    The cohort's examples keep their row numbers, and the copies' numbers follow.
    """

    def __init__(self, task: Task, cohort: Cohort, trained_on: np.ndarray, workers: int | None) -> None:
        self._originals, owners = cohort.features, cohort.examples["file"].to_numpy()
        self._copies: dict[str, RowFile] = {}
        self._copy_counts = np.zeros(len(owners), int)
        if task.augments:
            files = cohort.files.loc[np.unique(owners[trained_on])]
            made = map_cached(task, "Augmenting", task.augment, cohort.root, files, workers)
            for file, copies in zip(files.itertuples(), made, strict=True):
                if isinstance(copies, UserError):
                    raise UserError(f"{file.path}: {copies}")
                examples, each = next(iter(copies.values())).shape[:2]
                self._copy_counts[np.searchsorted(owners, file.Index) :][:examples] = each
                append_rows(self._copies, {name: rows.reshape(-1, *rows.shape[2:]) for name, rows in copies.items()})
        self._first_copies = len(owners) + self._copy_counts.cumsum() - self._copy_counts
        rows = len(trained_on) + int(self._copy_counts[trained_on].sum())
        self.bytes = rows * sum(feature.row_bytes for feature in cohort.features.values())

    def with_copies(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """These examples' row numbers and then their copies', and the example that each came from."""
        counts = self._copy_counts[rows]
        origins = rows.repeat(counts)
        copies = self._first_copies[origins] + np.arange(len(origins)) - (counts.cumsum() - counts).repeat(counts)
        return np.concatenate([rows, copies]), np.concatenate([rows, origins])

    def read(self, inputs: Collection[str], rows: np.ndarray) -> dict[str, np.ndarray]:
        """These features of the rows."""
        originals = len(self._copy_counts)
        copied = rows >= originals
        features = {name: self._originals[name][np.where(copied, 0, rows)] for name in inputs}
        for name in inputs if copied.any() else ():
            features[name][copied] = self._copies[name][rows[copied] - originals]
        return features
