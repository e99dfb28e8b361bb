"""Robust rules that judge whole updates by their distances to one another."""

import tensorflow as tf

from tff_ad.aggregators.order_statistics import MedianFactory
from tff_ad.aggregators.stacking import StackingFactory, checked_share, share_of

_WEISZFELD_STEPS = 100


class GeometricMedianFactory(StackingFactory):
    """The point with the least summed distance to the values, by Weiszfeld's method (Pillutla et al., 2022)."""

    def combine(self, rows: tf.Tensor, **hyperparameters: tf.Tensor) -> tf.Tensor:
        products = _inner_products(rows)

        # The point is a mixture of the rows, so the steps need only their inner products.
        def step(mixture: tf.Tensor) -> list[tf.Tensor]:
            overlaps = tf.linalg.matvec(products, mixture)
            squared = tf.linalg.diag_part(products) - 2 * overlaps + tf.reduce_sum(mixture * overlaps)
            closeness = tf.math.rsqrt(tf.maximum(squared, 1e-24))
            return [closeness / tf.reduce_sum(closeness)]

        start = step(tf.zeros_like(products[0]))
        (mixture,) = tf.while_loop(lambda _: True, step, start, maximum_iterations=_WEISZFELD_STEPS)
        return tf.linalg.matvec(rows, tf.cast(mixture, rows.dtype), transpose_a=True)


class MultiKrumFactory(StackingFactory):
    """The mean of the n - f values that lie closest to their n - f - 2 nearest neighbours (Blanchard et al., 2017).

    f = floor(`faulty_share` * n) of the n clients are taken to be faulty.
    """

    def __init__(self, faulty_share: float) -> None:
        self.hyperparameters = {"faulty_share": checked_share(faulty_share)}

    def combine(self, rows: tf.Tensor, **hyperparameters: tf.Tensor) -> tf.Tensor:
        products = _inner_products(rows)
        lengths, clients = tf.linalg.diag_part(products), tf.shape(rows)[0]
        kept = clients - share_of(clients, hyperparameters["faulty_share"])
        # Each row's nearest neighbour is itself.
        nearest = tf.sort(lengths[:, None] + lengths - 2 * products)[:, 1 : tf.maximum(kept - 1, 2)]
        return tf.reduce_mean(tf.gather(rows, tf.argsort(tf.reduce_sum(nearest, 1), stable=True)[:kept]), 0)


def _inner_products(rows: tf.Tensor) -> tf.Tensor:
    """Of the rows less their median, which keeps close rows' distances precise beside a huge outlier."""
    centred = tf.cast(rows - MedianFactory().combine(rows), tf.float64)
    return tf.matmul(centred, centred, transpose_b=True)
