import itertools
import json
import shutil
import stat

import filelock
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tff_ad.errors import TrainingError, UserError
from tff_ad.models.flat import has_bfloat16
from tff_ad.reports.caveats import result_caveats
from tff_ad.runs.process_cache import RunCache
from tff_ad.runs.train import train
from tff_ad.runs.training import training
from tff_ad.storage.history import read_history
from tff_ad.task import run_settings


def fit(out, **given):
    return train(run_settings("mri", **{"rounds": 4, "clients_per_round": 3, **given}), out)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return out, fit(out)


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def test_run_folder_agrees_with_itself(finished):
    out, summary = finished
    assert json.loads((out / "summary.json").read_text()) == summary
    split, rounds, predictions = (pd.read_csv(out / f"{name}.csv") for name in ("split", "rounds", "predictions"))
    assert split.groupby("subject")["split"].nunique().max() == 1
    assert set(predictions["path"]) == set(split["path"][split["split"] == "test"])
    assert summary["test"]["example"]["accuracy"] == pytest.approx(np.mean(predictions.eval("label == predicted")))
    subjects = predictions.groupby(["label", "subject"])["p_Non_Demented"].mean().reset_index()
    auc = metrics.roc_auc_score(subjects["label"] != "Non_Demented", -subjects["p_Non_Demented"])
    assert summary["test"]["subject"]["auc"] == pytest.approx(auc)
    by_client = predictions.merge(split, on="path").eval("right = label == predicted").groupby("client")["right"]
    assert summary["fairness"]["worst_10"] == pytest.approx(by_client.mean().min())
    assert list(rounds.columns[:5]) == ["round", "examples", "train_seconds", "seconds", "bytes"]
    events = EventAccumulator(str(out / "events")).Reload().Scalars("validation_loss")
    assert [event.value for event in events] == pytest.approx(list(rounds["validation_loss"]))
    assert any("SYNTHETIC" in line for line in result_caveats(summary))


def test_raising_rounds_continues_to_the_same_model(tmp_path):
    fit(tmp_path / "staged", algorithm="fedyogi", rounds=2)
    early = (tmp_path / "staged/rounds.csv").read_text()
    staged, direct = (fit(tmp_path / name, algorithm="fedyogi") for name in ("staged", "direct"))
    assert staged["weights_sha256"] == direct["weights_sha256"]
    assert (tmp_path / "staged/rounds.csv").read_text().startswith(early)
    assert list(pd.read_csv(tmp_path / "staged/rounds.csv")["round"]) == [1, 2, 3, 4]


def test_damaged_checkpoint_is_trained_again(finished, copy):
    with (copy / "checkpoints/round-000004.npz").open("r+b") as stream:
        stream.seek(20_000)
        stream.write(b"damage")
    assert fit(copy)["weights_sha256"] == finished[1]["weights_sha256"]
    assert list(pd.read_csv(copy / "rounds.csv")["round"]) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("given", "message"), [({"seed": 1}, "--seed is 0 there, 1 here"), ({"rounds": 3}, "already has 4")]
)
def test_other_settings_are_refused_and_nothing_changes(copy, given, message):
    before = contents(copy)
    with pytest.raises(UserError, match=message):
        fit(copy, **given)
    assert contents(copy) == before


def test_moved_data_is_accepted_and_changed_data_is_not(finished, copy, phantoms, tmp_path):
    data = shutil.copytree(phantoms, tmp_path / "data")
    assert fit(copy, data=str(data))["weights_sha256"] == finished[1]["weights_sha256"]
    with next(data.rglob("*.png")).open("ab") as stream:
        stream.write(b"\0")
    with pytest.raises(UserError, match="other data"):
        fit(copy, data=str(data))


def test_foreign_or_busy_folder_is_refused(copy, tmp_path):
    with pytest.raises(UserError, match="not a run folder"):
        fit(tmp_path)
    with filelock.FileLock(copy / ".lock"), pytest.raises(UserError, match="in use"):
        fit(copy)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"learning_rate": 1e12}, "no client was usable"),
        ({"algorithm": "fedopt", "server_learning_rate": 1e30}, "the model diverged"),
    ],
)
def test_divergence_in_the_first_round_saves_nothing(tmp_path, given, cause):
    with pytest.raises(TrainingError, match=f"Round 1 failed: {cause}"):
        fit(tmp_path, **given)
    assert not [*tmp_path.glob("checkpoints/*"), *tmp_path.glob("saved_model"), *tmp_path.glob("summary.json")]


def test_later_divergence_keeps_the_last_good_checkpoint(tmp_path):
    with pytest.raises(TrainingError, match="checkpoint of round") as stop:
        fit(tmp_path, algorithm="fedopt", server_learning_rate=1e4, rounds=20)
    last = sorted(tmp_path.glob("checkpoints/*"))[-1]
    assert f"round {int(last.stem[-6:])} is kept" in str(stop.value)
    assert all(np.isfinite(array).all() for array in np.load(last).values())
    assert not (tmp_path / "saved_model").exists()


