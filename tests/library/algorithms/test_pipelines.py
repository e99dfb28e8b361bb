"""Any tf.data pipeline is a client, and the shortcut for one in memory changes nothing."""

import numpy as np
import pytest
import tensorflow as tf
from toys import examples, network, process_for

from tff_ad import run_settings
from tff_ad.algorithms import client_dataset
from tff_ad.errors import UserError
from tff_ad.execution import LocalEngine, StockEngine
from tff_ad.models import FlatModel
from tff_ad.runs import client_datasets
from tff_ad.runs.process_cache import RunCache
from tff_ad.runs.training import training

X, Y = examples(45, 0)
SLICES = tf.data.Dataset.from_tensor_slices


def plain():
    return network(dropout=0)


@pytest.fixture(scope="module")
def process():
    return process_for(plain, streams=True, learning_rate=0.05)


@pytest.fixture(scope="module")
def engine(process):
    with LocalEngine(process) as engine:
        yield engine


def trained(engine, *datasets):
    return np.concatenate(engine.next(engine.initialize(), datasets)[0].global_model_weights)


def generated(reads):
    def batches():
        reads.append(1)
        yield from ((X[start : start + 8], Y[start : start + 8]) for start in range(0, 45, 8))

    specs = tf.TensorSpec([None, 5]), tf.TensorSpec([None], tf.int64)
    return tf.data.Dataset.from_generator(batches, output_signature=specs)


def test_pipelines_of_every_make_train_as_fit_does(engine, tmp_path):
    reference = FlatModel(plain)
    reference.keras.compile(tf.keras.optimizers.SGD(0.05, momentum=0.9), "sparse_categorical_crossentropy")
    reference.keras.fit(X, Y, batch_size=8, epochs=2, shuffle=False, verbose=0)
    with tf.io.TFRecordWriter(str(tmp_path / "records")) as writer:
        for row in np.c_[X, Y].astype(np.float32):
            writer.write(row.tobytes())
    records = tf.data.TFRecordDataset(str(tmp_path / "records")).batch(8)
    rows = records.map(lambda raw: tf.ensure_shape(tf.io.decode_raw(raw, tf.float32), [None, 6]))
    for pipeline in (
        SLICES((X, Y)).batch(8),
        SLICES((np.float64(X), np.eye(3)[Y], np.ones(45))).batch(8).prefetch(2),
        SLICES({"x": X, "y": Y[:, None]}).batch(8),
        client_dataset(7, generated([])),
        rows.map(lambda batch: (batch[:, :5], batch[:, 5])),
    ):
        np.testing.assert_allclose(trained(engine, pipeline), np.concatenate(reference.read()), atol=2e-5)


def test_each_epoch_of_each_round_reads_and_shuffles_afresh(engine):
    reads, shuffled = [], SLICES((X, Y)).shuffle(45).batch(8)
    pipeline = generated(reads)
    assert [(trained(engine, pipeline), len(reads))[1] for _ in range(3)] == [2, 4, 6]
    assert not np.allclose(trained(engine, shuffled), trained(engine, shuffled), atol=1e-3)


def test_pipelines_mix_with_held_and_empty_clients_on_both_engines(process, engine):
    datasets = [SLICES((X, Y)).batch(8), client_dataset(5, *examples(20, 1)), SLICES((X[:0], Y[:0])).batch(8)]
    with StockEngine(process) as stock:
        state, metrics = stock.next(stock.initialize(), datasets)
        with pytest.raises(UserError, match="only LocalEngine"):
            stock.next(state, [generated([])])
    np.testing.assert_allclose(trained(engine, *datasets), np.concatenate(state.global_model_weights), atol=1e-5)
    assert (metrics["client_work"]["examples"], metrics["client_work"]["empty_clients"]) == (130, 1)


def test_pipeline_is_not_tuned_unless_it_asks_to_be():
    batches, tuned = SLICES((X, Y)).batch(8), tf.data.Options()
    tuned.autotune.enabled = True
    assert client_dataset(0, batches).options().autotune.enabled is False
    assert client_dataset(0, batches.with_options(tuned)).options().autotune.enabled is True


def test_pipeline_that_cannot_be_meant_is_refused(engine):
    causes = {
        "must give batches": SLICES((X, Y)),
        "never ends": SLICES((X, Y)).batch(8).repeat(),
        r"shape \(None, 4\)": SLICES((X[:, :4], Y)).batch(8),
        r"must give \(x, y\)": SLICES(X).batch(8),
    }
    for cause, pipeline in causes.items():
        with pytest.raises(UserError, match=cause):
            trained(engine, pipeline)
    with pytest.raises(tf.errors.InvalidArgumentError, match="whole class numbers"):
        trained(engine, SLICES((X, Y / 2)).batch(8))
    with LocalEngine(process_for()) as held_only, pytest.raises(UserError, match="streams=False"):
        trained(held_only, SLICES((X, Y)).batch(8))


@pytest.mark.parametrize(
    ("task", "given"), [("mri", {"partition": "dirichlet", "class_weights": True}), ("speech", {})]
)
def test_run_that_streams_from_the_cache_gives_the_shortcuts_bits(task, given, tmp_path, monkeypatch):
    settings, found = run_settings(task, rounds=2, clients_per_round=4, **given), []
    with RunCache() as cache:
        for limit in (client_datasets.MAX_HELD_BYTES, 0):
            monkeypatch.setattr(client_datasets, "MAX_HELD_BYTES", limit)
            with training(cache, settings, tmp_path / str(limit)) as trained_run:
                (worker, *_) = trained_run.process.engine._workers.values()
                found.append((list(worker._sessions), trained_run.model.weights.trainable.tobytes()))
    assert found == [([False], found[0][1]), ([True], found[0][1])]
