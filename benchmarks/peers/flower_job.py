"""FedAvg in Flower's simulation, a client a core. Prints each round's seconds.

Start it through `benchmarks.contenders`, whose environment keeps Flower and Ray off the network.
"""

import functools
import itertools
import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from torch_models import BATCH_SIZE, LEARNING_RATES, MOMENTUM, build, load_clients


@functools.cache
def resident(task: str, arrays: str) -> tuple[Any, Any]:
    return build(task), load_clients(task, arrays)


def train(message: Message, context: Context) -> Message:
    config = message.content["config"]
    model, clients = resident(config["task"], config["arrays"])
    data = clients[context.node_config["partition-id"]]
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATES[config["task"]], MOMENTUM, fused=True)
    for _ in range(config["epochs"]):
        for rows in torch.randperm(len(data[0])).split(BATCH_SIZE):
            if len(rows) == 1:
                continue  # PyTorch's BatchNorm refuses a single example.
            optimizer.zero_grad()
            with torch.autocast("cpu", enabled=config["precision"] == "bfloat16"):
                loss = model.loss(*(tensor[rows] for tensor in data))
            loss.backward()
            optimizer.step()
    content = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": len(data[0])})}
    return Message(RecordDict(content), reply_to=message)


def simulate(config: dict[str, Any], clients: int, rounds: int, after_round: Callable[[int, Any], None]) -> None:
    client_app, server_app = ClientApp(), ServerApp()
    client_app.train()(train)

    @server_app.main()
    def serve(grid: Grid, _: Context) -> None:
        strategy = FedAvg(fraction_evaluate=0, min_train_nodes=clients, min_available_nodes=clients)
        initial = ArrayRecord(build(config["task"]).state_dict())
        strategy.start(grid, initial, rounds, train_config=ConfigRecord(config), evaluate_fn=after_round)

    resources = {"client_resources": {"num_cpus": 1, "num_gpus": 0}}
    run_simulation(server_app, client_app, clients, "ray", resources | {"init_args": {"num_cpus": os.cpu_count()}})


def main(task: str, arrays: str, rounds: str, epochs: str, precision: str) -> None:
    ends: list[float] = []
    config = {"task": task, "arrays": arrays, "epochs": int(epochs), "precision": precision}
    simulate(config, len(load_clients(task, arrays)), int(rounds), lambda *_: ends.append(time.perf_counter()))
    print(json.dumps([end - start for start, end in itertools.pairwise(ends)]))


if __name__ == "__main__":
    # Imported by name, so that Ray's actors keep `resident` between messages.
    import flower_job

    flower_job.main(*sys.argv[1:])
