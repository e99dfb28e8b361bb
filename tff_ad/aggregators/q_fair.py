"""The server rule shared by q-FedAvg and q-FedSGD."""

import collections
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tff_ad.aggregators.stateless import StatelessFactory, build_stateless_aggregation
from tff_ad.errors import UserError

_LOSS_FLOOR = 1e-10


class QFairFactory(StatelessFactory):
    """result = sum(F^q d) / sum(F^q + q L F^(q-1) |d|^2), for each client's delta d and loss F.

    This is the rule of Li et al. (2020), "Fair resource allocation in federated learning", divided through
    by L. A value has the fields `trainable` (d), `loss` (F) and `statistics`, which get a plain mean. A
    client with weight 0 is left out; other weights are not used. The measurement `step` is the result's
    length relative to the F^q-weighted mean of the deltas: near 0, training has stalled.

    Args:
      q: How strongly a high loss is favoured.
      lipschitz: L.
    """

    def __init__(self, q: float, lipschitz: float) -> None:
        if not (q >= 0 and lipschitz > 0):
            raise UserError(f"q must be at least 0 and L above 0, not {q} and {lipschitz}.")
        self.hyperparameters = {"q": q, "lipschitz": lipschitz}

    def create(self, value_type: tff.Type, weight_type: tff.Type) -> tff.templates.AggregationProcess:
        # Sums are in float64, where the q-th power of a loss near 0 does not vanish.
        def zero() -> Any:
            specs = tff.types.type_to_tf_tensor_specs(value_type)
            sums = collections.OrderedDict((name, tf.zeros(s.shape, tf.float64)) for name, s in specs.items())
            return sums, tf.zeros([3], tf.float64)

        def summarize(value: Any, weight: tf.Tensor, q: tf.Tensor, lipschitz: tf.Tensor) -> Any:
            sums = tf.nest.map_structure(lambda tensor: tf.cast(tensor, tf.float64), value)
            counted = tf.cast(weight > 0, tf.float64)
            loss = sums["loss"] + _LOSS_FLOOR
            emphasis = counted * loss**q
            damping = q * lipschitz * emphasis / loss * 2 * tf.nn.l2_loss(sums["trainable"])
            for name in sums:
                sums[name] *= emphasis if name == "trainable" else counted
            return sums, tf.stack([counted, emphasis, damping])

        def report(summary: Any, **_: tf.Tensor) -> tuple[Any, Any]:
            sums, totals = summary
            clients, emphasis, damping = tf.unstack(totals)

            def ratio(total: tf.Tensor, divisor: tf.Tensor) -> tf.Tensor:
                return tf.cast(tf.math.divide_no_nan(total, divisor), tf.float32)

            result = collections.OrderedDict(
                (name, ratio(total, emphasis + damping if name == "trainable" else clients))
                for name, total in sums.items()
            )
            return result, collections.OrderedDict(step=ratio(emphasis, emphasis + damping))

        def merge(left: Any, right: Any) -> Any:
            return tf.nest.map_structure(tf.add, left, right)

        return build_stateless_aggregation(value_type, weight_type, zero, summarize, merge, report, self.state())
