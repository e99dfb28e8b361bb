"""The forms that the Kaggle set comes in, imitated with phantoms."""

import json
import shutil
import zipfile

import huggingface_hub
import openpyxl
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest

from tff_ad.cohorts import packed
from tff_ad.cohorts.cohort import load_cohort
from tff_ad.cohorts.preparation import file_digest
from tff_ad.cohorts.sources import list_files
from tff_ad.errors import UserError
from tff_ad.runs.federation import Federation
from tff_ad.settings import DataSettings
from tff_ad.task import load_task, resolved, run_settings

TASK = load_task(DataSettings(task="mri", model="small"))


def cohort_of(data):
    return load_cohort(TASK, DataSettings(task="mri", data=str(data)))


def zipped(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def test_zip_with_a_wrapper_junk_and_a_split_by_slice_is_split_again_by_person(phantoms, tmp_path):
    members = {"__MACOSX/Set/._a.png": "x", "Set/.DS_Store": "x", "Set/train/NonDemented/Thumbs.db": "x"}
    for number, path in enumerate(sorted(phantoms.glob("*/*.png"))):
        split, label = ("train", path.parent.name.replace("_", "")) if number % 6 else ("Test", path.parent.name)
        members[f"Set/{split}/{label}/{number}.png"] = path.read_bytes()
    cohort = cohort_of(zipped(tmp_path / "archive.zip", members))
    assert (cohort.classes, len(cohort.files)) == (("NonDemented", "MildDemented", "ModerateDemented"), 720)
    assert len(cohort.notes) == 1
    assert "split again" in cohort.notes[0]
    by_person, by_slice = (
        Federation.divide(cohort, resolved(run_settings("mri", split=split))).file_split
        for split in ("subject", "example")
    )
    assert by_person.groupby(cohort.files["subject"]).nunique().tolist() == [1] * 120
    assert by_slice.equals(cohort.files["split"])

    next(cohort.root.glob("train/*/*.png")).write_bytes(b"damaged in the cache")
    assert cohort_of(tmp_path / "archive.zip").fingerprint() == cohort.fingerprint()


@pytest.mark.parametrize("name", ["../escaped.png", "/tmp/escaped.png", "a\\..\\..\\escaped.png"])
def test_member_cannot_leave_its_folder(tmp_path, name):
    with pytest.raises(UserError, match="outside its own folder"):
        list_files(TASK, str(zipped(tmp_path / "a.zip", {name: "x"})))


def test_cut_or_huge_archive_is_refused(tmp_path, monkeypatch):
    whole = zipped(tmp_path / "a.zip", {"control/a.png": "x" * 100})
    (tmp_path / "cut.zip").write_bytes(whole.read_bytes()[:-30])
    with pytest.raises(UserError, match="not a whole zip"):
        list_files(TASK, str(tmp_path / "cut.zip"))
    monkeypatch.setattr(packed, "MAX_UNPACKED_BYTES", 99)
    with pytest.raises(UserError, match="over the limit"):
        list_files(TASK, str(whole))


@pytest.mark.parametrize("names", [None, ["severe", "mild", "very mild", "control"]])
def test_parquet_of_the_hubs_shape(phantoms, tmp_path, monkeypatch, names):
    (tmp_path / "data").mkdir()
    images = [{"bytes": path.read_bytes(), "path": None} for path in sorted(phantoms.glob("*/*-0.png"))[:20]]
    about = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names}}}})} if names else None
    for split, part in (("train", images[:10]), ("test", images[10:])):
        table = pyarrow.table({"image": part, "label": [0, 1, 1, 2, 2, 2, 3, 3, 3, 3]}, metadata=about)
        pyarrow.parquet.write_table(table, tmp_path / f"data/{split}-00000-of-00001.parquet")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **_: {"Falah/Alzheimer_MRI": tmp_path}[name])
    monkeypatch.setattr(TASK, "numbered_classes_digests", list(map(file_digest, tmp_path.glob("data/*"))))
    for data in ("hf:Falah/Alzheimer_MRI", tmp_path):
        assert cohort_of(data).files["target"].value_counts().sort_index().tolist() == (
            [8, 6, 4, 2] if names else [6, 8, 2, 4]
        )


def test_spreadsheet_reads_like_its_csv(phantoms, tmp_path):
    table, book = pd.read_csv(phantoms / "manifest.csv"), openpyxl.Workbook()
    book.active.append(["Notes on the first sheet"])
    sheet = book.create_sheet()
    for row in [["Our scans"], [], [f" {name.upper()}" for name in table], [], *table.to_numpy().tolist()]:
        sheet.append(row)
    book.save(tmp_path / "Manifest.xlsx")
    assert list_files(TASK, str(tmp_path)).files.equals(list_files(TASK, str(phantoms)).files)
    shutil.copy(phantoms / "manifest.csv", tmp_path)
    with pytest.raises(UserError, match="Name one"):
        list_files(TASK, str(tmp_path))


def test_parquet_names_its_subjects_and_its_classes_are_not_guessed(phantoms, tmp_path):
    images = [path.read_bytes() for path in sorted(phantoms.glob("*/*-0.png"))[:8]]
    table = {"image": images, "label": [2] * 4 + [0] * 4, "Subject": [1, 1, 2, 2, 3, 3, 4, 4], "DX": ["CN", "AD"] * 4}
    table["path"] = ["unused"] * 8
    pyarrow.parquet.write_table(pyarrow.table(table), tmp_path / "scans.parquet")
    with pytest.raises(UserError, match="Which one of 0, 2"):
        cohort_of(tmp_path / "scans.parquet")
    for _ in ("cold", "cached"):
        cohort = load_cohort(TASK, DataSettings(task="mri", data=str(tmp_path / "scans.parquet"), healthy="0"))
        assert (cohort.people.origin, sorted(set(cohort.files["subject"]))) == ("given", ["1", "2", "3", "4"])
    settings = DataSettings(task="mri", data=str(tmp_path), columns="label:dx,subject:none")
    assert load_cohort(load_task(settings), settings).classes == ("CN", "AD")
