import dataclasses

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from toys import examples, layers, run

from tff_ad.algorithms import build_process, client_dataset
from tff_ad.algorithms.builtin.fed_avg import _gains_from_halves
from tff_ad.algorithms.randomness import ClientSeed
from tff_ad.models.flat import FlatModel
from tff_ad.settings import AlgorithmSettings


def normalised_softmax():
    # A bias before BatchNorm has a gradient of pure rounding, which Adam would magnify.
    stages = [layers.Dense(8, use_bias=False), layers.BatchNormalization(momentum=0.8), layers.ReLU()]
    return tf.keras.Sequential([layers.Input((5,)), *stages, layers.Dense(3, "softmax")])


def regularised_sigmoid():
    stages = [
        layers.Dense(4, use_bias=False, kernel_regularizer="l2", kernel_constraint="non_neg"),
        layers.BatchNormalization(),
        layers.Dense(1, "sigmoid"),
    ]
    return tf.keras.Sequential([layers.Input((5,)), *stages])


@pytest.mark.parametrize(
    ("algorithm", "rounds", "optimizer"),
    [("centralized", 3, "sgd"), ("fedavg", 1, "sgd"), ("centralized", 3, "adam"), ("centralized", 2, "TFF's adam")],
)
@pytest.mark.parametrize(
    ("build", "classes", "loss"),
    [
        (normalised_softmax, 3, "sparse_categorical_crossentropy"),
        (regularised_sigmoid, 2, "binary_crossentropy"),
    ],
)
def test_one_client_equals_fit_on_the_same_batches(algorithm, rounds, optimizer, build, classes, loss):
    x, y = examples(45, 0)
    y %= classes
    settings = AlgorithmSettings(algorithm=algorithm, seed=7, batch_size=8, local_epochs=2, learning_rate=0.05)
    if optimizer == "adam":
        settings = dataclasses.replace(settings, client_optimizer="adam")
    given = tff.learning.optimizers.build_adam(0.05) if optimizer == "TFF's adam" else None
    weights, _ = run(
        build_process(FlatModel(build), settings, client_optimizer=given, streams=False),
        [[client_dataset(4, x, y)]] * rounds,
    )

    reference = FlatModel(build)
    keras = tf.keras.optimizers
    reference.keras.compile(keras.SGD(0.05, momentum=0.9) if optimizer == "sgd" else keras.Adam(0.05), loss)
    for round_number in range(1, rounds + 1):
        for epoch in range(2):
            order = ClientSeed(7, round_number, 4).epoch_order(epoch, 45).numpy()
            reference.keras.fit(x[order], y[order], batch_size=8, shuffle=False, verbose=0)
    assert np.abs(reference.read().statistics - reference.initial_weights.statistics).max() > 0.05
    np.testing.assert_allclose(weights[-1], np.concatenate(reference.read()), atol=5e-5)


def test_large_model_is_trained_in_halves_which_equals_fit_whatever_the_workers():
    def wide():
        stages = [layers.Dense(400, "tanh"), layers.Dense(300, "tanh"), layers.Dense(3, "softmax")]
        return tf.keras.Sequential([layers.Input((5,)), *stages])

    assert _gains_from_halves(FlatModel(wide))
    settings = AlgorithmSettings(algorithm="centralized", seed=7, batch_size=7, local_epochs=1, learning_rate=0.05)
    process = build_process(FlatModel(wide), settings, streams=False)
    # The halves are unequal, and the last batch has one example.
    x, y = examples(22, 0)
    one, two = (run(process, [[client_dataset(4, x, y)]], workers=workers)[0][0] for workers in (1, 2))
    np.testing.assert_array_equal(one, two)

    reference, order = FlatModel(wide), ClientSeed(7, 1, 4).epoch_order(0, 22).numpy()
    reference.keras.compile(tf.keras.optimizers.SGD(0.05, momentum=0.9), "sparse_categorical_crossentropy")
    reference.keras.fit(x[order], y[order], batch_size=7, shuffle=False, verbose=0)
    np.testing.assert_allclose(one, reference.read().trainable, atol=1e-5)


@pytest.mark.parametrize(
    "stage", [layers.BatchNormalization, lambda: layers.Dropout(0.1), lambda: layers.ActivityRegularization(l2=0.1)]
)
def test_batch_stays_whole_where_halves_could_give_another_gradient(stage):
    def wide():
        return tf.keras.Sequential([layers.Input((400,)), layers.Dense(300), stage(), layers.Dense(3, "softmax")])

    assert not _gains_from_halves(FlatModel(wide))
