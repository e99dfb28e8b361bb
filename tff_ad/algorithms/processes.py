"""From a model and settings to a `tff.learning.templates.LearningProcess`."""

import collections
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_ad.aggregators.stateless import StatelessFactory
from tff_ad.algorithms.client_data import client_dataset, is_numbered
from tff_ad.algorithms.client_optimizers import Adam, ClientOptimizer, FromTff, Sgd
from tff_ad.algorithms.client_rule import ClientRule
from tff_ad.algorithms.client_work import build_client_work, hyperparameters_of
from tff_ad.algorithms.composition import compose
from tff_ad.algorithms.faults import with_attackers
from tff_ad.algorithms.group_weights import favouring_worst_groups
from tff_ad.algorithms.registry import (
    Algorithm,
    Emphasis,
    declaring,
    find_algorithm,
    read_hyperparameters,
)
from tff_ad.errors import UserError
from tff_ad.models.flat import FlatModel
from tff_ad.settings import AlgorithmSettings, compiled_values, names_of, with_client_defaults

Aggregator: TypeAlias = tff.aggregators.WeightedAggregationFactory
Optimizer: TypeAlias = tff.learning.optimizers.Optimizer


class Process(tff.learning.templates.LearningProcess):
    """A TFF learning process that an engine can give plain pipelines, and that can start again with other numbers.

    `build_process` makes one of the `model`, its `settings`, `population` and `streams`, and the `chosen` parts.

    Attributes:
      sums_updates: Whether the algorithm declares that the clients' updates are only added up.
    """

    def __init__(
        self, model: FlatModel, settings: AlgorithmSettings, population: int, streams: bool, **chosen: Any
    ) -> None:
        self._model, self._settings, self._streams, self._chosen = model, settings, streams, chosen
        rule, aggregator, optimizer = _components(model, settings, population, **chosen)
        composed = compose(model, build_client_work(model, rule, settings.seed, streams), aggregator, optimizer)
        super().__init__(composed.initialize, composed.next, composed.get_model_weights, composed.set_model_weights)
        default_updates = "summed" if type(aggregator) is tff.aggregators.MeanFactory else "stacked"
        self.sums_updates = (chosen["algorithm"].updates or default_updates) == "summed"
        self._needs_numbers = bool(tf.nest.flatten(rule.state) or settings.attack)

    def client_data(self, position: int, dataset: tf.data.Dataset) -> tf.data.Dataset:
        """The `dataset` as `next` takes it. A plain pipeline is numbered by its `position` in the round."""
        if self._needs_numbers and not is_numbered(dataset):
            raise UserError(
                "Clients that keep state or attack need a lasting number: use client_dataset(number, data)."
            )
        if not (self._streams or (is_numbered(dataset) and dataset.cardinality() == 1)):
            raise UserError("With streams=False, a process takes only the clients that client_dataset makes of arrays.")
        return dataset if is_numbered(dataset) else client_dataset(position, dataset)

    def restarted(self, initial_state: Any, settings: AlgorithmSettings, population: int = 0) -> Any:
        """The `initial_state` for `settings` that differ from this process's only in inputs, such as rates and q.

        The model's initial weights stay. `population` is as for `build_process`.
        """
        own = self._chosen["algorithm"]
        if compilation_key(settings, own) != compilation_key(self._settings, own):
            raise UserError("These settings differ in more than the process's inputs. Build another process.")
        rule, aggregator, optimizer = _components(self._model, settings, population, **self._chosen)
        numbers = {"seed": np.int64(settings.seed), "hyperparameters": hyperparameters_of(rule)}
        server = optimizer.initialize(tf.TensorSpec(self._model.initial_weights.trainable.shape))
        return initial_state._replace(
            client_work=collections.OrderedDict(initial_state.client_work, **numbers),
            aggregator=aggregator.state() if isinstance(aggregator, StatelessFactory) else initial_state.aggregator,
            finalizer=tf.nest.map_structure(lambda leaf: tf.convert_to_tensor(leaf).numpy(), server),
        )


