"""A client's random numbers, as a function of seed, round and client alone."""

from typing import Any, NamedTuple

import tensorflow as tf

from tff_ad.errors import UserError
from tff_ad.execution.devices import HOST
from tff_ad.models.flat import FlatModel

_UNSEEDED_OPS = frozenset(
    {"Multinomial", "ParameterizedTruncatedNormal", "TruncatedNormal", "SampleDistortedBoundingBoxV2"}
)
# Streams below these numbers shuffle the epochs.
DROPOUT_STREAM, ATTACK_STREAM = 2**31 - 2, 2**31 - 1
_FIRST_LAYER_STREAM = 2**31


class ClientSeed(NamedTuple):
    """The run's `seed`, the `round` and the `client`'s number."""

    seed: Any
    round: Any
    client: Any

    def stream(self, number: Any) -> tf.Tensor:
        """A seed for TensorFlow's stateless ops. A rule's own take a `number` from 2**30 to 2**31 - 3."""
        seed, round_number, client, number = (tf.cast(part, tf.int64) for part in (*self, number))
        return tf.stack([seed * 2**32 + round_number, client * 2**32 + number])

    def epoch_order(self, epoch: Any, examples: Any) -> tf.Tensor:
        # The shuffle has no GPU kernel. Only its row numbers cross to the device, once an epoch.
        with tf.device(HOST):
            return tf.random.experimental.stateless_shuffle(tf.range(examples), self.stream(epoch))

    def orders(self, epochs: Any, examples: tf.Tensor) -> tf.Tensor:
        return tf.map_fn(lambda epoch: self.epoch_order(epoch, examples), tf.range(epochs))

    def reseed_layers(self, model: FlatModel) -> None:
        for index, state in enumerate(model.generator_states):
            stream = self.stream(tf.constant(_FIRST_LAYER_STREAM + index, tf.int64))
            state.assign(tf.random.stateless_uniform(state.shape, stream, None, None, tf.int64))


def refuse_unseeded_ops(graph: tf.Graph) -> None:
    """Such ops would make a resumed run, or another number of workers, give another model."""
    definition = graph.as_graph_def()
    nested = (node for function in definition.library.function for node in function.node_def)
    for node in (*definition.node, *nested):
        if node.op.startswith("Random") or node.op in _UNSEEDED_OPS:
            raise UserError(
                f"The model draws random numbers that a client cannot seed ({node.op} in {node.name}). "
                "Use Keras's random layers or a tf.random.Generator."
            )
