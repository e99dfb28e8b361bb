"""Runs one TensorFlow graph of a compiled process, without TFF's executor."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions

from tff_ad.execution.devices import HOST, is_gpu

Leaves = list[np.ndarray]
# TensorFlow can use an array's own memory only if it starts at a multiple of this.
ALIGNMENT = 64
# An iterator's destructor waits for a task that TensorFlow queued on the session's first inter-op pool when it
# instantiated a dataset's function. Ops run the destructor, so they use a second pool, and never wait for their own.
_OP_POOL_INDEX = 1


class SerializedGraph(NamedTuple):
    """A graph as plain values, which can travel to another machine.

    Attributes:
      feeds: The tensor that takes each leaf of the argument, by name.
      data_feeds: How many of the first `feeds` take a client's data.
      dataset: The tensor that takes a client's dataset, if any. As one of the `feeds`, it takes a serialized one.
    """

    graph: bytes
    feeds: dict[str, tf.TensorSpec]
    data_feeds: int
    results: list[str]
    initializer: str
    dataset: str = ""


class GraphSession:
    """A graph in a session of its own, called on the leaves of its argument.

    Threads that shared a graph would share its variables and corrupt each other's training, so each worker
    loads its own `GraphSession`. Each op runs on one thread, so sums keep their order on any machine. `threads` ops may
    run at once. On a device other than the host, calls take what `keep` returned in place of the data.
    """

    def __init__(self, serialized: SerializedGraph, threads: int = 1, device: str = HOST) -> None:
        with tf.Graph().as_default() as self.graph, tf.device(device):
            inputs = [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in serialized.feeds.values()]
            data = [] if device == HOST else inputs[: serialized.data_feeds]
            stored = [tf.raw_ops.GetSessionHandle(value=leaf) for leaf in data]
            handles = [tf.compat.v1.placeholder(tf.string, []) for _ in data]
            deletions = [tf.raw_ops.DeleteSessionTensor(handle=handle) for handle in handles]
            feeds = [*handles, *inputs[len(data) :]]
            for index, (leaf, handle) in enumerate(zip(data, handles, strict=True)):
                inputs[index] = tf.raw_ops.GetSessionTensor(handle=handle, dtype=leaf.dtype)
                inputs[index].set_shape(leaf.shape)
            mapped = dict(zip(serialized.feeds, inputs, strict=True))
            with tf.device(HOST):
                if serialized.dataset in mapped:
                    mapped[serialized.dataset] = tf.raw_ops.DatasetFromGraph(graph_def=mapped[serialized.dataset])
                elif serialized.dataset:
                    # The shortcut passes a dataset on, and never reads it.
                    mapped[serialized.dataset] = tf.data.experimental.to_variant(tf.data.Dataset.range(0))
            tf.import_graph_def(tf.compat.v1.GraphDef.FromString(serialized.graph), mapped, name="graph")
        # The session's own threads flush denormal numbers to zero. On the caller's, an LSTM is a third slower.
        config = tf.compat.v1.ConfigProto(
            intra_op_parallelism_threads=1,
            session_inter_op_thread_pool=[{"num_threads": 1}, {"num_threads": threads}],
            allow_soft_placement=is_gpu(device),
            device_count={}
            if is_gpu(device)
            else {"GPU": 0, "CPU": tf.DeviceSpec.from_string(device).device_index + 1},
        )
        # On the CPU, optimising the graph takes half of the first call and saves nothing in the later ones.
        config.graph_options.rewrite_options.disable_meta_optimizer = not is_gpu(device)
        self._session = tf.compat.v1.Session(graph=self.graph, config=config)
        self._initializer = serialized.initializer and f"graph/{serialized.initializer}"
        self._run = self._callable(feeds, fetch=[f"graph/{name}" for name in serialized.results])
        if data:
            self.keep = self._callable(data, fetch=[handle.name for handle in stored])
            self.release = self._callable(handles, target=[deletion.name for deletion in deletions])

    def __call__(self, *leaves: np.ndarray) -> Leaves:
        if self._initializer:
            self._session.run(self._initializer)
        return self._run(*leaves)

    def close(self) -> None:
        self._session.close()

    def _callable(self, feeds: Sequence[tf.Tensor], **wanted: list[str]) -> Callable[..., Leaves]:
        # The public `make_callable` sorts out its feeds again in every call.
        options = CallableOptions(
            feed=[feed.name for feed in feeds], run_options={"inter_op_thread_pool": _OP_POOL_INDEX}, **wanted
        )
        run = self._session._make_callable_from_options(options)
        return lambda *leaves: run(*map(np.asarray, leaves))