def test_shared_subjects_and_empty_clients_are_stated(tmp_path):
    given = {"partition": "dirichlet", "dirichlet_alpha": 0.05, "clients": 12, "clients_per_round": 2, "model": "small"}
    summary = fit(tmp_path, split="example", rounds=6, **given)
    holders = pd.read_csv(tmp_path / "split.csv").query("split == 'train'")["client"].nunique()
    assert list(pd.read_csv(tmp_path / "rounds.csv")["usable_clients"]) == [2] * 6
    assert f"took no part: {12 - holders} of 12" in " ".join(result_caveats(summary))
    assert "SUBJECTS ARE SHARED" in result_caveats(summary)[0]


def test_early_stopping_keeps_the_best_round_also_after_its_checkpoint_is_lost(tmp_path):
    given = {"model": "small", "learning_rate": 3, "early_stopping": True, "rounds": 12}
    with RunCache() as run_cache:

        def kept(out, **changes):
            with training(run_cache, run_settings("mri", **given | changes), tmp_path / out) as trained_run:
                return trained_run.kept_round, trained_run.model.weights.trainable.tolist()

        best, weights = kept("stopped")
        assert best == pd.read_csv(tmp_path / "stopped/rounds.csv")["validation_subject_loss"].argmin() + 1 < 11
        assert kept("short", rounds=best, early_stopping=False) == (best, weights)
        (tmp_path / f"stopped/checkpoints/round-{best:06d}.npz").unlink()
        assert kept("stopped") == (best, weights)


def test_each_sites_own_copy_is_tested_on_its_own_subjects(phantoms, tmp_path):
    # One site means the opposite by its labels, which no shared model can serve.
    files = pd.read_csv(phantoms / "manifest.csv").assign(path=lambda table: f"{phantoms}/" + table["path"])
    files["label"] = np.where((files["label"] == "Non_Demented") ^ (files["site"] == "west"), "control", "ill")
    files.to_csv(tmp_path / "manifest.csv", index=False)
    given = {"model": "small", "partition": "site", "finetune_epochs": 30, "class_weights": True}
    summary = fit(tmp_path / "run", data=str(tmp_path / "manifest.csv"), **given)
    assert summary["fairness"]["worst_10"] < 0.5 < 0.65 < summary["finetuned"]["fairness"]["worst_10"]
    assert "Fine-tuned at each client" in (tmp_path / "run/report.html").read_text()


@pytest.mark.skipif(not has_bfloat16(), reason="this processor has no bfloat16")
def test_bfloat16_trains_nearly_the_same_model(finished, tmp_path):
    assert fit(tmp_path, precision="bfloat16")["weights_sha256"] != finished[1]["weights_sha256"]
    ours, theirs = (pd.read_csv(folder / "predictions.csv")["p_Non_Demented"] for folder in (tmp_path, finished[0]))
    np.testing.assert_allclose(ours, theirs, atol=0.05)


def test_files_that_name_patients_are_the_owners_alone(finished):
    names = ("split.csv", "predictions.csv", "summary.json", "report.html", "seen.npz", "flags.cfg", "run.json")
    assert {stat.S_IMODE((finished[0] / name).stat().st_mode) for name in names} == {0o600}


def test_finished_model_is_not_replaced_by_one_with_less_training(copy):
    (copy / "rounds.csv").unlink()
    with pytest.raises(UserError, match="already has 4"):
        fit(copy, rounds=2)


def test_history_that_a_spreadsheet_saved_again_is_read_or_named(copy):
    path, expected = copy / "rounds.csv", read_history(copy)
    whole = path.read_text()
    saved = pd.read_csv(path, float_precision="round_trip")[::-1].to_csv(index=False, sep=";", decimal=",")
    path.write_text(saved.replace("\n", "\r\n").rstrip(), "utf-8-sig")
    assert read_history(copy) == expected
    for cut in range(len(whole.splitlines()[-1])):
        path.write_text(whole + ("5" + whole.splitlines()[-1][1:])[:cut])
        assert read_history(copy)[:4] == expected
    for text in (whole.replace("\n2,", "\n02.Jan,"), whole.replace("\n2,", "\n3,"), "Sheet1\n\n"):
        path.write_text(text)
        with pytest.raises(UserError, match=r"rounds\.csv"):
            read_history(copy)


def test_round_in_which_everyone_drops_out_changes_nothing(tmp_path):
    given = {"algorithm": "fedopt", "clients": 2, "client_dropout": 0.7, "rounds": 12, "seed": 1}
    with RunCache() as run_cache, training(run_cache, run_settings("mri", "small", **given), tmp_path) as trained_run:
        pairs = list(itertools.pairwise(trained_run.history))
    assert any(before["usable_clients"] and not row["usable_clients"] for before, row in pairs)
    assert all(
        (row["validation_loss"] != before["validation_loss"]) == (row["usable_clients"] > 0) for before, row in pairs
    )


def test_site_with_only_test_subjects_keeps_the_shared_model(phantoms, tmp_path):
    files = pd.read_csv(phantoms / "manifest.csv").assign(path=lambda table: f"{phantoms}/" + table["path"])
    files.assign(split=np.where(files["site"] == "west", "test", "train")).to_csv(tmp_path / "m.csv", index=False)
    given = {"model": "small", "partition": "site", "finetune_epochs": 1, "clients_per_round": None}
    summary = fit(tmp_path / "run", data=str(tmp_path / "m.csv"), **given)
    assert summary["finetuned"]["test"]["subject"]["auc"] == summary["test"]["subject"]["auc"]
