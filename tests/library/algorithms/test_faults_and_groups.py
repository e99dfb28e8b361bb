import numpy as np
import pytest
import scipy.special
import tensorflow as tf
from toys import clients, examples, process_for, run

from tff_ad.algorithms import client_dataset


def linear():
    dense = tf.keras.layers.Dense(3, "softmax", use_bias=False, kernel_initializer="zeros")
    return tf.keras.Sequential([tf.keras.Input((5,)), dense])


def weights_after(rounds, **settings):
    plain = {"batch_size": 1000, "local_epochs": 1, "momentum": 0, "learning_rate": 0.5}
    return np.reshape(run(process_for(linear, **plain | settings), rounds)[0], (-1, 5, 3))


def step(weights, features, labels, emphasis=1):
    errors = scipy.special.softmax(features @ weights, 1) - np.eye(3)[labels]
    return -0.5 * (features.T * emphasis) @ errors / len(labels)


DATA, ZERO = [examples(20, client) for client in range(3)], np.zeros((5, 3))
HONEST = [step(ZERO, *data) for data in DATA]


@pytest.mark.parametrize(
    ("attack", "forged"),
    [
        ("flip_sign", -HONEST[0]),
        ("scale", 10 * HONEST[0]),
        ("flip_labels", step(ZERO, DATA[0][0], (DATA[0][1] == 0) * 1)),
    ],
)
def test_first_client_sends_the_forged_update(attack, forged):
    (found,) = weights_after([clients(20, 20, 20)], attack=attack, attackers=1)
    np.testing.assert_allclose(3 * found, forged + sum(HONEST[1:]), atol=1e-5)


def test_noise_is_ten_times_as_long_as_the_honest_update():
    (found,) = weights_after([clients(20, 20, 20)], attack="noise", attackers=1)
    assert np.linalg.norm(3 * found - sum(HONEST[1:])) == pytest.approx(10 * np.linalg.norm(HONEST[0]), rel=1e-4)


def test_a_little_is_enough_uses_the_honest_updates_of_the_round_before():
    first, second = weights_after([clients(20, 20, 20)] * 2, attack="alie", attackers=1)
    forged = np.mean(HONEST[1:], 0) - 1.5 * np.std(HONEST[1:], 0)
    np.testing.assert_allclose(3 * (second - first), forged + sum(step(first, *data) for data in DATA[1:]), atol=1e-4)


def test_dropped_clients_are_left_out_and_counted():
    process = process_for(linear, client_dropout=0.3, local_epochs=1)
    counts = [measured["client_work"] for measured in run(process, [clients(*[4] * 20)] * 15)[1]]
    assert np.mean([count["dropped_clients"] for count in counts]) == pytest.approx(6, abs=1.5)
    assert all(count["examples"] == 4 * (20 - count["dropped_clients"]) for count in counts)


def test_fedprox_pulls_towards_the_global_weights():
    expected = [ZERO]
    for _ in range(2):
        local = expected[-1]
        for _ in range(3):
            local = local + step(local, *DATA[0]) - 0.5 * 0.7 * (local - expected[-1])
        expected.append(local)
    found = weights_after([clients(20)] * 2, algorithm="fedprox", proximal=0.7, local_epochs=3)
    np.testing.assert_allclose(found, expected[1:], atol=1e-5)


def test_groups_are_weighted_by_their_loss_to_the_q_over_their_size():
    features, labels = map(np.concatenate, zip(*DATA, strict=True))
    groups = np.where(np.arange(60) < 5, -1, labels == 0)
    datasets = [client_dataset(k, *DATA[k], groups=groups[20 * k : 20 * k + 20]) for k in range(3)]
    expected, emphasis = [ZERO], np.ones(60)
    for _ in range(4):
        losses = -scipy.special.log_softmax(features @ expected[-1], 1)[range(60), labels]
        expected.append(expected[-1] + step(expected[-1], features, labels, emphasis))
        powers = np.array([losses[groups == group].mean() ** 3 for group in (0, 1)])
        emphasis = np.append(55 * powers / powers.sum() / np.bincount(groups[5:]), 1)[groups]
    np.testing.assert_allclose(weights_after([datasets] * 4, fair_groups="sex", q=3), expected[1:], atol=1e-5)
