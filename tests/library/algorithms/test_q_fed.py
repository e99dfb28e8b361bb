import numpy as np
import pytest
import scipy.special
import tensorflow as tf
from toys import clients, examples, layers, run

from tff_ad.algorithms import build_process, client_dataset
from tff_ad.models.flat import FlatModel
from tff_ad.settings import AlgorithmSettings

SIZES = (9, 30, 17)
RATE, EPOCHS = 0.2, 3


def softmax_regression():
    return tf.keras.Sequential([layers.Input((5,)), layers.Dense(3, "softmax", use_bias=False)])


def loss_and_gradient(w, x, y):
    p = scipy.special.softmax(x @ w.reshape(5, 3), 1)
    return -np.log(p[np.arange(len(y)), y]).mean(), (x.T @ (p - np.eye(3)[y]) / len(y)).ravel()


def papers_round(algorithm, w, q, lipschitz):
    """Equations 1 and 2 of the speech paper, as printed there."""
    deltas, hs = [], []
    for client, size in enumerate(SIZES):
        x, y = examples(size, client)
        loss, direction = loss_and_gradient(w, x, y)
        loss += 1e-10
        if algorithm == "qfedavg":
            local = w.copy()
            for _ in range(EPOCHS):
                local -= RATE * loss_and_gradient(local, x, y)[1]
            direction = lipschitz * (w - local)
        deltas.append(loss**q * direction)
        hs.append(q * loss ** (q - 1) * direction @ direction + lipschitz * loss**q)
    return w - np.sum(deltas, 0) / np.sum(hs)


@pytest.mark.parametrize(("algorithm", "batch_size"), [("qfedavg", 100), ("qfedsgd", 7)])
@pytest.mark.parametrize("q", [0, 0.5, 3])
def test_rule_follows_the_papers_equations(algorithm, batch_size, q):
    model = FlatModel(softmax_regression)
    settings = AlgorithmSettings(
        algorithm=algorithm,
        q=q,
        lipschitz=4,
        learning_rate=RATE,
        momentum=0,
        local_epochs=EPOCHS,
        batch_size=batch_size,
    )
    expected = model.initial_weights.trainable.astype(float)
    for weights in run(build_process(model, settings), [clients(*SIZES)] * 4)[0]:
        expected = papers_round(algorithm, expected, q, 4)
        np.testing.assert_allclose(weights, expected, atol=1e-5)


@pytest.mark.parametrize("algorithm", ["qfedavg", "qfedsgd"])
def test_loss_is_taken_before_training_in_inference_mode(algorithm):
    def build():
        stages = [layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(3, "softmax")]
        return tf.keras.Sequential([layers.Input((5,)), *stages])

    model, (x, y) = FlatModel(build), examples(50, 0)
    loss = tf.keras.losses.SparseCategoricalCrossentropy()(y, model.keras(x, training=False)).numpy()
    process = build_process(model, AlgorithmSettings(algorithm=algorithm, q=2, lipschitz=3))
    (weights,), (metrics,) = run(process, [[client_dataset(0, x, y)]])
    # With one client, step = 1 / (1 + q L |d|^2 / F) and the weights move by step * d, which gives F away.
    step = metrics["aggregator"]["step"]
    start = model.initial_weights.trainable
    delta = (weights[: len(start)] - start) / step
    assert 2 * 3 * delta @ delta / (1 / step - 1) == pytest.approx(loss, rel=2e-3)
