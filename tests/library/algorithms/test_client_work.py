import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
import tree
from toys import clients, examples, layers, network, process_for, run

from tff_ad.algorithms import build_fed_avg, build_process, client_dataset
from tff_ad.algorithms.randomness import ClientSeed
from tff_ad.errors import UserError
from tff_ad.execution import LocalEngine
from tff_ad.models.flat import FlatModel
from tff_ad.settings import AlgorithmSettings


@pytest.mark.parametrize("algorithm", ["fedavg", "fedyogi", "fedmedian", "fedtrimmedavg", "qfedavg", "qfedsgd"])
def test_empty_and_non_finite_clients_are_left_out_and_counted(algorithm):
    good, (x, y) = clients(20, 30, 10), examples(12, 9)
    x[3, 1] = np.nan
    bad = [client_dataset(7, x, y), client_dataset(8, x[:0], y[:0])]
    process = process_for(algorithm=algorithm)
    (with_bad,), (metrics,) = run(process, [bad + good])
    (without,), (clean_metrics,) = run(process, [good])
    np.testing.assert_allclose(with_bad, without, atol=1e-6)
    counts = metrics["client_work"]
    assert (counts["usable_clients"], counts["empty_clients"], counts["non_finite_clients"]) == (3, 1, 1)
    assert counts["examples"] == clean_metrics["client_work"]["examples"] == (60 if algorithm == "qfedsgd" else 120)


def test_dropout_depends_on_seed_round_and_client_alone():
    def build():
        return tf.keras.Sequential([layers.Input((64,)), layers.Dropout(0.5), layers.Dense(1, use_bias=False)])

    def masks(seed, client):
        model = FlatModel(build, loss=lambda _, outputs: outputs[:, 0])
        process = build_process(model, AlgorithmSettings(seed=seed, local_epochs=1))
        weights, _ = run(process, [[client_dataset(client, np.ones((1, 64), np.float32), [0])]] * 2)
        return [tuple(moved) for moved in np.diff([model.initial_weights.trainable, *weights], axis=0) != 0]

    first = masks(0, 0)
    assert first == masks(0, 0)
    assert len({*first, *masks(1, 0), *masks(0, 1)}) == 6


def test_each_seed_round_client_and_epoch_has_its_own_order():
    keys = [(0, 1, 0, 0), (1, 1, 0, 0), (0, 2, 0, 0), (0, 1, 1, 0), (0, 1, 0, 1)]
    orders = {tuple(ClientSeed(*key[:3]).epoch_order(key[3], 20).numpy()) for key in keys}
    assert len(orders) == 5
    assert all(sorted(order) == list(range(20)) for order in orders)


def test_unseeded_random_op_is_refused():
    def build():
        noise = layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)))
        return tf.keras.Sequential([layers.Input((5,)), noise, layers.Dense(3, "softmax")])

    with pytest.raises(UserError, match="cannot seed"):
        process_for(build)


def test_subclassed_model_with_frozen_and_adapted_layers_trains_only_the_rest():
    x, y = examples(40, 0)

    class Subclassed(tf.keras.Model):
        def __init__(self):
            super().__init__()
            self.scale = layers.Normalization()
            self.scale.adapt(x)
            self.frozen, self.head = layers.Dense(6, trainable=False), layers.Dense(3, "softmax")

        def call(self, batch):
            return self.head(self.frozen(self.scale(batch)))

    with pytest.raises(UserError, match="features_spec"):
        FlatModel(Subclassed)
    model = FlatModel(Subclassed, features_spec=tf.TensorSpec([None, 5]))
    weights, metrics = run(build_process(model, AlgorithmSettings()), [[client_dataset(0, x, y)]] * 5)
    assert metrics[-1]["client_work"]["loss_sum"] < 0.9 * metrics[0]["client_work"]["loss_sum"]
    np.testing.assert_array_equal(weights[-1][21:], model.initial_weights.statistics)


def test_statistics_bypass_the_server_optimizer():
    trainable = len(FlatModel(network).initial_weights.trainable)
    (plain,), (yogi,) = (run(process_for(algorithm=a), [clients(20, 30)])[0] for a in ("fedavg", "fedyogi"))
    np.testing.assert_array_equal(plain[trainable:], yogi[trainable:])
    assert not np.allclose(plain[:trainable], yogi[:trainable], atol=1e-3)


def test_tffs_own_aggregators_compose():
    model = FlatModel(network)
    clipping = tff.aggregators.clipping_factory(0.01, tff.aggregators.MeanFactory())
    (weights,), _ = run(build_fed_avg(model, AlgorithmSettings(), clipping), [clients(30)])
    assert np.linalg.norm(weights - np.concatenate(model.initial_weights)) == pytest.approx(0.01, rel=1e-3)


def test_random_layers_are_seeded_in_the_order_of_their_use():
    def build():
        dropouts = [layers.Dropout(0.1) for _ in range(6)]
        return tf.keras.Sequential([layers.Input((2,)), *dropouts, layers.Dense(2, "softmax")])

    model = FlatModel(build)
    states = [layer._random_generator._generator.state for layer in model.keras.layers[:-1]]
    assert list(map(id, model.generator_states)) == list(map(id, states))


@pytest.mark.parametrize("algorithm", ["fedavg", "fedyogi", "centralized"])
def test_round_without_updates_changes_no_weight_and_no_momentum(algorithm):
    process, data = process_for(lambda: network(dropout=0), algorithm=algorithm), clients(20)
    with LocalEngine(process) as engine:
        before, _ = engine.next(engine.initialize(), data)
        after, _ = engine.next(before, clients(0, 0))
    after.client_work["round"] -= 1
    tree.map_structure(np.testing.assert_array_equal, after, before)
