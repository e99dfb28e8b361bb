import json
import os
import shutil
import subprocess
import sys
import unittest.mock

import librosa
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import scipy.special
from huggingface_hub.errors import RemoteEntryNotFoundError
from sounds import RATE, utterance

from tff_ad.errors import UserError
from tff_ad.runs.evaluate import evaluate
from tff_ad.runs.export import export
from tff_ad.runs.served import ServedModel
from tff_ad.runs.train import train
from tff_ad.settings import DataSettings
from tff_ad.task import load_task, run_settings
from tff_ad.tasks.speech.audio import Recording
from tff_ad.tasks.speech.encoder import Encoder
from tff_ad.tasks.speech.pretrained import find_checkpoint

WIDTH, HEADS, LAYERS = 16, 2, 2
PLAIN_TENSORFLOW = """
import sys, soundfile, tensorflow as tf
serve = tf.saved_model.load(sys.argv[1]).signatures["serving_default"]
answer = serve(waveform=tf.constant(soundfile.read(sys.argv[2], dtype="float32")[0]))
assert not {"tff_ad", "tensorflow_io", "safetensors"} & set(sys.modules)
print(float(answer["probabilities"][0, 1]))
"""
OWN_MODEL = """
from tensorflow import keras

def build(classes):
    embedding = keras.Input((16,))
    return keras.Model({"embedding": embedding}, keras.layers.Dense(classes, "softmax")(embedding))
"""


def write_checkpoint(folder, seed=0):
    shapes = {"conv1.weight": (WIDTH, 80, 3), "conv2.weight": (WIDTH, WIDTH, 3), "layer_norm.weight": (WIDTH,)}
    for layer in (f"layers.{number}" for number in range(LAYERS)):
        shapes |= {f"{layer}.self_attn.{part}_proj.weight": (WIDTH, WIDTH) for part in ("q", "k", "v", "out")}
        shapes |= {f"{layer}.{norm}_layer_norm.weight": (WIDTH,) for norm in ("self_attn", "final")}
        shapes |= {f"{layer}.fc1.weight": (4 * WIDTH, WIDTH), f"{layer}.fc2.weight": (WIDTH, 4 * WIDTH)}
    shapes |= {name.replace("weight", "bias"): shape[:1] for name, shape in shapes.items() if "k_proj" not in name}
    generator = np.random.default_rng(seed)
    shapes["embed_positions.weight"] = (1500, WIDTH)
    weights = {name: np.float32(generator.normal(0, 0.2, shape)) for name, shape in shapes.items()}
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file({f"model.encoder.{n}": w for n, w in weights.items()}, folder / "model.safetensors")
    config = {"encoder_layers": LAYERS, "encoder_attention_heads": HEADS, "d_model": WIDTH, "num_mel_bins": 80}
    (folder / "config.json").write_text(json.dumps(config))
    return weights


@pytest.fixture
def encoder(tmp_path):
    write_checkpoint(tmp_path / "random")
    return tmp_path / "random"


def reference(weights, samples):
    """The published description, in NumPy and librosa."""

    def dense(name, rows):
        return rows @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(name, rows):
        standard = (rows - rows.mean(1, keepdims=True)) / np.sqrt(rows.var(1, keepdims=True) + 1e-5)
        return standard * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def gelu(rows):
        return rows * scipy.special.ndtr(rows)

    mels = librosa.feature.melspectrogram(y=samples, sr=RATE, n_fft=400, hop_length=160, n_mels=80, pad_mode="reflect")
    logarithms = np.log10(np.maximum(mels[:, :-1], 1e-10)).T
    states = np.maximum(logarithms, logarithms.max() - 8) / 4 + 1
    for name, stride in (("conv1", 1), ("conv2", 2)):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(states, ((1, 1), (0, 0))), 3, 0)[::stride]
        states = gelu(np.einsum("tik,oik->to", windows, weights[f"{name}.weight"]) + weights[f"{name}.bias"])
    states = states + weights["embed_positions.weight"][: len(states)]
    for layer in (f"layers.{number}" for number in range(LAYERS)):
        rows = norm(f"{layer}.self_attn_layer_norm", states)
        q, k, v = (dense(f"{layer}.self_attn.{part}_proj", rows).reshape(len(rows), HEADS, -1) for part in "qkv")
        shares = scipy.special.softmax(np.einsum("thd,shd->hts", q, k) / np.sqrt(WIDTH / HEADS), 2)
        states = states + dense(f"{layer}.self_attn.out_proj", np.einsum("hts,shd->thd", shares, v).reshape(-1, WIDTH))
        states = states + dense(f"{layer}.fc2", gelu(dense(f"{layer}.fc1", norm(f"{layer}.final_layer_norm", states))))
    return norm("layer_norm", states)


def test_encoder_matches_the_published_description(tmp_path):
    weights, samples = write_checkpoint(tmp_path), utterance(0.5, 1.2, 0.3)
    states = Encoder(find_checkpoint(str(tmp_path)), LAYERS)(samples)
    np.testing.assert_allclose(states, reference(weights, samples), atol=1e-3)


