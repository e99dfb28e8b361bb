"""Which frames hold a voice. Every threshold is relative to the recording's own levels and its own noise."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from .audio import RATE
from .sound import HOP, WINDOW, Sound, decibels, power_spectra, quantile, smoothed

CHUNK_FRAMES = 15
"""No sound or gap is shorter, so a chunk of the pause matrix holds at most one change."""
# 24 bands of equal width in mels, from 90 Hz to 7 kHz, as sums of the spectrum's columns.
_EDGES = np.round((np.geomspace(790, 7700, 25) - 700) * WINDOW / RATE)
_BANDS = np.float32(np.digitize(np.arange(WINDOW // 2 + 1), _EDGES)[:, None] == np.arange(1, 25))
# The noise is a band's 10th percentile, and peaks at about this many times that.
_NOISE_PEAKS = 4.0
# Speech this far below its usual level still stands out from noise at a signal-to-noise ratio of 10 dB.
_RANGE_DB = 23.0
_QUIETER_VOICE_DB = 12.0
_SHORTEST_SOUND, _SHORTEST_GAP = 11, 25
# Weak consonants open and close a phrase, and noise would hide them.
_FRAMES_BEFORE, _FRAMES_AFTER = 4, 10
_MOST_CONTRAST_OF_A_VOWEL_DB = 18.0
_LEAST_PERIODICITY = 0.25
# A voice's period lies between these numbers of samples: 500 Hz and 60 Hz.
_SHORTEST_PERIOD, _LONGEST_PERIOD = 32, 267


class Detection(NamedTuple):
    """`speech` is true for each frame with a voice. If there is none, `cause` says why, and is otherwise empty."""

    speech: tf.Tensor
    cause: tf.Tensor


def by_spectrum(sound: Sound, power: tf.Tensor) -> Detection:
    """Speech is what is left after each band's noise is taken away. A vowel that is held throughout is no noise."""

    def band_powers(start: tf.Tensor, frames: tf.Tensor) -> tf.Tensor:
        return power_spectra(sound.cut(start, frames, margin=(WINDOW - HOP) // 2)) @ _BANDS

    bands = smoothed(sound.in_blocks(band_powers, 500), 5)
    # Two minutes' worth of frames tell the percentiles well enough.
    sample = tf.transpose(tf.gather(bands, tf.range(0, sound.frames, sound.frames // 12_000 + 1)))
    noise, peaks = (quantile(sample, share) + 1e-8 * tf.reduce_max(sample) for share in (0.1, 0.95))
    steady = tf.reduce_mean(decibels(peaks / noise)) < _MOST_CONTRAST_OF_A_VOWEL_DB
    held = steady & (_voiced_share(sound, tf.range(50) * sound.frames // 50) > 0.8)
    noise = tf.where(held, 0.0, noise)

    excess = tf.reduce_sum(tf.nn.relu(bands - _NOISE_PEAKS * noise), 1)
    audible = held | (tf.reduce_mean(tf.nn.relu(bands / noise - _NOISE_PEAKS), 1) > 0.3)
    loud = audible & (decibels(excess) > _usual_level(decibels(excess)) - _RANGE_DB)
    lasting = _without_short_sounds(_without_short_gaps(loud, _SHORTEST_GAP), _SHORTEST_SOUND)
    padded = tf.pad(tf.cast(lasting, tf.float32), [[_FRAMES_AFTER, _FRAMES_BEFORE]])[None, :, None]
    extended = tf.nn.max_pool1d(padded, _FRAMES_AFTER + _FRAMES_BEFORE + 1, 1, "VALID")[0, :, 0] > 0
    causes = {
        "it is a steady tone or hum": tf.cond(held, lambda: _repeats_itself(sound), lambda: False),
        "it is only steady noise": ~tf.reduce_any(loud),
    }
    return _judged(sound, power, _without_short_gaps(extended, CHUNK_FRAMES), causes)


def by_level(sound: Sound, power: tf.Tensor) -> Detection:
    """Speech is 40% of the way from the recording's floor to its peak, in decibels. Noise makes pauses of it."""
    levels = decibels(power)
    floor, peak = quantile(levels, 0.05), _peak(levels)
    loud = (levels > tf.maximum(floor + 0.4 * (peak - floor), peak - 35)) & (peak - floor > 10)
    speech = ~_widened(~_widened(loud, CHUNK_FRAMES), CHUNK_FRAMES)
    causes = {"its level is steady": ~tf.reduce_any(loud)}
    return _judged(sound, power, _without_short_sounds(speech, CHUNK_FRAMES), causes)


DETECTORS = {"spectrum": by_spectrum, "level": by_level}


def _judged(sound: Sound, power: tf.Tensor, speech: tf.Tensor, own_causes: dict[str, tf.Tensor]) -> Detection:
    loudest = tf.math.top_k(power, tf.minimum(200, tf.size(power))).indices[::4]
    causes = {
        "it is empty or wholly silent": sound.end == 0,
        "its sound lasts under 0.15 s": sound.frames < CHUNK_FRAMES,
        **own_causes,
        "it has only clicks, or other sounds too short to be words": ~tf.reduce_any(speech),
        "its loudest sounds have no pitch, like noise or whispering": _voiced_share(sound, loudest) < 0.03,
    }
    first = tf.argmax(tf.stack([*causes.values(), True]))
    return Detection(speech & (first == len(causes)), tf.gather([*causes, ""], first))


def _usual_level(levels: tf.Tensor) -> tf.Tensor:
    """For each frame: that of the recording's loud speech, or lower where a quieter voice has the floor."""
    overall = quantile(tf.boolean_mask(levels, levels > _peak(levels) - 25), 0.9)
    nearby = tf.nn.max_pool1d(levels[None, :, None], 301, 1, "SAME")[0, :, 0]
    return tf.clip_by_value(nearby, overall - _QUIETER_VOICE_DB, overall)


def _peak(levels: tf.Tensor) -> tf.Tensor:
    """Not the loudest frame, which may be a click."""
    count = tf.size(levels)
    return tf.reduce_min(tf.math.top_k(levels, tf.minimum(tf.maximum(count // 100, 10) + 1, count)).values)


def _widened(mask: tf.Tensor, frames: int) -> tf.Tensor:
    return tf.nn.max_pool1d(tf.cast(mask, tf.float32)[None, :, None], frames, 1, "SAME")[0, :, 0] > 0


def _without_short_gaps(mask: tf.Tensor, frames: int) -> tf.Tensor:
    return ~_widened(~_widened(tf.pad(mask, [[frames, frames]]), frames), frames)[frames:-frames]


def _without_short_sounds(mask: tf.Tensor, frames: int) -> tf.Tensor:
    return _widened(~_widened(~mask, frames), frames)


def _voiced_share(sound: Sound, frames: tf.Tensor) -> tf.Tensor:
    """How many of the 40 ms that start at these frames have a pitch, which noise does not."""
    samples = sound.at(frames[:, None] * HOP + tf.range(4 * HOP))
    # Differences, since low noise resembles itself at any lag.
    correlation = _autocorrelation(samples[:, 2:] - samples[:, :-2], 1024)
    periodic = tf.reduce_max(correlation[:, _SHORTEST_PERIOD:_LONGEST_PERIOD], 1)
    return tf.reduce_mean(tf.cast(periodic > _LEAST_PERIODICITY * correlation[:, 0], tf.float32))


def _repeats_itself(sound: Sound) -> tf.Tensor:
    """Whether the middle second is as like itself after half a second as after one period. A voice wavers more."""
    size = tf.clip_by_value(sound.end - sound.first, 4 * _LONGEST_PERIOD, RATE)
    samples = sound.at((sound.end - sound.first - size) // 2 + tf.range(size + 2))
    correlation = _autocorrelation(samples[2:] - samples[:-2], 32_768)[:size] / tf.cast(
        size - tf.range(size), tf.float32
    )
    late = tf.reduce_max(correlation[size // 2 :][: 2 * _LONGEST_PERIOD])
    return late > 0.95 * tf.reduce_max(correlation[_SHORTEST_PERIOD : 2 * _LONGEST_PERIOD])


def _autocorrelation(samples: tf.Tensor, padded_size: int) -> tf.Tensor:
    spectrum = tf.signal.rfft(samples, [padded_size])
    return tf.signal.irfft(spectrum * tf.math.conj(spectrum), [padded_size])
