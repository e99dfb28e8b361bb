"""A client's batches inside a round, whether it holds its examples or streams them."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tff_ad.algorithms.randomness import ClientSeed

COLUMNS = ("features", "labels", "weights", "groups")
Batch = dict[str, Any]


class Totals(NamedTuple):
    """A sum over batches, and how many examples and batches went into it."""

    value: Any
    examples: tf.Tensor
    steps: tf.Tensor


@dataclasses.dataclass(frozen=True)
class Batches:
    """Each batch is a dict of `features`, `labels`, `weights` and `groups`.

    Attributes:
      head: The first element of the client's dataset.
      dataset: The whole of it, or None in a process that only takes clients held in memory.
      seed: Shuffles the examples that are held in memory.
      size: Their batch size.
      change: Is applied to each batch.
    """

    head: Batch
    dataset: tf.data.Dataset | None
    seed: ClientSeed
    size: tf.Tensor
    change: Callable[[Batch], Batch] = dict

    def map(self, change: Callable[[Batch], Batch]) -> "Batches":
        """The same batches, each after this `change`."""
        return dataclasses.replace(self, change=lambda batch: change(self.change(batch)))

    def sum(self, term: Callable[[Batch], Any], epochs: Any = None, zero: Any = 0.0) -> Totals:
        """Adds `term` of each batch to `zero`, over so many shuffled `epochs`, or else in one pass."""

        def add(totals: Totals, columns: Batch) -> Totals:
            value = totals.value + term(self.change({name: columns[name] for name in COLUMNS}))
            return Totals(value, totals.examples + tf.size(columns["labels"], tf.int64), totals.steps + 1)

        start = Totals(tf.convert_to_tensor(zero), tf.constant(0, tf.int64), tf.constant(0))
        totals = self._over_held(add, start, epochs)
        # One of the two loops has nothing to do. As branches of a condition they would be nested, and miswired.
        return (
            totals
            if self.dataset is None
            else self._over_streamed(self.dataset, add, totals, 1 if epochs is None else epochs)
        )

    def _over_held(self, add: Callable[[Totals, Batch], Totals], start: Totals, epochs: Any) -> Totals:
        count = tf.size(self.head["labels"])
        orders = tf.range(count)[None] if epochs is None else self.seed.orders(epochs, count)
        columns = {name: self.head[name] for name in COLUMNS}

        def step(totals: Totals) -> list[Totals]:
            return [add(totals, gathered(columns, rows_of_step(orders, self.size, totals.steps)))]

        # One loop for all passes: TensorFlow 2.14 sometimes miswires a compiled function inside nested loops.
        steps = tf.shape(orders)[0] * batch_count(count, self.size)
        return tf.while_loop(lambda totals: totals.steps < steps, step, [start], parallel_iterations=1)[0]

    def _over_streamed(
        self, dataset: tf.data.Dataset, add: Callable[[Totals, Batch], Totals], start: Totals, epochs: Any
    ) -> Totals:
        passes = tf.cast(epochs, tf.int64)
        # A negative count takes everything.
        count = tf.maximum(passes * self.head["epoch_length"], -1)
        # The engines' shortcut passes no real dataset, so that of a client in memory must not be read.
        source = tf.cond(count == 0, lambda: tf.data.Dataset.from_tensors(self.head), lambda: dataset)
        iterator = iter(source.skip(1).repeat(passes).take(count))

        def step(totals: Totals, following: tf.experimental.Optional) -> tuple[Totals, tf.experimental.Optional]:
            return add(totals, following.get_value()), iterator.get_next_as_optional()

        first = iterator.get_next_as_optional()
        return tf.while_loop(lambda _, following: following.has_value(), step, (start, first), parallel_iterations=1)[0]


def batch_count(examples: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    return (examples + size - 1) // size


def rows_of_step(orders: tf.Tensor, size: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
    """A batch's row numbers. `orders` has a row for each epoch, and `step` counts through them all."""
    batches = batch_count(tf.shape(orders)[1], size)
    start = step % batches * size
    return orders[step // batches, start : start + size]


def gathered(columns: Any, rows: tf.Tensor) -> Any:
    return tf.nest.map_structure(lambda column: tf.gather(column, rows), columns)
