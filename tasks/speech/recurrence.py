"""The LSTM's passes for training. XLA compiles the two loops over time, and nothing else.

All that does not depend on the previous step is one large matrix product outside the loops, where oneDNN is faster.
XLA left to differentiate a whole LSTM by itself is many times slower than either.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

# XLA compiles once for each shape, so batches are padded to a multiple of this.
_BATCH_STEP = 16


@tf.custom_gradient
def trainable_lstm(inputs: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tuple[tf.Tensor, Callable[..., object]]:
    """The states of `FusedLSTM`, from its inputs and weights."""
    steps, _, width = inputs.shape
    batch, gates = tf.shape(inputs)[1], kernel.shape[1]

    def padded(sequence: tf.Tensor) -> tf.Tensor:
        return tf.pad(sequence, [[0, 0], [0, -batch % _BATCH_STEP], [0, 0]])

    def rows(sequence: tf.Tensor) -> tf.Tensor:
        return tf.reshape(sequence, [-1, sequence.shape[-1]])

    flat_inputs, (from_input, recurrent) = rows(padded(inputs)), tf.split(kernel, [width, gates // 4])
    projected = tf.reshape(flat_inputs @ from_input, [steps, -1, gates])
    activations, earlier_cells, states = _forward(*map(tf.stop_gradient, (projected, recurrent, bias)))

    def gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        of_gates = _backward(activations, earlier_cells, padded(upstream), tf.transpose(recurrent))
        of_inputs = tf.reshape(tf.matmul(rows(of_gates), from_input, transpose_b=True), [steps, -1, width])
        of_kernel = [
            tf.matmul(flat_inputs, rows(of_gates), transpose_a=True),
            tf.matmul(rows(states[:-1]), rows(of_gates[1:]), transpose_a=True),
        ]
        return of_inputs[:, :batch], tf.concat(of_kernel, 0), tf.raw_ops.BiasAddGrad(out_backprop=of_gates)

    return tf.ensure_shape(states[:, :batch], [*inputs.shape[:2], gates // 4]), gradients


def _scales(units: int) -> np.ndarray:
    """sigmoid(z) = (1 + tanh(z / 2)) / 2, so that one vectorised tanh serves all four gates."""
    return np.array([0.5, 1, 0.5, 0.5], np.float32).repeat(units)


def _gates(activations: tf.Tensor) -> tuple[tf.Tensor, ...]:
    admit, candidate, keep, emit = tf.split(activations, 4, 1)
    return 0.5 * admit + 0.5, candidate, 0.5 * keep + 0.5, 0.5 * emit + 0.5


@tf.function(jit_compile=True, autograph=False)
def _forward(projected: tf.Tensor, recurrent: tf.Tensor, bias: tf.Tensor) -> list[tf.Tensor]:
    units = recurrent.shape[0]

    def step(before: list[tf.Tensor], row: tf.Tensor) -> list[tf.Tensor]:
        *_, state, cell = before
        activations = tf.tanh((row + state @ recurrent + bias) * _scales(units))
        admit, candidate, keep, emit = _gates(activations)
        new_cell = keep * cell + admit * candidate
        return [activations, cell, emit * tf.tanh(new_cell), new_cell]

    zero = tf.zeros_like(projected[0])
    return tf.scan(step, projected, [zero, *[zero[:, :units]] * 3])[:3]


@tf.function(jit_compile=True, autograph=False)
def _backward(activations: tf.Tensor, earlier_cells: tf.Tensor, upstream: tf.Tensor, recurrent: tf.Tensor) -> tf.Tensor:
    def of_step(index: tf.Tensor, of_later_state: tf.Tensor, of_later_cell: tf.Tensor) -> list[Any]:
        saved, earlier_cell, from_above = (tf.gather(rows, index) for rows in (activations, earlier_cells, upstream))
        admit, candidate, keep, emit = _gates(saved)
        squashed, of_state = tf.tanh(keep * earlier_cell + admit * candidate), from_above + of_later_state
        of_cell = of_later_cell + of_state * emit * (1 - squashed * squashed)
        of_gates = [
            of_cell * candidate * admit * (1 - admit),
            of_cell * admit * (1 - candidate * candidate),
            of_cell * earlier_cell * keep * (1 - keep),
            of_state * squashed * emit * (1 - emit),
        ]
        return [of_gates, of_cell * keep]

    # A step's four parts are joined only in the next pass. XLA would fuse the join with them, and not vectorise that.
    def step(later: list[Any], index: tf.Tensor) -> list[Any]:
        joined = tf.concat(later[1], 1)
        return [joined, *of_step(index, joined @ recurrent, later[2])]

    last, zero = activations.shape[0] - 1, tf.zeros_like(upstream[0])
    start = [tf.zeros_like(activations[0]), *of_step(last, zero, zero)]
    return tf.scan(step, tf.maximum(tf.range(-1, last), 0), start, reverse=True)[0]
