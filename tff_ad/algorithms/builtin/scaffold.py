"""SCAFFOLD (Karimireddy et al., 2020), which corrects each client's drift with control variates."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from tff_ad import algorithms
from tff_ad.algorithms.registry import Components, Hyperparameters, algorithm
from tff_ad.settings import setting

if TYPE_CHECKING:
    from tff_ad.algorithms.client_optimizers import ClientOptimizer
    from tff_ad.algorithms.client_rule import ClientRound, LocalResult
    from tff_ad.models.flat import FlatModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scaffold(Hyperparameters):
    server_learning_rate: float = setting(1.0, "The server's rate.", above=0, is_input=True)


@algorithm(Scaffold)
def scaffold(model: FlatModel, client_optimizer: ClientOptimizer, hyperparameters: Scaffold) -> Components:
    """A client descends along g - c_k + c, and its new c_k is the mean of its gradients g.

    c is the mean of all clients' c_k, which start at 0. The server takes the unweighted mean of the deltas. For plain
    SGD this is the paper's option II, whose formula for c_k would be wrong with momentum or Adam.
    """
    import tensorflow as tf

    from tff_ad.models.flat import flatten

    local = algorithms.LocalTraining(model, client_optimizer)
    zero = tf.zeros_like(model.initial_weights.trainable).numpy()

    def run(this_round: ClientRound) -> LocalResult:
        own, sum_of_all = this_round.state, this_round.memory
        corrections = model.split(sum_of_all / tf.cast(this_round.population, tf.float32) - own)

        def corrected(index: int, gradient: tf.Tensor) -> tf.Tensor:
            local.gradient_sums[index].assign_add(gradient, read_value=False)
            return gradient + corrections[index]

        local.clear_gradient_sums()
        result = local.descend(this_round, correct=corrected)
        new = flatten(local.gradient_sums) / tf.cast(tf.maximum(result.steps, 1), tf.float32)
        return result._replace(state=new, memory=new - own, weight=1.0)

    rule = local.rule(run)._replace(memory=zero, remember=tf.add, state=zero)
    server = algorithms.build_server_optimizer("sgd", hyperparameters.server_learning_rate)
    return Components(rule, server_optimizer=server)
