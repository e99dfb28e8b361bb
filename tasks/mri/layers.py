"""Layers that the MRI models need and Keras lacks, or has only in a slow form."""

from typing import Any

import tensorflow as tf


class GreyAsColourConv2D(tf.keras.layers.Conv2D):
    """A convolution of three equal channels, computed from one of them with the sum of their kernels."""

    def build(self, input_shape: tf.TensorShape) -> None:
        super().build([*input_shape[:-1], 3])
        self.input_spec = None

    def convolution_op(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return super().convolution_op(inputs, tf.reduce_sum(kernel, 2, keepdims=True))


class Jitter(tf.keras.layers.Layer):
    """In training, mirrors half the images left to right, and shifts the batch by up to 1/32 of its side."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._generator = tf.random.Generator.from_seed(0)

    def call(self, images: tf.Tensor, training: bool = False) -> tf.Tensor:
        if not training:
            return images
        count, reach = tf.shape(images)[0], images.shape[1] // 32
        mirrored = tf.cast(self._generator.uniform([count]) < 0.5, tf.int32)
        images = tf.gather(tf.concat([images, tf.reverse(images, [2])], 0), tf.range(count) + count * mirrored)
        return tf.roll(images, self._generator.uniform([2], -reach, reach + 1, tf.int32), [1, 2])


class OrdinalStages(tf.keras.layers.Layer):
    """Turns one severity into a probability for each stage, through ordered thresholds (a cumulative logit)."""

    def __init__(self, classes: int) -> None:
        super().__init__(dtype="float32")
        self.gaps = self.add_weight("gaps", [classes - 2], initializer="ones")

    def call(self, severity: tf.Tensor) -> tf.Tensor:
        beyond = tf.sigmoid(severity - tf.cumsum(tf.pad(tf.nn.softplus(self.gaps), [[1, 0]])))
        return tf.pad(beyond, [[0, 0], [1, 0]], constant_values=1) - tf.pad(beyond, [[0, 0], [0, 1]])
