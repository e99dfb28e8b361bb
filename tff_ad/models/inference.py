"""Class probabilities for prepared examples."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tff_ad.execution.threads import map_in_threads
from tff_ad.models.flat import FlatModel, Weights
from tff_ad.storage.cache import RowFile

# Small enough for a batch's activations to stay in the processor's cache.
_BATCH_SIZE = 64


class Predictor:
    """Runs a model in inference mode on all workers."""

    def __init__(self, model: FlatModel, workers: int | None) -> None:
        self._workers, self._inputs = workers, list(model.features_spec)
        specs = Weights(*(tf.TensorSpec(vector.shape) for vector in model.initial_weights))
        self._assign = tf.function(model.assign, autograph=False).get_concrete_function(specs)
        self._forward = tf.function(model.classify, autograph=False).get_concrete_function(dict(model.features_spec))

    def __call__(self, weights: Weights, features: Mapping[str, RowFile], rows: np.ndarray) -> np.ndarray:
        def predict(start: int) -> np.ndarray:
            batch = rows[start : start + _BATCH_SIZE]
            return self._forward({name: tf.constant(features[name][batch]) for name in self._inputs}).numpy()

        self._assign(Weights(*map(tf.constant, weights)))
        return np.concatenate(list(map_in_threads(predict, range(0, len(rows), _BATCH_SIZE), self._workers)))


def tempered(probabilities: Any, temperature: float) -> Any:
    if temperature == 1:
        return probabilities
    return tf.nn.softmax(tf.math.log(tf.maximum(probabilities, 1e-6)) / temperature)
