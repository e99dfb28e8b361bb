"""What an algorithm does at one client."""

import collections
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tff_ad.algorithms.batches import Batches
from tff_ad.algorithms.randomness import ClientSeed
from tff_ad.models.flat import Weights


class ClientRound(NamedTuple):
    """What a client has when a round starts, as tensors.

    Attributes:
      weights: The global weights, which the model already holds.
      batches: Its data.
      seed: The run's seed, the round and the client's number, from which all its random numbers must come.
      hyperparameters: The rule's, and `local_epochs`.
      memory: What the rule made of all clients' `LocalResult.memory`.
      state: What this client last returned as its state.
      population: How many clients there are, sampled or not. At least 1, and at least as many as have a state.
    """

    weights: Weights
    batches: Batches
    seed: ClientSeed
    hyperparameters: Mapping[str, tf.Tensor]
    memory: Any
    state: Any
    population: tf.Tensor


class LocalResult(NamedTuple):
    """What a client returns. If it drops out or its update is not finite, none of this is used.

    Attributes:
      update: Goes to the aggregator. Has the deltas `trainable` and `statistics`, and may have more.
      loss: Summed over the examples trained on.
      examples: How many those were, with each pass counted.
      steps: How many batches those were.
      weight: The aggregator's weight for the update.
      memory: Summed over the clients.
      state: Handed back to this client alone, when it next takes part.
    """

    update: collections.OrderedDict[str, tf.Tensor]
    loss: tf.Tensor
    examples: tf.Tensor
    steps: tf.Tensor
    weight: Any
    memory: Any = ()
    state: Any = ()


def _latest(memory: Any, total: Any) -> Any:
    return total


class ClientRule(NamedTuple):
    """A client's computation.

    Attributes:
      run: A TensorFlow function from a `ClientRound` to a `LocalResult`.
      scratch: Variables besides the model's that `run` writes before it reads them.
      hyperparameters: Numbers that `run` reads from its round, so that they are inputs of the compiled process.
      memory: The memory's value in the first round.
      remember: Maps the memory and the sum of the clients' to the next round's. Default: that sum.
      state: Each client's state before it first takes part: an array or a nest of arrays.
    """

    run: Callable[[ClientRound], LocalResult]
    scratch: Sequence[tf.Variable] = ()
    hyperparameters: Mapping[str, float] = types.MappingProxyType({})
    memory: Any = ()
    remember: Callable[[Any, Any], Any] = _latest
    state: Any = ()

    def wrapped(self, run: Callable[[ClientRound], LocalResult], memory: Any, **hyperparameters: float) -> "ClientRule":
        """The rule of a `run` that calls this one's. Its memory is a pair: this rule's, and its own `memory`.

        `hyperparameters` are added to this rule's.
        """
        return self._replace(
            run=run,
            hyperparameters={**self.hyperparameters, **hyperparameters},
            memory=(self.memory, memory),
            remember=lambda before, total: (self.remember(before[0], total[0]), total[1]),
        )
