"""What a traced Keras model does, as far as training and export depend on it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tff_ad.errors import UserError

_ASSIGNMENTS = frozenset({"AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"})


def refuse_other_outputs(traced: Any, model: tf.keras.Model, features_spec: Any) -> None:
    """Refuses a model whose output is not a row of probabilities, which would be exported as if it were."""
    output = traced.structured_outputs
    if not isinstance(output, tf.Tensor) or output.shape.rank != 2 or not output.shape[1]:
        raise UserError("The model must have one output, of the shape (batch, classes) or (batch, 1).")
    last, single = output.op, output.shape[1] == 1
    while last.type in ("Identity", "Cast"):
        last = last.inputs[0].op
    if last.type == ("Sigmoid" if single else "Softmax"):
        return
    rows = _with_random_weights(model, features_spec)
    in_range = rows.min() >= -1e-5 and rows.max() <= 1 + 1e-5
    if last.type == "Softmax" or not (in_range and (single or np.allclose(rows.sum(1), 1, atol=1e-2))):
        raise UserError("The model's outputs are not probabilities. End it in a softmax, or in one sigmoid unit.")


def refuse_other_weights(weights: Sequence[tf.Variable]) -> None:
    for weight in weights:
        if weight.dtype.base_dtype != tf.float32:
            raise UserError(f"The model's weights must be float32, and {weight.name} is {weight.dtype.name}.")


def assigns_weights(traced: Any) -> bool:
    """True if a forward pass changes weights, as BatchNorm does unless it is frozen."""
    graph = traced.graph.as_graph_def()
    nodes = (*graph.node, *(node for function in graph.library.function for node in function.node_def))
    return any(node.op in _ASSIGNMENTS and tf.as_dtype(node.attr["dtype"].type).is_floating for node in nodes)


def _with_random_weights(model: tf.keras.Model, features_spec: Any) -> np.ndarray:
    """The outputs for made-up input. Initial weights would not do: small logits look like probabilities."""
    generator, own = np.random.default_rng(0), [weight.numpy() for weight in model.trainable_weights]

    def made_up(spec: tf.TensorSpec) -> tf.Tensor:
        shape = [size or 16 for size in spec.shape]
        return tf.cast(generator.normal(size=shape) if spec.dtype.is_floating else np.ones(shape), spec.dtype)

    rows = []
    for _ in range(4):
        for weight in model.trainable_weights:
            weight.assign(generator.normal(0, 2, weight.shape).astype(np.float32))
        rows.append(np.asarray(model(tf.nest.map_structure(made_up, features_spec), training=False), np.float32))
    for weight, value in zip(model.trainable_weights, own, strict=True):
        weight.assign(value)
    return np.concatenate(rows)
