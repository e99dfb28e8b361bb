"""The engine that trains clients on Ray actors."""

import collections
import concurrent.futures
import logging
from collections.abc import Iterator

import ray
import tensorflow as tf
import tensorflow_federated as tff

from tff_ad.errors import TrainingError
from tff_ad.execution.computations import refuse_python
from tff_ad.execution.map_reduce import Deliver, MapReduceEngine
from tff_ad.execution.ray_actors import ActorPool
from tff_ad.execution.threads import worker_count
from tff_ad.execution.workers import Broadcast, Client, settle

_ATTEMPTS = 4
# A call costs about as much as training a small client, but its updates wait in memory until all are done.
_CLIENTS_A_CALL = 8


class RayEngine(MapReduceEngine):
    """The clients of an actor that dies are trained by the others, until Ray has restarted it."""

    def __init__(self, process: tff.learning.templates.LearningProcess, actors: ActorPool) -> None:
        super().__init__(process, worker_count(None))
        self._actors, self._stored_graphs = actors, ray.put(self.client_graphs)
        self._name = self._stored_graphs.hex()

    def devices(self) -> set[str]:
        return self._actors.devices

    def _load(self, dataset: tf.data.Dataset) -> Client:
        client = super()._load(dataset)
        if client.data.streamed:
            refuse_python(client.data.leaves[0].item())
        return client

    def _train(self, clients: list[Client], broadcast: Broadcast, deliver: Deliver) -> None:
        stored_broadcast, waiting = ray.put(broadcast), dict(enumerate(clients))
        for _ in range(_ATTEMPTS):
            settle(list(waiting.values()), self._actors.present())
            calls = {self._start([clients[p] for p in batch], stored_broadcast): batch for batch in _batches(waiting)}
            for call in concurrent.futures.as_completed(calls):
                batch = calls.pop(call)
                if not (error := call.exception()):
                    for position, summary in zip(batch, call.result(), strict=True):
                        deliver(position, summary)
                        del waiting[position]
                elif isinstance(error, ray.exceptions.RayTaskError):
                    raise error
                else:
                    self._actors.await_return(clients[batch[0]].home)
            if not waiting:
                return
            logging.getLogger(__name__).warning("A Ray worker was lost. Clients to train again: %d.", len(waiting))
        raise TrainingError(
            f"Ray workers died {_ATTEMPTS} times in one round, perhaps for memory. Try fewer --workers."
        )

    def _start(self, batch: list[Client], broadcast: ray.ObjectRef) -> concurrent.futures.Future:
        # Ray copies a stored object to a node once, however many calls name it.
        for client in batch:
            client.stored = client.stored or ray.put(client.data)
        keys, data = [client.key for client in batch], [client.stored for client in batch]
        train = self._actors.actors[batch[0].home].train
        return train.remote(self._name, self._stored_graphs, broadcast, keys, *data).future()

    def close(self) -> None:
        for actor in self._actors.actors:
            actor.forget.remote(self._name)
        super().close()


def _batches(clients: dict[int, Client]) -> Iterator[list[int]]:
    """Positions of clients with one home."""
    by_home = collections.defaultdict(list)
    for position, client in clients.items():
        by_home[client.home].append(position)
    for own in by_home.values():
        yield from (own[start : start + _CLIENTS_A_CALL] for start in range(0, len(own), _CLIENTS_A_CALL))
