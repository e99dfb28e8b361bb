"""Lets all sites run the same function in lockstep, with sums over the sites as its only communication."""

from collections.abc import Callable
from typing import Any

import greenlet
import numpy as np


def sum_over_sites(term: Any) -> np.ndarray:
    """Suspends the running `Collective` until the sum of every site's `term` is known, and returns that sum."""
    array = np.asarray(term)
    total: np.ndarray = greenlet.getcurrent().parent.switch(  # type: ignore[union-attr]
        array.astype(np.float64 if array.dtype.kind == "f" else np.int64)
    )
    return total


class Collective:
    """One site's execution of `function`, which starts at once. Use it from one thread.

    Attributes:
      value: The term at which it is suspended or, once it `is_finished`, its result.
    """

    def __init__(self, function: Callable[[], Any]) -> None:
        self._coroutine = greenlet.greenlet(function)
        self.value = self._coroutine.switch()

    @property
    def is_finished(self) -> bool:
        return self._coroutine.dead

    def resume(self, total: np.ndarray) -> None:
        """Continues up to the next sum or the end, with `total` as the result of the pending sum."""
        self.value = self._coroutine.switch(total)
