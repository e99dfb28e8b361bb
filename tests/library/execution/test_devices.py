"""What can be checked of the GPU path without a GPU. test_gpu.py has the rest."""

import gc
import subprocess

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels
from toys import clients, process_for, run

from tff_ad.algorithms import build_process
from tff_ad.errors import UserError
from tff_ad.execution import LocalEngine, devices
from tff_ad.execution.graphs import GraphSession
from tff_ad.execution.workers import Client, ClientData, settle
from tff_ad.models.flat import FlatModel, for_training
from tff_ad.runs.train import train
from tff_ad.studies import pools
from tff_ad.task import load_task, run_settings

LOGICAL = ["/device:CPU:1", "/device:CPU:2", "/device:CPU:3"]


def running_part(session, serialized):
    results = [f"graph/{name.partition(':')[0]}" for name in serialized.results]
    return tf.compat.v1.graph_util.extract_sub_graph(session.graph.as_graph_def(), results)


def test_workers_spread_over_devices_that_get_each_clients_data_once():
    process, datasets = process_for(), clients(40, 30, 20, 20, 10, 5)
    rounds = [datasets, datasets[1:4], datasets]
    with LocalEngine(process, devices=LOGICAL) as engine:
        state, kept = engine.initialize(), []
        for sampled in rounds:
            state, _ = engine.next(state, sampled)
            kept.append({worker: dict(held._kept) for (worker, _), held in engine._workers.items()})
        np.testing.assert_array_equal(np.concatenate(state.global_model_weights), run(process, rounds)[0][-1])
        # A handle names its device, and a second upload would make another.
        assert kept[0] == kept[2] and sum(map(len, kept[0].values())) == 6
        for worker, device in enumerate(LOGICAL):
            assert {handle.decode()[-len(device) :] for data in kept[0][worker].values() for handle in data.leaves} == {
                device
            }
            graph = running_part(engine._workers[worker, 1]._sessions[False], engine.client_graphs.shortcut)
            assert {node.device for node in graph.node} == {device}

        first, handles = engine._workers[0, 1], next(iter(kept[0][0].values()))
        del datasets, rounds, sampled
        gc.collect()
        engine.next(state, clients(8))
        assert len(first._kept) == 1
        with pytest.raises(tf.errors.InvalidArgumentError, match="handle"):
            first._sessions[False].release(*handles.leaves)


def test_clients_are_dealt_evenly_and_move_only_when_the_workers_change():
    dealt = [Client(ClientData([]), size) for size in (9, 5, 4, 3, 3)]
    settle(dealt, [0, 1])
    assert [client.home for client in dealt] == [0, 1, 1, 0, 1]
    settle(dealt[1:3], [0, 1])
    assert [client.home for client in dealt] == [0, 1, 1, 0, 1]
    settle(dealt, [1, 2, 3])
    assert [client.home for client in dealt] == [1, 2, 3, 3, 2]


def test_a_study_gives_each_visible_gpu_a_process(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    monkeypatch.setattr(pools, "choose_devices", lambda wanted: ["/device:GPU:0", "/device:GPU:1"])
    # Each waits for the other, so that one process cannot take both.
    sign_in = "touch $CUDA_VISIBLE_DEVICES; until [ $(ls | wc -l) = 2 ]; do sleep 0.1; done"
    with pools.process_pool(run_settings("mri"), runs=9) as pool:
        assert (pool.size, pool.adapted(run_settings("mri")).device) == (2, "gpu")
        for call in [pool.submit(subprocess.run, sign_in, shell=True, cwd=tmp_path, timeout=60) for _ in range(2)]:
            call.result()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["5", "7"]


def without_gpu_kernel(definition):
    """Each such op with the device that it is pinned to, and all the ops."""
    functions = {function.signature.name: function.node_def for function in definition.library.function}

    def fits(kernel, node):
        allowed = {rule.name: rule.allowed_values.list.type for rule in kernel.constraint}
        return all({node.attr[n].type, *node.attr[n].list.type} - {0} <= set(types) for n, types in allowed.items())

    def has_kernel(node):
        found = kernels.get_registered_kernels_for_op(node.op).kernel
        return any(kernel.device_type in ("GPU", "DEFAULT") and fits(kernel, node) for kernel in found)

    nodes = [*definition.node, *(node for body in functions.values() for node in body)]
    return {(n.op, n.device) for n in nodes if n.op not in functions and not has_kernel(n)}, {n.op for n in nodes}


@pytest.mark.parametrize(
    ("task", "model", "changes"),
    [
        ("mri", "paper", {"algorithm": "qfedavg"}),
        ("mri", "default", {"group_norm": True, "ordinal": True, "attack": "alie", "attackers": 1}),
        ("mri", "small", {"algorithm": "fedprox", "attack": "noise", "attackers": 1, "client_dropout": 0.1}),
        ("speech", "paper", {"algorithm": "qfedsgd"}),
        ("speech", "default", {"fair_groups": "sex", "attack": "flip_labels", "attackers": 1}),
    ],
)
def test_every_op_of_a_clients_training_but_the_shuffle_has_a_gpu_kernel(task, model, changes):
    settings = run_settings(task, model, **changes)
    trained = FlatModel(for_training(lambda: load_task(settings).build_model(3), "float32", on_gpu=True))
    with LocalEngine(build_process(trained, settings, streams=False)) as engine:
        work = engine.client_graphs.shortcut
    missing, used = without_gpu_kernel(running_part(GraphSession(work, device=LOGICAL[0]), work))
    assert missing == {("StatelessShuffle", devices.HOST)}
    assert ("CudnnRNNBackprop" in used) == ((task, model) == ("speech", "paper"))


def test_the_kernel_check_finds_an_op_that_has_none():
    graph = tf.function(lambda x: tf.raw_ops.NthElement(input=x, n=0)).get_concrete_function(tf.zeros(3)).graph
    assert without_gpu_kernel(graph.as_graph_def())[0] == {("NthElement", "")}


@pytest.mark.skipif(bool(tf.config.list_physical_devices("GPU")), reason="a GPU is usable")
def test_a_missing_gpu_is_never_passed_over_in_silence(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(UserError, match="no GPU is usable: CUDA_VISIBLE_DEVICES hides"):
        train(run_settings("mri", device="gpu"), tmp_path / "run")
    assert not (tmp_path / "run").exists()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(devices, "_DRIVER_FILE", tmp_path)
    monkeypatch.setattr(devices.ctypes.util, "find_library", lambda name: None)
    assert devices.choose_devices("auto") == [devices.HOST]
    assert "although this machine has a GPU: no NVIDIA driver" in caplog.text
