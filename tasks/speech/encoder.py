"""Whisper's encoder (Radford et al., 2023) in TensorFlow ops, and the embeddings that it gives segments."""

import numpy as np
import tensorflow as tf

from .audio import RATE
from .pretrained import Checkpoint
from .segmentation import Segments
from .sound import WINDOW, power_spectra

_WINDOW_FRAMES = 3000
_FRAMES_A_STATE = 2
# States are summed over half seconds, so that a long recording's need little memory.
_CELL_FRAMES = 50
# Speech at this level is like the recordings that Whisper was trained on.
_LEVEL = 0.1


class Encoder:
    """The first so many `layers` of a `checkpoint`, frozen."""

    def __init__(self, checkpoint: Checkpoint, layers: int) -> None:
        self._heads, self._layers, self._is_whole = checkpoint.heads, layers, layers == checkpoint.layers
        self._filters = _mel_filters(checkpoint.mel_bins)
        self._weights = {
            # PyTorch stores a kernel with its axes in the reverse order.
            name: tf.Variable(array if name.startswith("embed") else array.T, trainable=False, name=f"encoder/{name}")
            for name, array in checkpoint.weights(layers).items()
        }

    def __call__(self, samples: tf.Tensor) -> tf.Tensor:
        """A row for each 20 ms of at most 30 s. Unlike the publisher's code, it does not pad to 30 s."""
        states = self._log_mel(samples)[None]
        for name, stride in (("conv1", 1), ("conv2", _FRAMES_A_STATE)):
            padded = tf.pad(states, [[0, 0], [1, 1], [0, 0]])
            convolved = tf.nn.conv1d(padded, self._weights[f"{name}.weight"], stride, "VALID")
            states = tf.nn.gelu(convolved + self._weights[f"{name}.bias"])
        states = states[0] + self._weights["embed_positions.weight"][: tf.shape(states)[1]]
        for layer in (f"layers.{number}" for number in range(self._layers)):
            states += self._attention(f"{layer}.self_attn", self._norm(f"{layer}.self_attn_layer_norm", states))
            hidden = self._dense(f"{layer}.fc1", self._norm(f"{layer}.final_layer_norm", states))
            states += self._dense(f"{layer}.fc2", tf.nn.gelu(hidden))
        return self._norm("layer_norm", states) if self._is_whole else states

    def embeddings(self, segments: Segments, frames: int) -> tf.Tensor:
        """For each segment, the mean state over about so many `frames` around it, standardised by itself.

        The recording is encoded in windows of equal length, as long as Whisper takes.
        """
        sound = segments.sound
        windows, cells = _parts(sound.frames, _WINDOW_FRAMES), _parts(sound.frames, _CELL_FRAMES)

        def sums_of_cells(start: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
            states = self(_LEVEL * sound.cut(start, tf.maximum(length, 2)))
            return tf.math.segment_sum(states, tf.range(tf.shape(states)[0]) * _FRAMES_A_STATE // _CELL_FRAMES)

        sums = sound.in_blocks(sums_of_cells, _parts(cells, windows) * _CELL_FRAMES)
        running = tf.pad(tf.cumsum(tf.cast(sums, tf.float64)), [[1, 0], [0, 0]])
        span = tf.minimum(max(frames // _CELL_FRAMES, 2), cells)
        first = tf.clip_by_value((segments.starts + segments.lengths // 2) // _CELL_FRAMES - span // 2, 0, cells - span)
        return _standardised(tf.cast(tf.gather(running, first + span) - tf.gather(running, first), tf.float32))

    def _log_mel(self, samples: tf.Tensor) -> tf.Tensor:
        spectra = power_spectra(tf.pad(samples, [[WINDOW // 2, WINDOW // 2]], "REFLECT"))[:-1]
        logarithms = tf.math.log(tf.maximum(spectra @ self._filters, 1e-10)) / np.log(10)
        return (tf.maximum(logarithms, tf.reduce_max(logarithms) - 8) + 4) / 4

    def _attention(self, name: str, states: tf.Tensor) -> tf.Tensor:
        queries, keys, values = (
            tf.split(self._dense(f"{name}.{part}_proj", states), self._heads, 1) for part in ("q", "k", "v")
        )
        heads: list[tf.Tensor] = []
        for query, key, value in zip(queries, keys, values, strict=True):
            # One head at a time, so that its scores stay in the processor's cache.
            with tf.control_dependencies(heads[-1:]):
                scores = tf.matmul(query * query.shape[1] ** -0.5, key, transpose_b=True)
                heads.append(tf.nn.softmax(scores) @ value)
        return self._dense(f"{name}.out_proj", tf.concat(heads, 1))

    def _dense(self, name: str, states: tf.Tensor) -> tf.Tensor:
        product, bias = states @ self._weights[f"{name}.weight"], self._weights.get(f"{name}.bias")
        return product if bias is None else tf.nn.bias_add(product, bias)

    def _norm(self, name: str, states: tf.Tensor) -> tf.Tensor:
        return _standardised(states) * self._weights[f"{name}.weight"] + self._weights[f"{name}.bias"]


def _standardised(rows: tf.Tensor) -> tf.Tensor:
    mean, variance = tf.nn.moments(rows, [1], keepdims=True)
    return (rows - mean) * tf.math.rsqrt(variance + 1e-5)


def _parts(count: tf.Tensor, size: tf.Tensor | int) -> tf.Tensor:
    return (count + size - 1) // size


def _mel_filters(bins: int) -> np.ndarray:
    # Importing librosa takes seconds, which the other models can spare.
    import librosa.filters

    return librosa.filters.mel(sr=RATE, n_fft=WINDOW, n_mels=bins).T