def build_process(
    model: FlatModel,
    settings: AlgorithmSettings,
    aggregator: Aggregator | None = None,
    server_optimizer: Optimizer | None = None,
    *,
    client_optimizer: ClientOptimizer | Optimizer | None = None,
    algorithm: Algorithm | None = None,
    population: int = 0,
    streams: bool = True,
) -> Process:
    """The learning process of an algorithm. What it could not honour is refused.

    Args:
      model: The model to train.
      settings: Names the algorithm, and gives its hyperparameters.
      aggregator: Replaces the weighted mean. Its weights are example counts, and 0 for a client left out.
      server_optimizer: Replaces the algorithm's. Its gradient is minus the aggregated delta (Reddi et al., 2021).
      client_optimizer: Replaces the one that `settings` describes. It may be one of TFF's.
      algorithm: Replaces the one that `settings` names, for one that is in no file.
      population: How many clients there are in all. Default: as many as have taken part so far.
      streams: False compiles faster, and takes only the clients that `client_dataset` makes of arrays.
    """
    algorithm = algorithm or find_algorithm(settings.algorithm)
    for name in sorted(settings.hyperparameters.keys() - names_of(algorithm.hyperparameters)):
        if not declaring(name):
            raise UserError(f"There is no setting {name}, in general or for {algorithm.build.__name__}.")
    if aggregator and not algorithm.takes_aggregator:
        raise UserError(f"{algorithm.build.__name__} cannot take another aggregator. Pass it with fedavg.")
    if aggregator and not isinstance(aggregator, tff.aggregators.WeightedAggregationFactory):
        raise UserError("The aggregator must be a weighted one: see tff.aggregators.as_weighted_aggregator.")
    if client_optimizer and not algorithm.local_steps:
        raise UserError(f"{algorithm.build.__name__} takes no local step, so it has no use for a client optimizer.")
    if isinstance(client_optimizer, tff.learning.optimizers.Optimizer):
        client_optimizer = FromTff(client_optimizer)
    if not isinstance(client_optimizer, ClientOptimizer | None):
        raise UserError("The client optimizer must be one of tff_ad.algorithms' or of tff.learning.optimizers'.")
    return Process(
        model,
        settings,
        population,
        streams,
        algorithm=algorithm,
        aggregator=aggregator,
        server_optimizer=server_optimizer,
        client_optimizer=client_optimizer,
    )


def build_fed_avg(
    model: FlatModel,
    settings: AlgorithmSettings,
    aggregator: Aggregator | None = None,
    server_optimizer: Optimizer | None = None,
    client_optimizer: ClientOptimizer | Optimizer | None = None,
) -> Process:
    """FedAvg or a relative whose mean can be replaced.

    `model`, `settings`, `aggregator`, `server_optimizer` and `client_optimizer` are as for `build_process`.
    """
    if not find_algorithm(settings.algorithm).takes_aggregator:
        raise UserError(f"build_fed_avg builds FedAvg and its relatives. Use build_process for {settings.algorithm}.")
    return build_process(model, settings, aggregator, server_optimizer, client_optimizer=client_optimizer)


def compilation_key(settings: AlgorithmSettings, algorithm: Algorithm | None = None) -> list[Any]:
    """Equal for settings that can share a compiled process."""
    own = read_hyperparameters((algorithm or find_algorithm(settings.algorithm)).hyperparameters, settings)
    return [*compiled_values(settings, AlgorithmSettings), *own.compiled_values()]


def _components(
    model: FlatModel,
    settings: AlgorithmSettings,
    population: int,
    algorithm: Algorithm,
    aggregator: Aggregator | None,
    server_optimizer: Optimizer | None,
    client_optimizer: ClientOptimizer | None,
) -> tuple[ClientRule, Aggregator, Optimizer]:
    """The algorithm's, with the caller's in their place, and with group weights and faults around the client rule."""
    given = with_client_defaults(settings)
    rate = given.learning_rate
    described = Adam(rate) if given.client_optimizer == "adam" else Sgd(rate, given.momentum)
    own = algorithm(model, client_optimizer or described, read_hyperparameters(algorithm.hyperparameters, given))
    rule = own.client_rule
    if given.fair_groups:
        rule = favouring_worst_groups(rule, model, read_hyperparameters(Emphasis, given).q)
    if given.attack:
        size = len(model.initial_weights.trainable)
        rule = with_attackers(rule, size, given.attack, given.attackers, given.attack_scale)
    general = {name: getattr(given, name) for name in ("local_epochs", "batch_size", "client_dropout")}
    return (
        rule._replace(hyperparameters={**rule.hyperparameters, **general, "population": population}),
        aggregator or own.aggregator or tff.aggregators.MeanFactory(),
        server_optimizer or own.server_optimizer or tff.learning.optimizers.build_sgdm(1.0),
    )
