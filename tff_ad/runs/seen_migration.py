"""Adds signatures to the seen.npz of a speech run of format 1 or 2, in memory, from the files that the run has seen."""

import contextlib
from pathlib import Path

import numpy as np
import pandas as pd

from tff_ad.cohorts.cohort import Cohort
from tff_ad.cohorts.preparation import file_digest, prepare_files
from tff_ad.cohorts.signatures import SignatureFile, encode_signatures
from tff_ad.errors import UserError
from tff_ad.storage.tables import read_table
from tff_ad.task import Task


def restore_signatures(seen: dict[str, np.ndarray], cohort: Cohort) -> dict[str, np.ndarray]:
    """Returns the record `seen` with signatures from `cohort`, or unchanged unless that has all its files."""
    digests = cohort.files["digest"].to_numpy("S64")
    if cohort.signatures is None or not np.isin(seen["digests"], digests).all():
        return seen
    return seen | encode_signatures(cohort.signatures[np.isin(digests, seen["digests"])])


def recompute_signatures(
    seen: dict[str, np.ndarray], task: Task, run_directory: Path, data_directory: Path, workers: int | None
) -> dict[str, np.ndarray]:
    """Returns the record `seen` with the signatures of its files, or unchanged if any is missing, changed or unusable.

    Args:
      seen: The content of the run's seen.npz.
      task: The run's task.
      run_directory: The run, whose split.csv has the files' paths.
      data_directory: The directory that those paths are relative to.
      workers: The number of threads.
    """
    with contextlib.suppress(UserError, OSError):
        records = read_table(run_directory / "split.csv", ("path", "split"))
        paths = sorted({row["path"].removeprefix("'") for _, row in records if row["split"] != "test"})
        digests = [file_digest(data_directory / path) for path in paths]
        if not np.isin(seen["digests"], np.array(digests, "S64")).all():
            return seen
        details = [task.detail(data_directory / path) for path in paths]
        files = pd.DataFrame({"path": paths, "digest": digests, "detail": details})
        signatures = SignatureFile()
        for prepared in prepare_files(task, data_directory, files, workers):
            if isinstance(prepared, UserError):
                return seen
            signatures.append(prepared.traits["signature"])
        return seen | encode_signatures(np.asarray(signatures))
    return seen
