"""Simulated faulty clients."""

import numpy as np
import tensorflow as tf

from tff_ad.algorithms.batches import Batch
from tff_ad.algorithms.client_rule import ClientRound, ClientRule, LocalResult
from tff_ad.algorithms.randomness import ATTACK_STREAM, DROPOUT_STREAM, ClientSeed


def drops_out(seed: ClientSeed, chance: tf.Tensor) -> tf.Tensor:
    return tf.random.stateless_uniform([], seed.stream(DROPOUT_STREAM)) < chance


def with_attackers(rule: ClientRule, size: int, attack: str, attackers: int, scale: float) -> ClientRule:
    """The clients numbered below `attackers` train on flipped labels, or replace their delta d of this `size`.

    With the strength s: `flip_sign` sends -s d, `scale` sends s d, and `noise` a random vector s times as long as d.
    `alie` ("a little is enough", Baruch et al., 2019) sends the mean less s deviations of the honest deltas, which it
    knows from the round before.
    """
    watches = attack == "alie"

    def run(this_round: ClientRound) -> LocalResult:
        seed, memory, strength = this_round.seed, this_round.memory, this_round.hyperparameters["attack_scale"]
        faulty = seed.client < tf.cast(this_round.hyperparameters["attackers"], tf.int64)

        def flipped(batch: Batch) -> Batch:
            return batch | {"labels": tf.where(faulty, tf.cast(batch["labels"] == 0, tf.int32), batch["labels"])}

        batches = this_round.batches.map(flipped) if attack == "flip_labels" else this_round.batches
        result = rule.run(this_round._replace(batches=batches, memory=memory[0]))
        delta = result.update["trainable"]
        match attack:
            case "flip_sign" | "scale":
                forged = delta * (strength if attack == "scale" else -strength)
            case "noise":
                direction = tf.math.l2_normalize(tf.random.stateless_normal([size], seed.stream(ATTACK_STREAM)))
                forged = strength * tf.norm(delta) * direction
            case "alie":
                count, *sums = tf.unstack(memory[1])
                mean, mean_square = (tf.math.divide_no_nan(total, count) for total in sums)
                forged = mean - strength * tf.sqrt(tf.nn.relu(mean_square - mean**2))
            case _:
                forged = delta
        result.update["trainable"] = tf.where(faulty, forged, delta)
        observed = tf.where(faulty, 0.0, tf.stack([tf.ones_like(delta), delta, delta**2])) if watches else ()
        return result._replace(memory=(result.memory, observed))

    unobserved = np.zeros((3, size), np.float32) if watches else ()
    return rule.wrapped(run, unobserved, attackers=attackers, attack_scale=scale)
