"""The Gaussian mechanism on clipped updates."""

import collections
import math
import os
from typing import Any

import numpy as np
import scipy.special
import tensorflow as tf
import tensorflow_federated as tff

from tff_ad.aggregators.stateless import build_stateless_aggregation


class PrivateMeanFactory(tff.aggregators.WeightedAggregationFactory):
    """(sum of the values, each clipped to the norm `clip`, + noise) / denominator. Weights are not used.

    TensorFlow seeds its own random ops from 32 bits, which can be searched. So the noise comes from outside the graph:
    before each round, replace the state by `with_fresh_noise`. A state without it gives NaN, and never old noise.
    """

    def __init__(self, clip: float) -> None:
        self._clip = float(clip)

    def create(self, value_type: tff.Type, weight_type: tff.Type) -> tff.templates.AggregationProcess:
        specs = tff.types.type_to_tf_tensor_specs(value_type)

        def filled(value: float) -> Any:
            return tf.nest.map_structure(lambda spec: tf.fill(spec.shape, value), specs)

        def clipped(value: Any, _: tf.Tensor) -> Any:
            return tf.nest.pack_sequence_as(value, tf.clip_by_global_norm(tf.nest.flatten(value), self._clip)[0])

        def add(left: Any, right: Any) -> Any:
            return tf.nest.map_structure(tf.add, left, right)

        summing = build_stateless_aggregation(
            value_type, weight_type, lambda: filled(0.0), clipped, add, lambda total: (total, ())
        )

        @tff.tensorflow.computation
        def spent() -> Any:
            return collections.OrderedDict(noise=filled(math.nan), denominator=math.nan)

        @tff.tensorflow.computation(spent.type_signature.result, value_type)
        def released(state: Any, total: Any) -> Any:
            return tf.nest.map_structure(lambda noisy: noisy / state["denominator"], add(total, state["noise"]))

        @tff.federated_computation
        def initialize() -> Any:
            return tff.federated_eval(spent, tff.SERVER)

        @tff.federated_computation(initialize.type_signature.result, *list(summing.next.type_signature.parameter)[1:])
        def next_round(state: Any, values: Any, weights: Any) -> Any:
            summed = summing.next(summing.initialize(), values, weights)
            result = tff.federated_map(released, (state, summed.result))
            return tff.templates.MeasuredProcessOutput(initialize(), result, summed.measurements)

        return tff.templates.AggregationProcess(initialize, next_round)


def with_fresh_noise(state: Any, deviation: float, denominator: float) -> Any:
    """`PrivateMeanFactory`'s `state` for one round, with noise of this standard `deviation`.

    The `denominator` must not depend on who takes part.
    """
    noise = tf.nest.map_structure(lambda old: np.float32(deviation * secret_normal(np.shape(old))), state["noise"])
    return collections.OrderedDict(noise=noise, denominator=np.float32(denominator))


def secret_normal(shape: tuple[int, ...]) -> np.ndarray:
    """Standard normal numbers, each from 52 bits of the operating system's own. There is no seed to find."""
    bits = np.frombuffer(os.urandom(8 * math.prod(shape)), np.uint64) >> np.uint64(12)
    return scipy.special.ndtri((bits + 0.5) / 2**52).reshape(shape)
