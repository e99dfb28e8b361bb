"""How often the acoustic fingerprint recognises an altered recording, and how often it matches another one."""

import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import av
import numpy as np
import pandas as pd

from tff_ad.tasks.speech.audio import RATE, read_recording
from tff_ad.tasks.speech.fingerprint import compute_fingerprint, link_recordings, recognise_recordings

# The fingerprint's parameters were tuned on every eighth speaker of speech-fluency, who are not altered here.
_TUNING_SPEAKER_STEP = 8
_ALTERED_COUNTS = {"speech-fluency": 100, "speech-parkinson": 10}
# The encoder, the suffix, the sample rate and the bit rate.
_CODECS = {
    "MP3, 64 kbit/s at 44.1 kHz": ("libmp3lame", "mp3", 44_100, 64_000),
    "MP3, 16 kbit/s": ("libmp3lame", "mp3", 16_000, 16_000),
    "MP3, 8 kbit/s at 8 kHz": ("libmp3lame", "mp3", 8000, 8000),
    "AAC, 24 kbit/s at 22 kHz": ("aac", "m4a", 22_050, 24_000),
    "AAC, 12 kbit/s": ("aac", "m4a", 16_000, 12_000),
    "Opus, 16 kbit/s": ("libopus", "ogg", 48_000, 16_000),
    "Opus, 8 kbit/s": ("libopus", "ogg", 16_000, 8000),
    "mu-law at 8 kHz": ("pcm_mulaw", "wav", 8000, 64_000),
    "ADPCM at 11 kHz": ("adpcm_ima_wav", "wav", 11_025, 44_100),
}


def copies(directory: Path, _: int) -> pd.DataFrame:
    """Altered recordings that are recognised among the whole set, and those that match once their original is gone."""
    generator = np.random.default_rng(0)
    rows = {}
    for name, altered_count in _ALTERED_COUNTS.items():
        root = Path(os.environ["TFF_AD_TEST_DATA"]) / name
        manifest = pd.read_csv(root / "manifest.csv")
        waveforms = [read_recording(root / path).waveform for path in manifest["path"]]
        fingerprints = _compute_fingerprints(waveforms)
        false_link_count = len(waveforms) - len(set(link_recordings(fingerprints)))
        rows[name, "unaltered"] = {"recordings": len(waveforms), "false matches": false_link_count}

        is_tuning = manifest["subject"].isin(manifest["subject"].unique()[::_TUNING_SPEAKER_STEP])
        indices = generator.choice(manifest.index[~is_tuning], altered_count, replace=False)
        others = np.delete(fingerprints, indices)
        for alteration, alter in _create_alterations(directory, generator).items():
            # The shift keeps a copy's frames from being aligned with the original's.
            altered = _compute_fingerprints(alter(waveforms[index][generator.integers(999) :]) for index in indices)
            rows[name, alteration] = {
                "recordings": altered_count,
                "recognised": recognise_recordings(fingerprints, altered).sum(),
                "false matches": recognise_recordings(others, altered).sum(),
            }
    return pd.DataFrame(rows).T


def _create_alterations(directory: Path, generator: np.random.Generator) -> dict[str, Callable]:
    def trim(waveform: np.ndarray, seconds: float) -> np.ndarray:
        start = max(len(waveform) - round(seconds * RATE), 0) // 2
        return waveform[start : start + round(seconds * RATE)]

    def add_noise(waveform: np.ndarray) -> np.ndarray:
        return waveform + generator.normal(0, waveform.std() / np.sqrt(10), len(waveform))

    def embed(waveform: np.ndarray) -> np.ndarray:
        return np.concatenate([waveform[::-1], waveform, waveform[::-1]])

    return {name: functools.partial(_transcode, directory, *codec) for name, codec in _CODECS.items()} | {
        "gain of -30 dB, 16 bits": lambda waveform: np.round(waveform * 0.03 * 2**15) / 2**15,
        "gain of 12 dB, clipped": lambda waveform: np.clip(4 * waveform / np.abs(waveform).max(), -1, 1),
        "white noise at 10 dB": add_noise,
        "trimmed to 2 s": functools.partial(trim, seconds=2),
        "trimmed to 1 s": functools.partial(trim, seconds=1),
        "between other audio": embed,
        "halves swapped": lambda waveform: np.roll(waveform, len(waveform) // 2),
        "played 5% faster": lambda w: np.interp(np.arange(0, len(w), 1.05), np.arange(len(w)), w),
    }


def _transcode(directory: Path, codec: str, suffix: str, rate: int, bit_rate: int, waveform: np.ndarray) -> np.ndarray:
    path = directory / f"copy.{suffix}"
    with av.open(str(path), "w") as container:
        encoder = container.add_stream(codec, rate, layout="mono", bit_rate=bit_rate)
        frame = av.AudioFrame.from_ndarray(waveform[None], "flt", "mono")
        frame.rate = RATE
        frame.pts = 0
        container.mux([*encoder.encode(frame), *encoder.encode(None)])
    return read_recording(path).waveform


def _compute_fingerprints(waveforms: Iterable[np.ndarray]) -> np.ndarray:
    return np.fromiter((compute_fingerprint(waveform.astype(np.float32)) for waveform in waveforms), object)
