"""From segments to model inputs, in TensorFlow ops that training and serving share."""

import numpy as np
import scipy.fft
import tensorflow as tf
import tensorflow_io as tfio

from .audio import RATE
from .segmentation import SEGMENT_FRAMES, Segments
from .sound import HOP, Sound, decibels, frame_power

COEFFICIENTS = 13
PAUSE_SHARES = 8
POOLED = 3 * COEFFICIENTS + 1 + PAUSE_SHARES
_FILTERS, _WINDOW, _FFT = 26, 400, 512
_COSINES = scipy.fft.dct(np.eye(_FILTERS, dtype=np.float32), norm="ortho")[:, :COEFFICIENTS]
# Cepstra shrink with their order. Fixed ranges even that out, so no statistic is pooled across patients.
_CENTRE = np.array([10, 10, *[0] * (COEFFICIENTS - 2)], np.float32)
_SPREAD = np.float32(10 / (1 + np.arange(COEFFICIENTS)) ** 0.85)
_QUIET_FRAMES = 300


def mfcc(samples: tf.Tensor, floor: float = 1e-4) -> tf.Tensor:
    """A row of coefficients for every 10 ms."""
    power = tf.square(tfio.audio.spectrogram(samples, _FFT, _WINDOW, HOP))
    return tf.tensordot(tf.math.log(tfio.audio.melscale(power, RATE, _FILTERS, 0, RATE / 2) + floor), _COSINES, 1)


def model_inputs(segments: Segments) -> dict[str, tf.Tensor]:
    """Each segment's `mfcc` (0 after its `frames`), its `pauses`, and `pooled` statistics of both."""

    def normalised(bounds: tf.Tensor) -> tf.Tensor:
        start, length = tf.unstack(bounds)
        rows = (mfcc(segments.sound.cut(start, length)) - _CENTRE) / _SPREAD
        return tf.ensure_shape(tf.pad(rows, [[0, SEGMENT_FRAMES - length], [0, 0]]), [SEGMENT_FRAMES, COEFFICIENTS])

    bounds = tf.stack([segments.starts, segments.lengths], 1)
    rows = tf.map_fn(normalised, bounds, fn_output_signature=tf.float32, parallel_iterations=1)
    return {"mfcc": rows, "frames": segments.lengths, "pauses": segments.pauses, "pooled": _pooled(rows, segments)}


def _pooled(rows: tf.Tensor, segments: Segments) -> tf.Tensor:
    present = tf.sequence_mask(segments.lengths, SEGMENT_FRAMES, tf.float32)[:, :, None]
    frames = tf.reduce_sum(present, 1)
    mean = tf.reduce_sum(rows, 1) / frames
    deviation = tf.sqrt(tf.reduce_sum(tf.square(rows - mean[:, None]) * present, 1) / frames)
    change = tf.reduce_sum(tf.abs(rows[:, 1:] - rows[:, :-1]) * present[:, 1:], 1) / frames
    nearby = tf.reduce_sum(segments.pauses, 1) / tf.reduce_sum(segments.pauses, (1, 2))[:, None]
    overall = tf.broadcast_to(segments.pause_shares, tf.shape(nearby))
    # Brought to about the same centre and range by constants.
    shares = [(part - [0.3, 0.5, 0.1, 0.1]) * [8, 8, 30, 30] for part in (nearby, overall)]
    return tf.concat([mean, 3 * deviation - 2, 6 * change - 2, frames / 25 - 2.5, *shares], 1)


def room(waveform: tf.Tensor) -> dict[str, tf.Tensor]:
    """What the quietest tenth of the frames tells of the room and the microphone.

    `silence` is their mean MFCCs at the recorded level. The ratio, in dB, is the whole recording's power to theirs.
    """
    sound = Sound.of(waveform)
    power = frame_power(sound)
    quietest = tf.math.top_k(-power, sound.frames // 10 + 1).indices
    sample = quietest[:: tf.size(quietest) // _QUIET_FRAMES + 1]
    samples = sound._replace(offset=0.0, gain=1.0).at((sample[:, None] - 1) * HOP + tf.range(3 * HOP))
    return {
        "silence": tf.reduce_mean(mfcc(samples, floor=1e-12)[:, 0], 0),
        "signal-to-noise ratio": decibels(tf.reduce_mean(power)) - decibels(tf.reduce_mean(tf.gather(power, quietest))),
    }
