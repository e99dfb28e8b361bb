"""q-FedAvg and q-FedSGD (Li et al., 2020), which favour the clients that the model serves worst."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from tff_ad import aggregators, algorithms
from tff_ad.algorithms.registry import Components, Emphasis, algorithm
from tff_ad.errors import UserError
from tff_ad.settings import setting

if TYPE_CHECKING:
    from tff_ad.algorithms.client_optimizers import ClientOptimizer
    from tff_ad.algorithms.client_rule import ClientRound, LocalResult
    from tff_ad.models.flat import FlatModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class QFedAvg(Emphasis):
    lipschitz: float = setting(0.1, "L, which damps the step.", above=0, is_input=True)

    def idle(self) -> dict[str, str]:
        return {} if self.q else {"lipschitz": "qfedsgd, or qfedavg with q above 0"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class QFedSgd(Emphasis):
    lipschitz: float = setting(5.0, "L, whose inverse is the rate.", above=0, is_input=True)


@algorithm(QFedAvg, updates="summed")
def qfedavg(model: FlatModel, client_optimizer: ClientOptimizer, hyperparameters: QFedAvg) -> Components:
    """`QFairFactory` on the deltas of local steps."""
    local = algorithms.LocalTraining(model, client_optimizer)

    def run(this_round: ClientRound) -> LocalResult:
        loss_before = local.inference_loss(this_round.batches)
        result = local.descend(this_round)
        result.update["loss"] = loss_before
        return result

    return Components(local.rule(run), aggregators.QFairFactory(hyperparameters.q, hyperparameters.lipschitz))


@algorithm(QFedSgd, local_steps=False, rounds=200, updates="summed")
def qfedsgd(model: FlatModel, client_optimizer: ClientOptimizer, hyperparameters: QFedSgd) -> Components:
    """`QFairFactory` on one step of size 1/L down each client's full gradient."""
    for weight in (weight for weight in model.trainable if weight.constraint):
        raise UserError(f"qfedsgd takes no local step, so it cannot apply the constraint on {weight.name}.")
    local, lipschitz = algorithms.LocalTraining(model, client_optimizer), hyperparameters.lipschitz

    def run(this_round: ClientRound) -> LocalResult:
        loss_before = local.inference_loss(this_round.batches)
        result, gradient = local.full_gradient(this_round)
        result.update.update(trainable=-gradient / this_round.hyperparameters["lipschitz"], loss=loss_before)
        return result

    return Components(local.rule(run, lipschitz=lipschitz), aggregators.QFairFactory(hyperparameters.q, lipschitz))
