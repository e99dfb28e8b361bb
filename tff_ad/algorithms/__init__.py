"""The algorithms, each a `tff.learning.templates.LearningProcess`."""

import dataclasses

import tensorflow_federated as tff

from tff_ad.aggregators.distances import GeometricMedianFactory, MultiKrumFactory
from tff_ad.aggregators.order_statistics import MedianFactory, TrimmedMeanFactory
from tff_ad.algorithms.client_data import client_dataset
from tff_ad.algorithms.fed_avg import build_centralized, build_fed_avg
from tff_ad.algorithms.q_fed import build_q_fed_avg, build_q_fed_sgd
from tff_ad.conflicts import TAKE_AN_AGGREGATOR
from tff_ad.errors import UserError
from tff_ad.models.flat import FlatModel
from tff_ad.settings import AlgorithmSettings

__all__ = ["build_fed_avg", "build_process", "client_dataset"]


def build_process(
    model: FlatModel, settings: AlgorithmSettings, aggregator: tff.aggregators.WeightedAggregationFactory | None = None
) -> tff.learning.templates.LearningProcess:
    """The process that `settings.algorithm` names. `aggregator` replaces the mean, in those that have one."""
    if aggregator and settings.algorithm not in TAKE_AN_AGGREGATOR:
        raise UserError(f"An aggregator works with {', '.join(TAKE_AN_AGGREGATOR)}, but not with {settings.algorithm}.")
    robust = {
        "fedmedian": MedianFactory(),
        "fedtrimmedavg": TrimmedMeanFactory(settings.trim_fraction),
        "geomedian": GeometricMedianFactory(),
        "multikrum": MultiKrumFactory(settings.trim_fraction),
    }
    match settings.algorithm:
        case "centralized":
            return build_centralized(model, settings)
        case "qfedavg":
            return build_q_fed_avg(model, settings)
        case "qfedsgd":
            return build_q_fed_sgd(model, settings)
        case name if name in robust:
            return build_fed_avg(model, dataclasses.replace(settings, algorithm="fedavg"), robust[name])
    return build_fed_avg(model, settings, aggregator)
