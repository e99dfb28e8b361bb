"""Checks that a study's stored runs were trained on the present data, pretrained weights and code."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tff_ad.cohorts.cohort import Cohort
from tff_ad.errors import UserError, listed
from tff_ad.runs.training import fingerprint_of
from tff_ad.runs.tuning import is_legacy_run
from tff_ad.settings import RunSettings
from tff_ad.storage.run_folder import RunFolder, read_versioned
from tff_ad.user_code import CODE_SETTINGS

# All the settings that `fingerprint_of` reads.
_KEY_SETTINGS = ("model", "task_options", "partition", *CODE_SETTINGS)


def compute_fingerprints(runs: Mapping[Path, RunSettings], cohort: Cohort) -> dict[Path, str]:
    """Returns the fingerprint that each of `runs`, by directory, has on `cohort`."""
    by_input: dict[tuple[Any, ...], str] = {}
    by_directory = {}
    for run_directory, settings in runs.items():
        is_legacy = is_legacy_run(RunFolder(run_directory))
        key = (is_legacy, *(repr(getattr(settings, name)) for name in _KEY_SETTINGS))
        if key not in by_input:
            by_input[key] = fingerprint_of(cohort, settings, is_legacy)
        by_directory[run_directory] = by_input[key]
    return by_directory


def validate_stored_runs(fingerprints: Mapping[Path, str], study_directory: Path) -> None:
    """Raises UserError if a run in `study_directory` was begun with another fingerprint than in `fingerprints`."""
    stale_names = []
    for run_directory, fingerprint in fingerprints.items():
        record = RunFolder(run_directory).record
        if record.is_file() and read_versioned(record)["fingerprint"] != fingerprint:
            stale_names.append(run_directory.name)
    if stale_names:
        raise UserError(
            f"--out={study_directory} holds {len(stale_names)} run(s) whose input has changed since they were trained: "
            f"a column of --partition, or the pretrained weights. Choose another --out.{listed(stale_names, 5)}"
        )
