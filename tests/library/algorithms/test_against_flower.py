import numpy as np
import pytest
import tensorflow as tf
from flower_results import CASES, INITIAL
from toys import layers, run

from tff_ad.algorithms import build_process, client_dataset
from tff_ad.models.flat import FlatModel
from tff_ad.settings import AlgorithmSettings


def process_whose_deltas_are_its_inputs(**settings):
    """With the loss -w.x, one step at rate 1 adds the mean of x to w."""

    def build():
        start = tf.constant_initializer(INITIAL)
        return tf.keras.Sequential([layers.Input((6,)), layers.Dense(1, use_bias=False, kernel_initializer=start)])

    model = FlatModel(build, loss=lambda _, outputs: -outputs[:, 0])
    return build_process(model, AlgorithmSettings(learning_rate=1, local_epochs=1, batch_size=1000, **settings))


def as_rounds(sizes, deltas):
    return [
        [
            client_dataset(client, np.tile(np.float32(delta), (size, 1)), np.zeros(size))
            for client, (size, delta) in enumerate(zip(sizes, of_round, strict=True))
        ]
        for of_round in deltas
    ]


@pytest.mark.parametrize("algorithm", ["fedavg", "fedopt", "fedyogi", "fedmedian", "fedtrimmedavg"])
def test_rule_gives_flowers_weights(algorithm):
    process = process_whose_deltas_are_its_inputs(algorithm=algorithm, server_momentum=0)
    for sizes, deltas, expected in CASES:
        np.testing.assert_allclose(run(process, as_rounds(sizes, deltas))[0], expected[algorithm], atol=2e-6)


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("sgd", lambda: tf.keras.optimizers.SGD(1.0, momentum=0.5)),
        ("adam", lambda: tf.keras.optimizers.Adam(0.01, 0.9, 0.99, 1e-3)),
        ("adagrad", lambda: tf.keras.optimizers.Adagrad(0.01, 0.0, 1e-6)),
    ],
)
def test_fedopt_steps_like_keras_optimizers_on_the_mean_delta(name, reference):
    sizes, deltas, _ = CASES[1]
    weights, optimizer = tf.Variable(INITIAL), reference()
    for of_round in deltas:
        optimizer.apply_gradients([(np.float32(-np.average(of_round, 0, sizes)), weights)])
    process = process_whose_deltas_are_its_inputs(algorithm="fedopt", server_optimizer=name)
    np.testing.assert_allclose(run(process, as_rounds(sizes, deltas))[0][-1], weights, atol=2e-6)