def test_embedding_is_of_the_sound_around_a_segment_at_any_level(encoder):
    task = load_task(DataSettings(task="speech", model="whisper", task_options={"encoder": str(encoder)}))
    first, second = (utterance(*[0.5, 0.8] * 28, 0.5, seed=seed) for seed in (0, 9))
    joined, quiet, alone = (
        task.prepare(Recording(waveform, RATE)).features["embedding"]
        for waveform in (np.r_[first, second], np.r_[first, second] / 100, second)
    )
    np.testing.assert_allclose(quiet, joined, atol=1e-2)
    np.testing.assert_allclose(joined.std(1), 1, atol=1e-2)
    distances = np.linalg.norm(joined - alone.mean(0), axis=1)
    assert np.median(distances[-20:]) < 0.6 * distances[:20].min()


@pytest.mark.long
def test_export_holds_the_encoder_and_a_run_resumes_with_no_other(encoder, voices, tmp_path):
    settings, run = run_settings("speech", "whisper", encoder=str(encoder), rounds=2), tmp_path / "run"
    summary = train(settings, run)
    assert summary["pretrained"]["sha256"] == find_checkpoint(str(encoder)).sha256
    write_checkpoint(encoder, seed=1)
    with pytest.raises(UserError, match="other data or code"):
        train(settings, run)

    shutil.rmtree(encoder)
    export(run, tmp_path / "model")
    expected = pd.read_csv(run / "predictions.csv")
    answers = ServedModel(tmp_path / "model").predict([voices / path for path in expected["path"]])
    np.testing.assert_allclose([rows[:, 1].mean() for rows in answers], expected["p_AD"], atol=1e-5)
    assert evaluate(run, voices)["test"]["subject"]["auc"] == summary["test"]["subject"]["auc"]
    command = [sys.executable, "-c", PLAIN_TENSORFLOW, tmp_path / "model", voices / expected["path"][0]]
    printed = subprocess.run(command, capture_output=True, check=True).stdout
    assert float(printed) == pytest.approx(expected["p_AD"][0], abs=1e-5)
    assert str(tmp_path) not in (tmp_path / "model/assets.extra/tff_ad.json").read_text()


def test_own_model_takes_the_embedding_and_trains_privately(encoder, tmp_path):
    (tmp_path / "own.py").write_text(OWN_MODEL)
    given = {"encoder": str(encoder), "keras_model": f"{tmp_path}/own.py:build", "dp_epsilon": 8, "rounds": 1}
    assert train(run_settings("speech", "whisper", **given), tmp_path / "run")["privacy"]["epsilon"] <= 8


def test_unusable_checkpoints_are_named(encoder, monkeypatch):
    def refuse(*arguments):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    with pytest.raises(UserError, match="could not be downloaded"):
        find_checkpoint("nobody/nothing")
    with pytest.raises(UserError, match=r"a folder with config\.json"):
        find_checkpoint(str(encoder.parent))
    os.truncate(encoder / "model.safetensors", 5000)
    with pytest.raises(UserError, match="damaged"):
        find_checkpoint(str(encoder)).weights(LAYERS)


def test_sharded_checkpoint_is_read_from_a_directory_and_from_the_hub(encoder, monkeypatch):
    expected = find_checkpoint(str(encoder)).weights(LAYERS)
    weights = safetensors.numpy.load_file(encoder / "model.safetensors")
    (encoder / "model.safetensors").unlink()
    weight_map = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(weights)}
    for shard in set(weight_map.values()):
        safetensors.numpy.save_file({n: w for n, w in weights.items() if weight_map[n] == shard}, encoder / shard)
    weight_map["model.decoder.layer_norm.bias"] = "decoder-only.safetensors"
    (encoder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))

    def download(repository, name):
        if not (encoder / name).is_file():
            raise RemoteEntryNotFoundError(name, response=unittest.mock.MagicMock())
        return encoder / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    for name in (str(encoder), "nobody/sharded"):
        np.testing.assert_equal(find_checkpoint(name).weights(LAYERS), expected)
    (encoder / "model-1.safetensors").unlink()
    with pytest.raises(UserError, match=r"shard model-1\.safetensors.* is missing"):
        find_checkpoint(str(encoder))
    (encoder / "model.safetensors.index.json").unlink()
    with pytest.raises(UserError, match=r"has no model\.safetensors"):
        find_checkpoint("nobody/sharded")


def test_real_encoder_tells_fluent_from_halting_speakers(real_data, tmp_path):
    try:
        find_checkpoint("tiny")
    except UserError:
        pytest.skip("whisper-tiny cannot be downloaded here")
    root = real_data / "speech-fluency"
    files = pd.read_csv(root / "manifest.csv").groupby("subject").head(1)
    files.assign(path=f"{root}/" + files["path"]).to_csv(tmp_path / "manifest.csv", index=False)
    settings = run_settings("speech", "whisper", data=str(tmp_path / "manifest.csv"), test_fraction=0.4)
    assert train(settings, tmp_path / "run")["test"]["subject"]["auc"] > 0.7
