"""FedAvg with an optimizer at the server (Reddi et al., 2021)."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, Self

from tff_ad import algorithms
from tff_ad.algorithms.registry import Components, Hyperparameters, algorithm
from tff_ad.settings import filled, setting

if TYPE_CHECKING:
    from tff_ad.algorithms.client_optimizers import ClientOptimizer
    from tff_ad.models.flat import FlatModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerOptimizer(Hyperparameters):
    server_optimizer: str = setting("sgd", "The server's optimizer.", choices=("sgd", "adam", "adagrad"))
    server_learning_rate: float | None = setting(
        None, "The server's rate. Default: 1 for sgd, otherwise 0.01.", above=0, is_input=True
    )
    server_momentum: float = setting(0.5, "The momentum of the server's sgd.", minimum=0, below=1, is_input=True)

    def with_defaults(self) -> Self:
        return filled(self, server_learning_rate=1.0 if self.server_optimizer == "sgd" else 0.01)

    def idle(self) -> dict[str, str]:
        return {} if self.server_optimizer == "sgd" else {"server_momentum": "fedopt with sgd"}

    def compiled_values(self) -> list[Any]:
        # TFF's SGD keeps no velocity at a momentum of 0.
        return [self.server_optimizer, self.server_momentum > 0]


@dataclasses.dataclass(frozen=True, kw_only=True)
class YogiRate(Hyperparameters):
    server_learning_rate: float = setting(0.01, "The server's rate.", above=0, is_input=True)


@algorithm(ServerOptimizer, takes_aggregator=True)
def fedopt(model: FlatModel, client_optimizer: ClientOptimizer, hyperparameters: ServerOptimizer) -> Components:
    """The weighted mean delta goes through SGD with momentum, Adam or Adagrad."""
    optimizer = algorithms.build_server_optimizer(*dataclasses.astuple(hyperparameters))
    return Components(algorithms.local_steps(model, client_optimizer), server_optimizer=optimizer)


@algorithm(YogiRate, takes_aggregator=True)
def fedyogi(model: FlatModel, client_optimizer: ClientOptimizer, hyperparameters: YogiRate) -> Components:
    """The weighted mean delta goes through Yogi as Flower has it."""
    optimizer = algorithms.build_server_optimizer("yogi", hyperparameters.server_learning_rate)
    return Components(algorithms.local_steps(model, client_optimizer), server_optimizer=optimizer)
