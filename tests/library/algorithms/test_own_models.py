"""A user's model and data train as Keras's `fit` would train them, or are refused with the cause."""

import random

import numpy as np
import pytest
import tensorflow as tf
from toys import clients, examples, layers, network, process_for, run

from tff_ad.aggregators.order_statistics import MedianFactory
from tff_ad.aggregators.private_mean import PrivateMeanFactory, with_fresh_noise
from tff_ad.algorithms import build_fed_avg, build_process, client_dataset
from tff_ad.errors import UserError
from tff_ad.execution import LocalEngine
from tff_ad.models.flat import FlatModel
from tff_ad.settings import AlgorithmSettings


def model_of(*stages):
    return FlatModel(lambda: tf.keras.Sequential([layers.Input((5,)), *stages]))


@pytest.mark.parametrize(
    ("units", "given", "cause"),
    [
        (3, {}, "not probabilities"),
        (1, {"kernel_initializer": "zeros"}, "not probabilities"),
        (3, {"activation": "sigmoid"}, "not probabilities"),
        (1, {"activation": "softmax"}, "not probabilities"),
        (3, {"activation": "softmax", "dtype": "float64"}, "must be float32"),
    ],
)
def test_model_that_would_be_misread_is_refused(units, given, cause):
    with pytest.raises(UserError, match=cause):
        model_of(layers.Dense(units, **given))


def test_probabilities_of_another_make_pass_with_their_initial_weights():
    model = model_of(
        layers.Dense(3, "exponential", kernel_initializer="zeros"),
        layers.Lambda(lambda x: x / tf.reduce_sum(x, 1, True)),
    )
    assert not model.initial_weights.trainable.any()


def test_usual_forms_of_labels_and_features_train_alike_and_wrong_shapes_are_named():
    (x, y), process = examples(20, 0), process_for()
    forms = [(x, y), (np.float64(x), np.float32(y)), (x, y[:, None]), (x, np.eye(3)[y])]
    with LocalEngine(process) as engine:
        start = engine.initialize()
        found = [engine.next(start, [client_dataset(0, *form)])[0].global_model_weights.trainable for form in forms]
        with pytest.raises(UserError, match=r"shape \(20, 4\)"):
            engine.next(start, [client_dataset(0, x[:, :4], y)])
    np.testing.assert_array_equal(found, [found[0]] * 4)
    for labels in (y + 0.5, y - 1, y[:-1], np.full((20, 3), 1 / 3), y.astype(str)):
        with pytest.raises(UserError, match="abels"):
            client_dataset(0, x, labels)


def test_frozen_base_is_not_batch_norm_and_gets_no_noise():
    model = model_of(
        layers.Dense(4, trainable=False), layers.BatchNormalization(trainable=False), layers.Dense(3, "softmax")
    )
    assert (model.moves_statistics, FlatModel(network).moves_statistics) == (False, True)
    with LocalEngine(build_process(model, AlgorithmSettings(), PrivateMeanFactory(1))) as engine:
        start = engine.initialize()
        state, _ = engine.next(start._replace(aggregator=with_fresh_noise(start.aggregator, 1, 1)), clients(10))
    np.testing.assert_array_equal(state.global_model_weights.statistics, model.initial_weights.statistics)


def test_building_a_model_leaves_the_callers_generators_alone():
    before = random.getstate(), np.random.get_state()[1].tolist(), tf.compat.v1.get_seed(None)[0]
    FlatModel(network, seed=123)
    assert (random.getstate(), np.random.get_state()[1].tolist(), tf.compat.v1.get_seed(None)[0]) == before


def test_no_aggregator_or_algorithm_is_dropped():
    model = FlatModel(network)
    for algorithm in ("fedmedian", "qfedavg", "centralized"):
        with pytest.raises(UserError, match=algorithm):
            build_process(model, AlgorithmSettings(algorithm=algorithm), MedianFactory())
        with pytest.raises(UserError, match=algorithm):
            build_fed_avg(model, AlgorithmSettings(algorithm=algorithm))
    yogi, plain = (
        run(build_fed_avg(model, AlgorithmSettings(algorithm=a)), [clients(10)])[0] for a in ("fedyogi", "fedavg")
    )
    assert not np.allclose(yogi, plain)
