"""TFF's own algorithms on ordinary tf.data pipelines."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
import tree
from toys import examples, layers, process_for

from tff_ad.aggregators.order_statistics import MedianFactory
from tff_ad.errors import UserError
from tff_ad.execution import LocalEngine, StockEngine
from tff_ad.runs.train import train
from tff_ad.task import run_settings

SPEC = (tf.TensorSpec([None, 5]), tf.TensorSpec([None], tf.int64))
algorithms, sgd = tff.learning.algorithms, tff.learning.optimizers.build_sgdm


def model():
    start = tf.keras.initializers.GlorotUniform(0)
    keras = tf.keras.Sequential([layers.Input((5,)), layers.Dense(3, "softmax", kernel_initializer=start)])
    return tff.learning.models.from_keras_model(keras, tf.keras.losses.SparseCategoricalCrossentropy(), SPEC)


def pipelines():
    sources = (tf.data.Dataset.from_tensor_slices(examples(size, size)) for size in (20, 33, 7))
    return [source.map(lambda x, y: (x / 2, y)).batch(8) for source in sources]


def two_rounds(engine, process, datasets):
    with engine(process) as running:
        state, metrics = running.next(running.next(running.initialize(), datasets)[0], datasets)
    return np.concatenate([np.ravel(leaf) for leaf in tree.flatten([state.global_model_weights, metrics])])


@pytest.mark.parametrize(
    "build",
    [
        lambda: algorithms.build_weighted_fed_avg(model, sgd(0.1)),
        lambda: algorithms.build_weighted_fed_avg(model, sgd(0.1), model_aggregator=MedianFactory()),
        lambda: algorithms.build_fed_sgd(model, sgd(0.5)),
        lambda: algorithms.build_fed_eval(model),
    ],
    ids=["fed_avg", "median", "fed_sgd", "fed_eval"],
)
@pytest.mark.long
def test_local_engine_equals_the_stock_executor(build):
    process = build()
    local, stock = (two_rounds(engine, process, pipelines()) for engine in (LocalEngine, StockEngine))
    np.testing.assert_allclose(local, stock, atol=1e-5)


def test_generators_and_files_are_read_again_in_each_round(tmp_path):
    batches = [examples(4, 0)]

    def write(count):
        with tf.io.TFRecordWriter(str(tmp_path / "client")) as writer:
            for row in examples(count, 1)[0]:
                writer.write(row.tobytes())

    def parsed(record):
        return tf.reshape(tf.io.decode_raw(record, tf.float32), [5]), tf.constant(1, tf.int64)

    generated = tf.data.Dataset.from_generator(lambda: batches, output_signature=SPEC)
    datasets, counts = [generated, tf.data.TFRecordDataset(str(tmp_path / "client")).map(parsed).batch(8)], []
    with LocalEngine(algorithms.build_weighted_fed_avg(model, sgd(0.1))) as engine:
        for records in (10, 100):
            write(records)
            counts.append(engine.next(engine.initialize(), datasets)[1]["client_work"]["train"]["num_examples"])
            batches.append(examples(3, 0))
    assert counts == [14, 107]


def test_our_own_process_names_the_form_of_data_that_it_takes():
    with LocalEngine(process_for()) as engine, pytest.raises(UserError, match="client_dataset"):
        engine.next(engine.initialize(), pipelines())


@pytest.mark.parametrize("wrapper", ["", "tff.aggregators.as_weighted_aggregator"])
def test_tffs_private_factory_is_refused_with_the_way_on(tmp_path, wrapper):
    factory = f"{wrapper}(tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(1.0, 5, 1.0))"
    (tmp_path / "own.py").write_text(f"import tensorflow_federated as tff\nrule = lambda: {factory}")
    with pytest.raises(UserError, match="use --dp_epsilon"):
        train(run_settings("mri", "small", aggregator=f"{tmp_path}/own.py:rule"), tmp_path / "run")
