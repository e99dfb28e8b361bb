"""FedAvg in pfl-research, a process a core. Prints each round's seconds."""

import functools
import itertools
import json
import os
import sys
import tempfile
import time
from typing import Any

import torch
from torch_models import BATCH_SIZE, LEARNING_RATES, MOMENTUM, build, load_clients


def work(rank: int, store: str, task: str, arrays: str, rounds: int, epochs: int) -> None:
    size = os.cpu_count()
    os.environ.update(TORCHELASTIC_RUN_ID="0", RANK=str(rank), WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME="lo")
    # The workers meet through a file, since the default store would listen on every interface.
    start = functools.partial(torch.distributed.init_process_group, "gloo", f"file://{store}", None, size, rank)
    torch.distributed.init_process_group = lambda *_, **__: start()
    torch.multiprocessing.current_process().name = "MainProcess"  # pfl joins the group only from such a one.

    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.aggregate.weighting import WeightByDatapoints
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data.dataset import Dataset
    from pfl.data.federated_dataset import FederatedDataset
    from pfl.data.sampling import get_user_sampler
    from pfl.hyperparam import NNTrainHyperParams
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel

    ends = [time.perf_counter()]

    class Clock(TrainingProcessCallback):
        def after_central_iteration(self, *_: Any, **__: Any) -> tuple[bool, Metrics]:
            ends.append(time.perf_counter())
            return False, Metrics()

    def shuffled(client: int) -> Dataset:
        order = torch.randperm(len(clients[client][0]))
        return Dataset([tensor[order] for tensor in clients[client]])

    network, clients = build(task), load_clients(task, arrays)
    network.metrics = None
    local = functools.partial(torch.optim.SGD, momentum=MOMENTUM, fused=True)
    model = PyTorchModel(network, local, torch.optim.SGD(network.parameters(), 1.0))
    model.evaluate = lambda *_, **__: Metrics()
    data = FederatedDataset(shuffled, get_user_sampler("minimize_reuse", list(clients)))
    FederatedAveraging().run(
        NNAlgorithmParams(rounds, rounds + 1, len(clients), 0),
        SimulatedBackend(data, None, [WeightByDatapoints()]),
        model,
        NNTrainHyperParams(
            local_num_epochs=epochs, local_learning_rate=LEARNING_RATES[task], local_batch_size=BATCH_SIZE
        ),
        callbacks=[Clock()],
        send_metrics_to_platform=False,
    )
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    if rank == 0:
        print(json.dumps([end - start for start, end in itertools.pairwise(ends)]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        arguments = (f"{folder}/store", *sys.argv[1:3], *map(int, sys.argv[3:5]))
        torch.multiprocessing.spawn(work, arguments, os.cpu_count())
