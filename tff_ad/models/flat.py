"""A Keras classifier whose weights travel as two flat vectors."""

import collections
import contextlib
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from tff_ad.errors import UserError
from tff_ad.execution.devices import HOST
from tff_ad.models.checks import assigns_weights, refuse_other_outputs, refuse_other_weights


class Weights(NamedTuple):
    """Two vectors: `trainable`, and `statistics` for what gradients do not change, such as BatchNorm's averages."""

    trainable: Any
    statistics: Any


def flatten(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0) if tensors else tf.zeros([0])


def assign_flat(variables: Sequence[tf.Variable], vector: tf.Tensor) -> None:
    for variable, part in zip(variables, _shaped_like(variables, vector), strict=True):
        variable.assign(part, read_value=False)


def _shaped_like(variables: Sequence[tf.Variable], vector: tf.Tensor) -> list[tf.Tensor]:
    parts = tf.split(vector, [variable.shape.num_elements() for variable in variables]) if variables else []
    return [tf.reshape(part, variable.shape) for variable, part in zip(variables, parts, strict=True)]


def cross_entropy(labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
    if outputs.shape[-1] == 1:
        return tf.keras.losses.binary_crossentropy(tf.cast(labels[:, None], tf.float32), outputs)
    return tf.keras.losses.sparse_categorical_crossentropy(labels, outputs)


class FlatModel:
    """Builds a Keras model from a seed and gives the algorithms access to it.

    Args:
      build: Returns a new model that ends in a softmax or in one sigmoid unit.
      seed: Seeds the initial weights.
      loss: Maps integer labels and the model's outputs to a loss for each example.
      features_spec: `tf.TensorSpec`s of a batch. Only a subclassed model needs it.

    Attributes:
      keras: The Keras model.
      initial_weights: Its weights as it was built.
      trainable: Its trainable variables.
    """

    def __init__(
        self,
        build: Callable[[], tf.keras.Model],
        seed: int = 0,
        loss: Callable[[tf.Tensor, tf.Tensor], tf.Tensor] = cross_entropy,
        features_spec: Any = None,
    ) -> None:
        self._loss = loss
        with _seeded(seed):
            with tf.device(HOST):
                self.keras = build()
            self.features_spec = _ordered(features_spec or _input_spec(self.keras))
            forward = tf.function(lambda batch: self.keras(batch, training=True), autograph=False)
            traced = forward.get_concrete_function(self.features_spec)
        own = {variable.ref() for variable in self.keras.weights}
        # In the order of first use: that of `traced.variables` differs from process to process.
        by_handle = {id(variable.handle): variable for variable in traced.variables}
        used = [by_handle[id(captured)] for captured in traced.captured_inputs if id(captured) in by_handle]
        self.trainable = self.keras.trainable_weights
        self.statistics = [weight for weight in self.keras.non_trainable_weights if weight.dtype.is_floating]
        self.generator_states = [v for v in used if v.ref() not in own and v.dtype == tf.int64]
        self.moves_statistics = assigns_weights(traced)
        self.output_shape = tf.nest.flatten(traced.structured_outputs)[0].shape
        refuse_other_weights([*self.trainable, *self.statistics])
        if loss is cross_entropy:
            refuse_other_outputs(traced, self.keras, self.features_spec)
        self.initial_weights = Weights(*(np.array(vector) for vector in self.read()))

    def split(self, vector: tf.Tensor) -> list[tf.Tensor]:
        """A `vector` like `Weights.trainable`, as a tensor for each of the variables in `trainable`."""
        return _shaped_like(self.trainable, vector)

    def read(self) -> Weights:
        """The weights that the Keras model holds."""
        return Weights(flatten(self.trainable), flatten(self.statistics))

    def assign(self, weights: Weights) -> None:
        """Puts these `weights` into the Keras model."""
        assign_flat(self.trainable, weights.trainable)
        assign_flat(self.statistics, weights.statistics)

    def classify(self, features: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """One column a class, also for a single sigmoid unit. `features` that the model does not take are ignored."""
        outputs = self.keras({name: features[name] for name in self.features_spec}, training=False)
        return tf.concat([1 - outputs, outputs], 1) if outputs.shape[-1] == 1 else outputs

    def mean_loss(self, features: Any, labels: tf.Tensor, weights: Any, training: bool) -> tf.Tensor:
        """The mean of `weights` times the loss of `features` and `labels`, plus the regularisers, as in Keras's `fit`.

        `training` is passed to the model.
        """
        losses = self.losses(features, labels, training)
        return tf.add_n([tf.reduce_mean(weights * losses), *self.keras.losses])

    def losses(self, features: Any, labels: tf.Tensor, training: bool) -> tf.Tensor:
        return tf.cast(self._loss(labels, self.keras(features, training=training)), tf.float32)


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Keras seeds Python's, NumPy's and TensorFlow's global generators too, and those are the caller's."""
    backend = tf.keras.backend.experimental
    python_state, numpy_state = random.getstate(), np.random.get_state()
    tensorflow_seed = context.global_seed()
    was_enabled = backend.is_tf_random_generator_enabled()
    tf.keras.utils.set_random_seed(seed)
    # Random layers then keep their state in variables, which a client can set from its own seed.
    backend.enable_tf_random_generator()
    try:
        yield
    finally:
        tf.random.set_seed(tensorflow_seed)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if not was_enabled:
            backend.disable_tf_random_generator()


def _input_spec(model: tf.keras.Model) -> Any:
    if not getattr(model, "inputs", None):
        raise UserError("The model does not declare its inputs: start it with an Input, or pass features_spec.")
    return tf.nest.map_structure(lambda tensor: tf.TensorSpec(tensor.shape, tensor.dtype), model.input)


def _ordered(spec: Any) -> Any:
    return collections.OrderedDict(sorted(spec.items())) if isinstance(spec, dict) else spec


def has_bfloat16() -> bool:
    return bool({"avx512_bf16", "amx_bf16"} & set(Path("/proc/cpuinfo").read_text().split()))


def for_training(build: Callable[[], tf.keras.Model], precision: str, on_gpu: bool) -> Callable[[], tf.keras.Model]:
    """In bfloat16, layers that name no dtype compute in it and keep float32 weights.

    On a GPU, each layer that has the attribute `use_cudnn` finds it true.
    """
    if precision == "bfloat16" and not (on_gpu or has_bfloat16()):
        raise UserError("--precision=bfloat16 needs a processor with AVX512-BF16 or AMX, and this one has neither.")

    def build_variant() -> tf.keras.Model:
        before = tf.keras.mixed_precision.global_policy()
        tf.keras.mixed_precision.set_global_policy("mixed_bfloat16" if precision == "bfloat16" else before)
        try:
            model = build()
        finally:
            tf.keras.mixed_precision.set_global_policy(before)
        for layer in model.submodules:
            if hasattr(layer, "use_cudnn"):
                layer.use_cudnn = on_gpu
        return model

    return build_variant
