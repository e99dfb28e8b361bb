"""TFF's own FedAvg on tf.data pipelines that read TFRecord files, on the local engine. The data is synthetic.

python examples/tff_fed_avg.py
"""

import tempfile

# Before TensorFlow, which reads its settings only once.
from tff_ad.execution import LocalEngine  # isort: skip

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff


def write_site(path: str, seed: int) -> str:
    with tf.io.TFRecordWriter(path) as writer:
        for point in np.random.default_rng(seed).normal(size=(200, 4)).astype(np.float32):
            writer.write(tf.io.serialize_tensor(point).numpy())
    return path


def parse(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    point = tf.ensure_shape(tf.io.parse_tensor(record, tf.float32), [4])
    return point, tf.cast(point[:1] > point[1:2], tf.float32)


def build_model() -> tff.learning.models.VariableModel:
    model = tf.keras.Sequential([tf.keras.Input((4,)), tf.keras.layers.Dense(1, "sigmoid")])
    batch = tf.TensorSpec([None, 4]), tf.TensorSpec([None, 1])
    loss, metrics = tf.keras.losses.BinaryCrossentropy(), [tf.keras.metrics.BinaryAccuracy()]
    return tff.learning.models.from_keras_model(model, loss, batch, metrics=metrics)


process = tff.learning.algorithms.build_weighted_fed_avg(build_model, tff.learning.optimizers.build_sgdm(0.5))
with tempfile.TemporaryDirectory() as folder, LocalEngine(process) as engine:
    files = [write_site(f"{folder}/{site}.tfrecord", site) for site in range(3)]
    pipelines = [tf.data.TFRecordDataset(path).map(parse).shuffle(200).batch(20) for path in files]
    state = engine.initialize()
    for _ in range(10):
        state, measured = engine.next(state, pipelines)
print("Training accuracy on synthetic data:", measured["client_work"]["train"]["binary_accuracy"])
