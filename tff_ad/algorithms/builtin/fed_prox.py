"""FedProx (Li et al., 2020), which keeps clients near the global weights."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from tff_ad import algorithms
from tff_ad.algorithms.registry import Components, Hyperparameters, algorithm
from tff_ad.settings import setting

if TYPE_CHECKING:
    from tff_ad.algorithms.client_optimizers import ClientOptimizer
    from tff_ad.algorithms.client_rule import ClientRound, LocalResult
    from tff_ad.models.flat import FlatModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class Proximal(Hyperparameters):
    proximal: float = setting(0.1, "The pull towards the global weights.", minimum=0, is_input=True)


@algorithm(Proximal, takes_aggregator=True)
def fedprox(model: FlatModel, client_optimizer: ClientOptimizer, hyperparameters: Proximal) -> Components:
    """FedAvg in which each gradient gains `proximal` times the distance from the global weights."""
    local = algorithms.LocalTraining(model, client_optimizer)

    def run(this_round: ClientRound) -> LocalResult:
        pull, anchors = this_round.hyperparameters["proximal"], model.split(this_round.weights.trainable)

        def pulled(index: int, gradient: Any) -> Any:
            return gradient + pull * (model.trainable[index] - anchors[index])

        return local.descend(this_round, correct=pulled)

    return Components(local.rule(run, proximal=hyperparameters.proximal))
