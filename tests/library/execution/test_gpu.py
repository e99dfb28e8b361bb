import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from toys import clients, process_for, run

from tff_ad.algorithms.registry import installed_algorithms
from tff_ad.execution import LocalEngine
from tff_ad.execution.devices import HOST
from tff_ad.runs.served import ServedModel
from tff_ad.runs.train import train
from tff_ad.task import run_settings
from tff_ad.tasks.speech.lstm import FusedLSTM

pytestmark = pytest.mark.skipif(not tf.config.list_physical_devices("GPU"), reason="no GPU is usable")


@pytest.fixture(autouse=True)
def full_precision():
    tf.config.experimental.enable_tensor_float_32_execution(False)


@pytest.mark.parametrize("algorithm", installed_algorithms())
def test_gpu_equals_cpu(algorithm):
    process = process_for(algorithm=algorithm)
    rounds = [clients(70) if algorithm == "centralized" else clients(40, 0, 7, 50, 33)] * 3
    on_cpu = run(process, rounds, lambda *given: LocalEngine(*given, [HOST]))[0]
    np.testing.assert_allclose(run(process, rounds)[0], on_cpu, atol=1e-3)


def test_cudnn_lstm_has_the_cpus_states_and_gradients():
    layer, inputs, found = FusedLSTM(8), tf.random.stateless_normal([20, 5, 3], [0, 0]), []
    for layer.use_cudnn in (False, True):
        with tf.GradientTape() as tape:
            states = layer(inputs, training=True)
        found.append([states, *tape.gradient(states, layer.weights)])
    for on_cpu, on_gpu in zip(*found, strict=True):
        np.testing.assert_allclose(on_gpu, on_cpu, atol=1e-3)


@pytest.mark.parametrize("task", ["mri", "speech"])
def test_a_run_moves_between_devices_and_its_export_gives_its_figures(task, tmp_path):
    for rounds, device in enumerate(("auto", "cpu", "gpu"), 1):
        summary = train(run_settings(task, "paper", rounds=rounds, device=device), tmp_path)
    assert {name[:3] for name in summary["devices"]} == {"CPU", "GPU"}
    row = pd.read_csv(tmp_path / "predictions.csv").iloc[0]
    (answer,) = ServedModel(tmp_path).predict([f"{summary['data']['folder']}/{row['path']}"])
    np.testing.assert_allclose(answer.mean(0), row.filter(like="p_").astype(float), atol=1e-4)
