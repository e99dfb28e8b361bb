"""Kits, ledgers and a private run of format 2, on the synthetic cohort of `write_vector_sites`.

The keys in stored/ protect nothing. Each site had `epsilon = 3`, of which the run spent 2 with `--test_fraction=0.3`.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from consortia import NAMES, Hospitals, edit_kit, get_free_address, write_manifests, write_vector_sites

from tff_ad import ServedModel, TrainingError, UserError, evaluate, export
from tff_ad.reports.pages import report

STORED_FLAGS = {"rounds": 2, "test_fraction": 0.3}


@pytest.fixture
def files(tmp_path):
    shutil.copytree(Path(__file__).parent / "stored/format-2", tmp_path, dirs_exist_ok=True)
    return write_vector_sites(tmp_path / "data")


@pytest.fixture
def sites(files, tmp_path):
    address = get_free_address()
    for name in ("coordinator", *NAMES):
        edit_kit(tmp_path / "kits" / name, address=address)
    with Hospitals(tmp_path) as hospitals:
        yield hospitals


def test_finished_run_opens_and_is_not_continued(sites, tmp_path):
    assert "52 subjects" in report(tmp_path / "run").read_text()
    export(tmp_path / "run", tmp_path / "model")
    assert ServedModel(tmp_path / "model").predict([next((tmp_path / "data/east").glob("*.npy"))])[0].shape == (1, 2)
    with pytest.raises(UserError, match="cannot be continued safely"):
        sites.train("run", dp_epsilon=2, **STORED_FLAGS)

    sites.start_serving()
    summary = evaluate(tmp_path / "run", engine="sites", kit=str(sites.kits / "coordinator"))
    stored = json.loads((tmp_path / "run/summary.json").read_text())["test"]["subject"]
    assert (summary["test"]["subject"]["count"], summary["test"]["subject"]["auc"]) == (
        52,
        pytest.approx(stored["auc"]),
    )


def test_ledger_keeps_its_spent_budget_and_every_subjects_role(sites):
    with pytest.raises(UserError, match="too little privacy budget"):
        sites.train("second", dp_epsilon=1.5, **STORED_FLAGS)
    sites.train("second", dp_epsilon=1, **STORED_FLAGS)
    before, after = (sites.read_splits(sites.get_record_directory("east", out).name) for out in ("run", "second"))
    pd.testing.assert_series_equal(before == "train", after == "train")
    ledger = json.loads((sites.kits / "east/spent.json").read_text())
    assert sorted(entry["epsilon"] for entry in ledger["runs"].values()) == [1, 2]


def test_cohort_that_changed_since_the_stored_run_needs_approval(sites, files):
    write_manifests(files[1:], sites.directory / "data")
    with pytest.raises(TrainingError, match=r"east \(its cohort has changed"):
        sites.train("second", dp_epsilon=1, timeout=5, **STORED_FLAGS)
