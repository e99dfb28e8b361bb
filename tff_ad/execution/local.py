"""The default engine, which trains clients on threads of this process."""

import concurrent.futures
from collections.abc import Iterable, Sequence

import tensorflow_federated as tff

from tff_ad.execution.devices import HOST, choose_devices, describe_device
from tff_ad.execution.map_reduce import Deliver, MapReduceEngine
from tff_ad.execution.threads import worker_count
from tff_ad.execution.workers import Broadcast, Client, Worker, settle


class LocalEngine(MapReduceEngine):
    """Compiles a process to TFF's MapReduce form, and trains its clients on threads.

    Args:
      process: One of `tff_ad.algorithms`', or TFF's own.
      workers: They are dealt to the devices in turn. Default: one for each GPU, or else for each core.
      devices: TensorFlow's names for them. Default: every visible GPU, or else the CPU.
    """

    def __init__(
        self, process: tff.learning.templates.LearningProcess, workers: int | None = None, devices: Sequence[str] = ()
    ) -> None:
        super().__init__(process, worker_count(workers))
        devices = devices or choose_devices("auto")
        self._on_host = set(devices) == {HOST}
        count = worker_count(workers) if self._on_host else workers or len(devices)
        self._devices = [devices[worker % len(devices)] for worker in range(count)]
        self._described = set(map(describe_device, self._devices))
        self._workers: dict[tuple[int, int], Worker] = {}
        # A thread each, so that what is left of a failed round cannot share a worker with the next one.
        self._threads = [concurrent.futures.ThreadPoolExecutor(1) for _ in range(count)]
        self._closing = False

    def devices(self) -> set[str]:
        return self._described

    def _train(self, clients: list[Client], broadcast: Broadcast, deliver: Deliver) -> None:
        def work(worker: int, queue: Iterable[tuple[int, Client]]) -> None:
            for position, client in queue:
                if self._closing:
                    return
                if (worker, threads) not in self._workers:
                    self._workers[worker, threads] = Worker(self.client_graphs, self._devices[worker], threads)
                deliver(position, self._workers[worker, threads].train(client.key, client.data, broadcast))

        # With cores to spare, as for pooled data or at a site, a layer's two gradients are computed side by side.
        threads = 2 if self._on_host and 2 * len(clients) <= len(self._devices) else 1
        workers, numbered = range(len(self._devices)), list(enumerate(clients))
        queues: list[Iterable[tuple[int, Client]]]
        if self._on_host:
            # Cores share their memory, so whichever is free takes the next client.
            queues = [iter(numbered)] * min(len(workers), len(clients))
        else:
            settle(clients, workers)
            queues = [[(position, c) for position, c in numbered if c.home == worker] for worker in workers]
        for call in [self._threads[worker].submit(work, worker, queue) for worker, queue in enumerate(queues)]:
            call.result()

    def close(self) -> None:
        self._closing = True
        for thread in self._threads:
            thread.shutdown(cancel_futures=True)
        for worker in self._workers.values():
            worker.close()
        super().close()
