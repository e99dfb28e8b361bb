"""Trains each algorithm that passes over a client's data more than once a round on many streamed, synthetic clients.

usage: python -m benchmarks.streaming [RUN_COUNT]

A round that exceeds the timeout prints every thread's stack and exits with status 1.
"""

import faulthandler
import sys

import tff_ad  # noqa: F401  Sets TensorFlow's environment before that is imported.

# isort: split
import numpy as np
import tensorflow as tf

from tff_ad.algorithms import build_process
from tff_ad.algorithms.client_data import build_streaming
from tff_ad.algorithms.randomness import ClientSeed
from tff_ad.execution import LocalEngine
from tff_ad.execution.devices import HOST
from tff_ad.launchers.process import exit_now, tune_process
from tff_ad.models.flat import FlatModel
from tff_ad.settings import AlgorithmSettings

ALGORITHMS = {
    "qfedavg": AlgorithmSettings(algorithm="qfedavg"),
    "qfedsgd": AlgorithmSettings(algorithm="qfedsgd"),
    "fedavg with fair_groups": AlgorithmSettings(algorithm="fedavg", fair_groups="sex"),
}
_MIN_CLIENTS = 100
_MAX_CLIENTS = 340
_EXAMPLES_PER_CLIENT = 6
_FEATURE_COUNT = 5
_BATCH_SIZE = 4
_ROUND_TIMEOUT_SECONDS = 60


def build_model() -> tf.keras.Model:
    features = tf.keras.Input((_FEATURE_COUNT,))
    return tf.keras.Model({"features": features}, tf.keras.layers.Dense(2, "softmax")(features))


def train_runs(settings: AlgorithmSettings, client_counts: list[int]) -> int:
    """Trains a run of one round for each of `client_counts`, and returns how many trained all their clients."""
    generator = np.random.default_rng(0)
    features = generator.normal(size=(_MAX_CLIENTS * _EXAMPLES_PER_CLIENT, _FEATURE_COUNT)).astype(np.float32)
    labels = (features[:, 0] > 0).astype(np.int32)
    groups = (features[:, 1] > 0).astype(np.int32)
    weights = np.ones(_EXAMPLES_PER_CLIENT, np.float32)
    model = FlatModel(build_model)
    # The pipeline of a run whose examples exceed MAX_HELD_BYTES.
    create_pipeline = build_streaming(lambda rows: {"features": features[rows]}, model.features_spec)

    def create_dataset(run_index: int, client: int) -> tf.data.Dataset:
        rows = client * _EXAMPLES_PER_CLIENT + np.arange(_EXAMPLES_PER_CLIENT)
        seed = ClientSeed(run_index, 1, client)
        return create_pipeline(seed, settings.local_epochs, _BATCH_SIZE, 1.0, rows, labels[rows], weights, groups[rows])

    finished_count = 0
    with LocalEngine(build_process(model, settings, streams=True), workers=2, devices=[HOST]) as engine:
        initial_state = engine.initialize()
        for run_index, client_count in enumerate(client_counts):
            datasets = [create_dataset(run_index, client) for client in range(client_count)]
            faulthandler.dump_traceback_later(_ROUND_TIMEOUT_SECONDS, exit=True)
            _, metrics = engine.next(initial_state, datasets)
            faulthandler.cancel_dump_traceback_later()
            finished_count += int(metrics["client_work"]["usable_clients"] == client_count)
    return finished_count


def main(run_count: int) -> None:
    tune_process()
    client_counts = np.linspace(_MIN_CLIENTS, _MAX_CLIENTS, run_count).round().astype(int).tolist()
    for name, settings in ALGORITHMS.items():
        print(f"{name}: {train_runs(settings, client_counts)} of {run_count} streamed runs finished", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20)
    exit_now(0)
