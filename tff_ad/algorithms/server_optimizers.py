"""Optimizers that the server applies to the aggregated delta."""

import collections
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tff_ad.errors import UserError

# Reddi et al. (2021) call the last one tau. All three are Flower's defaults.
_BETA_1, _BETA_2, _ADAPTIVITY = 0.9, 0.99, 1e-3


class Yogi(tff.learning.optimizers.Optimizer):
    """Yogi as Flower has it, for one tensor: the moments start at 0 and there is no bias correction.

    m <- b1 m + (1 - b1) g;  v <- v - (1 - b2) g^2 sign(v - g^2);  w <- w - rate m / (sqrt(v) + tau)
    """

    def __init__(self, learning_rate: float) -> None:
        self._learning_rate = learning_rate

    def initialize(self, specs: tf.TensorSpec) -> Any:
        numbers = collections.OrderedDict(rate=self._learning_rate)
        return collections.OrderedDict(
            first=tf.zeros(specs.shape), second=tf.zeros(specs.shape), hyperparameters=numbers
        )

    def next(self, state: Any, weights: tf.Tensor, gradients: tf.Tensor) -> tuple[Any, tf.Tensor]:
        squared = tf.square(gradients)
        first = _BETA_1 * state["first"] + (1 - _BETA_1) * gradients
        second = state["second"] - (1 - _BETA_2) * squared * tf.sign(state["second"] - squared)
        weights -= state["hyperparameters"]["rate"] * first / (tf.sqrt(second) + _ADAPTIVITY)
        return collections.OrderedDict(state, first=first, second=second), weights


def build_server_optimizer(name: str, rate: float, momentum: float = 0.0) -> tff.learning.optimizers.Optimizer:
    """The optimizer of this `name` (sgd, adam, adagrad or yogi) and `rate`. `momentum` is for sgd."""
    match name:
        case "sgd":
            return tff.learning.optimizers.build_sgdm(float(rate), momentum or None)
        case "adam":
            return tff.learning.optimizers.build_adam(float(rate), _BETA_1, _BETA_2, _ADAPTIVITY)
        case "adagrad":
            # TFF adds this optimizer's epsilon under the square root.
            return tff.learning.optimizers.build_adagrad(float(rate), 0.0, _ADAPTIVITY**2)
        case "yogi":
            return Yogi(float(rate))
    raise UserError(f"The server's optimizer is sgd, adam, adagrad or yogi, not {name}.")
