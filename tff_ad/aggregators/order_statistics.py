"""Coordinate-wise median and trimmed mean (Yin et al., 2018)."""

import abc

import tensorflow as tf

from tff_ad.aggregators.stacking import StackingFactory, checked_share, share_of

# A block of coordinates stays in the processor's cache, and several can be worked on at once.
_VALUES_IN_A_BLOCK = 100_000


class _MiddleMeanFactory(StackingFactory):
    """The mean of each coordinate's middle values."""

    @abc.abstractmethod
    def _dropped_at_each_end(self, clients: tf.Tensor, **hyperparameters: tf.Tensor) -> tf.Tensor: ...

    def _highest_kept(self, columns: tf.Tensor, dropped: tf.Tensor, lowest: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.NthElement(input=columns, n=dropped, reverse=True)

    def combine(self, rows: tf.Tensor, **hyperparameters: tf.Tensor) -> tf.Tensor:
        clients, size = tf.shape(rows)[0], rows.shape[1]
        dropped, width = self._dropped_at_each_end(clients, **hyperparameters), _VALUES_IN_A_BLOCK // clients + 1

        def of_block(start: tf.Tensor) -> tf.Tensor:
            columns = tf.transpose(rows[:, start : start + width])
            # Selecting the two cut-offs takes a fraction of the time and memory of a sort.
            low = tf.raw_ops.NthElement(input=columns, n=dropped)
            high = self._highest_kept(columns, dropped, low)
            # Clipping turns each dropped value into its cut-off, which is then taken out of the sum.
            clipped = tf.reduce_sum(tf.clip_by_value(columns, low[:, None], high[:, None]), 1)
            kept = clipped - tf.cast(dropped, rows.dtype) * (low + high)
            return tf.pad(kept / tf.cast(clients - 2 * dropped, rows.dtype), [[0, width - tf.size(kept)]])

        blocks = tf.map_fn(of_block, tf.range(0, size, width), fn_output_signature=rows.dtype)
        return tf.reshape(blocks, [-1])[:size]


class MedianFactory(_MiddleMeanFactory):
    """The middle value of each coordinate, or the mean of the two middle ones."""

    def _dropped_at_each_end(self, clients: tf.Tensor, **hyperparameters: tf.Tensor) -> tf.Tensor:
        return (clients - 1) // 2

    def _highest_kept(self, columns: tf.Tensor, dropped: tf.Tensor, lowest: tf.Tensor) -> tf.Tensor:
        """It is `lowest` or the next value up, which is quicker to find than by selecting again."""
        above = columns > lowest[:, None]
        following = tf.reduce_min(tf.where(above, columns, columns.dtype.max), 1)
        return tf.where(tf.reduce_sum(tf.cast(above, tf.int32), 1) > dropped, following, lowest)


class TrimmedMeanFactory(_MiddleMeanFactory):
    """The mean of each coordinate without its floor(`fraction` * clients) lowest and highest values."""

    def __init__(self, fraction: float) -> None:
        self.hyperparameters = {"fraction": checked_share(fraction)}

    def _dropped_at_each_end(self, clients: tf.Tensor, **hyperparameters: tf.Tensor) -> tf.Tensor:
        return share_of(clients, hyperparameters["fraction"])
