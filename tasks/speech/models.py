"""The Keras models for speech segments."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from .features import COEFFICIENTS, PAUSE_SHARES, POOLED
from .lstm import FusedLSTM
from .segmentation import SEGMENT_FRAMES

layers = tf.keras.layers


def paper_model(
    classes: int, pause_chunks: int, lstm: Callable[[int], tf.keras.layers.Layer] = FusedLSTM
) -> tf.keras.Model:
    """The speech paper's joint network: two LSTM layers on the MFCCs, and a perceptron on the pause matrix."""
    inputs = {
        "mfcc": layers.Input((SEGMENT_FRAMES, COEFFICIENTS), name="mfcc"),
        "frames": layers.Input((), dtype=tf.int32, name="frames"),
        "pauses": layers.Input((pause_chunks, 4), name="pauses"),
    }
    sequence = lstm(64)(lstm(64)(tf.transpose(inputs["mfcc"], [1, 0, 2])))
    # The state at the segment's own last frame, which padding cannot reach.
    last_frames = tf.stack([inputs["frames"] - 1, tf.range(tf.size(inputs["frames"]))], 1)
    acoustic = tf.gather_nd(sequence, last_frames)
    acoustic = layers.Dropout(0.2)(layers.Dense(32, "relu")(layers.Dense(64, "relu")(acoustic)))

    fluency = layers.Flatten()(inputs["pauses"])
    for units in (16, 32, 32):
        fluency = layers.Dense(units, "relu")(fluency)
    fluency = layers.Dropout(0.2)(layers.BatchNormalization()(fluency))
    return tf.keras.Model(inputs, _output(classes)(layers.Concatenate()([acoustic, fluency])))


def default_model(classes: int) -> tf.keras.Model:
    """A perceptron on statistics of the segment, of the pauses around it, and of the whole recording's pauses."""
    pooled = layers.Input((POOLED,), name="pooled")
    hidden = layers.Dense(32, "relu", kernel_regularizer=tf.keras.regularizers.L2(1e-3))(layers.Dropout(0.2)(pooled))
    return tf.keras.Model({"pooled": pooled}, _output(classes)(hidden))


def whisper_model(classes: int, width: int) -> tf.keras.Model:
    """Logistic regression on the embedding, and on the shares of pause around the segment and in the recording."""
    inputs = {"embedding": layers.Input((width,), name="embedding"), "pooled": layers.Input((POOLED,), name="pooled")}
    joined = layers.Concatenate()([inputs["embedding"], inputs["pooled"][:, -PAUSE_SHARES:]])
    # Random initial weights would outweigh what a few hundred people can teach in so many dimensions.
    output = _output(classes, kernel_initializer="zeros", kernel_regularizer=tf.keras.regularizers.L2(1e-3))
    return tf.keras.Model(inputs, output(joined))


def _output(classes: int, **options: Any) -> tf.keras.layers.Layer:
    return layers.Dense(*((1, "sigmoid") if classes == 2 else (classes, "softmax")), dtype="float32", **options)
