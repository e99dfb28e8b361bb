"""FedAvg's clients under rules that withstand faulty ones. `tff_ad.aggregators` has the rules themselves."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from tff_ad import aggregators, algorithms
from tff_ad.algorithms.registry import Components, Hyperparameters, algorithm
from tff_ad.errors import UserError
from tff_ad.settings import setting

if TYPE_CHECKING:
    from tff_ad.algorithms.client_optimizers import ClientOptimizer
    from tff_ad.models.flat import FlatModel


_FEWEST_FOR_A_MEDIAN = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trimming(Hyperparameters):
    trim_fraction: float = setting(
        0.2,
        "Share that fedtrimmedavg drops at each end, and that multikrum takes to be faulty. 0 accepts a robust rule "
        "that sets nobody aside.",
        minimum=0,
        below=0.5,
        is_input=True,
    )

    def check_clients(self, clients: int) -> None:
        if self.trim_fraction and not self._sets_aside(clients):
            higher = "raise --trim_fraction, " if clients >= _FEWEST_FOR_A_MEDIAN else ""
            raise UserError(
                f"sets nobody aside among {clients} clients, so it is a plain mean. "
                f"Use more clients, {higher}or accept that with --trim_fraction=0."
            )

    def _sets_aside(self, clients: int) -> bool:
        return self.trim_fraction * clients >= 1


class Median(Trimming):
    def idle(self) -> dict[str, str]:
        return {"trim_fraction": "fedtrimmedavg or multikrum"} if self.trim_fraction else {}

    def _sets_aside(self, clients: int) -> bool:
        return clients >= _FEWEST_FOR_A_MEDIAN


@algorithm(Median, updates="stacked")
def fedmedian(model: FlatModel, client_optimizer: ClientOptimizer, hyperparameters: Median) -> Components:
    """The median of each coordinate."""
    return Components(algorithms.local_steps(model, client_optimizer), aggregators.MedianFactory())


@algorithm(Trimming, updates="stacked")
def fedtrimmedavg(model: FlatModel, client_optimizer: ClientOptimizer, hyperparameters: Trimming) -> Components:
    """The mean of each coordinate without its lowest and highest values."""
    trimmed_mean = aggregators.TrimmedMeanFactory(hyperparameters.trim_fraction)
    return Components(algorithms.local_steps(model, client_optimizer), trimmed_mean)


@algorithm(Median, updates="stacked")
def geomedian(model: FlatModel, client_optimizer: ClientOptimizer, hyperparameters: Median) -> Components:
    """The point with the least summed distance to the updates."""
    return Components(algorithms.local_steps(model, client_optimizer), aggregators.GeometricMedianFactory())


@algorithm(Trimming, updates="stacked")
def multikrum(model: FlatModel, client_optimizer: ClientOptimizer, hyperparameters: Trimming) -> Components:
    """The mean of the updates that lie closest to their neighbours."""
    krum = aggregators.MultiKrumFactory(hyperparameters.trim_fraction)
    return Components(algorithms.local_steps(model, client_optimizer), krum)
