import numpy as np
import pytest
import scipy.special
import tensorflow as tf
from toys import clients, examples, layers, process_for, run

from tff_ad import run_settings, train
from tff_ad.algorithms import ClientSeed, build_process
from tff_ad.errors import UserError
from tff_ad.execution import LocalEngine
from tff_ad.models import FlatModel
from tff_ad.settings import AlgorithmSettings

SIZES, RATE, SERVER_RATE, EPOCHS, BATCH = (9, 30, 17, 22, 5), 0.1, 0.7, 2, 8
SAMPLES = [(0, 1), (1, 3, 4), (2,), (0, 3), (1, 2, 4), (0, 1, 2, 3, 4)]


def linear():
    return tf.keras.Sequential([layers.Input((5,)), layers.Dense(3, "softmax", use_bias=False)])


def papers_rounds(x):
    """Algorithm 1 of Karimireddy et al., with option II."""
    c, own = np.zeros_like(x), np.zeros((len(SIZES), *x.shape))
    for number, sampled in enumerate(SAMPLES, 1):
        moves, changes = [], []
        for i in sampled:
            (features, labels), y, steps = examples(SIZES[i], i), x, 0
            for epoch in range(EPOCHS):
                order = ClientSeed(0, number, i).epoch_order(epoch, SIZES[i]).numpy()
                for rows in np.split(order, range(BATCH, SIZES[i], BATCH)):
                    errors = scipy.special.softmax(features[rows] @ y, 1) - np.eye(3)[labels[rows]]
                    y, steps = y - RATE * (features[rows].T @ errors / len(rows) - own[i] + c), steps + 1
            new = own[i] - c + (x - y) / (steps * RATE)
            moves.append(y - x)
            changes.append(new - own[i])
            own[i] = new
        x, c = x + SERVER_RATE * np.mean(moves, 0), c + len(sampled) / len(SIZES) * np.mean(changes, 0)
        yield x.ravel()


def test_rounds_with_sampling_follow_the_paper():
    model, datasets = FlatModel(linear), clients(*SIZES)
    rates = {"learning_rate": RATE, "server_learning_rate": SERVER_RATE, "momentum": 0}
    settings = AlgorithmSettings(algorithm="scaffold", local_epochs=EPOCHS, batch_size=BATCH, **rates)
    process = build_process(model, settings, population=len(SIZES), streams=False)
    weights, _ = run(process, [[datasets[i] for i in sampled] for sampled in SAMPLES])
    expected = papers_rounds(model.initial_weights.trainable.reshape(5, 3).astype(float))
    np.testing.assert_allclose(weights, list(expected), atol=1e-5)


def test_lost_update_leaves_the_clients_state_and_a_plain_pipeline_is_refused():
    with LocalEngine(process_for(linear, algorithm="scaffold", client_dropout=0.5)) as engine:
        state, metrics = engine.next(engine.initialize(), clients(*[6] * 12))
        table = state.client_work["client_states"]
        assert 0 < len(table["clients"]) == metrics["client_work"]["usable_clients"] < 12
        np.testing.assert_allclose(state.client_work["memory"], table["states"].sum(0), atol=1e-5)
        with pytest.raises(UserError, match="lasting number"):
            engine.next(state, [tf.data.Dataset.from_tensor_slices(examples(6, 0)).batch(2)])


def test_run_resumes_exactly(tmp_path):
    def weights(rounds, folder):
        settings = run_settings("mri", "small", algorithm="scaffold", clients_per_round=2, rounds=rounds)
        return train(settings, tmp_path / folder)["weights_sha256"]

    assert weights(3, "resumed") != weights(7, "resumed") == weights(7, "whole")
