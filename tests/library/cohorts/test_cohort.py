import shutil
import stat

import numpy as np
import pandas as pd
import pytest

from tff_ad.cohorts.cohort import load_cohort
from tff_ad.cohorts.description import describe_cohort
from tff_ad.errors import UserError
from tff_ad.reports.caveats import data_caveats
from tff_ad.settings import DataSettings
from tff_ad.task import load_task, resolved, run_settings


@pytest.fixture
def data(phantoms, tmp_path, monkeypatch):
    monkeypatch.setenv("TFF_AD_CACHE", str(tmp_path / "cache"))
    rows = pd.read_csv(phantoms / "manifest.csv").iloc[::60]
    for path in rows["path"]:
        (tmp_path / path).parent.mkdir(exist_ok=True)
        shutil.copy(phantoms / path, tmp_path / path)
    rows.to_csv(tmp_path / "manifest.csv", index=False)
    return [tmp_path / path for path in rows["path"]]


def load(folder, **given):
    """The cohort, and how many files had to be prepared for it."""
    settings = DataSettings(task="mri", data=str(folder), **given)
    task, calls = load_task(settings), []
    prepare = task.prepare
    task.prepare = lambda raw: calls.append(1) or prepare(raw)
    return load_cohort(task, settings), len(calls)


def test_only_changed_content_is_prepared_again(data, tmp_path, phantoms):
    first, prepared = load(tmp_path)
    assert (prepared, load(tmp_path)[1]) == (12, 0)
    shutil.copy(phantoms / "Non_Demented/synthetic-001-0.png", data[0])
    changed, prepared = load(tmp_path)
    assert prepared == 1
    assert (np.asarray(changed.features["image"]) != np.asarray(first.features["image"])).any((1, 2, 3)).sum() == 1
    assert changed.fingerprint() != first.fingerprint()
    assert stat.S_IMODE((tmp_path / "cache/prepared.sqlite").stat().st_mode) == 0o600


@pytest.mark.parametrize("start", [0, 50_000])
def test_damaged_cache_is_not_used(data, tmp_path, start):
    first, _ = load(tmp_path)
    with (tmp_path / "cache/prepared.sqlite").open("r+b") as stream:
        stream.seek(start)
        stream.write(b"\x55" * 5000)
    again, prepared = load(tmp_path)
    assert prepared > 0
    np.testing.assert_array_equal(again.features["image"], first.features["image"])


def test_unusable_files_are_listed_together_and_skipped_only_on_request(data, tmp_path):
    data[0].unlink()
    data[1].write_bytes(b"")
    data[2].write_bytes(data[2].read_bytes()[:300])
    with pytest.raises(UserError) as refusal:
        load(tmp_path)
    assert all(path.name in str(refusal.value) for path in data[:3])
    cohort, _ = load(tmp_path, skip_unusable=True)
    assert (len(cohort.files), len(cohort.lost)) == (9, 3)


def test_subjects_with_an_identical_file_become_one(data, tmp_path):
    shutil.copy(data[0], data[1])
    assert load(tmp_path)[0].files["subject"].nunique() == 11
    shutil.copy(data[0], data[-1])
    with pytest.raises(UserError, match="more than one label"):
        load(tmp_path)


@pytest.mark.parametrize(("lost", "uneven"), [(slice(0, 24), True), (slice(0, None, 5), False)])
def test_loss_is_given_by_class_and_site_and_an_uneven_one_is_a_confound(phantoms, tmp_path, lost, uneven):
    rows = pd.read_csv(phantoms / "manifest.csv").iloc[::6].reset_index(drop=True)
    rows["path"] = f"{phantoms}/" + rows["path"]
    rows.iloc[lost, 0] += ".gone"
    rows.to_csv(tmp_path / "manifest.csv", index=False)
    data = describe_cohort(load(tmp_path, skip_unusable=True)[0])
    for grouping, column in (("class", "label"), ("site", "site")):
        expected = rows["path"].str.endswith(".gone").groupby(rows[column]).sum().to_dict()
        assert {name: files["lost"] for name, files in data["losses"][grouping]["files"].items()} == expected
    assert any(line.startswith("CONFOUNDED: unusable files") for line in data_caveats(data)) == uneven


def test_manifest_and_files_may_be_links_as_git_annex_leaves_them(data, tmp_path):
    expected, store = load(tmp_path)[0].fingerprint(), tmp_path / ".git/annex"
    store.mkdir(parents=True)
    for number, path in enumerate([*data, tmp_path / "manifest.csv"]):
        path.symlink_to(path.rename(store / f"SHA-{number}"))
    assert load(tmp_path)[0].fingerprint() == expected
    assert load(resolved(run_settings("mri", data=str(tmp_path / "manifest.csv"))).data)[0].fingerprint() == expected
    (store / "SHA-0").unlink()
    with pytest.raises(UserError, match="git annex get"):
        load(tmp_path)


def test_unwritable_cache_names_its_variable(data, tmp_path, monkeypatch):
    monkeypatch.setenv("TFF_AD_CACHE", str(data[0] / "cache"))
    with pytest.raises(UserError, match="TFF_AD_CACHE"):
        load(tmp_path)
