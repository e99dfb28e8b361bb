"""Joins client work, an aggregator and a server optimizer into a TFF learning process."""

import collections
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tff_ad.aggregators.private_mean import PrivateMeanFactory
from tff_ad.algorithms.client_work import either, weights_type
from tff_ad.models.flat import FlatModel, Weights


def compose(
    model: FlatModel,
    client_work: tff.learning.templates.ClientWorkProcess,
    aggregator: tff.aggregators.WeightedAggregationFactory,
    optimizer: tff.learning.optimizers.Optimizer,
) -> tff.learning.templates.LearningProcess:
    """A round without updates changes nothing, unless it is private: there, whether anyone took part is a secret."""

    @tff.tensorflow.computation
    def initial_weights() -> Weights:
        return Weights(*map(tf.constant, model.initial_weights))

    client_result = client_work.next.type_signature.result.result.member
    aggregation = aggregator.create(client_result.update, client_result.update_weight)
    aggregation = _with_verdict(aggregation, always=isinstance(aggregator, PrivateMeanFactory))
    return tff.learning.templates.compose_learning_process(
        initial_weights,
        tff.learning.templates.build_broadcast_process(weights_type(model)),
        client_work,
        aggregation,
        _build_finalizer(model, aggregation.next.type_signature.result.result.member, optimizer),
    )


def _with_verdict(aggregation: tff.templates.AggregationProcess, always: bool) -> tff.templates.AggregationProcess:
    """Its result gains `applies`, which is False if all the weights were 0. Its state then stays as it was."""

    @tff.tensorflow.computation
    def settle(before: Any, after: Any, update: Any, weight: tf.Tensor) -> Any:
        applies = (weight > 0) | always
        return either(applies, after, before), collections.OrderedDict(update=update, applies=applies)

    @tff.federated_computation(*aggregation.next.type_signature.parameter)
    def next_round(state: Any, values: Any, weights: Any) -> Any:
        output = aggregation.next(state, values, weights)
        state, result = tff.federated_map(settle, (state, output.state, output.result, tff.federated_sum(weights)))
        return tff.templates.MeasuredProcessOutput(state, result, output.measurements)

    return tff.templates.AggregationProcess(aggregation.initialize, next_round)


def _build_finalizer(
    model: FlatModel, update_type: tff.Type, optimizer: tff.learning.optimizers.Optimizer
) -> tff.learning.templates.FinalizerProcess:
    @tff.tensorflow.computation
    def initial_state() -> Any:
        return optimizer.initialize(tf.TensorSpec(model.initial_weights.trainable.shape))

    @tff.tensorflow.computation(initial_state.type_signature.result, weights_type(model), update_type)
    def apply(state: Any, weights: Weights, aggregate: Any) -> Any:
        update = aggregate["update"]
        advanced, trainable = optimizer.next(state, weights.trainable, -update["trainable"])
        # Statistics bypass the optimizer, whose momentum could make a variance negative.
        # Frozen weights stay as they are, whatever noise the aggregator adds.
        moved = Weights(trainable, weights.statistics + update["statistics"] * float(model.moves_statistics))
        return either(aggregate["applies"], (advanced, moved), (state, weights))

    @tff.federated_computation
    def initialize() -> Any:
        return tff.federated_eval(initial_state, tff.SERVER)

    @tff.federated_computation(
        initialize.type_signature.result,
        tff.FederatedType(weights_type(model), tff.SERVER),
        tff.FederatedType(update_type, tff.SERVER),
    )
    def next_round(state: Any, weights: Any, update: Any) -> Any:
        state, weights = tff.federated_map(apply, (state, weights, update))
        return tff.templates.MeasuredProcessOutput(state, weights, tff.federated_value((), tff.SERVER))

    return tff.learning.templates.FinalizerProcess(initialize, next_round)
