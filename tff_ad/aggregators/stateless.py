"""Makes an aggregation process out of the four functions of `tff.federated_aggregate`."""

import collections
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff


class StatelessFactory(tff.aggregators.WeightedAggregationFactory):
    """A rule that remembers nothing from round to round.

    Attributes:
      hyperparameters: Numbers that it reads from its state, so that they are inputs of the compiled process.
    """

    hyperparameters: Mapping[str, float] = types.MappingProxyType({})

    def state(self) -> Any:
        """The state of the process that `create` returns."""
        numbers = collections.OrderedDict((name, np.float64(value)) for name, value in self.hyperparameters.items())
        return collections.OrderedDict(hyperparameters=numbers) if numbers else ()


def build_stateless_aggregation(
    value_type: tff.Type,
    weight_type: tff.Type,
    zero: Callable[[], Any],
    summarize: Callable[..., Any],
    merge: Callable[[Any, Any], Any],
    report: Callable[..., tuple[Any, Any]],
    state: Any = (),
) -> tff.templates.AggregationProcess:
    """All four are TensorFlow functions.

    Args:
      value_type: The type of one client's value.
      weight_type: The type of its weight.
      zero: Returns the summary of no clients.
      summarize: Maps one client's value and weight to a summary.
      merge: Joins two summaries.
      report: Maps the summary of all clients to the result and the measurements.
      state: A `StatelessFactory`'s. `summarize` and `report` get its hyperparameters as keyword arguments.
    """

    def keywords(own: Any) -> Mapping[str, tf.Tensor]:
        return own["hyperparameters"] if state else {}

    # `federated_aggregate` shows its functions no state, so each summary carries a copy.
    def joined(left: Any, right: Any) -> Any:
        return merge(left[0], right[0]), tf.nest.map_structure(tf.maximum, left[1], right[1])

    initial_state = tff.tensorflow.computation(lambda: state)
    empty = tff.tensorflow.computation(lambda: (zero(), tf.nest.map_structure(lambda _: np.float64(-np.inf), state)))
    summary_type = empty.type_signature.result
    accumulate = tff.tensorflow.computation(
        lambda summary, client: joined(summary, (summarize(*client[:2], **keywords(client[2])), client[2])),
        summary_type,
        tff.to_type((value_type, weight_type, initial_state.type_signature.result)),
    )
    merged = tff.tensorflow.computation(joined, summary_type, summary_type)
    reported = tff.tensorflow.computation(lambda summary: report(summary[0], **keywords(summary[1])), summary_type)

    @tff.federated_computation
    def initialize() -> Any:
        return tff.federated_eval(initial_state, tff.SERVER)

    @tff.federated_computation(
        initialize.type_signature.result,
        tff.FederatedType(value_type, tff.CLIENTS),
        tff.FederatedType(weight_type, tff.CLIENTS),
    )
    def next_round(own: Any, values: Any, weights: Any) -> Any:
        clients = tff.federated_zip((values, weights, tff.federated_broadcast(own)))
        result, measurements = tff.federated_aggregate(clients, empty(), accumulate, merged, reported)
        return tff.templates.MeasuredProcessOutput(own, result, measurements)

    return tff.templates.AggregationProcess(initialize, next_round)
