"""Cuts a recording's speech into segments, and describes the pauses around each, in TensorFlow ops."""

from typing import NamedTuple

import tensorflow as tf

from .detection import CHUNK_FRAMES, DETECTORS
from .sound import Sound, frame_power

SEGMENT_FRAMES = 100


class Segments(NamedTuple):
    """Stretches of speech of at most a second.

    Attributes:
      sound: What `starts` refers to, scaled so that its speech has a power of 1.
      pauses: For each segment, a one-hot row for each 150 ms chunk around it: silence, speech, silence then
        speech, or speech then silence. Rows past the recording's end are 0.
      pause_shares: The mean of such rows from the first speech to the last.
      cause: Why there are no segments, or empty.
    """

    sound: Sound
    starts: tf.Tensor
    lengths: tf.Tensor
    pauses: tf.Tensor
    pause_shares: tf.Tensor
    cause: tf.Tensor


def segment(waveform: tf.Tensor, pause_chunks: int, detector: str = "spectrum") -> Segments:
    """A waveform without speech gives no segments."""
    sound = Sound.of(waveform)
    power = frame_power(sound)
    speech, cause = DETECTORS[detector](sound, power)
    edges = tf.pad(tf.cast(speech, tf.int32), [[1, 1]])
    bounds = tf.reshape(tf.cast(tf.where(edges[1:] != edges[:-1]), tf.int32), [-1, 2])
    starts, lengths = _cut_evenly(bounds[:, 0], bounds[:, 1] - bounds[:, 0])

    first_chunk = starts + lengths // 2 - pause_chunks * CHUNK_FRAMES // 2
    first_chunk = tf.maximum(tf.minimum(first_chunk, tf.size(speech) - pause_chunks * CHUNK_FRAMES), 0)
    pauses = _chunk_states(speech, first_chunk[:, None] + CHUNK_FRAMES * tf.range(pause_chunks))
    spoken = tf.range(tf.reduce_sum(bounds[:1, 0]), tf.reduce_sum(bounds[-1:, 1]), CHUNK_FRAMES)
    levelled = sound._replace(gain=sound.gain * tf.math.rsqrt(tf.reduce_mean(tf.boolean_mask(power, speech))))
    return Segments(levelled, starts, lengths, pauses, tf.reduce_mean(_chunk_states(speech, spoken), 0), cause)


def _cut_evenly(starts: tf.Tensor, lengths: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    pieces = (lengths + SEGMENT_FRAMES - 1) // SEGMENT_FRAMES
    numbers = tf.ragged.range(pieces)
    start, length, count = (tf.gather(values, numbers.value_rowids()) for values in (starts, lengths, pieces))
    size, longer = length // count, length % count
    number = numbers.values
    return start + number * size + tf.minimum(number, longer), size + tf.cast(number < longer, tf.int32)


def _chunk_states(speech: tf.Tensor, firsts: tf.Tensor) -> tf.Tensor:
    last_frame = tf.size(speech) - 1
    opens, closes = (tf.gather(speech, tf.minimum(firsts + step, last_frame)) for step in (0, CHUNK_FRAMES - 1))
    states = tf.stack([~opens & ~closes, opens & closes, ~opens & closes, opens & ~closes], -1)
    return tf.cast(states & (firsts <= last_frame)[..., None], tf.float32)
