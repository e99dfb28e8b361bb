import os
import shutil

import numpy as np
import pytest
import scipy.signal
import tensorflow as tf
from sounds import RATE, encode, utterance, write

from benchmarks.noise import with_noise
from tff_ad.errors import UserError
from tff_ad.models.flat import FlatModel
from tff_ad.runs.served import SIGNATURE, ServedModel, TrainedModel, save_model
from tff_ad.settings import DataSettings
from tff_ad.task import load_task, run_settings
from tff_ad.tasks.speech.audio import Recording
from tff_ad.tasks.speech.screening import compute_training_limits
from tff_ad.tasks.speech.synthetic import synthesize_recording


def apply_filter(waveform, frequency, kind="lowpass"):
    sections = scipy.signal.butter(12, frequency, kind, fs=RATE, output="sos")
    return np.float32(scipy.signal.sosfilt(sections, waveform))


def create_speech(seed):
    """A synthetic voice with frication, so that it is wideband."""
    voice = synthesize_recording(4, seed)
    envelope = np.convolve(np.abs(voice), np.ones(320) / 320, "same")
    frication = apply_filter(np.random.default_rng(seed).normal(0, 0.15, len(voice)), 3500, "highpass")
    return np.float32(voice + envelope * frication)


def create_notes(chord, harmonic_count, decay=0, gap_seconds=0.2, note_seconds=0.5):
    times = np.arange(round(note_seconds * RATE)) / RATE
    notes = []
    for root in (196, 247, 220, 165, 262, 175):
        partials = ((harmonic, root * ratio * harmonic) for ratio in chord for harmonic in range(1, harmonic_count + 1))
        note = sum(np.sin(2 * np.pi * hertz * times) * np.exp(-decay * (3 + n) * times) / n for n, hertz in partials)
        notes.append(np.pad(0.1 * note * scipy.signal.windows.tukey(len(times), 0.1), (0, round(gap_seconds * RATE))))
    waveform = np.concatenate(notes)
    return np.float32(waveform + np.random.default_rng(0).normal(0, 1e-3, len(waveform)))


def create_siren():
    times = np.arange(4 * RATE) / RATE
    phase = 2 * np.pi * np.cumsum(1000 + 250 * np.sin(2 * np.pi * times)) / RATE
    siren = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 7)) * (times % 1 < 0.7)
    return np.float32(0.1 * siren + np.random.default_rng(0).normal(0, 1e-3, len(times)))


def add_hiss(waveform):
    return with_noise(waveform, "white", 40, 0)


SPEECH = create_speech(9)
TELEPHONE = apply_filter(SPEECH, 3400)
NOISY = with_noise(SPEECH, "white", 10, 0)
VOWEL = utterance(0, 3, seed=9)


@pytest.fixture(scope="module")
def task():
    return load_task(DataSettings(task="speech"))


def create_summed(task, waveforms):
    batches = [task.prepare(Recording(waveform, RATE)).features for waveform in waveforms]

    def sum_batches(term, finalize=None):
        total = sum(term({name: batch[name] for name in task.screening_features}) for batch in batches)
        return finalize(total) if finalize else total

    return sum_batches


def create_signature(task, training_waveforms):
    """The serving function of a constant classifier. Without `training_waveforms`, that of a private model."""
    summed = create_summed(task, training_waveforms) if training_waveforms else None
    respond, spec = task.serving_function(lambda batch: tf.ones_like(batch["pooled"][:, :2]) / 2, summed)
    return tf.function(respond, autograph=False).get_concrete_function(spec)


def get_cause(task, signature, waveform):
    try:
        task.serve(signature, Recording(waveform, RATE))
    except UserError as error:
        return str(error)
    return ""


@pytest.mark.parametrize(
    ("waveform", "cause"),
    [
        (create_notes([1], 1), "pure tones"),
        (create_notes([1, 1.26, 1.5], 1), "pure tones"),
        (create_notes([1], 15), "steadier"),
        (create_notes([1, 1.26, 1.5], 15, decay=1), "steadier"),
        (create_notes([1], 10, gap_seconds=0.03, note_seconds=0.16), "steadier"),
        (create_siren(), "pitch is above"),
    ],
    ids=["tones", "sine chords", "melody", "plucked chords", "fast melody", "siren"],
)
def test_tones_and_music_are_not_prepared(task, waveform, cause):
    with pytest.raises(UserError, match=f"no speech.*{cause}"):
        task.prepare(Recording(waveform, RATE))


