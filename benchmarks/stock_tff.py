"""Stock TFF: `build_weighted_fed_avg` on Keras layers and TFF's own executor, or else `LocalEngine`.

Prints each round's seconds.
"""

import contextlib
import functools
import json
import sys
import time

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_ad.execution.local import LocalEngine
from tff_ad.execution.stock import stock_context
from tff_ad.tasks.mri import models as mri
from tff_ad.tasks.speech import models as speech


def main(task: str, arrays: str, rounds: str, epochs: str, engine: str) -> None:
    data = dict(np.load(arrays))
    labels, owners = data.pop("labels"), data.pop("client")
    datasets = [
        tf.data.Dataset.from_tensor_slices(({name: array[own] for name, array in sorted(data.items())}, labels[own]))
        .shuffle(own.sum())
        .batch(32)
        .repeat(int(epochs))
        for own in owners == np.unique(owners)[:, None]
    ]

    def build() -> tff.learning.models.VariableModel:
        if task == "mri":
            model, loss = mri.paper_model(4), tf.keras.losses.SparseCategoricalCrossentropy()
        else:
            lstm = functools.partial(tf.keras.layers.LSTM, return_sequences=True, time_major=True)
            model, loss = speech.paper_model(2, 40, lstm), tf.keras.losses.BinaryCrossentropy()
        return tff.learning.models.from_keras_model(model, loss, datasets[0].element_spec)

    optimizer = tff.learning.optimizers.build_sgdm(0.01 if task == "mri" else 0.001, 0.9)
    process = tff.learning.algorithms.build_weighted_fed_avg(build, optimizer)
    seconds = []
    with contextlib.ExitStack() as stack:
        if engine == "local":
            local = stack.enter_context(LocalEngine(process))
            initialize, next_round = local.initialize, local.next
        else:
            stack.enter_context(tff.framework.get_context_stack().install(stack.enter_context(stock_context())))
            initialize, next_round = process.initialize, process.next
        state = initialize()
        for _ in range(int(rounds)):
            start = time.perf_counter()
            state, _ = next_round(state, datasets)
            seconds.append(time.perf_counter() - start)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
