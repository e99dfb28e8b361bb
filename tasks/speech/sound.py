"""A recording in TensorFlow ops, read a block at a time so that a long one is never copied whole."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf

HOP = 160
"""Samples in a frame of 10 ms, the unit of every position and length in the front end."""
WINDOW = 400
_ANGLES = 2 * np.pi * np.outer(np.arange(WINDOW), np.arange(WINDOW // 2 + 1)) / WINDOW
# A matrix product is several times as fast as TensorFlow's FFT at this length.
_HANN_FOURIER = np.float32(np.hanning(WINDOW + 1)[:-1, None] * np.hstack([np.cos(_ANGLES), np.sin(_ANGLES)]))


class Sound(NamedTuple):
    """The `samples` from `first` to before `end`, less an `offset` and times a `gain`."""

    samples: tf.Tensor
    first: tf.Tensor
    end: tf.Tensor
    offset: tf.Tensor
    gain: tf.Tensor

    @classmethod
    def of(cls, waveform: tf.Tensor) -> Self:
        """Without the zeros that pad it at either end, centred, and with a peak of about 1."""
        sounding = tf.pad(waveform != 0, [[0, 1]])
        first, last = (tf.argmax(mask, output_type=tf.int32) for mask in (sounding, sounding[::-1]))
        end = tf.where(tf.reduce_any(sounding), tf.size(sounding) - last, 0)
        peak = tf.maximum(tf.maximum(tf.reduce_max(waveform), -tf.reduce_min(waveform)), 0)
        mean = tf.reduce_sum(waveform) / tf.cast(((end - first) // HOP + 1) * HOP, tf.float32)
        return cls(waveform, first, end, mean, tf.math.divide_no_nan(1.0, peak))

    @property
    def frames(self) -> tf.Tensor:
        """At least 1."""
        return (self.end - self.first) // HOP + 1

    def cut(self, start: tf.Tensor, frames: tf.Tensor, margin: int = 0) -> tf.Tensor:
        """The samples of these frames, and `margin` more on each side. There is silence beyond the ends."""
        low, high = self.first + start * HOP - margin, self.first + (start + frames) * HOP + margin
        inside = self.samples[tf.maximum(low, self.first) : tf.minimum(high, self.end)]
        before = tf.maximum(self.first - low, 0)
        return (tf.pad(inside, [[before, high - low - before - tf.size(inside)]]) - self.offset) * self.gain

    def at(self, positions: tf.Tensor) -> tf.Tensor:
        """Single samples, of any shape. A position beyond an end gives the sample there."""
        samples = tf.cond(tf.size(self.samples) > 0, lambda: self.samples, lambda: tf.zeros([1]))
        inside = tf.maximum(tf.minimum(self.first + positions, self.end - 1), self.first)
        return (tf.gather(samples, inside) - self.offset) * self.gain

    def in_blocks(self, rows_of: Callable[[tf.Tensor, tf.Tensor], tf.Tensor], length: tf.Tensor | int) -> tf.Tensor:
        """Joins the `rows_of` each block of at most `length` frames, which gets the block's start and length."""
        count = (self.frames + length - 1) // length
        shapes = []

        def add(block: tf.Tensor, parts: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
            rows = rows_of(block * length, tf.minimum(length, self.frames - block * length))
            shapes.append(rows.shape)
            return block + 1, parts.write(block, rows)

        empty = tf.TensorArray(tf.float32, count, infer_shape=False)
        _, parts = tf.while_loop(lambda block, _: block < count, add, (0, empty), parallel_iterations=1)
        return tf.ensure_shape(parts.concat(), [None, *shapes[0][1:]])


def power_spectra(samples: tf.Tensor) -> tf.Tensor:
    """A row for each whole 25 ms window, every 10 ms, with a column for each 40 Hz."""
    return frame_spectra(tf.signal.frame(samples, WINDOW, HOP))


def frame_spectra(windows: tf.Tensor) -> tf.Tensor:
    """The power spectrum of each row of `windows`, which has `WINDOW` samples."""
    real, imaginary = tf.split(windows @ _HANN_FOURIER, 2, 1)
    return tf.square(real) + tf.square(imaginary)


def decibels(power: tf.Tensor) -> tf.Tensor:
    return 10 * tf.math.log(power + 1e-12) / np.log(10)


def quantile(values: tf.Tensor, share: float) -> tf.Tensor:
    """Along the last axis of `values`, with `share` rounded to a percentile below 100."""
    found = tf.raw_ops.NthElement(input=values, n=tf.shape(values)[-1] * round(100 * share) // 100)
    return tf.ensure_shape(found, values.shape[:-1])


def smoothed(rows: tf.Tensor, frames: int) -> tf.Tensor:
    """A moving mean down each column."""
    return tf.ensure_shape(tf.nn.avg_pool1d(rows[None], frames, 1, "SAME")[0], [None, rows.shape[1]])


def frame_power(sound: Sound) -> tf.Tensor:
    """The variance in each frame, which ignores rumble, averaged with its two neighbours."""

    def variances(start: tf.Tensor, frames: tf.Tensor) -> tf.Tensor:
        return tf.math.reduce_variance(tf.reshape(sound.cut(start, frames), [-1, HOP]), 1, keepdims=True)

    return smoothed(sound.in_blocks(variances, 3000), 3)[:, 0]
