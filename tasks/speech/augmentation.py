"""The speech paper's three augmentations, each of which makes a new example of a segment."""

from collections.abc import Sequence

import librosa
import numpy as np

from .audio import RATE

_SEMITONES = (-2, -1, 1, 2)
_SHIFTED_AT_ONCE = 16


def augmented(segments: Sequence[np.ndarray], snr: float, generator: np.random.Generator) -> list[np.ndarray]:
    """For each segment in turn: a noisy, a pitch-shifted and a rolled copy, of the same length."""
    shifted = _shift_pitch(segments, generator.choice(_SEMITONES, len(segments)))
    copies = []
    for segment, other_pitch in zip(segments, shifted, strict=True):
        noise = generator.standard_normal(len(segment), np.float32) * np.float32(segment.std() * 10 ** (-snr / 20))
        copies += [segment + noise, other_pitch, np.roll(segment, RATE // 10)]
    return copies


def _shift_pitch(segments: Sequence[np.ndarray], semitones: np.ndarray) -> list[np.ndarray]:
    shifted = list(segments)
    for step in _SEMITONES:
        # librosa loops over frames in Python, so segments of like length go through together, as channels.
        chosen = sorted(np.flatnonzero(semitones == step), key=lambda index: len(segments[index]))
        for start in range(0, len(chosen), _SHIFTED_AT_ONCE):
            batch = chosen[start : start + _SHIFTED_AT_ONCE]
            padded = np.stack([librosa.util.fix_length(segments[i], size=len(segments[batch[-1]])) for i in batch])
            rows = librosa.effects.pitch_shift(padded, sr=RATE, n_steps=step, n_fft=512)
            for index, row in zip(batch, rows, strict=True):
                shifted[index] = row[: len(segments[index])]
    return shifted
