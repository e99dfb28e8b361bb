import dataclasses
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tff_ad.cohorts.cohort import load_cohort
from tff_ad.errors import UserError
from tff_ad.reports.caveats import result_caveats
from tff_ad.runs.evaluate import evaluate
from tff_ad.runs.train import train
from tff_ad.task import run_settings


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return out, train(run_settings("mri", rounds=3, labels="binary"), out)


def test_own_data_gives_the_runs_test_figures(run, tmp_path):
    summary = evaluate(run[0], "synthetic", tmp_path)
    for name in ("accuracy", "auc", "intervals", "confusion"):
        assert summary["test"]["subject"][name] == run[1]["test"]["subject"][name]
    assert summary["left_out_as_seen"]["subjects"] == 96
    ours, theirs = (pd.read_csv(folder / "predictions.csv") for folder in (tmp_path, run[0]))
    np.testing.assert_allclose(ours["p_disease"], theirs["p_disease"], atol=1e-5)


@pytest.mark.parametrize("way", ["identical file", "matching content"])
def test_seen_people_are_found_under_new_names(run, phantoms, tmp_path, way):
    split = pd.read_csv(run[0] / "split.csv").sample(frac=1, random_state=0)
    split["new"] = [f"{path.split('/')[0]}/{number}.png" for number, path in enumerate(split["path"])]
    for row in split.itertuples():
        target = tmp_path / "data" / row.new
        target.parent.mkdir(parents=True, exist_ok=True)
        if way == "identical file":
            shutil.copy(phantoms / row.path, target)
        else:
            Image.open(phantoms / row.path).resize((128, 128), Image.NEAREST).save(target, "JPEG", quality=90)
    summary = evaluate(run[0], tmp_path / "data", tmp_path / "out")
    assert way in summary["left_out_as_seen"]["recognised_by"]
    assert set(pd.read_csv(tmp_path / "out/predictions.csv")["path"]) == set(split["new"][split["split"] == "test"])


def test_new_scan_of_a_named_training_subject_is_not_tested_on(run, tmp_path):
    subject = pd.read_csv(run[0] / "split.csv").query("split == 'train'")["subject"].iloc[0]
    Image.effect_noise((64, 64), 50).save(tmp_path / "later.png")
    (tmp_path / "manifest.csv").write_text(f"path,label,subject\nlater.png,control,{subject.upper()}\n")
    with pytest.raises(UserError, match=r"(?s)nobody to test on.*same subject name"):
        evaluate(run[0], tmp_path, shared_names="same")


def held_out(run, phantoms):
    rows = pd.read_csv(run[0] / "split.csv").query("split == 'test'").merge(pd.read_csv(phantoms / "manifest.csv"))
    return rows.assign(path=f"{phantoms}/" + rows["path"])[["path", "label", "subject"]]


def test_shared_name_alone_is_asked_about(run, phantoms, tmp_path):
    rows, seen = held_out(run, phantoms), pd.read_csv(run[0] / "split.csv").query("split == 'train'")["subject"]
    rows.replace(rows["subject"][0], seen.iloc[0]).to_csv(tmp_path / "manifest.csv", index=False)
    with pytest.raises(UserError, match=r"--shared_names=same.*--shared_names=different"):
        evaluate(run[0], tmp_path)
    counts = [evaluate(run[0], tmp_path, shared_names=a)["test"]["subject"]["count"] for a in ("same", "different")]
    assert counts == [23, 24]


def test_unknown_labels_and_people_are_asked_about(run, phantoms, tmp_path):
    rows = held_out(run, phantoms).iloc[::6].drop(columns="subject")
    rows.assign(label=rows["label"].ne("Non_Demented").astype(int)).to_csv(tmp_path / "manifest.csv", index=False)
    with pytest.raises(UserError, match="but not 0, 1"):
        evaluate(run[0], tmp_path)
    with pytest.raises(UserError, match="does not say whose"):
        evaluate(run[0], tmp_path, healthy="0")
    summary = evaluate(run[0], tmp_path, healthy="0", one_file_per_subject=True)
    assert summary["test"]["subjects_by_class"] == {"Non_Demented": 12, "disease": 12}
    assert "SUBJECTS ARE UNKNOWN" in " ".join(result_caveats(evaluate(run[0], tmp_path, healthy="0", split="example")))


