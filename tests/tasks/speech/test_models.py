import numpy as np
import pytest
import tensorflow as tf
from keras.src.layers.rnn.lstm import gpu_lstm
from toys import process_for, run

from tff_ad.algorithms import client_dataset
from tff_ad.execution import LocalEngine, StockEngine
from tff_ad.tasks.speech.cudnn import cudnn_parameters
from tff_ad.tasks.speech.lstm import FusedLSTM
from tff_ad.tasks.speech.models import paper_model


def in_fused_order(kernel, recurrent, bias):
    def reorder(weights):
        input_gate, forget, cell, output = np.split(np.asarray(weights), 4, -1)
        return np.concatenate([input_gate, cell, forget, output], -1)

    return [reorder(np.concatenate([kernel, recurrent])), reorder(bias)]


@pytest.mark.parametrize("training", [False, True])
def test_fused_lstm_equals_keras_in_outputs_and_gradients(training):
    generator = np.random.default_rng(0)
    inputs, emphasis = (tf.constant(generator.normal(size=(20, 3, width)), tf.float32) for width in (5, 8))
    keras, fused = tf.keras.layers.LSTM(8, return_sequences=True, time_major=True), FusedLSTM(8)
    keras(inputs), fused(inputs)
    np.testing.assert_array_equal(fused.bias, in_fused_order(*keras.get_weights())[1])
    keras.set_weights([generator.normal(0, 0.5, weight.shape) for weight in keras.weights])
    fused.set_weights(in_fused_order(*keras.get_weights()))

    def differentiate(layer):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = layer(inputs, training=training)
            loss = tf.reduce_sum(outputs * emphasis)
        return outputs, *tape.gradient(loss, [inputs, *layer.weights])

    expected = differentiate(keras)
    for ours, theirs in zip(differentiate(fused), [*expected[:2], *in_fused_order(*expected[2:])], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=1e-4)


def test_padding_and_neighbours_change_no_prediction():
    generator, model = np.random.default_rng(0), paper_model(2, 4)
    batch = {
        "mfcc": generator.normal(size=(3, 100, 13)),
        "frames": np.array([40, 100, 7]),
        "pauses": np.ones((3, 4, 4)),
    }
    before = model(batch).numpy()
    batch["mfcc"][:, 40:] = 9
    after = model(batch).numpy()
    assert after[1] != before[1]
    np.testing.assert_array_equal(after[::2], before[::2])
    np.testing.assert_allclose(model({name: rows[2:] for name, rows in batch.items()}), before[2:], atol=1e-6)


def test_paper_model_trains_alike_on_both_engines():
    generator = np.random.default_rng(0)
    shapes = {"mfcc": (100, 13), "pauses": (4, 4)}
    features = {name: np.float32(generator.normal(size=(37, *shape))) for name, shape in shapes.items()}
    rounds = [[client_dataset(0, features | {"frames": np.int32(np.arange(37) + 60)}, np.arange(37) % 2)]] * 2
    process = process_for(lambda: paper_model(2, 4))
    local, stock = run(process, rounds)[0], run(process, rounds, StockEngine)[0]
    assert np.abs(local[1] - local[0]).max() > 0.01
    np.testing.assert_allclose(local, stock, atol=1e-5)


def test_cudnn_gets_the_parameters_that_keras_would_give_it():
    kernel, recurrent, bias = (tf.random.stateless_normal(shape, [0, 1]) for shape in ([3, 16], [4, 16], [16]))
    state, inputs = tf.zeros([2, 4]), tf.zeros([5, 2, 3])

    def keras_parameters():
        gpu_lstm(inputs, state, state, kernel, recurrent, bias, None, True, False, None, True)
        (op,) = (op for op in tf.compat.v1.get_default_graph().get_operations() if op.type == "CudnnRNN")
        return op.inputs[3]

    graph = tf.compat.v1.wrap_function(keras_parameters, [])
    ours = (
        tf.concat([tf.split(w, 4, -1)[g] for g in (0, 2, 1, 3)], -1) for w in (tf.concat([kernel, recurrent], 0), bias)
    )
    np.testing.assert_array_equal(cudnn_parameters(*ours), graph.prune([], graph.outputs[0])())


def test_paper_model_trains_on_a_pipeline_and_in_memory():
    generator = np.random.default_rng(0)
    shapes = {"mfcc": (8, 100, 13), "pauses": (8, 10, 4)}
    features = {name: np.float32(generator.normal(size=shape)) for name, shape in shapes.items()}
    features, labels = features | {"frames": np.full(8, 60, np.int32)}, np.arange(8) % 2
    process = process_for(lambda: paper_model(2, 10), streams=True, local_epochs=1)
    pipeline = tf.data.Dataset.from_tensors((features, labels))
    with LocalEngine(process, 1) as engine:
        state = engine.initialize()
        for client in (client_dataset(0, features, labels), pipeline):
            counts = engine.next(state, [client])[1]["client_work"]
            assert (counts["usable_clients"], counts["examples"]) == (1, 8)
