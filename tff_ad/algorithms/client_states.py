"""What each client keeps between rounds.

A TFF process has one state, the server's, so that holds a table with a row for each client that has taken part.
Checkpoints and every engine therefore carry the clients' states without knowing of them.
"""

import collections
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tff_ad.execution.devices import HOST

Table = collections.OrderedDict[str, Any]
# Declares a part of a round's summary as local: across sites, it never leaves the client.
LOCAL = "local"


def no_states(initial: Any) -> Table:
    """An empty table, for states like `initial`."""

    def no_rows(value: tf.Tensor) -> tf.Tensor:
        # The number of rows must be unknown in the type, for it grows.
        return tf.compat.v1.placeholder_with_default(tf.zeros([0, *value.shape], value.dtype), [None, *value.shape])

    row = collections.OrderedDict(clients=tf.constant(0, tf.int64), states=_as_tensors(initial))
    return tf.nest.map_structure(no_rows, row)


def state_of(table: Table, client: tf.Tensor, initial: Any) -> Any:
    # On the host, so that a GPU is sent one row and not the table.
    with tf.device(HOST):
        row = tf.where(table["clients"] == client)[:, 0]

        def own(column: tf.Tensor, default: tf.Tensor) -> tf.Tensor:
            return tf.ensure_shape(tf.concat([tf.gather(column, row), default[None]], 0)[0], default.shape)

        return tf.nest.map_structure(own, table["states"], _as_tensors(initial))


def as_table(client: tf.Tensor, state: Any, usable: tf.Tensor) -> Table:
    """One client's new state, or no row if it is not `usable`."""
    row = collections.OrderedDict(clients=client, states=state)
    return tf.nest.map_structure(lambda value: value[None][: tf.cast(usable, tf.int32)], row)


def federated_concat(tables: Any, initial: Any) -> Any:
    """The clients' tables as one, at the server."""
    empty = tff.tensorflow.computation(lambda: collections.OrderedDict({LOCAL: no_states(initial)}))
    summary_type = empty.type_signature.result
    accumulate = tff.tensorflow.computation(
        lambda summary, table: _joined(summary, collections.OrderedDict({LOCAL: table})),
        summary_type,
        summary_type[LOCAL],
    )
    merge = tff.tensorflow.computation(lambda left, right: _joined(left, right), summary_type, summary_type)
    report = tff.tensorflow.computation(lambda summary: summary[LOCAL], summary_type)
    return tff.federated_aggregate(tables, empty(), accumulate, merge, report)


def updated(table: Table, new: Table) -> Table:
    """With the rows of `new` in place of the same clients' old ones."""
    distinct = tf.equal(tf.size(tf.unique(new["clients"]).y), tf.size(new["clients"]))
    with tf.control_dependencies([tf.debugging.Assert(distinct, ["Two clients have the same number."])]):
        kept = tf.raw_ops.ListDiff(x=table["clients"], y=new["clients"]).idx
    return _joined(tf.nest.map_structure(lambda column: tf.gather(column, kept), table), new)


def _joined(left: Table, right: Table) -> Table:
    return tf.nest.map_structure(lambda *columns: tf.concat(columns, 0), left, right)


def _as_tensors(state: Any) -> Any:
    return tf.nest.map_structure(tf.convert_to_tensor, state)
