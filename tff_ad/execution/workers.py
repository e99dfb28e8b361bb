"""What one worker does for a client, be it a thread or a Ray actor, and which worker that is."""

import contextlib
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from tff_ad.execution.devices import HOST
from tff_ad.execution.graphs import GraphSession, Leaves, SerializedGraph


class ClientData(NamedTuple):
    """The `leaves` of a dataset's only element or, if `streamed`, a serialized pipeline."""

    leaves: Leaves
    streamed: bool = False


@dataclasses.dataclass
class Client:
    """A dataset as an engine keeps it.

    Attributes:
      size: Grows with the time that it takes to train.
      home: One of the workers that it was dealt `among`.
      stored: The data's place in Ray's object store.
    """

    data: ClientData
    size: int
    key: int = dataclasses.field(default_factory=itertools.count().__next__)
    home: int = 0
    among: Sequence[int] = ()
    stored: Any = None


def settle(clients: Sequence[Client], workers: Sequence[int]) -> None:
    """A newcomer moves in with the least busy worker, and stays, with its data, until the workers change."""
    load = dict.fromkeys(workers, 0)
    for client in sorted(clients, key=lambda client: client.among != workers):
        if client.among != workers:
            client.home, client.among = min(load, key=load.__getitem__), workers
        load[client.home] += client.size


class ClientGraphs(NamedTuple):
    """`shortcut` is `work` for a client that is held in memory, if the process has that."""

    work: SerializedGraph
    shortcut: SerializedGraph | None
    zero: SerializedGraph
    accumulate: SerializedGraph


class Broadcast(NamedTuple):
    """What is the same for all of a round's clients. `known` has the keys of those whose data may be needed again."""

    state: Leaves
    known: frozenset[int]


class Worker:
    """Trains on `device`, which gets each client's data once. `threads` ops may run at once, which changes no bit."""

    def __init__(self, graphs: ClientGraphs, device: str, threads: int = 1) -> None:
        self._graphs, self._device, self._threads = graphs, device, threads
        self._accumulate = GraphSession(graphs.accumulate)
        with contextlib.closing(GraphSession(graphs.zero)) as zero:
            self._zero = zero()
        self._sessions: dict[bool, GraphSession] = {}
        self._kept: dict[int, ClientData] = {}

    def train(self, key: int, data: ClientData, broadcast: Broadcast) -> Leaves:
        """The client's update, as a summary that can be merged with others."""
        work = self._session(data.streamed)
        if self._device != HOST and key not in self._kept:
            for unused in map(self._kept.pop, self._kept.keys() - broadcast.known):
                self._session(unused.streamed).release(*unused.leaves)
            self._kept[key] = data._replace(leaves=work.keep(*data.leaves))
        return self._accumulate(*self._zero, *work(*self._kept.get(key, data).leaves, *broadcast.state))

    def close(self) -> None:
        for session in (*self._sessions.values(), self._accumulate):
            session.close()

    def _session(self, streamed: bool) -> GraphSession:
        if streamed not in self._sessions:
            graph = self._graphs.work if streamed else self._graphs.shortcut or self._graphs.work
            self._sessions[streamed] = GraphSession(graph, self._threads, self._device)
        return self._sessions[streamed]
