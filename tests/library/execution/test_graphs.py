import queue
import threading

import tensorflow as tf

from tff_ad.execution.graphs import GraphSession, SerializedGraph

TIMEOUT_SECONDS = 30


def build_iterator_graph():
    """Builds a graph in which one op instantiates a map function and then releases the iterator's last reference.

    A streamed round reaches the same state only in a race, once in hundreds of clients.
    """
    layout = {"output_types": [tf.int64], "output_shapes": [[]]}
    with tf.Graph().as_default() as graph:
        empty = tf.data.Dataset.range(0)
        dataset = empty.concatenate(empty.map(tf.square)).concatenate(tf.data.Dataset.range(7, 8))
        iterator = tf.raw_ops.AnonymousIteratorV3(**layout)
        initializer = tf.raw_ops.MakeIterator(dataset=tf.data.experimental.to_variant(dataset), iterator=iterator)
        with tf.control_dependencies([initializer]):
            (element,) = tf.raw_ops.IteratorGetNextSync(iterator=iterator, **layout)
    return SerializedGraph(graph.as_graph_def().SerializeToString(), {}, 0, [element.name], "")


def test_session_with_one_thread_destroys_iterator_without_deadlock():
    session = GraphSession(build_iterator_graph(), threads=1)
    results = queue.SimpleQueue()
    # A daemon thread, because a deadlocked call never returns.
    threading.Thread(target=lambda: results.put([session() for _ in range(5)]), daemon=True).start()
    assert results.get(timeout=TIMEOUT_SECONDS) == [[7]] * 5
    session.close()
