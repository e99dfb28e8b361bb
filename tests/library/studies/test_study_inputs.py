"""What a study checks before it trains or reuses a run. The runs are trained in this process."""

import concurrent.futures
import contextlib
import json

import pandas as pd
import pytest

from tff_ad.errors import TrainingError, UserError
from tff_ad.runs.process_cache import RunCache
from tff_ad.studies import workers
from tff_ad.studies.pools import Pool
from tff_ad.studies.study import run_study
from tff_ad.task import Pretrained
from tff_ad.tasks.mri.task import MriTask

CHOOSE = "choose = { learning_rate = [0.01, 0.1] }"


@pytest.fixture(autouse=True)
def thread_pool(monkeypatch):
    @contextlib.contextmanager
    def open_pool(settings, run_count):
        with concurrent.futures.ThreadPoolExecutor(1) as executor:
            yield Pool(1, executor.submit, lambda run: run)

    monkeypatch.setattr(workers, "process_pool", open_pool)
    monkeypatch.setattr(workers, "_run_cache", RunCache)
    monkeypatch.setattr(workers.progress, "silence", lambda: None)


@pytest.fixture
def manifest(phantoms, tmp_path):
    """One slice of each subject, with two further columns to partition by."""
    table = pd.read_csv(phantoms / "manifest.csv").drop_duplicates("subject").reset_index(drop=True)
    table = table.assign(path=f"{phantoms}/" + table["path"], scanner=table.index % 2, visit=table.index % 2 + 1)
    table.to_csv(tmp_path / "manifest.csv", index=False)
    return table


def start_study(directory, text="", **settings):
    settings = {"task": "mri", "model": "small", "data": "manifest.csv", "rounds": 2} | settings
    lines = [text, "[settings]", *(f"{name} = {json.dumps(value)}" for name, value in settings.items())]
    (directory / "study.toml").write_text("\n".join(lines))
    return run_study(str(directory / "study.toml"), directory / "out")


@pytest.mark.parametrize("column", ["scanner", "visit"])
def test_study_rejects_changed_partition_column(column, manifest, tmp_path):
    rows = start_study(tmp_path, partition=column)["rows"]
    manifest.assign(**{column: manifest.index // 2 % 2 + 1}).to_csv(tmp_path / "manifest.csv", index=False)
    with pytest.raises(UserError, match="input has changed"):
        start_study(tmp_path, partition=column)
    manifest.assign(unused="x").to_csv(tmp_path / "manifest.csv", index=False)
    assert start_study(tmp_path, partition=column)["rows"] == rows


def test_study_rejects_changed_pretrained_weights(manifest, tmp_path, monkeypatch):
    monkeypatch.setattr(MriTask, "pretrained", lambda self: Pretrained("side", "encoder", "first digest"))
    start_study(tmp_path)
    monkeypatch.setattr(MriTask, "pretrained", lambda self: Pretrained("side", "encoder", "second digest"))
    with pytest.raises(UserError, match="input has changed"):
        start_study(tmp_path)


def test_run_fails_when_input_changes_during_study(manifest, tmp_path, monkeypatch):
    def change_manifest():
        manifest.assign(label=manifest["label"].to_numpy()[::-1]).to_csv(tmp_path / "manifest.csv", index=False)

    monkeypatch.setattr(workers.progress, "silence", change_manifest)
    with pytest.raises(TrainingError, match="changed while the study was running"):
        start_study(tmp_path)
    assert not list(tmp_path.glob("out/runs/*/outcome.npz"))


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (CHOOSE, {}, r"needs 10 controls and as many patients, and has 6 control\(s\)"),
        (CHOOSE, {"validation_fraction": 0}, "has 0 control"),
        (f'{CHOOSE}\nbaselines = ["alone"]', {"validation_fraction": 0.25}, "each site alone: too few.* client 0"),
        (f'{CHOOSE}\nchoose_on = "validation_worst_client_loss"', {"validation_fraction": 0.25}, "at each client"),
        ("choose = { split_seed = [0, 1] }", {"validation_fraction": 0.25}, "different validation subjects"),
    ],
)
def test_study_rejects_choice_on_unfit_validation_set(text, settings, message, manifest, tmp_path):
    with pytest.raises(UserError, match=message):
        start_study(tmp_path, text, **settings)
    assert not (tmp_path / "out").exists()


def test_study_rejects_age_and_sex_baseline_without_sex(manifest, tmp_path):
    manifest.drop(columns="sex").to_csv(tmp_path / "manifest.csv", index=False)
    with pytest.raises(UserError, match="the data gives only age"):
        start_study(tmp_path, 'baselines = ["age_sex"]')


def test_study_counts_each_site_alone_towards_run_limit(manifest, tmp_path):
    with pytest.raises(UserError, match="at least 102,000 runs"):
        start_study(tmp_path, f'seeds = {list(range(2000))}\nbaselines = ["alone"]', clients=50)


def test_study_names_constant_models(manifest, tmp_path):
    # One label in ten is a disease, unrelated to the images, so the model predicts health for everyone.
    labels = ["AD" if index % 10 == 0 else "CN" for index in manifest.index]
    manifest.assign(label=labels).to_csv(tmp_path / "manifest.csv", index=False)
    (row,) = start_study(tmp_path, "folds = 2", rounds=8, learning_rate=0.1)["rows"]
    assert row["models"]["predict_one_class"] == 2
    for name in ("table.md", "report.html"):
        assert "(2 of 2 models predict one class)" in (tmp_path / "out" / name).read_text()
    assert pd.read_csv(tmp_path / "out/results.csv")["predicts_one_class"].all()


def test_site_alone_with_few_validation_subjects_is_reported_as_not_tuned(manifest, tmp_path):
    federated, alone = start_study(tmp_path, 'baselines = ["alone"]', partition="scanner", calibrate=True)["rows"]
    assert (federated["models"]["not_tuned"], alone["models"]["not_tuned"]) == (0, 2)
    assert "each site alone (2 of 2 models)" in (tmp_path / "out/table.md").read_text()
