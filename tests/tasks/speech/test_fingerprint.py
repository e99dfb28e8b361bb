"""Copies of a recording, on the synthetic voices."""

import io

import av
import numpy as np
import pandas as pd
import pytest
import scipy.signal
import soundfile

from tff_ad.cohorts.cohort import load_cohort
from tff_ad.runs.seen import read_seen, recognise_seen, record_seen
from tff_ad.settings import DataSettings
from tff_ad.task import load_task
from tff_ad.tasks.speech import fingerprint
from tff_ad.tasks.speech.audio import RATE
from tff_ad.tasks.speech.fingerprint import compute_fingerprint, link_recordings, recognise_recordings


@pytest.fixture(scope="module")
def waveforms(voices):
    return [soundfile.read(path, dtype="float32")[0] for path in sorted(voices.glob("*.flac"))[:12]]


def compute_fingerprints(waveforms):
    return np.fromiter((compute_fingerprint(np.float32(waveform)) for waveform in waveforms), object)


def transcode(waveform, codec, container_format, rate):
    stream = io.BytesIO()
    with av.open(stream, "w", container_format) as container:
        encoder = container.add_stream(codec, rate, layout="mono", bit_rate=32_000)
        frame = av.AudioFrame.from_ndarray(waveform[None], "flt", "mono")
        frame.rate = RATE
        container.mux([*encoder.encode(frame), *encoder.encode(None)])
    stream.seek(0)
    return scipy.signal.resample_poly(soundfile.read(stream)[0], RATE, rate)


@pytest.mark.parametrize(
    "alter",
    [
        pytest.param(lambda waveform: transcode(waveform, "libmp3lame", "mp3", 22_050), id="mp3"),
        pytest.param(lambda waveform: transcode(waveform, "pcm_mulaw", "wav", 8000), id="mu-law at 8 kHz"),
        pytest.param(lambda waveform: -0.01 * waveform, id="gain"),
        pytest.param(lambda waveform: waveform[2 * RATE + 61 : 6 * RATE], id="trim"),
        pytest.param(lambda waveform: np.concatenate(np.array_split(waveform, 7)[::2]), id="cuts"),
    ],
)
def test_only_altered_copies_are_recognised(waveforms, alter):
    is_copy = recognise_recordings(compute_fingerprints(waveforms[:4]), compute_fingerprints(map(alter, waveforms[:8])))
    assert is_copy.tolist() == [True] * 4 + [False] * 4


def test_many_copies_and_a_concatenation_are_linked(waveforms):
    copies = [waveforms[0][start:] for start in range(0, 2000, 100)]
    groups = link_recordings(compute_fingerprints([*copies, *waveforms[1:4], np.concatenate(waveforms[1:3])]))
    assert len(set(groups[:20])) == 1
    assert groups[20] == groups[21] == groups[23]
    assert len(set(groups)) == 3


def test_shared_instruction_links_only_true_copies(waveforms):
    recordings = [np.concatenate([waveforms[0][: 4 * RATE], waveform]) for waveform in waveforms[1:]]
    groups = link_recordings(compute_fingerprints([*recordings, 0.5 * recordings[3][77:]]))
    assert groups[-1] == groups[3]
    assert len(set(groups)) == len(recordings)


def test_mains_hum_links_nothing():
    time = np.arange(20 * RATE) / RATE
    hum = sum(np.sin(2 * np.pi * hertz * time) for hertz in (300, 500, 700))
    recordings = [hum + np.random.default_rng(seed).normal(0, 0.05, len(time)) for seed in range(3)]
    assert len(set(link_recordings(compute_fingerprints(recordings)))) == 3


def test_silent_and_empty_recordings_match_nothing(waveforms):
    fingerprints = compute_fingerprints([np.zeros(RATE), np.zeros(RATE), np.zeros(0), waveforms[0]])
    assert len(set(link_recordings(fingerprints))) == 4
    assert not recognise_recordings(fingerprints[:3], fingerprints).any()


def test_fingerprint_is_small_and_independent_of_the_block_size(waveforms, monkeypatch):
    expected = compute_fingerprint(waveforms[0])
    assert 0 < expected.nbytes < 150 * len(waveforms[0]) / RATE
    monkeypatch.setattr(fingerprint, "_BLOCK_FRAMES", 200)
    np.testing.assert_array_equal(compute_fingerprint(waveforms[0]), expected)


def load_recordings(directory, waveforms, suffix, subject_prefix):
    """Writes the `waveforms` with a manifest, which gives each its own subject if `subject_prefix` is not empty."""
    directory.mkdir()
    rows = []
    for index, waveform in enumerate(waveforms):
        soundfile.write(directory / f"{index:02d}.{suffix}", waveform[: 6 * RATE], RATE)
        subject = subject_prefix and f"{subject_prefix}{index}"
        rows.append({"path": f"{index:02d}.{suffix}", "label": ("control", "AD")[index % 2], "subject": subject})
    pd.DataFrame(rows).to_csv(directory / "manifest.csv", index=False)
    settings = DataSettings(task="speech", data=str(directory))
    task = load_task(settings)
    return task, load_cohort(task, settings)


def test_reencoded_recordings_of_seen_subjects_are_recognised(waveforms, tmp_path):
    task, cohort = load_recordings(tmp_path / "trained", waveforms[:4], "flac", "P")
    record_seen(tmp_path, cohort, np.array([True, True, False, False]))
    _, copies = load_recordings(tmp_path / "copies", waveforms[:4], "ogg", "external")
    recognised = recognise_seen(read_seen(tmp_path), task, copies, None)
    assert recognised["matching content"].tolist() == [True, True, False, False]


@pytest.mark.parametrize(("subject_prefix", "cause"), [("P", "joins 2 of 4"), ("", "cannot be inferred")])
def test_copies_contradict_given_ids_and_infer_no_speakers(waveforms, tmp_path, subject_prefix, cause):
    recordings = [*waveforms[:2], *(0.5 * waveform for waveform in waveforms[:2])]
    _, cohort = load_recordings(tmp_path / "data", recordings, "flac", subject_prefix)
    assert cause in cohort.people.doubt
