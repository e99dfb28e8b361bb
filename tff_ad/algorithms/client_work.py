"""The clients' half of a round, as a TFF `ClientWorkProcess`."""

import collections
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_ad.algorithms import client_states
from tff_ad.algorithms.batches import Batches
from tff_ad.algorithms.client_data import client_dataset_type
from tff_ad.algorithms.client_rule import ClientRound, ClientRule, LocalResult
from tff_ad.algorithms.embedding import call_with_own_variables
from tff_ad.algorithms.faults import drops_out
from tff_ad.algorithms.randomness import ClientSeed, refuse_unseeded_ops
from tff_ad.execution.computations import HEAD
from tff_ad.models.flat import FlatModel, Weights


def weights_type(model: FlatModel) -> tff.Type:
    return tff.to_type(Weights(*(tff.TensorType(np.float32, vector.shape) for vector in model.initial_weights)))


def either(condition: tf.Tensor, if_true: Any, if_false: Any) -> Any:
    """One of two nests of tensors."""
    return tf.nest.map_structure(lambda *pair: tf.where(condition, *pair), if_true, if_false)


def hyperparameters_of(rule: ClientRule) -> collections.OrderedDict[str, Any]:
    """As the state holds them."""
    return collections.OrderedDict(
        (name, np.int32(value) if isinstance(value, int) else np.float32(value))
        for name, value in sorted(rule.hyperparameters.items())
    )


def build_client_work(
    model: FlatModel, rule: ClientRule, seed: int, streams: bool
) -> tff.learning.templates.ClientWorkProcess:
    """Runs `rule` at each client. One that is empty, drops out, or has an update that is not finite gets weight 0.

    The rule's hyperparameters must include `local_epochs`, `batch_size`, `client_dropout` and `population`.
    """
    keeps_state = bool(tf.nest.flatten(rule.state))

    def run_rule(state: Any, weights: Weights, head: Any, dataset: tf.data.Dataset | None = None) -> Any:
        seed, numbers = ClientSeed(state["seed"], state["round"], head["client"]), state["hyperparameters"]
        own, population = (), tf.maximum(numbers["population"], 1)
        if keeps_state:
            own = client_states.state_of(state["client_states"], seed.client, rule.state)
            population = tf.maximum(population, tf.size(state["client_states"]["clients"]))
        model.assign(weights)
        seed.reseed_layers(model)
        batches = Batches(head, dataset, seed, numbers["batch_size"])
        result = rule.run(ClientRound(weights, batches, seed, numbers, state["memory"], own, population))
        done, usable = _screened(result, drops_out(seed, numbers["client_dropout"]))
        if keeps_state:
            done["states"] = client_states.as_table(seed.client, result.state, usable)
        return done

    @tff.tensorflow.computation
    def initial_state() -> Any:
        return collections.OrderedDict(
            seed=np.int64(seed),
            round=np.int64(1),
            hyperparameters=hyperparameters_of(rule),
            memory=rule.memory,
            client_states=client_states.no_states(rule.state) if keeps_state else (),
        )

    state_type, data_type = initial_state.type_signature.result, client_dataset_type(model.features_spec)
    specs = [tff.types.type_to_tf_tensor_specs(t) for t in (state_type, weights_type(model), data_type.element)]
    specs += [tf.data.DatasetSpec(specs[-1])] if streams else []
    traced = tf.function(run_rule, autograph=False).get_concrete_function(*specs)
    refuse_unseeded_ops(traced.graph)
    assigned = [*model.trainable, *model.statistics, *model.generator_states, *rule.scratch]

    @tff.tensorflow.computation(state_type, weights_type(model), data_type)
    def work(state: Any, weights: Weights, dataset: tf.data.Dataset) -> Any:
        data = (dataset.take(1).get_single_element(HEAD), dataset) if streams else (dataset.get_single_element(HEAD),)
        return call_with_own_variables(traced, (state, weights, *data), assigned)

    @tff.tensorflow.computation
    def advance(state: Any, totals: Any, states: Any) -> Any:
        remembered = rule.remember(state["memory"], totals["memory"])
        return collections.OrderedDict(
            state,
            round=state["round"] + 1,
            memory=either(totals["counts"]["usable_clients"] > 0, remembered, state["memory"]),
            client_states=client_states.updated(state["client_states"], states) if keeps_state else (),
        )

    @tff.federated_computation
    def initialize() -> Any:
        return tff.federated_eval(initial_state, tff.SERVER)

    @tff.federated_computation(
        initialize.type_signature.result,
        tff.FederatedType(weights_type(model), tff.CLIENTS),
        tff.FederatedType(data_type, tff.CLIENTS),
    )
    def next_round(state: Any, weights: Any, datasets: Any) -> Any:
        done = tff.federated_map(work, (tff.federated_broadcast(state), weights, datasets))
        totals = tff.federated_sum(done.summed)
        states = client_states.federated_concat(done.states, rule.state) if keeps_state else state.client_states
        return tff.templates.MeasuredProcessOutput(
            state=tff.federated_map(advance, (state, totals, states)),
            result=done.result,
            measurements=totals.counts,
        )

    return tff.learning.templates.ClientWorkProcess(initialize, next_round)


def _screened(result: LocalResult, dropped: tf.Tensor) -> tuple[Any, tf.Tensor]:
    """What the client sends, and whether its result was usable."""
    # One sum of squares finds NaN, infinity, and values so large that the server would overflow.
    finite = tf.math.is_finite(tf.add_n([result.loss, *map(tf.nn.l2_loss, result.update.values())]))
    empty = tf.equal(result.examples, 0)
    usable = finite & ~empty & ~dropped
    values = (result.update, tf.cast(result.weight, tf.float32), result.loss, result.memory, result.examples)
    update, weight, loss, memory, examples = tf.cond(
        usable, lambda: values, lambda: tf.nest.map_structure(tf.zeros_like, values)
    )
    counts = collections.OrderedDict(
        examples=examples,
        loss_sum=loss,
        usable_clients=tf.cast(usable, tf.int32),
        empty_clients=tf.cast(empty, tf.int32),
        non_finite_clients=tf.cast(~finite & ~empty, tf.int32),
        dropped_clients=tf.cast(dropped & finite & ~empty, tf.int32),
    )
    sent = collections.OrderedDict(
        result=tff.learning.templates.ClientResult(update, weight),
        summed=collections.OrderedDict(counts=counts, memory=memory),
    )
    return sent, usable
