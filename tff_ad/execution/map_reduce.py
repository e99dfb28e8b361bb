"""A round of a process in TFF's MapReduce form. The server's graphs run here; a subclass trains the clients."""

import abc
import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_ad.errors import UserError
from tff_ad.execution.computations import (
    check_elements,
    from_leaves,
    graph_of,
    serialized_pipeline,
    to_leaves,
    with_head_fed,
)
from tff_ad.execution.engine import Engine
from tff_ad.execution.graphs import GraphSession, Leaves
from tff_ad.execution.stacks import Stacks, stacked_leaves
from tff_ad.execution.workers import Broadcast, Client, ClientData, ClientGraphs

Deliver = Callable[[int, Leaves], None]
# Compiling takes seconds, and one process may be given to several engines.
_compiled: weakref.WeakKeyDictionary[Any, tuple[Any, Any]] = weakref.WeakKeyDictionary()


class MapReduceEngine(Engine):
    """The result does not depend on who trains a client, or on who finishes first."""

    def __init__(self, process: tff.learning.templates.LearningProcess, server_threads: int) -> None:
        super().__init__(process)
        if process not in _compiled:
            _compiled[process] = _compile(process)
        self._form, self._initialize = _compiled[process]
        if any(tff.structure.flatten(secure) for secure in list(self._form.work.type_signature.result)[1:]):
            raise UserError("This engine cannot run secure sums. Use the stock engine.")
        state, datasets = process.next.type_signature.parameter
        self._state_type, self._element_type = state.member, datasets.member.element
        work, zero, accumulate = map(graph_of, (self._form.work, self._form.zero, self._form.accumulate))
        self.client_graphs = ClientGraphs(work, with_head_fed(work, self._element_type), zero, accumulate)
        self._stacked = stacked_leaves(graph_of(self._form.merge))
        self._output_type = tff.to_type((state.member, process.next.type_signature.result.metrics.member))
        self._sessions: dict[tuple[int, str], GraphSession] = {}
        self._clients: weakref.WeakKeyDictionary[tf.data.Dataset, Client] = weakref.WeakKeyDictionary()
        self._positions: weakref.WeakKeyDictionary[tf.data.Dataset, int] = weakref.WeakKeyDictionary()
        self._server_threads = server_threads

    @abc.abstractmethod
    def _train(self, clients: list[Client], broadcast: Broadcast, deliver: Deliver) -> None:
        """Calls `deliver`, from any thread, with each client's position and what its `Worker` returned."""

    def initialize(self) -> Any:
        with contextlib.closing(GraphSession(graph_of(self._initialize))) as session:
            return from_leaves(session(), self._state_type)

    def next(self, state: Any, datasets: Sequence[tf.data.Dataset]) -> tuple[Any, Any]:
        return self.advance(state, self.summarize(state, datasets))

    def summarize(self, state: Any, datasets: Sequence[tf.data.Dataset]) -> Leaves:
        """The clients' half of a round: their work, merged into one summary."""
        # Largest first, so that no worker idles while another finishes a big client.
        clients = sorted(itertools.starmap(self._client, enumerate(datasets)), key=lambda client: -client.size)
        known = frozenset(client.key for client in self._clients.values())
        broadcast = Broadcast(self._session("prepare")(*to_leaves(state, self._state_type)), known)
        tree: MergeTree[Leaves] = MergeTree(len(clients), self.merge)
        stacks = Stacks(self._stacked, self.zero() if self._stacked else [], len(clients))
        self._train(clients, broadcast, lambda position, own: tree.add(position, stacks.take_from(position, own)))
        return stacks.put_into(tree.root) if clients else self.zero()

    def zero(self) -> Leaves:
        """The summary of no clients."""
        return self._session("zero")()

    def merge(self, left: Leaves, right: Leaves) -> Leaves:
        """Two summaries as one."""
        return self._session("merge")(*left, *right)

    def advance(self, state: Any, summary: Leaves) -> tuple[Any, Any]:
        """The server's half of a round: the next state, and the metrics."""
        aggregate = self._session("report")(*summary)
        return from_leaves(self._session("update")(*to_leaves(state, self._state_type), *aggregate), self._output_type)

    @property
    def summary_type(self) -> tff.Type:
        """The structure of a summary's leaves, with the names that the process gave them."""
        return self._form.merge.type_signature.result

    def close(self) -> None:
        for session in self._sessions.values():
            session.close()

    def _client(self, position: int, given: tf.data.Dataset) -> Client:
        if given not in self._clients or self._positions.get(given, position) != position:
            dataset = self._client_data(position, given)
            if dataset is not given:
                self._positions[given] = position
            self._clients[given] = self._load(dataset)
        return self._clients[given]

    def _load(self, dataset: tf.data.Dataset) -> Client:
        elements = int(dataset.cardinality())
        streamed = not (self.client_graphs.shortcut and elements == 1)
        check_elements(dataset, self._element_type, whole=streamed)
        if streamed:
            return Client(ClientData([np.array(serialized_pipeline(dataset), object)], True), max(elements, 1))
        leaves = to_leaves(dataset.get_single_element(), self._element_type)
        return Client(ClientData(leaves), sum(leaf.size for leaf in leaves))

    def _session(self, name: str) -> GraphSession:
        key = (threading.get_ident(), name)
        if key not in self._sessions:
            threads = self._server_threads if name == "report" else 1
            self._sessions[key] = GraphSession(graph_of(getattr(self._form, name)), threads)
        return self._sessions[key]


def _compile(process: tff.learning.templates.LearningProcess) -> tuple[Any, Any]:
    """Its MapReduce form, and the computation of its first state."""
    # `GraphSession` decides whether a graph is worth optimising.
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    mapreduce = tff.backends.mapreduce
    form = mapreduce.get_map_reduce_form_for_computation(process.next, config)
    return form, mapreduce.get_state_initialization_computation(process.initialize, config)


Part = TypeVar("Part")


class MergeTree(Generic[Part]):
    """A fixed binary tree over numbered parts, so that float sums do not depend on who finishes first.

    Siblings are merged as soon as both exist. Only a few parts wait at any time, and no worker waits at all.
    """

    root: Part

    def __init__(self, parts: int, merge: Callable[[Part, Part], Part]) -> None:
        self._parts, self._merge = parts, merge
        self._waiting: dict[tuple[int, int], Part] = {}
        self._lock = threading.Lock()

    def add(self, index: int, part: Part) -> None:
        width = self._parts
        while width > 1:
            sibling = index ^ 1
            if sibling < width:
                with self._lock:
                    if (width, sibling) not in self._waiting:
                        self._waiting[width, index] = part
                        return
                    other = self._waiting.pop((width, sibling))
                part = self._merge(part, other) if index < sibling else self._merge(other, part)
            index, width = index // 2, (width + 1) // 2
        self.root = part
