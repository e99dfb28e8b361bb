"""q's reweighting, carried over from clients to groups of people that may span clients."""

import numpy as np
import tensorflow as tf

from tff_ad.algorithms.batches import Batch
from tff_ad.algorithms.client_rule import ClientRound, ClientRule, LocalResult
from tff_ad.models.flat import FlatModel

MAX_GROUPS = 256
# Beyond this, a tiny group's batches would make local SGD diverge.
_MOST_WEIGHT = 10.0


def favouring_worst_groups(rule: ClientRule, model: FlatModel, q: float) -> ClientRule:
    """Descends the sum over groups of F^(q+1), by weighting a group's n examples by F^q / n, scaled to a mean of 1.

    Each client reports its count and summed loss for each group at the global weights. The totals give the next
    round's F and n. An example without a group, or whose group was absent, has weight 1.
    """
    nothing = np.zeros((MAX_GROUPS, 2), np.float32)

    def by_group(batch: Batch) -> tf.Tensor:
        losses = model.losses(batch["features"], batch["labels"], training=False)
        return tf.math.unsorted_segment_sum(tf.stack([tf.ones_like(losses), losses], 1), batch["groups"], MAX_GROUPS)

    def run(this_round: ClientRound) -> LocalResult:
        batches, memory = this_round.batches, this_round.memory
        counts, sums = tf.unstack(memory[1], axis=1)
        losses = tf.math.divide_no_nan(sums, counts) + 1e-10
        emphasis = tf.where(counts > 0, (losses / tf.reduce_max(losses)) ** this_round.hyperparameters["q"], 0.0)
        scaled = emphasis / tf.reduce_sum(emphasis) * tf.reduce_sum(counts) / counts
        weights = tf.concat([[1.0], tf.where(counts > 0, tf.minimum(scaled, _MOST_WEIGHT), 1.0)], 0)
        totals = batches.sum(by_group, zero=nothing).value

        def weighted(batch: Batch) -> Batch:
            return batch | {"weights": batch["weights"] * tf.gather(weights, batch["groups"] + 1)}

        result = rule.run(this_round._replace(batches=batches.map(weighted), memory=memory[0]))
        return result._replace(memory=(result.memory, totals))

    return rule.wrapped(run, nothing, q=q)
