"""FedAvg, and the centralized baseline."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tff_ad import algorithms
from tff_ad.algorithms.registry import Components, Hyperparameters, algorithm

if TYPE_CHECKING:
    from tff_ad.algorithms.client_optimizers import ClientOptimizer
    from tff_ad.algorithms.client_rule import ClientRound, LocalResult
    from tff_ad.models.flat import FlatModel


@algorithm(takes_aggregator=True)
def fedavg(model: FlatModel, client_optimizer: ClientOptimizer, hyperparameters: Hyperparameters) -> Components:
    """w <- w + sum(n_k (w_k - w)) / sum(n_k), after McMahan et al. (2017). The optimizer starts anew each round."""
    return Components(algorithms.local_steps(model, client_optimizer))


@algorithm(pooled=True)
def centralized(model: FlatModel, client_optimizer: ClientOptimizer, hyperparameters: Hyperparameters) -> Components:
    """Ordinary training, for one client that holds all the data. The optimizer's state is kept between rounds."""
    local = algorithms.LocalTraining(model, client_optimizer, in_halves=_gains_from_halves(model))

    def run(this_round: ClientRound) -> LocalResult:
        result = local.descend(this_round, optimizer_state=this_round.memory)
        return result._replace(memory=local.optimizer_state())

    return Components(local.rule(run)._replace(memory=local.initial_optimizer_state().numpy()))


def _gains_from_halves(model: FlatModel) -> bool:
    """One client leaves cores idle. The choice ignores their number, so that the result does too."""
    same_gradient = not (model.moves_statistics or model.generator_states or model.keras.losses)
    # A smaller model spends its time on starting operations, and halves would double those.
    return same_gradient and model.initial_weights.trainable.size >= 100_000
