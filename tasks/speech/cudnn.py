"""The LSTM on a GPU."""

import tensorflow as tf


def cudnn_lstm(inputs: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, training: bool) -> tf.Tensor:
    """The states of `FusedLSTM`, from its inputs and weights."""
    units = bias.shape[0] // 4
    state = tf.zeros([1, tf.shape(inputs)[1], units])
    parameters = cudnn_parameters(kernel, bias)
    states = tf.raw_ops.CudnnRNN(input=inputs, input_h=state, input_c=state, params=parameters, is_training=training)
    return tf.ensure_shape(states.output, [*inputs.shape[:2], units])


def cudnn_parameters(kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    """One vector: a transposed matrix for each gate, from the input and then from the state, and two sets of biases."""

    def gates(weights: tf.Tensor) -> list[tf.Tensor]:
        admit, candidate, keep, emit = tf.split(tf.transpose(weights), 4)
        return [tf.reshape(gate, [-1]) for gate in (admit, keep, candidate, emit)]

    from_input, recurrent = tf.split(kernel, [-1, bias.shape[0] // 4])
    return tf.concat([*gates(from_input), *gates(recurrent), tf.zeros_like(bias), *gates(bias)], 0)
