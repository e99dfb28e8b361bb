"""The Keras models for MRI slices."""

import functools

import tensorflow as tf

from tff_ad.errors import UserError

from . import MriOptions
from .layers import GreyAsColourConv2D, Jitter, OrdinalStages
from .preprocessing import CHANNELS

layers = tf.keras.layers
Stages = list[tf.keras.layers.Layer]
_PAPERS_OPTIONS = MriOptions()
_LEAST_CNN_SIDE = 16


def paper_model(classes: int, options: MriOptions = _PAPERS_OPTIONS) -> tf.keras.Model:
    """The MRI paper's CNN: 271,012 parameters with four classes."""
    _require_room(options)
    stages = [
        (GreyAsColourConv2D if options.intensity == "standard" else layers.Conv2D)(32, 3, activation="relu"),
        layers.Conv2D(32, 3, activation="relu"),
        layers.MaxPool2D(),
        layers.Conv2D(64, 3, activation="relu"),
        layers.Conv2D(64, 3, activation="relu"),
        layers.MaxPool2D(),
        layers.Flatten(),
        layers.Dense(128, activation="relu"),
    ]
    return _joined([stages], classes, options)


def default_model(classes: int, options: MriOptions) -> tf.keras.Model:
    """The small model's tissue shares, beside a small CNN that is held back by dropout and weight decay."""
    _require_room(options)
    stages = [layers.Rescaling(4.0, -0.4)] if options.intensity == "tissue" else []
    for width in (16, 32):
        normalisation = [layers.GroupNormalization(4)] if options.group_norm else []
        stages += [layers.Conv2D(width, 3, strides=2, padding="same"), *normalisation, layers.ReLU()]
    stages += [layers.AveragePooling2D(options.side // 16), layers.Flatten(), layers.Dropout(0.3)]
    stages.append(layers.Dense(32, activation="relu", kernel_regularizer=tf.keras.regularizers.L2(0.01)))
    return _joined([stages, _shares(options)], classes, options)


def small_model(classes: int, options: MriOptions) -> tf.keras.Model:
    """Logistic regression on each brightness level's share of the brain: few enough weights to learn under noise."""
    return _joined([_shares(options)], classes, options, "zeros")


def _shares(options: MriOptions) -> Stages:
    def centred(maps: tf.Tensor) -> tf.Tensor:
        return 10 * tf.math.divide_no_nan(maps - tf.reduce_mean(maps, -1, True), tf.reduce_sum(maps, -1, True))

    if options.intensity != "tissue":
        return [layers.AveragePooling2D(max(options.side // 8, 1)), layers.Flatten()]
    return [layers.GlobalAveragePooling2D(), layers.Lambda(centred)]


def _joined(
    branches: list[Stages], classes: int, options: MriOptions, last_start: str = "glorot_uniform"
) -> tf.keras.Model:
    def through(stages: Stages, inputs: tf.Tensor) -> tf.Tensor:
        return functools.reduce(lambda tensor, stage: stage(tensor), stages, inputs)

    image = layers.Input((options.side, options.side, CHANNELS[options.intensity]), name="image")
    seen = Jitter()(image) if options.jitter else image
    joined = tf.concat([through(branch, seen) for branch in branches], 1)
    units, activation = (1, None) if options.ordinal else (classes, "softmax")
    outputs = layers.Dense(units, activation, kernel_initializer=last_start, dtype="float32")(joined)
    return tf.keras.Model({"image": image}, OrdinalStages(classes)(outputs) if options.ordinal else outputs)


def _require_room(options: MriOptions) -> None:
    if options.side < _LEAST_CNN_SIDE:
        raise UserError(f"--side={options.side}: a CNN needs at least {_LEAST_CNN_SIDE}.")
