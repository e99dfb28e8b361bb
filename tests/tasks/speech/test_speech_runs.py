import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from commands import tff_ad
from sounds import write

from tff_ad.cohorts.augmentation import TrainingExamples
from tff_ad.cohorts.cohort import load_cohort
from tff_ad.errors import UserError
from tff_ad.reports.caveats import result_caveats
from tff_ad.runs.client_datasets import ClientDatasets, Participant
from tff_ad.runs.federation import Federation
from tff_ad.runs.train import train
from tff_ad.settings import DataSettings
from tff_ad.task import load_task, resolved, run_settings

PLAIN_TENSORFLOW = """
import json, sys, soundfile, tensorflow as tf
serve = tf.saved_model.load(sys.argv[1]).signatures["serving_default"]
answers = [serve(waveform=tf.constant(soundfile.read(path, dtype="float32")[0])) for path in sys.argv[2:]]
assert not {"tff_ad", "tensorflow_federated", "tensorflow_io"} & set(sys.modules)
print(json.dumps([[bool(answer["has_speech"]), answer["probabilities"].numpy().tolist()] for answer in answers]))
"""


@pytest.mark.long
def test_paper_model_is_served_from_raw_files(voices, tmp_path):
    run = tmp_path / "run"
    given = {"algorithm": "qfedavg", "rounds": 1, "local_epochs": 1, "pause_seconds": 3, "augment": False}
    summary = train(run_settings("speech", "paper", **given), run)
    assert not any(check["predicts"] for check in summary["data"]["confounds"].values())
    expected = pd.read_csv(run / "predictions.csv")
    paths = [*(voices / path for path in expected["path"]), write(tmp_path / "silent.wav", np.zeros(8000))]

    done = tff_ad("predict", f"--model={run}", *paths, status=2)
    np.testing.assert_allclose(pd.read_csv(io.StringIO(done.stdout))["p_AD"], [*expected["p_AD"], np.nan], atol=1e-5)
    assert "silent.wav: no speech" in done.stderr

    command = [sys.executable, "-c", PLAIN_TENSORFLOW, run / "saved_model", *paths]
    *spoken, silent = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    np.testing.assert_allclose([rows[0][1] for _, rows in spoken], expected["p_AD"], atol=1e-5)
    assert silent == [False, []]


def test_copies_follow_their_originals_and_only_they_are_trained_on(monkeypatch):
    settings = DataSettings(task="speech", task_options={"noise_snr": 100})
    task = load_task(settings)
    cohort = load_cohort(task, settings)
    rows, loaded, load = np.array([1, 3, len(cohort.examples) - 2]), [], task.load
    monkeypatch.setattr(task, "load", lambda path, detail: loaded.append(path.name) or load(path, detail))
    examples = TrainingExamples(task, cohort, rows, 1)
    numbers, origins = examples.with_copies(rows)
    features = examples.read(["mfcc", "pauses"], numbers)
    assert loaded == ["synthetic-000.flac", "synthetic-059.flac"]
    assert list(origins) == [*rows, *rows.repeat(3)]
    np.testing.assert_array_equal(features["pauses"][3:], cohort.features["pauses"][rows].repeat(3, 0))
    np.testing.assert_allclose(features["mfcc"][3::3], cohort.features["mfcc"][rows], atol=0.01)


@pytest.mark.long
def test_default_model_learns_the_true_labels_and_not_shuffled_ones(voices, tmp_path):
    manifest = pd.read_csv(voices / "manifest.csv").assign(path=lambda table: f"{voices}/" + table["path"])

    def auc(labels, seed):
        manifest.assign(label=labels).to_csv(tmp_path / "manifest.csv", index=False)
        given = {"rounds": 8, "seed": seed, "test_fraction": 0.5, "task_options": {"augment": False}}
        settings = run_settings("speech", data=str(tmp_path / "manifest.csv"), **given)
        return train(settings, tmp_path / f"run{seed}")["test"]["subject"]["auc"]

    assert auc(manifest["label"], 9) > 0.85
    shuffled = [auc(np.random.default_rng(seed).permutation(manifest["label"]), seed) for seed in range(3)]
    assert np.mean(shuffled) == pytest.approx(0.5, abs=0.15)


def test_real_recordings_are_learned_and_their_confound_is_stated(real_data, tmp_path):
    data = str(real_data / "speech-parkinson")
    summary = train(run_settings("speech", data=data, task_options={"augment": False}), tmp_path)
    assert summary["test"]["subject"]["auc"] >= 0.9
    assert any(line.startswith("CONFOUNDED") and "silence alone" in line for line in result_caveats(summary))
    assert summary["data"]["confounds"]["site"] == {"not_checkable": "not in the data"}


def test_people_weigh_equally_however_long_they_speak():
    settings = resolved(run_settings("speech", augment=False))
    task = load_task(settings)
    federation = Federation.divide(load_cohort(task, settings), settings)
    clients = [Participant(*client) for client in enumerate(federation.partition.training_rows())]
    datasets = ClientDatasets(task, federation, settings, False).of_round(clients, {"pooled": None}, 1)
    held = [dataset.get_single_element() for dataset in datasets]
    subjects = federation.cohort.examples["subject"].to_numpy()[np.concatenate([client.rows for client in clients])]
    by_subject = pd.Series(np.concatenate([element["weights"] for element in held])).groupby(subjects)
    assert by_subject.size().nunique() > 1
    np.testing.assert_allclose(by_subject.sum(), by_subject.size().mean(), rtol=1e-5)
    np.testing.assert_allclose([e["share"] for e in held], [np.mean(e["weights"]) for e in held], rtol=1e-5)


def test_clients_follow_any_columns(voices, tmp_path):
    files = pd.read_csv(voices / "manifest.csv").assign(path=lambda table: f"{voices}/" + table["path"])
    files["Microphone"] = np.resize(["desk", "DESK", "lapel"], len(files))
    files.to_csv(tmp_path / "manifest.csv", index=False)

    def clients(partition):
        settings = resolved(run_settings("speech", data=str(tmp_path), partition=partition, age_bands="70"))
        dealt = Federation.divide(load_cohort(load_task(settings), settings), settings).partition
        return set(dealt.names)

    assert clients("microphone,age") == {f"{a}, {b}" for a in ("DESK", "lapel") for b in ("under 70", "70 and over")}
    with pytest.raises(UserError, match=r"--partition=room: .* microphone"):
        clients("room")


def test_run_from_before_a_setting_resumes_as_it_began(tmp_path):
    given = {"rounds": 1, "augment": False}
    before = train(run_settings("speech", detector="level", subject_weights=False, **given), tmp_path)
    record = json.loads((tmp_path / "run.json").read_text())
    del record["settings"]["subject_weights"], record["settings"]["task_options"]["detector"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert train(run_settings("speech", **given), tmp_path)["test"] == before["test"]
