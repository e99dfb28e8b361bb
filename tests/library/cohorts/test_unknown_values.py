"""Values that the generic readers do not recognise, in new runs and in stored ones."""

import hashlib
import json
import os

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest

from tff_ad.cohorts import packed
from tff_ad.cohorts.cohort import load_cohort
from tff_ad.cohorts.description import describe_cohort
from tff_ad.cohorts.sources import list_files
from tff_ad.errors import UserError
from tff_ad.runs.recorded import load_recorded_cohort
from tff_ad.settings import DataSettings, chosen_columns
from tff_ad.task import Task


class ByteTask(Task):
    suffixes = frozenset({".jpg"})
    numbered_classes = ("AD", "MCI", "CN")
    numbered_classes_digests = ("the digest of another file",)

    def load(self, path, detail=""):
        return np.frombuffer(hashlib.sha256(path.read_bytes()).digest(), np.uint8)

    def build_model(self, classes):
        raise NotImplementedError


def create_task(columns=""):
    task = ByteTask("bytes", "default", None)
    task.columns = chosen_columns(columns)
    return task


def read_cohort(data, **flags):
    settings = DataSettings(data=str(data), **flags)
    return load_cohort(create_task(settings.columns), settings)


def write_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(name)


def write_manifest(directory, **columns):
    """Each of the `columns` is a string of cells separated by bars."""
    table = pd.DataFrame({name: cells.split("|") for name, cells in columns.items()})
    table = table.assign(path=[f"{index}.jpg" for index in table.index], subject=table.get("subject", table.index))
    write_files(directory, *table["path"])
    table.to_csv(directory / "manifest.csv", index=False)


def write_parquet(path, labels, class_names=None):
    features = {"label": {"names": class_names}}
    images = [f"{path.name}{index}".encode() for index in range(len(labels))]
    table = pyarrow.table({"image": images, "label": labels})
    with path.open("wb") as stream:
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        pyarrow.parquet.write_table(table.replace_schema_metadata(metadata), stream)
    return path


def test_missing_value_codes_are_no_sex_and_no_age(tmp_path):
    write_manifest(tmp_path, label="CN|AD|CN|AD|CN|AD", sex="F|Unknown|-4|9|2.0|X", age="99|999|-4|?|0|89+")
    files = list_files(create_task(), str(tmp_path)).files
    assert list(files["sex"]) == ["female", "", "", "", "2", ""]
    assert list(files["age"]) == ["99", "", "", "", "", "89"]


@pytest.mark.parametrize(
    ("column", "cells"), [("sex", "M|H"), ("age", "70|840"), ("subject", "7|Unknown"), ("subject", "999|-4")]
)
def test_unrecognized_cell_is_refused_with_the_flag_that_ignores_its_column(tmp_path, column, cells):
    write_manifest(tmp_path, label="CN|AD", **{column: cells})
    with pytest.raises(UserError, match=f"--columns={column}:none.\n  1.jpg: {cells.partition('|')[2]}$"):
        list_files(create_task(), str(tmp_path))
    assert list(list_files(create_task(f"{column}:none"), str(tmp_path)).files[column]) == ["", ""]


def test_labels_apply_before_visits(tmp_path):
    write_manifest(
        tmp_path, subject="a|a|a|b|b|b", visit="bl|m6|m42|bl|m6|m36", label="Unknown|LKB|FTD|LKB|Unknown|LKB"
    )
    rules = "Unknown:drop,LKB:MCI,FTD:dementia"
    cohort = read_cohort(tmp_path, visits="conversion", labels=f"{rules},pMCI:converter")
    assert cohort.files[["path", "label"]].values.tolist() == [["1.jpg", "converter"], ["3.jpg", "sMCI"]]
    with pytest.raises(UserError, match="but not FDT"):
        read_cohort(tmp_path, visits="conversion", labels=f"{rules},FDT:drop")


def test_baseline_is_the_first_visit_that_is_not_dropped(tmp_path):
    write_manifest(tmp_path, subject="a|a|b|b", visit="1|2|1|2", label="Pending|CN|AD|FTD")
    cohort = read_cohort(tmp_path, visits="baseline", labels="binary,Pending:drop,FTD:disease")
    assert cohort.files[["path", "label"]].values.tolist() == [["1.jpg", "CN"], ["2.jpg", "disease"]]


@pytest.mark.parametrize("name", ["AD/2.bmp", "FTD/1.bmp", "unsorted.jpg"])
def test_file_that_is_not_read_counts_as_unusable(tmp_path, name):
    write_files(tmp_path, "CN/1.jpg", "AD/1.jpg", "AD/1.json", "README", name)
    with pytest.raises(UserError, match=f"--skip_unusable.\n  {name}: it"):
        read_cohort(tmp_path)
    description = describe_cohort(read_cohort(tmp_path, skip_unusable=True))
    assert [entry.partition(":")[0] for entry in description["skipped"]] == [name]


def test_directory_of_unsupported_files_can_be_dropped(tmp_path):
    write_files(tmp_path, "CN/1.jpg", "AD/1.jpg", "models/weights.h5")
    assert read_cohort(tmp_path, labels="models:drop").lost.empty


