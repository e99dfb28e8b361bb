"""DICOM's PatientID joins a patient's series, and no output allows it to be recovered."""

import hashlib
import stat

import numpy as np
import pandas as pd
import pytest

from benchmarks.head_forms import dicom_slices, write_dicom
from tff_ad.cohorts.cohort import load_cohort
from tff_ad.cohorts.pseudonyms import create_pseudonym, match_pseudonyms
from tff_ad.errors import UserError
from tff_ad.settings import DataSettings
from tff_ad.task import load_task
from tff_ad.tasks.mri.scans import patient_hash
from tff_ad.tasks.mri.volumes.reading import Volume


@pytest.fixture(autouse=True)
def key_file(tmp_path_factory, monkeypatch):
    path = tmp_path_factory.mktemp("keys") / "first.key"
    monkeypatch.setenv("TFF_AD_KEY_FILE", str(path))
    return path


def write_series(directory, patient_id, issuer="", seed=0):
    voxels = np.pad(np.random.default_rng(seed).uniform(100, 900, (20, 24, 6)), 2)
    return write_dicom(
        directory, dicom_slices(Volume(voxels, np.eye(4)), PatientID=patient_id, IssuerOfPatientID=issuer)
    )


def compute_unkeyed_hash(patient_id):
    return hashlib.sha256(patient_id.encode()).hexdigest()[:16]


def test_hash_depends_on_a_private_key(tmp_path, key_file, monkeypatch):
    pseudonym = patient_hash(write_series(tmp_path, "4711"))
    assert compute_unkeyed_hash("4711") not in pseudonym
    assert stat.S_IMODE(key_file.stat().st_mode) == 0o600
    monkeypatch.setenv("TFF_AD_KEY_FILE", str(key_file.with_name("second.key")))
    assert patient_hash(tmp_path)[-16:] != pseudonym[-16:]


def test_truncated_key_is_refused(key_file):
    key_file.write_bytes(b"")
    with pytest.raises(UserError, match="TFF_AD_KEY_FILE"):
        create_pseudonym("4711")


def test_issuers_separate_subjects_whose_names_do_not_depend_on_the_key(tmp_path, key_file, monkeypatch):
    patients = [("1", "east"), ("1", "west"), ("1", "EAST"), ("2", "east"), ("2", ""), ("3", ""), ("4", ""), ("5", "")]
    for index, (patient_id, issuer) in enumerate(patients):
        write_series(tmp_path / f"{'AD' if index < 5 else 'CN'}/series{index}", patient_id, issuer, index)
    settings = DataSettings(task="mri", data=str(tmp_path), task_options={"register": False})
    cohort = load_cohort(load_task(settings), settings)
    assert cohort.files["subject"].factorize()[0].tolist() == [0, 1, 0, 2, 2, 3, 4, 5]
    monkeypatch.setenv("TFF_AD_KEY_FILE", str(key_file.with_name("second.key")))
    assert load_cohort(load_task(settings), settings).fingerprint() == cohort.fingerprint()


def test_stored_names_match_across_formats_and_unknown_issuers():
    stored = [create_pseudonym("1", "east"), create_pseudonym("2"), f"patient-{compute_unkeyed_hash('3')}"]
    patients = [("1", "east"), ("1", ""), ("2", "west"), ("3", "west"), ("1", "west"), ("4", "")]
    names = pd.Series([create_pseudonym(*patient) for patient in patients])
    assert match_pseudonyms(names, stored).tolist() == [True] * 4 + [False] * 2
