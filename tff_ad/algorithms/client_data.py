"""The `tf.data.Dataset` that a client brings to a round.

Its first element, the head, has the client's number and an `epoch_length`. If that is 0, the head holds all the
examples, which the round shuffles and batches itself: the shortcut for a client in memory. Otherwise batches follow,
of which so many make an epoch, or all if it is -1.
"""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_ad.algorithms.batches import batch_count, gathered, rows_of_step
from tff_ad.algorithms.randomness import ClientSeed
from tff_ad.errors import UserError

_LABEL_RULE = "Labels must be whole class numbers from 0, or one-hot rows."
_HELD, _WHOLE_PASS = 0, -1


def client_dataset(
    client: int, features: Any, labels: Any = None, weights: Any = None, groups: Any = None, share: float = 1.0
) -> tf.data.Dataset:
    """A client's data under its number.

    Args:
      client: A number that no other client has. It seeds this client's shuffling and dropout, and finds its state.
      features: An array, or a dict or tuple of arrays, with a row an example. Or, without the other arguments, a
        `tf.data.Dataset` of batches: (x, y), (x, y, weights), or a dict with the keys x and y.
      labels: Class numbers, flat or as a column, or one-hot rows. Class 0 is the healthy one.
      weights: Multiply each example's loss. Default: 1.
      groups: Each example's group for `fair_groups`, counted from 0; or -1 for none, the default.
      share: What an example counts for, on average, in this client's weight at the server. Its mean loss is divided
        by this, so give the mean of `weights` that are to carry over between clients.
    """
    if isinstance(features, tf.data.Dataset):
        if any(given is not None for given in (labels, weights, groups)) or share != 1:
            raise UserError("A client's tf.data.Dataset brings its own labels and weights.")
        return _of_pipeline(client, features)
    if np.asarray(labels).dtype.kind not in "biuf":
        raise UserError(_LABEL_RULE)
    try:
        numbers = _class_numbers(tf.constant(np.asarray(labels)))
    except tf.errors.InvalidArgumentError:
        raise UserError(_LABEL_RULE) from None
    element = _element(client, _HELD, _model_inputs(features), numbers, weights, groups, share)
    for rows in tf.nest.flatten([element[name] for name in ("features", "weights", "groups")]):
        if len(rows) != len(numbers):
            raise UserError(f"Client {client} has {len(numbers)} labels, but {len(rows)} features, weights or groups.")
    return tf.data.Dataset.from_tensors(element)


def build_streaming(
    read: Callable[[np.ndarray], Mapping[str, np.ndarray]], features_spec: Mapping[str, tf.TensorSpec]
) -> Callable[..., tf.data.Dataset]:
    """Makes pipelines that `read` the features of a batch's rows as it is needed, and give the shortcut's batches.

    The function returned takes a `ClientSeed`, the epochs, the batch size, and the client's share, rows, labels,
    weights and groups. It is traced once, since each client needs a new pipeline in each round.
    """
    specs = list(features_spec.values())

    def read_features(rows: tf.Tensor) -> Any:
        arrays = tf.numpy_function(lambda chosen: list(read(chosen).values()), [rows], [spec.dtype for spec in specs])
        arrays = [tf.ensure_shape(a, spec.shape) for a, spec in zip(tf.nest.flatten(arrays), specs, strict=True)]
        return collections.OrderedDict(zip(features_spec, arrays, strict=True))

    def pipeline(
        seed: ClientSeed, epochs: tf.Tensor, size: tf.Tensor, share: tf.Tensor, *columns: tf.Tensor
    ) -> tf.data.Dataset:
        count = tf.size(columns[0])
        orders, length = seed.orders(epochs, count), batch_count(count, size)

        def batch(step: tf.Tensor) -> Any:
            rows, *others = gathered(columns, rows_of_step(orders, size, step))
            return _element(seed.client, length, read_features(rows), *others)

        batches = tf.data.Dataset.range(tf.cast(epochs * length, tf.int64), output_type=tf.int32).map(batch)
        return _after_head(seed.client, length, batches, share)

    number, vectors = tf.TensorSpec([], tf.int32), (tf.int64, tf.int32, tf.float32, tf.int32)
    signature = [ClientSeed(number, number, number), number, number, tf.TensorSpec([])]
    signature += [tf.TensorSpec([None], kind) for kind in vectors]
    return tf.function(pipeline, input_signature=signature, autograph=False)


def is_numbered(dataset: tf.data.Dataset) -> bool:
    """True for what `client_dataset` makes."""
    return isinstance(dataset.element_spec, Mapping) and "epoch_length" in dataset.element_spec


