"""What clients descend with. These change variables in place, which is faster than TFF's functional optimizers."""

import abc
from collections.abc import Mapping, Sequence

import tensorflow as tf
import tensorflow_federated as tff

Variables = Sequence[tf.Variable]


class ClientOptimizer(abc.ABC):
    """The base of the clients' optimizers.

    Attributes:
      hyperparameters: Its numbers, which are inputs of the compiled process.
    """

    hyperparameters: Mapping[str, float]

    @abc.abstractmethod
    def initial_slots(self, weights: Variables) -> list[tf.Tensor]:
        """Its state before the first step on these `weights`, as float32 tensors."""

    @abc.abstractmethod
    def step(
        self, weights: Variables, gradients: Sequence[tf.Tensor], slots: Variables, numbers: Mapping[str, tf.Tensor]
    ) -> None:
        """Moves `weights` and `slots` by the `gradients`. `numbers` has the `hyperparameters` as tensors."""


class Sgd(ClientOptimizer):
    """Keras's SGD, with this `learning_rate` and `momentum`."""

    def __init__(self, learning_rate: float, momentum: float = 0.0) -> None:
        self.hyperparameters = {"learning_rate": float(learning_rate), "momentum": float(momentum)}

    def initial_slots(self, weights: Variables) -> list[tf.Tensor]:
        return [tf.zeros(weight.shape) for weight in weights]

    def step(
        self, weights: Variables, gradients: Sequence[tf.Tensor], slots: Variables, numbers: Mapping[str, tf.Tensor]
    ) -> None:
        rate, momentum = numbers["learning_rate"], numbers["momentum"]
        for weight, velocity, gradient in zip(weights, slots, gradients, strict=True):
            tf.raw_ops.ResourceApplyKerasMomentum(
                var=weight.handle, accum=velocity.handle, lr=rate, grad=gradient, momentum=momentum
            )


class Adam(ClientOptimizer):
    """Adam (Kingma and Ba, 2015) at this `learning_rate`. `beta_1`, `beta_2` and `epsilon` are as in Keras."""

    def __init__(self, learning_rate: float, beta_1: float = 0.9, beta_2: float = 0.999, epsilon: float = 1e-7) -> None:
        self.hyperparameters = {"learning_rate": float(learning_rate)}
        self._constants = {"beta1": float(beta_1), "beta2": float(beta_2), "epsilon": float(epsilon)}

    def initial_slots(self, weights: Variables) -> list[tf.Tensor]:
        return [tf.zeros([]), *(tf.zeros(weight.shape) for weight in weights for _ in range(2))]

    def step(
        self, weights: Variables, gradients: Sequence[tf.Tensor], slots: Variables, numbers: Mapping[str, tf.Tensor]
    ) -> None:
        steps = tf.identity(slots[0].assign_add(1.0))
        shared = {f"{name}_power": self._constants[name] ** steps for name in ("beta1", "beta2")} | self._constants
        for weight, first, second, gradient in zip(weights, slots[1::2], slots[2::2], gradients, strict=True):
            tf.raw_ops.ResourceApplyAdam(
                var=weight.handle, m=first.handle, v=second.handle, lr=numbers["learning_rate"], grad=gradient, **shared
            )


class FromTff(ClientOptimizer):
    """Any of TFF's optimizers."""

    def __init__(self, optimizer: tff.learning.optimizers.Optimizer) -> None:
        self._optimizer, self.hyperparameters = optimizer, {}

    def initial_slots(self, weights: Variables) -> list[tf.Tensor]:
        return [tf.cast(leaf, tf.float32) for leaf in tf.nest.flatten(self._initial_state(weights))]

    def step(
        self, weights: Variables, gradients: Sequence[tf.Tensor], slots: Variables, numbers: Mapping[str, tf.Tensor]
    ) -> None:
        template = self._initial_state(weights)
        leaves = [tf.cast(slot, leaf.dtype) for slot, leaf in zip(slots, tf.nest.flatten(template), strict=True)]
        state = tf.nest.pack_sequence_as(template, leaves)
        state, moved = self._optimizer.next(state, [tf.identity(weight) for weight in weights], list(gradients))
        for variable, value in zip([*slots, *weights], [*tf.nest.flatten(state), *moved], strict=True):
            variable.assign(tf.cast(value, tf.float32), read_value=False)

    def _initial_state(self, weights: Variables) -> object:
        state = self._optimizer.initialize([tf.TensorSpec(weight.shape) for weight in weights])
        return tf.nest.map_structure(tf.convert_to_tensor, state)
