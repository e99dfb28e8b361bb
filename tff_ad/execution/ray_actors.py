"""Ray actors that train clients. Ray restarts one that dies, as soon as a node has room for it."""

from typing import Any

import ray

from tff_ad.errors import TrainingError
from tff_ad.execution.devices import choose_devices, describe_device
from tff_ad.execution.graphs import Leaves
from tff_ad.execution.ray_connection import Capacity
from tff_ad.execution.workers import Broadcast, ClientData, ClientGraphs, Worker

_SECONDS_FOR_ALL, _SECONDS_FOR_ANY = 60, 600


class _Actor:
    """Every call brings all that it needs, so a restarted actor has nothing to catch up on."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._workers: dict[str, Worker] = {}

    def report(self) -> str:
        node = ray.get_runtime_context().get_node_id()[:8]
        return f"{describe_device(choose_devices(self._device)[0])} of Ray node {node}"

    def train(
        self, engine: str, graphs: ClientGraphs, broadcast: Broadcast, keys: list[int], *data: ClientData
    ) -> list[Leaves]:
        if engine not in self._workers:
            self._workers[engine] = Worker(graphs, choose_devices(self._device)[0])
        return [self._workers[engine].train(*client, broadcast) for client in zip(keys, data, strict=True)]

    def forget(self, engine: str) -> None:
        if worker := self._workers.pop(engine, None):
            worker.close()


class ActorPool:
    """Serves any number of engines, one round at a time. The actors start in the background and end with it."""

    def __init__(self, capacity: Capacity) -> None:
        hire = ray.remote(max_restarts=-1, scheduling_strategy="SPREAD", **capacity.reservation)(_Actor)
        self.actors: list[Any] = [hire.remote(capacity.device) for _ in range(capacity.workers)]
        self.devices: set[str] = set()
        self._awaited: dict[Any, int] = {}
        self._patience = _SECONDS_FOR_ALL
        for number in range(capacity.workers):
            self.await_return(number)

    def await_return(self, number: int) -> None:
        if number not in self._awaited.values():
            self._awaited[self.actors[number].report.options(max_task_retries=-1).remote()] = number

    def present(self) -> list[int]:
        """The positions in `actors` of those that can work now. Waits if there is none."""
        self._collect(len(self._awaited), self._patience)
        self._patience = 0
        if len(self._awaited) == len(self.actors) and not self._collect(1, _SECONDS_FOR_ANY):
            raise TrainingError(
                "The Ray cluster has had no room for a worker for 10 minutes. The same command resumes."
            )
        return sorted(set(range(len(self.actors))) - set(self._awaited.values()))

    def close(self) -> None:
        for actor in self.actors:
            ray.kill(actor)

    def _collect(self, count: int, seconds: float) -> bool:
        reports = ray.wait(list(self._awaited), num_returns=count, timeout=seconds)[0] if count else []
        for report in reports:
            try:
                self.devices.add(ray.get(report))
            except ray.exceptions.RayError as error:
                raise TrainingError(f"A Ray worker could not start: {str(error).strip().splitlines()[-1]}") from None
            del self._awaited[report]
        return bool(reports)
