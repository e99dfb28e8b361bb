"""An LSTM layer. Inference uses TensorFlow's fused kernel, so that an exported model needs no compiler."""

from typing import Any

import tensorflow as tf

from .cudnn import cudnn_lstm
from .recurrence import trainable_lstm


class FusedLSTM(tf.keras.layers.Layer):
    """Equals Keras's LSTM with `return_sequences`, for inputs shaped [time, batch, features].

    `kernel` is Keras's kernel above its recurrent kernel, with the gates in the order input, cell, forget, output.
    """

    def __init__(self, units: int, **kwargs: Any) -> None:
        # The kernel exists for float32 only.
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.units, self.use_cudnn = units, False

    def build(self, input_shape: tf.TensorShape) -> None:
        inputs, gates, starts = input_shape[-1], 4 * self.units, tf.keras.initializers

        def initial_kernel(*_: Any, **__: Any) -> tf.Tensor:
            return tf.concat([starts.GlorotUniform()((inputs, gates)), starts.Orthogonal()((self.units, gates))], 0)

        self.kernel = self.add_weight("kernel", (inputs + self.units, gates), initializer=initial_kernel)
        forget_at_one = starts.Constant([bias for bias in (0.0, 0.0, 1.0, 0.0) for _ in range(self.units)])
        self.bias = self.add_weight("bias", (gates,), initializer=forget_at_one)

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        kernel, bias = tf.convert_to_tensor(self.kernel), tf.convert_to_tensor(self.bias)
        if self.use_cudnn:
            return cudnn_lstm(inputs, kernel, bias, bool(training))
        if training:
            return trainable_lstm(inputs, kernel, bias)
        steps, batch = tf.unstack(tf.shape(inputs, tf.int64)[:2])
        state, no_peephole = tf.zeros([batch, self.units]), tf.zeros([self.units])
        # Not BlockLSTMV2, whose gradients are wrong in TensorFlow 2.14.
        outputs = tf.raw_ops.BlockLSTM(
            seq_len_max=steps,
            x=inputs,
            cs_prev=state,
            h_prev=state,
            w=kernel,
            wci=no_peephole,
            wcf=no_peephole,
            wco=no_peephole,
            b=bias,
            forget_bias=0.0,
            cell_clip=-1.0,
        )
        return tf.ensure_shape(outputs.h, [*inputs.shape[:2], self.units])
