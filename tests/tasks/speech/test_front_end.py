import av
import librosa
import numpy as np
import pytest
import scipy.signal
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from sounds import RATE, utterance, write

from benchmarks.noise import with_noise
from tff_ad.errors import UserError
from tff_ad.settings import DataSettings
from tff_ad.task import load_task
from tff_ad.tasks.speech.audio import Recording, read_recording
from tff_ad.tasks.speech.augmentation import augmented
from tff_ad.tasks.speech.features import mfcc
from tff_ad.tasks.speech.segmentation import segment

PATTERN = (0.5, 0.8, 0.6, 2.4, 0.4)


@pytest.fixture(scope="module")
def task():
    return load_task(DataSettings(task="speech"))


def prepared(task, waveform):
    return task.prepare(Recording(np.float32(waveform), RATE)).features


def test_mfccs_match_librosa(voices):
    samples = read_recording(voices / "synthetic-000.flac").waveform[:32000] * 20
    # librosa centres the window in the FFT's frame, and draws its triangles in hertz instead of mels.
    options = {"n_fft": 512, "win_length": 400, "hop_length": 160, "center": False, "htk": True, "norm": None}
    mels = librosa.feature.melspectrogram(y=np.pad(samples, (56, 296)), sr=RATE, n_mels=26, **options)
    expected = librosa.feature.mfcc(S=np.log(mels + 1e-4), n_mfcc=13).T
    assert expected.std(0).min() > 0.4
    np.testing.assert_allclose(mfcc(tf.constant(samples)), expected, atol=0.08)


find = tf.function(lambda waveform: segment(waveform, 10), input_signature=[tf.TensorSpec([None])])


def speech_frames(waveform):
    found, covered = find(np.float32(waveform)), np.zeros(len(waveform) // 160 + 1, int)
    for start, length in zip(found.starts, found.lengths, strict=True):
        assert length <= 100
        covered[start : start + length] += 1
    return covered[:-1]


@given(st.lists(st.tuples(st.integers(40, 120), st.integers(25, 330)), min_size=1, max_size=4))
def test_segments_cover_the_speech_and_last_at_most_a_second(pairs):
    frames = [*np.ravel(pairs), 40]
    covered, truth = speech_frames(utterance(*np.divide(frames, 100))), np.repeat(np.arange(len(frames)) % 2, frames)
    assert (covered[truth == 1] == 1).all()
    # A phrase is extended by 140 ms, and smoothing adds a little.
    assert 14 * len(pairs) <= covered[truth == 0].sum() <= 21 * len(pairs)


def test_pause_matrix_has_the_four_states_and_is_padded_at_the_end():
    rows = find(utterance(0.44, 0.27, 0.41)).pauses.numpy()[0]
    assert list(rows[:8].argmax(1)) == [0, 0, 2, 1, 1, 3, 0, 0]
    assert list(rows.sum(1)) == [1] * 8 + [0] * 2


@pytest.mark.parametrize("kind", ["pink", "white", "hum"])
def test_noise_is_not_taken_for_pauses(real_data, kind):
    paths = sorted((real_data / "speech-fluency").rglob("*.ogg"))[::40]
    clean = [np.trim_zeros(read_recording(path).waveform) for path in paths]
    noisy = [with_noise(waveform, kind, 10, seed) for seed, waveform in enumerate(clean)]
    before, after = (np.concatenate(list(map(speech_frames, sounds))) for sounds in (clean, noisy))
    assert after.mean() == pytest.approx(before.mean(), abs=0.05)


def test_signal_to_noise_ratio_follows_the_noise(task):
    noisy = [with_noise(utterance(*PATTERN), "white", ratio, 0) for ratio in (10, 20)]
    ratios = [task.prepare(Recording(waveform, RATE)).traits["signal-to-noise ratio"] for waveform in noisy]
    np.testing.assert_allclose(ratios, [10, 20], atol=1.5)


def test_vowel_held_from_end_to_end_is_speech():
    wavering = np.convolve(np.random.default_rng(0).normal(size=3 * RATE), np.ones(1600) / 40, "same")
    phase = 2 * np.pi * np.cumsum(130 + 1.5 * wavering) / RATE
    assert speech_frames(sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 30))).all()


@pytest.mark.parametrize("change", [lambda w: w * 1e-4, lambda w: w * 32768, lambda w: np.pad(w, (777, 50_000))])
def test_level_and_padding_change_no_feature(task, change):
    plain, changed = prepared(task, utterance(*PATTERN)), prepared(task, change(utterance(*PATTERN)))
    for name in plain:
        np.testing.assert_allclose(changed[name], plain[name], atol=2e-3)


NOISE = np.random.default_rng(0).normal(0, 0.1, 3 * RATE)
SPEECHLESS = {
    "empty": np.zeros(0),
    "wholly silent": np.zeros(RATE),
    "under 0.15 s": utterance(0, 0.004),
    "steady noise": NOISE,
    "only steady noise": scipy.signal.lfilter([1], [1, -0.995], NOISE),
    "tone or hum": np.sin(np.arange(RATE) / 10),
    "no pitch": NOISE * np.repeat([0.01, 1, 0.01, 1, 0.01, 1], RATE // 2),
    "clicks": utterance(1, 0.03, 1),
}


@pytest.mark.parametrize("cause", SPEECHLESS)
def test_sound_without_speech_is_refused_with_the_cause(task, cause):
    with pytest.raises(UserError, match=f"no speech.*{cause}"):
        prepared(task, SPEECHLESS[cause])


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype"),
    [
        ("a.wav", 16_000, 1, "PCM_16"),
        ("a.WAV", 44_100, 2, "FLOAT"),
        ("a.wav", 8_000, 5, "PCM_24"),
        ("a.flac", 48_000, 2, None),
        ("a.mp3", 22_050, 2, None),
        ("a.ogg", 32_000, 1, None),
        ("a.m4a", 44_100, 1, None),
    ],
)
def test_every_format_gives_the_same_segments(task, tmp_path, name, rate, channels, subtype):
    waveform = utterance(*PATTERN, rate=rate)
    if name.endswith("m4a"):
        with av.open(tmp_path / name, "w") as container:
            stream = container.add_stream("aac", rate, layout="mono")
            frame = av.AudioFrame.from_ndarray(waveform[None], "fltp", "mono")
            frame.rate = rate
            container.mux([*stream.encode(frame), *stream.encode(None)])
    else:
        write(tmp_path / name, np.tile(waveform[:, None], channels), rate, subtype=subtype)
    recording = task.load(tmp_path / name)
    assert recording.original_rate == rate
    assert len(recording.waveform) / RATE == pytest.approx(sum(PATTERN), abs=0.06)
    np.testing.assert_allclose(task.prepare(recording).features["frames"], [98, 86, 86, 86], atol=3)


def test_augmentations_add_noise_move_the_pitch_and_roll():
    tones = [np.float32(np.sin(2 * np.pi * 440 * np.arange(length) / RATE)) for length in range(8000, 16000, 400)]
    copies = augmented(tones, 15, np.random.default_rng(0))
    steps = set()
    for tone, noisy, shifted, rolled in zip(tones, copies[::3], copies[1::3], copies[2::3], strict=True):
        assert 10 * np.log10(tone.var() / (noisy - tone).var()) == pytest.approx(15, abs=0.3)
        assert len(shifted) == len(tone)
        steps.add(round(12 * np.log2(np.abs(np.fft.rfft(shifted, RATE)).argmax() / 440), 1))
        np.testing.assert_array_equal(rolled, np.concatenate([tone[-1600:], tone[:-1600]]))
    assert steps == {-2, -1, 1, 2}