def write_renamed_test_subjects(run, phantoms, directory, template):
    """Writes a manifest of the run's test subjects, with new IDs from the `template`."""
    rows = held_out(run, phantoms)
    rows["subject"] = [template.format(500 + index) for index in rows["subject"].factorize()[0]]
    rows.to_csv(directory / "manifest.csv", index=False)


def copy_run(run, directory, **data):
    """Copies the run to `directory`, with these entries of `data` in its summary."""
    shutil.copytree(run[0], directory)
    summary = json.loads((directory / "summary.json").read_text())
    summary["data"] |= data
    (directory / "summary.json").write_text(json.dumps(summary))
    return directory


def test_later_visit_of_a_seen_subject_is_not_scored_by_default(run, phantoms, tmp_path):
    rows = held_out(run, phantoms)
    seen_id = pd.read_csv(run[0] / "split.csv").query("split == 'train'")["subject"].iloc[0]
    rows.replace(rows["subject"][0], f"{seen_id}_m12").to_csv(tmp_path / "manifest.csv", index=False)
    with pytest.raises(UserError, match=f"(?s)--shared_names=same.*{seen_id}_m12"):
        evaluate(run[0], tmp_path)


def test_run_with_unknown_subjects_needs_split_example(run, tmp_path):
    run_directory = copy_run(run, tmp_path / "run", subject_origin="unknown")
    with pytest.raises(UserError, match=r"are unknown.*--split=example"):
        evaluate(run_directory, "synthetic")
    assert evaluate(run_directory, "synthetic", split="example")["trained_on_unknown_subjects"]


def test_other_corpus_of_the_same_family_needs_split_example(run, phantoms, tmp_path, monkeypatch):
    run_directory = copy_run(run, tmp_path / "run", family="OASIS")
    monkeypatch.setattr(
        "tff_ad.runs.evaluate.load_cohort", lambda *given: dataclasses.replace(load_cohort(*given), family="OASIS")
    )
    write_renamed_test_subjects(run, phantoms, tmp_path, "synthetic-{}")
    assert not evaluate(run_directory, tmp_path)["same_family_as_training"]
    write_renamed_test_subjects(run, phantoms, tmp_path, "OAS2_{}")
    with pytest.raises(UserError, match=r"different corpora drawn from OASIS.*--split=example"):
        evaluate(run_directory, tmp_path)
    assert evaluate(run_directory, tmp_path, split="example")["same_family_as_training"]


def test_missing_signatures_are_recomputed_or_the_run_is_rejected(run, phantoms, tmp_path):
    rows = held_out(run, phantoms)
    seen_path = pd.read_csv(run[0] / "split.csv").query("split == 'train'")["path"].iloc[0]
    Image.open(phantoms / seen_path).save(tmp_path / "copy.jpg", quality=90)
    rows.loc[len(rows)] = ["copy.jpg", seen_path.partition("/")[0], "external"]
    rows.to_csv(tmp_path / "manifest.csv", index=False)
    with_data = copy_run(run, tmp_path / "with_data")
    without_data = copy_run(run, tmp_path / "without_data", folder=str(tmp_path / "moved"))
    with np.load(run[0] / "seen.npz") as seen:
        for run_directory in (with_data, without_data):
            np.savez(run_directory / "seen.npz", digests=seen["digests"], subjects=seen["subjects"])

    assert evaluate(with_data, tmp_path)["left_out_as_seen"]["recognised_by"] == {"matching content": 1}
    with pytest.raises(UserError, match="stored no signatures"):
        evaluate(without_data, tmp_path)
    assert evaluate(without_data, "synthetic")["left_out_as_seen"]["subjects"] == 96
