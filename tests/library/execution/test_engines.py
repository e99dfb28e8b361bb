import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import tensorflow as tf
from clusters import addresses, family
from hypothesis import given
from hypothesis import strategies as st
from toys import clients, examples, process_for, run

from tff_ad.algorithms import client_dataset
from tff_ad.errors import UserError
from tff_ad.execution import LocalEngine, StockEngine
from tff_ad.execution.map_reduce import MergeTree
from tff_ad.execution.placement import placed
from tff_ad.execution.workers import Worker
from tff_ad.settings import RunSettings


@pytest.fixture(scope="module")
def on_ray():
    with placed(RunSettings(engine="ray", device="cpu", workers=2)) as placement:
        yield lambda process, workers: placement.start_engine(process)


# One of each kind: memory, a server's state, float64 sums, clients' states, stacked rows.
@pytest.mark.parametrize("algorithm", ["centralized", "fedyogi", "qfedavg", "scaffold", "fedmedian"])
def test_local_engine_equals_ray_and_the_stock_executor(algorithm, on_ray):
    process = process_for(algorithm=algorithm)
    rounds = [clients(70)] * 3 if algorithm == "centralized" else [clients(40, 0, 7, 50, 33, 21)] * 2 + [clients(9, 20)]
    local, stock = run(process, rounds)[0], run(process, rounds, StockEngine)[0]
    assert np.abs(local[-1] - local[0]).max() > 0.01
    np.testing.assert_allclose(local, stock, atol=1e-5)
    np.testing.assert_array_equal(local, run(process, rounds, on_ray)[0])


def test_private_ray_instance_stays_on_loopback_and_replaces_an_actor_that_dies_in_mid_round(on_ray):
    def actors():
        return {child for child in family(psutil.Process()) if "ray::_Actor" in "".join(child.cmdline()[:1])}

    process, datasets = process_for(), clients(*range(5, 65, 6))
    with on_ray(process, None) as engine:
        state, _ = engine.next(engine.initialize(), datasets)
        assert addresses(psutil.Process()) == {"127.0.0.1"}
        (dashboard,) = (child for child in family(psutil.Process()) if "dashboard.py" in " ".join(child.cmdline()))
        assert Path(dashboard.environ()["HOME"], "ray_bootstrap_config.yaml").is_file()
        stored, before = [client.stored for client in engine._clients.values()], actors()
        # Stopped first, so that its calls are certainly under way when it dies.
        victim = next(iter(before))
        victim.suspend()
        threading.Timer(0.3, victim.kill).start()
        state, _ = engine.next(state, datasets)
        assert [client.stored for client in engine._clients.values()] == stored
        deadline = time.monotonic() + 120
        while len(engine._actors.present()) < 2:
            assert time.monotonic() < deadline
            time.sleep(0.1)
        engine.next(state, datasets)
        assert {client.home for client in engine._clients.values()} == {0, 1}
        assert len(actors() - before) == 1
    np.testing.assert_array_equal(np.concatenate(state.global_model_weights), run(process, [datasets] * 2)[0][-1])


def test_workers_change_no_bit():
    process, rounds = process_for(), [clients(*range(5, 65, 3))] * 5
    alone = run(process, rounds, workers=1)[0]
    for workers in (2, 7):
        np.testing.assert_array_equal(run(process, rounds, workers=workers)[0], alone)


def test_a_round_that_fails_leaves_no_two_threads_on_one_worker(monkeypatch):
    process, datasets, train, users = process_for(), clients(*range(5, 65, 3)), Worker.train, set()

    def watched(worker, *arguments):
        users.add((worker, threading.get_ident()))
        return train(worker, *arguments)

    monkeypatch.setattr(Worker, "train", watched)
    broken = client_dataset(99, examples(500, 0)[0], np.full(500, 7))
    with LocalEngine(process, 3) as engine:
        start = engine.initialize()
        for _ in range(5):
            with pytest.raises(tf.errors.InvalidArgumentError):
                engine.next(start, [broken, *datasets])
            state, _ = engine.next(start, datasets)
    assert len(users) == len({worker for worker, _ in users})
    np.testing.assert_array_equal(np.concatenate(state.global_model_weights), run(process, [datasets])[0][0])


def test_stock_worker_opens_no_port_takes_no_large_cohort_and_ends_with_the_engine():
    before = set(psutil.Process().children())
    with StockEngine(process_for()) as engine:
        state = engine.initialize()
        (worker,) = set(psutil.Process().children()) - before
        assert worker.net_connections("unix")
        assert not worker.net_connections("inet")
        with pytest.raises(UserError, match="at most 100"):
            engine.next(state, clients(1) * 101)
    assert not worker.is_running()


@given(st.integers(1, 40).flatmap(lambda count: st.permutations(range(count))))
def test_merge_tree_has_one_shape_for_any_order_of_arrival(order):
    def merged(arrivals, merge):
        tree = MergeTree(len(order), merge)
        for index in arrivals:
            tree.add(index, [index])
        return tree.root

    assert merged(order, lambda a, b: [a, b]) == merged(sorted(order), lambda a, b: [a, b])
    assert merged(order, list.__add__) == sorted(order)


def test_rows_of_a_robust_rule_are_stacked_once_and_in_order():
    process, datasets = process_for(algorithm="fedmedian"), clients(40, 30, 25, 20, 10)
    datasets[1] = client_dataset(1, np.full((30, 5), np.nan), np.zeros(30))
    with LocalEngine(process) as engine:
        state = engine.initialize()
        (index,), gathered = engine._stacked, engine.summarize(state, datasets)
        engine._stacked = []
        merged = engine.summarize(state, datasets)
    assert len(gathered[index]) == 4
    for ours, theirs in zip(gathered, merged, strict=True):
        np.testing.assert_array_equal(ours, theirs)
