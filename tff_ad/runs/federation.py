"""A cohort divided for one run: the split and the clients."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tff_ad.cohorts.cohort import Cohort
from tff_ad.cohorts.partitions import NO_CLIENT, Partition, partition_examples
from tff_ad.cohorts.splits import split_files
from tff_ad.errors import UserError
from tff_ad.metrics.groups import groups_by
from tff_ad.settings import RunSettings, SplitSettings, partition_columns
from tff_ad.storage.files import write_csv

_SUMMED_AT_ONCE = 1024


@dataclasses.dataclass(frozen=True)
class Federation:
    cohort: Cohort
    file_split: pd.Series
    partition: Partition

    @classmethod
    def divide(cls, cohort: Cohort, settings: RunSettings, by_lot: bool | None = None) -> "Federation":
        """`by_lot` splits each subject without regard to the others. It is the default for a private run."""
        files = cohort.files if get_given_splits(cohort, settings) else cohort.files.assign(split="")
        by_lot = bool(settings.dp_epsilon) if by_lot is None else by_lot
        return cls.from_split(cohort, split_files(files, settings, by_lot), settings, keep_whole=by_lot)

    @classmethod
    def from_split(
        cls, cohort: Cohort, file_split: pd.Series, settings: RunSettings, keep_whole: bool = False
    ) -> "Federation":
        """Partitions `cohort`, whose files are in `file_split`. `keep_whole` is as for `partition_examples`."""
        owners = cohort.examples["file"]
        examples = cohort.examples.assign(split=owners.map(file_split), site=owners.map(cohort.files["site"]))
        if columns := partition_columns(settings):
            examples["home"] = owners.map(_homes(cohort, columns))
        partition = partition_examples(examples, settings, keep_whole)
        _refuse_misfits(settings, sum(len(rows) > 0 for rows in partition.training_rows()))
        return cls(cohort, file_split, partition.trained_at(settings.alone) if settings.alone else partition)

    def rows(self, split: str) -> np.ndarray:
        """The positions of the examples in a split."""
        return np.flatnonzero(self.file_split.eq(split).to_numpy()[self.cohort.examples["file"]])

    def given_splits(self, settings: SplitSettings) -> set[str]:
        """The splits that are taken from the data."""
        return get_given_splits(self.cohort, settings)

    def label_mix(self) -> dict[str, list[int]]:
        """Each client's training examples by class, before augmentation."""
        targets, classes = self.cohort.examples["target"].to_numpy(), len(self.cohort.classes)
        counts = (np.bincount(targets[rows], minlength=classes).tolist() for rows in self.partition.training_rows())
        return dict(zip(self.partition.names, counts, strict=True))

    def group_names(self, column: str) -> list[str]:
        """Sorted."""
        return sorted(set(groups_by(self.cohort.files, column)) - {""})

    def groups(self, column: str | None, names: Sequence[str]) -> np.ndarray:
        """Each example's group by this column, as a position in `names`, or -1 for none."""
        if not column:
            return np.full(len(self.cohort.examples), -1, np.int32)
        numbers = pd.Index(names).get_indexer(groups_by(self.cohort.files, column))
        return numbers[self.cohort.examples["file"]].astype(np.int32)

    def summed(
        self,
        names: Sequence[str],
        term: Callable[[Mapping[str, np.ndarray]], np.ndarray],
        finalize: Callable[[np.ndarray], Any] | None = None,
    ) -> np.ndarray:
        """Returns the sum of `term` over batches of the training examples' features `names`, or `finalize` of it."""
        clients = (rows for rows in self.partition.training_rows() if len(rows))
        batches = (
            batch for rows in clients for batch in np.split(rows, range(_SUMMED_AT_ONCE, len(rows), _SUMMED_AT_ONCE))
        )
        total = functools.reduce(
            np.add, (term({n: self.cohort.features[n][batch] for n in names}) for batch in batches)
        )
        return finalize(total) if finalize else total

    def write_split(self, target: Path) -> None:
        pairs = pd.DataFrame({"file": self.cohort.examples["file"], "client": self.partition.client})
        files = self.cohort.files[["path", "subject"]].assign(split=self.file_split)
        table = pairs.drop_duplicates().sort_values(["file", "client"]).join(files, on="file")
        table["client"] = table["client"].map({NO_CLIENT: "", **dict(enumerate(self.partition.names))})
        write_csv(target, ("path", "subject", "split", "client"), table.to_dict("records"))


def get_given_splits(cohort: Cohort, settings: SplitSettings) -> set[str]:
    """Returns the splits that are taken from the data of `cohort` under `settings`."""
    redrawn = settings.resplit or settings.folds or settings.test_site
    if redrawn or (cohort.split_by_file and settings.split == "subject") or cohort.files["split"].eq("").any():
        return set()
    return set(cohort.files["split"])


def _homes(cohort: Cohort, columns: Sequence[str]) -> pd.Series:
    """Each file's values in these columns as one name, or "" if any is unknown."""
    known = {name: cohort.files[name] for name in ("site", "label", "visit")}
    known |= {name: groups_by(cohort.files, name) for name in ("sex", "age")}
    for name, values in cohort.other_columns.items():
        # As with sites, a value is the same in any letter case.
        known[str(name)] = values.groupby(values.str.casefold()).transform("min")
    for name in (name for name in columns if name not in known):
        raise UserError(f"--partition={name}: choose iid, subject or dirichlet, or columns of {', '.join(known)}.")
    values = pd.concat([known[name] for name in columns], axis=1)
    return values.agg(", ".join, axis=1).where(values.ne("").all(axis=1), "")


def _refuse_misfits(settings: RunSettings, clients: int) -> None:
    if (settings.clients_per_round or 0) > clients:
        raise UserError(
            f"--clients_per_round={settings.clients_per_round} is more than the {clients} clients with data."
        )
    if settings.attackers >= clients:
        raise UserError(f"--attackers={settings.attackers} leaves none of the {clients} clients honest.")