def test_saved_model_refuses_input_outside_its_training_range_under_any_path(task, tmp_path):
    network = FlatModel(lambda: task.build_model(2))
    summed = create_summed(task, map(create_speech, range(6)))
    weights = tf.nest.map_structure(np.asarray, network.read())
    trained = TrainedModel(run_settings("speech"), task, ["a", "b"], network, weights, 1.0, True, None, summed)
    directory = tmp_path / os.fsdecode(b"q[5] *? r\xe9sultats") / "1"
    directory.parent.mkdir()
    (sums,) = save_model(trained, directory, 1)
    # The count is of recordings, whatever their numbers of segments.
    np.testing.assert_allclose(sums[0], 6, rtol=1e-5)

    paths_by_cause = {
        "bandwidth is 4": encode(tmp_path / "a.wav", [SPEECH], "wav", "pcm_mulaw", 8000),
        "training range starts at 6900 Hz": write(tmp_path / "b.wav", apply_filter(SPEECH, 4500)),
        "over 4400 Hz": write(tmp_path / "c.wav", add_hiss(TELEPHONE)),
        "under 240 Hz": write(tmp_path / "d.wav", apply_filter(SPEECH, 450, "highpass")),
        "noisiest band": write(tmp_path / "e.wav", NOISY),
        "trained on connected speech": write(tmp_path / "f.wav", utterance(0.5, 2, 0.5, seed=12)),
        "pure tones": write(tmp_path / "g.wav", create_notes([1], 1)),
    }
    accepted, *refused = ServedModel(directory).predict([write(tmp_path / "h.wav", SPEECH), *paths_by_cause.values()])
    assert accepted.shape[1] == 2
    for cause, error in zip(paths_by_cause, refused, strict=True):
        assert cause in str(error)

    plain_copy = shutil.copytree(directory, tmp_path / "plain")
    response = tf.saved_model.load(str(plain_copy)).signatures[SIGNATURE](tf.constant(TELEPHONE))
    assert response["has_speech"]
    assert not response["familiar"]
    assert response["probabilities"].shape == response["segment_probabilities"].shape == (0, 2)
    assert list(response["bandwidth_range"]) == [6900, 8000]

    (directory.parent / "2").mkdir()
    with pytest.raises(UserError, match="the highest version"):
        ServedModel(directory.parent)


@pytest.mark.parametrize(
    ("create_recording", "cause"),
    [
        (lambda seed: apply_filter(create_speech(seed), 3400), "bandwidth is 8000 Hz, and the training range ends"),
        (lambda seed: with_noise(create_speech(seed), "white", 10, seed), "training range ends"),
        (lambda seed: utterance(seed % 2 / 2, 3, seed % 2 / 2, seed=seed), "trained on sustained vowels"),
    ],
    ids=["telephone", "noise", "vowels"],
)
def test_model_accepts_what_it_was_trained_on(task, create_recording, cause):
    signature = create_signature(task, [create_recording(seed) for seed in range(6)])
    assert [get_cause(task, signature, create_recording(seed)) for seed in (8, 9)] == ["", ""]
    assert cause in get_cause(task, signature, SPEECH)


def test_private_and_stored_models_apply_fixed_limits(task):
    def respond_as_format_2(waveform):
        return {"has_speech": True, "segment_probabilities": tf.ones([1, 2])}

    for signature in (create_signature(task, []), respond_as_format_2):
        assert [get_cause(task, signature, waveform) for waveform in (SPEECH, VOWEL)] == ["", ""]
        assert "under the limit of 6000 Hz" in get_cause(task, signature, apply_filter(SPEECH, 3000))
        assert "under the limit of 18.0 dB" in get_cause(task, signature, NOISY)
        assert "pure tones" in get_cause(task, signature, create_notes([1], 1))


def test_withheld_sums_give_no_training_range():
    assert compute_training_limits(lambda term: np.zeros((3, 6))) == []


def test_private_run_is_trained_only_within_its_limits():
    private_task = load_task(run_settings("speech", dp_epsilon=3, min_snr=5))
    assert len(private_task.prepare(Recording(NOISY, RATE)).features["frames"])
    with pytest.raises(UserError, match="--min_bandwidth"):
        private_task.prepare(Recording(apply_filter(SPEECH, 3000), RATE))
