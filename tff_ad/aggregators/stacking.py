"""The base of rules that need all clients' values side by side."""

import abc
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tff_ad.aggregators.stateless import StatelessFactory, build_stateless_aggregation
from tff_ad.errors import UserError
from tff_ad.execution.stacks import STACKED
from tff_ad.models.flat import flatten


class StackingFactory(StatelessFactory):
    """The base of rules that see all clients' values, each any structure of float32 tensors, as one vector.

    A client with weight 0 is left out. Other weights are not used, so a client gains nothing by claiming size.
    """

    @abc.abstractmethod
    def combine(self, rows: tf.Tensor, **hyperparameters: tf.Tensor) -> tf.Tensor:
        """One vector from `rows`, a matrix with one for each of one or more clients.

        If the factory has a dict of `hyperparameters`, they are inputs of the process, and come as float64 tensors.
        """

    def create(self, value_type: tff.Type, weight_type: tff.Type) -> tff.templates.AggregationProcess:
        specs = tff.types.type_to_tf_tensor_specs(value_type)
        shapes = [spec.shape for spec in tf.nest.flatten(specs)]
        sizes = [shape.num_elements() for shape in shapes]

        def no_rows() -> tf.Tensor:
            # The number of rows must be unknown in the type, for it grows.
            return tf.compat.v1.placeholder_with_default(tf.zeros([0, sum(sizes)]), [None, sum(sizes)])

        def summarize(value: Any, weight: tf.Tensor, **_: tf.Tensor) -> tf.Tensor:
            return flatten(tf.nest.flatten(value))[None][: tf.cast(weight > 0, tf.int32)]

        def report(rows: tf.Tensor, **numbers: tf.Tensor) -> tuple[Any, Any]:
            vector = tf.cond(
                tf.shape(rows)[0] > 0, lambda: self.combine(rows, **numbers), lambda: tf.zeros([sum(sizes)])
            )
            return tf.nest.pack_sequence_as(specs, list(map(tf.reshape, tf.split(vector, sizes), shapes))), ()

        return build_stateless_aggregation(
            value_type,
            weight_type,
            no_rows,
            summarize,
            lambda *parts: tf.concat(parts, 0, STACKED),
            report,
            self.state(),
        )


def checked_share(share: float) -> float:
    if not 0 <= share < 0.5:
        raise UserError(f"The share of clients to set aside must be at least 0 and below 0.5, not {share}.")
    return share


def share_of(clients: tf.Tensor, share: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.cast(clients, tf.float64) * share, tf.int32)