def test_parquet_classes_are_named_only_for_a_known_file(tmp_path):
    path = write_parquet(tmp_path / "scans.parquet", [0, 1, 2])
    with pytest.raises(UserError, match="Which one of 0, 1, 2"):
        read_cohort(path, labels="binary")
    assert list(read_cohort(path, labels="binary", healthy="0").files["target"]) == [0, 1, 1]
    task = create_task()
    task.numbered_classes_digests = [hashlib.sha256(path.read_bytes()).hexdigest()]
    assert list(load_cohort(task, DataSettings(data=str(path))).files["label"]) == ["AD", "CN", "MCI"]


@pytest.mark.parametrize(("labels", "unknown_label"), [([0, 1, -1], "-1"), (["CN", "AD", "N/A"], "N/A")])
def test_parquet_label_without_a_class_is_refused_until_it_is_dropped(tmp_path, labels, unknown_label):
    path = write_parquet(tmp_path / "scans.parquet", labels, ["CN", "AD"])
    with pytest.raises(UserError, match=f"{unknown_label}:NEW"):
        read_cohort(path)
    assert len(read_cohort(path, labels=f"{unknown_label}:drop").files) == 2


def test_parquet_file_names_state_the_split(tmp_path):
    for name in ("train-0", "validation-0", "scans_TEST"):
        write_parquet(tmp_path / f"{name}.parquet", ["CN"])
    assert list(list_files(create_task(), str(tmp_path)).files["split"]) == ["test", "train", "validation"]
    write_parquet(tmp_path / "testimony.parquet", ["CN"])
    with pytest.raises(UserError, match=r"--columns=split:none.\n  .*testimony"):
        list_files(create_task(), str(tmp_path))
    assert set(list_files(create_task("split:none"), str(tmp_path)).files["split"]) == {""}


def test_parquet_size_limit_counts_repeated_images(tmp_path, monkeypatch):
    table = pyarrow.table({"image": [b"x" * 1000] * 100, "label": ["CN"] * 100})
    pyarrow.parquet.write_table(table, tmp_path / "scans.parquet")
    monkeypatch.setattr(packed, "MAX_UNPACKED_BYTES", 20_000)
    with pytest.raises(UserError, match="over the limit"):
        list_files(create_task(), str(tmp_path))


def test_parquet_is_read_from_a_directory_whose_name_is_not_utf8(tmp_path):
    directory = tmp_path / os.fsdecode("Zürich".encode("latin-1"))
    directory.mkdir()
    assert read_cohort(write_parquet(directory / "scans.parquet", ["CN", "AD"])).classes == ("CN", "AD")


def test_directory_names_that_are_not_utf8_stay_distinct(tmp_path):
    names = ["CN/Müller/1.jpg", "CN/Möller/1.jpg", "Démence/Noël/é.jpg", "Démence/Noël/è.jpg"]
    for index, name in enumerate(names):
        path = tmp_path / os.fsdecode(name.encode("latin-1"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(index))
    cohort = read_cohort(tmp_path)
    assert cohort.classes == ("CN", "Démence")
    assert list(cohort.files["subject"]) == ["CN/Möller", "CN/Müller", "Démence/Noël", "Démence/Noël"]


def restore_cohort(directory, column, stored_values, **flags):
    """Loads a stored run's cohort, for which the `stored_values` of one `column` stand in for the fingerprint."""
    settings = DataSettings(data=str(directory), **flags)
    return load_recorded_cohort(
        lambda: read_cohort(directory, **flags),
        create_task(),
        settings,
        directory / "split.csv",
        lambda cohort: list(cohort.files[column]) == stored_values,
    )


@pytest.mark.parametrize(
    ("columns", "flags", "column", "stored_values"),
    [
        ({"label": "CN|AD|Unknown"}, {"labels": "binary"}, "target", [0, 1, 1]),
        ({"label": "CN|AD|mild depression"}, {}, "target", [0, 2, 1]),
        ({"label": "CN|AD", "sex": "F|U"}, {}, "sex", ["female", "u"]),
        ({"label": "CN|AD", "age": "70|999"}, {}, "age", ["70", "999"]),
        (
            {"label": "MCI|DAT|MCI|AD", "subject": "a|a|b|b", "visit": "bl|m36|bl|m36"},
            {"visits": "conversion"},
            "label",
            ["sMCI", "pMCI"],
        ),
    ],
)
def test_stored_run_keeps_the_cohort_that_it_was_trained_on(tmp_path, columns, flags, column, stored_values):
    write_manifest(tmp_path, **columns)
    cohort = restore_cohort(tmp_path, column, stored_values, **flags)
    assert list(cohort.files[column]) == stored_values
    assert "earlier release" in cohort.notes[0]


def test_stored_run_keeps_its_guessed_parquet_classes(tmp_path):
    write_parquet(tmp_path / "train.parquet", [0, 2])
    write_parquet(tmp_path / "validation.parquet", [1])
    stored_paths = ["AD/train-row1.jpg", "CN/train-row2.jpg", "MCI/validation-row1.jpg"]
    assert restore_cohort(tmp_path, "path", stored_paths).classes == ("CN", "MCI", "AD")


def test_stored_run_does_not_excuse_labels_that_changed_since(tmp_path):
    write_manifest(tmp_path, label="CN|AD|Unknown")
    with pytest.raises(UserError, match="Unknown:NEW"):
        restore_cohort(tmp_path, "target", [0, 1, 0], labels="binary")
