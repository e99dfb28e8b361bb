"""Tiny models and clients that several test modules share."""

import functools

import numpy as np
import tensorflow as tf

from tff_ad.algorithms import build_process, client_dataset
from tff_ad.execution import LocalEngine
from tff_ad.models.flat import FlatModel
from tff_ad.settings import AlgorithmSettings

layers = tf.keras.layers


def network(dropout=0.3):
    stages = [layers.Dense(8), layers.BatchNormalization(momentum=0.8), layers.ReLU(), layers.Dropout(dropout)]
    return tf.keras.Sequential([layers.Input((5,)), *stages, layers.Dense(3, "softmax")])


def examples(count, seed):
    generator = np.random.default_rng(seed)
    labels = generator.integers(3, size=count)
    return (generator.normal(size=(count, 5)) + 2 * np.eye(5)[labels]).astype(np.float32), labels


def clients(*sizes):
    return [client_dataset(client, *examples(size, client)) for client, size in enumerate(sizes)]


def run(process, rounds, engine=LocalEngine, workers=None):
    """The weights and the metrics after each round. `rounds` holds a list of datasets for each."""
    weights, metrics = [], []
    with engine(process, workers) as running:
        state = running.initialize()
        for datasets in rounds:
            state, measured = running.next(state, datasets)
            weights.append(np.concatenate(state.global_model_weights))
            metrics.append(measured)
    return weights, metrics


@functools.cache
def process_for(build=network, streams=False, **settings):
    return build_process(FlatModel(build), AlgorithmSettings(**settings), streams=streams)
