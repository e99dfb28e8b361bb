import contextlib
import shutil
from pathlib import Path

import pytest

from tff_ad.reports.pages import report
from tff_ad.storage.run_folder import FORMAT_VERSION, read_summary
from tff_ad.studies.study import run_study


@pytest.fixture
def stored_directory(tmp_path):
    """A copy of what the release of format 2 wrote. Never regenerate the original."""
    return shutil.copytree(Path(__file__).parent / "stored/format-2", tmp_path / "copy")


def read_checkpoints(study_directory):
    return {path: path.read_bytes() for path in study_directory.glob("runs/*/checkpoints/*.npz")}


def test_report_opens_stored_study(stored_directory):
    assert "learning_rate=0.02" in report(stored_directory / "study").read_text()


def test_run_study_reuses_runs_of_stored_study(stored_directory):
    study_directory = stored_directory / "study"
    stored_summary = read_summary(study_directory)
    stored_checkpoints = read_checkpoints(study_directory)
    with contextlib.chdir(stored_directory):
        summary = run_study("study.toml", study_directory)
    assert (stored_summary["format_version"], summary["format_version"]) == (2, FORMAT_VERSION)
    assert read_checkpoints(study_directory) == stored_checkpoints
    assert summary["data"]["classes"] == stored_summary["data"]["classes"]
    assert summary["test"]["subject"]["auc"] == stored_summary["test"]["subject"]["auc"]


@pytest.mark.long
def test_run_study_resumes_unfinished_run_of_stored_study(stored_directory):
    study_directory = stored_directory / "study"
    stored_checkpoints = read_checkpoints(study_directory)
    run_directory = min(study_directory.glob("runs/*"))
    (run_directory / "outcome.npz").unlink()
    (run_directory / "checkpoints/round-000002.npz").unlink()
    with contextlib.chdir(stored_directory):
        summary = run_study("study.toml", study_directory, workers=1)
    assert summary["failures"] == []
    assert read_checkpoints(study_directory).keys() == stored_checkpoints.keys()
    assert (run_directory / "outcome.npz").is_file()
