"""What one client computes from the global weights, in plain TensorFlow."""

import collections
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tff_ad.algorithms.batches import Batch, Batches, Totals
from tff_ad.algorithms.client_optimizers import ClientOptimizer
from tff_ad.algorithms.client_rule import ClientRound, ClientRule, LocalResult
from tff_ad.models.flat import FlatModel, assign_flat, flatten


def local_steps(model: FlatModel, client_optimizer: ClientOptimizer) -> ClientRule:
    """FedAvg's client: trains the `model` with `client_optimizer` for the local epochs, and sends the change."""
    local = LocalTraining(model, client_optimizer)
    return local.rule(local.descend)


class LocalTraining:
    """The loops that a client rule is made of. Each works on the weights that the model holds.

    Args:
      model: The model to train.
      optimizer: What `descend` steps with.
      in_halves: True takes a batch's gradient as the sum of its two halves', which two cores can compute at once.
        The model must treat each example by itself, which BatchNorm does not.

    Attributes:
      gradient_sums: A variable for each trainable weight, for a rule to add up in.
    """

    def __init__(self, model: FlatModel, optimizer: ClientOptimizer, in_halves: bool = False) -> None:
        self._model, self._optimizer, self._in_halves = model, optimizer, in_halves
        self._slots = [tf.Variable(slot, trainable=False) for slot in optimizer.initial_slots(model.trainable)]
        self.gradient_sums = [tf.Variable(tf.zeros(weight.shape), trainable=False) for weight in model.trainable]

    def rule(self, run: Callable[[ClientRound], LocalResult], **hyperparameters: float) -> ClientRule:
        """The rule of a `run` that uses these loops, and finds these `hyperparameters` in its round."""
        numbers = {**self._optimizer.hyperparameters, **hyperparameters}
        return ClientRule(run, [*self._slots, *self.gradient_sums], numbers)

    def descend(
        self,
        this_round: ClientRound,
        correct: Callable[[int, tf.Tensor], tf.Tensor] | None = None,
        optimizer_state: tf.Tensor | None = None,
    ) -> LocalResult:
        """Runs the local epochs. The result's weight is the number of examples in one, times their share.

        Args:
          this_round: Gives the batches and the hyperparameters.
          correct: Maps a weight's position in `model.trainable` and its gradient to the gradient to step by.
          optimizer_state: Where to go on from. Default: the initial one.
        """
        weights, epochs = self._model.trainable, this_round.hyperparameters["local_epochs"]

        def step(batch: Batch) -> tf.Tensor:
            loss, gradients = self._loss_and_gradients(batch)
            if correct:
                gradients = [correct(index, gradient) for index, gradient in enumerate(gradients)]
            self._optimizer.step(weights, gradients, self._slots, this_round.hyperparameters)
            for weight in (weight for weight in weights if weight.constraint):
                weight.assign(weight.constraint(weight), read_value=False)
            return loss * _size(batch)

        assign_flat(self._slots, self.initial_optimizer_state() if optimizer_state is None else optimizer_state)
        return self._result(this_round, this_round.batches.sum(step, epochs), epochs)

    def full_gradient(self, this_round: ClientRound) -> tuple[LocalResult, tf.Tensor]:
        """The result of one pass over `this_round`'s batches without a step, and the mean gradient as one vector."""

        def step(batch: Batch) -> tf.Tensor:
            loss, gradients = self._loss_and_gradients(batch)
            for total, gradient in zip(self.gradient_sums, gradients, strict=True):
                total.assign_add(_size(batch) * gradient, read_value=False)
            return loss * _size(batch)

        self.clear_gradient_sums()
        result = self._result(this_round, this_round.batches.sum(step, epochs=1), epochs=1)
        return result, tf.math.divide_no_nan(flatten(self.gradient_sums), result.weight)

    def inference_loss(self, batches: Batches) -> tf.Tensor:
        """The mean loss on all the `batches`, without dropout and with moving statistics."""
        totals = batches.sum(lambda batch: self._loss(batch, training=False) * _size(batch))
        return tf.math.divide_no_nan(totals.value, tf.cast(totals.examples, tf.float32) * batches.head["share"])

    def clear_gradient_sums(self) -> None:
        """Sets them to 0, which a rule must do before it adds to them."""
        for total in self.gradient_sums:
            total.assign(tf.zeros(total.shape), read_value=False)

    def initial_optimizer_state(self) -> tf.Tensor:
        """As one vector."""
        return flatten(self._optimizer.initial_slots(self._model.trainable))

    def optimizer_state(self) -> tf.Tensor:
        """As one vector, after the steps so far."""
        return flatten(self._slots)

    def _result(self, this_round: ClientRound, totals: Totals, epochs: Any) -> LocalResult:
        start, now = this_round.weights, self._model.read()
        update = collections.OrderedDict(
            trainable=now.trainable - start.trainable, statistics=now.statistics - start.statistics
        )
        weight = tf.cast(totals.examples / tf.cast(epochs, tf.int64), tf.float32) * this_round.batches.head["share"]
        return LocalResult(update, totals.value, totals.examples, totals.steps, weight)

    def _loss(self, batch: Batch, training: bool) -> tf.Tensor:
        return self._model.mean_loss(batch["features"], batch["labels"], batch["weights"], training)

    def _loss_and_gradients(self, batch: Batch) -> tuple[tf.Tensor, list[tf.Tensor]]:
        with tf.GradientTape() as tape:
            if self._in_halves:
                loss = tf.add_n([share * self._loss(half, training=True) for half, share in _halves(batch)])
            else:
                loss = self._loss(batch, training=True)
        gradients = tape.gradient(loss, self._model.trainable, unconnected_gradients="zero")
        return loss, [tf.convert_to_tensor(gradient) for gradient in gradients]


def _size(batch: Batch) -> tf.Tensor:
    return tf.cast(tf.size(batch["labels"]), tf.float32)


def _halves(batch: Batch) -> list[tuple[Batch, tf.Tensor]]:
    """Each with its share of the examples. A single example is in both, since a model need not take an empty batch."""
    count = tf.size(batch["labels"])
    middle = (count + 1) // 2
    first = tf.nest.map_structure(lambda column: column[:middle], batch)
    second = tf.nest.map_structure(lambda column: column[tf.minimum(middle, count - 1) :], batch)
    share = _size(first) / _size(batch)
    return [(first, share), (second, 1 - share)]