def client_dataset_type(features_spec: Any) -> tff.SequenceType:
    features = tf.nest.map_structure(
        lambda spec: tff.TensorType(spec.dtype.as_numpy_dtype, spec.shape.as_list()), features_spec
    )
    integers, floats = tff.TensorType(np.int32, [None]), tff.TensorType(np.float32, [None])
    columns = {"features": features, "labels": integers, "weights": floats, "groups": integers}
    return tff.SequenceType(
        collections.OrderedDict(client=np.int64, epoch_length=np.int64, share=np.float32, **columns)
    )


def _of_pipeline(client: int, dataset: tf.data.Dataset) -> tf.data.Dataset:
    spec = dataset.element_spec
    if isinstance(spec, Mapping) and spec.keys() == {"x", "y"}:
        dataset = dataset.map(lambda batch: (batch["x"], batch["y"]))
    elif not (isinstance(spec, Sequence) and len(spec) in (2, 3)):
        raise UserError(f"A client's dataset must give (x, y), (x, y, weights) or a dict of x and y, not {spec}.")
    if dataset.element_spec[1].shape.rank == 0:
        raise UserError("A client's dataset must give batches. End it in .batch(...).")
    if any(part.shape.rank is None for part in tf.nest.flatten(spec)):
        raise UserError("A client's dataset must state its shapes, as with output_signature or tf.ensure_shape.")

    def batch(features: Any, labels: tf.Tensor, weights: tf.Tensor | None = None) -> Any:
        return _element(client, _WHOLE_PASS, _model_inputs(features), _class_numbers(labels), weights)

    # Without batches there is only the head, which an engine feeds as a client in memory.
    length = _HELD if dataset.cardinality() == 0 else _WHOLE_PASS
    return _after_head(client, length, dataset.map(tf.autograph.experimental.do_not_convert(batch)))


def _after_head(client: Any, epoch_length: Any, batches: tf.data.Dataset, share: Any = 1.0) -> tf.data.Dataset:
    def no_rows(spec: tf.TensorSpec) -> tf.Tensor:
        return tf.zeros([0, *(size or 0 for size in spec.shape[1:])], spec.dtype)

    features = tf.nest.map_structure(no_rows, batches.element_spec["features"])
    head = _element(client, epoch_length, features, tf.zeros([0], tf.int32), share=share)
    # Each worker has one core, and rewriting and tuning the pipeline would take longer than training a small client.
    plain = tf.data.Options()
    plain.autotune.enabled = plain.experimental_optimization.apply_default_optimizations = False
    return tf.data.Dataset.from_tensors(head).with_options(plain).concatenate(batches)


def _element(
    client: Any,
    epoch_length: Any,
    features: Any,
    labels: tf.Tensor,
    weights: Any = None,
    groups: Any = None,
    share: Any = 1.0,
) -> collections.OrderedDict[str, Any]:
    return collections.OrderedDict(
        client=tf.cast(client, tf.int64),
        epoch_length=tf.cast(epoch_length, tf.int64),
        share=tf.cast(share, tf.float32),
        features=features,
        labels=labels,
        weights=tf.ones_like(labels, tf.float32) if weights is None else tf.reshape(tf.cast(weights, tf.float32), [-1]),
        groups=-tf.ones_like(labels) if groups is None else tf.cast(groups, tf.int32),
    )


def _model_inputs(features: Any) -> Any:
    """Keras computes in float32. A dict or a tuple holds the arrays of several inputs."""
    if isinstance(features, Mapping):
        return collections.OrderedDict((name, _model_inputs(rows)) for name, rows in sorted(features.items()))
    if isinstance(features, tuple):
        return tuple(map(_model_inputs, features))
    rows = features if tf.is_tensor(features) else tf.constant(np.asarray(features))
    return tf.cast(rows, tf.float32) if rows.dtype == tf.float64 else rows


def _class_numbers(labels: tf.Tensor) -> tf.Tensor:
    if labels.shape.rank not in (1, 2) or labels.dtype == tf.string:
        raise UserError(_LABEL_RULE)
    values = tf.cast(labels, tf.float64)
    valid = tf.reduce_all((values >= 0) & (values == tf.floor(values)))
    if labels.shape.rank == 2 and labels.shape[1] != 1:
        valid &= tf.reduce_all(tf.reduce_sum(values, 1) == 1)
        values = tf.argmax(values, 1)
    with tf.control_dependencies([tf.debugging.Assert(valid, [_LABEL_RULE])]):
        return tf.reshape(tf.cast(values, tf.int32), [-1])
