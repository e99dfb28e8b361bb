"""Audits the files of a coordinator who repeats ordinary runs with other splits."""

import contextlib

import pytest
from consortia import Hospitals, write_manifests, write_vector_sites
from disclosure_audit import find_violations

from tff_ad import UserError

RUNS = {
    "default": {},
    "larger": {"test_fraction": 0.6},
    "nearly_the_same": {"test_fraction": 0.606},
    "one_more_block": {"test_fraction": 0.7},
    "other_bands": {"test_fraction": 0.6, "age_bands": "66,75"},
    "other_seed": {"test_fraction": 0.6, "seed": 1},
    "fold": {"folds": 3, "fold": 2, "calibrate": True, "validation_fraction": 0.2},
    "private": {"test_fraction": 0.6, "dp_epsilon": 8},
}


@pytest.mark.long
@pytest.mark.parametrize("seed", range(3))
def test_no_number_or_difference_describes_few_subjects_or_one_site(tmp_path, seed):
    labels = ("CN", "MCI", "AD", "FTD")
    sizes = [(70, 60, 80), (150, 70, 110), (45, 50, 40)][seed]
    files = write_vector_sites(tmp_path / "data", sizes, labels, (0.5, 0.28, 0.2, 0.02), seed)
    if seed != 1:
        files["sex"] = files["sex"].where(files["site"] == "east")
    write_manifests(files.assign(age=files["age"].where(files.index != 3)), tmp_path / "data")
    finished = []
    with Hospitals(tmp_path, classes=",".join(labels), key_seed=seed, class_order=",".join(labels)) as hospitals:
        for name, flags in RUNS.items():
            with contextlib.suppress(UserError):
                hospitals.train(name, **flags)
                finished.append(name)
        assert find_violations(hospitals, finished) == []
        assert len(finished) >= 3
