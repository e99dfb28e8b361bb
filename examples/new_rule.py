"""A new aggregation rule with its own flag: the mean of the updates that lie nearest to the median.

tff-ad train --task=mri --algorithm=examples/new_rule.py:near_median --keep=0.6 --out=runs/near
"""

import dataclasses
from typing import Any

import tensorflow as tf

from tff_ad import setting
from tff_ad.aggregators import MedianFactory, StackingFactory
from tff_ad.algorithms import ClientOptimizer, Components, Hyperparameters, algorithm, local_steps
from tff_ad.models import FlatModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class Nearness(Hyperparameters):
    keep: float = setting(0.8, "The share of the updates that are averaged.", above=0, maximum=1)


class NearMedianFactory(StackingFactory):
    def __init__(self, keep: float) -> None:
        self._keep = keep

    def combine(self, rows: tf.Tensor, **_: Any) -> tf.Tensor:
        distances = tf.norm(rows - MedianFactory().combine(rows), axis=1)
        kept = tf.maximum(tf.round(self._keep * tf.cast(tf.size(distances), tf.float32)), 1)
        return tf.reduce_mean(tf.gather(rows, tf.argsort(distances)[: tf.cast(kept, tf.int32)]), 0)


@algorithm(Nearness)
def near_median(model: FlatModel, client_optimizer: ClientOptimizer, hyperparameters: Nearness) -> Components:
    return Components(local_steps(model, client_optimizer), NearMedianFactory(hyperparameters.keep))
