"""Thread pools. TensorFlow, NumPy and the decoders release the GIL, so threads use every core."""

import concurrent.futures
import os
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

import tensorflow as tf

from tff_ad.execution.devices import HOST

Item = TypeVar("Item")
Result = TypeVar("Result")


def worker_count(requested: int | None) -> int:
    return requested or len(os.sched_getaffinity(0))


def map_in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int | None
) -> Generator[Result, None, None]:
    """Results in the order of `items`. An error or Ctrl-C cancels what has not started."""

    # Also where there is a GPU, so that prepared files and predictions do not depend on one.
    def on_host(item: Item) -> Result:
        with tf.device(HOST):
            return function(item)

    pool = concurrent.futures.ThreadPoolExecutor(worker_count(workers))
    try:
        yield from pool.map(on_host, items)
    finally:
        pool.shutdown(cancel_futures=True)
