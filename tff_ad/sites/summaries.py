"""The summary of a client's work that TFF's MapReduce form merges, and which of its leaves a site sends."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow_federated as tff

from tff_ad.algorithms.client_states import LOCAL
from tff_ad.execution.graphs import Leaves
from tff_ad.execution.map_reduce import MapReduceEngine
from tff_ad.sites.messages import layout_of

_HYPERPARAMETERS = "hyperparameters"


class Summaries:
    """Selects the leaves of `engine`'s summary by their declared names, for a run whose initial state is `state`.

    Two kinds of leaf stay at a site: those under `LOCAL`, and copies of the aggregator's hyperparameters.

    Attributes:
      layout: The dtype and shape of each leaf that is sent, if the algorithm's updates are summed.
    """

    def __init__(self, engine: MapReduceEngine, state: Any) -> None:
        self._zero = engine.zero()
        self._leaf_types = tff.structure.flatten(engine.summary_type)
        self._sent_indices = []
        self._copies = {}
        for index, path in enumerate(_iterate_paths(engine.summary_type)):
            if _HYPERPARAMETERS in path:
                self._copies[index] = np.asarray(state.aggregator[_HYPERPARAMETERS][path[-1]])
            elif LOCAL not in path:
                self._sent_indices.append(index)
        self.layout = layout_of(self.select_sent(self._zero))

    def select_sent(self, summary: Leaves) -> list[np.ndarray]:
        return [np.asarray(summary[index]) for index in self._sent_indices]

    def restore(self, sent: Sequence[np.ndarray]) -> Leaves:
        """Returns a whole summary with the `sent` leaves. Raises `ValueError` if one has another dtype or shape."""
        summary = list(self._zero)
        for index, leaf in (*zip(self._sent_indices, sent, strict=True), *self._copies.items()):
            if not self._leaf_types[index].is_assignable_from(tff.TensorType(leaf.dtype, leaf.shape)):
                raise ValueError(f"Leaf {index} must be {self._leaf_types[index]}.")
            summary[index] = leaf
        return summary


def _iterate_paths(value_type: tff.Type, path: tuple[str | None, ...] = ()) -> Iterator[tuple[str | None, ...]]:
    """Yields the names that lead to each leaf of `value_type`."""
    if not isinstance(value_type, tff.StructType):
        yield path
        return
    for name, member in tff.structure.iter_elements(value_type):
        yield from _iterate_paths(member, (*path, name))


def get_server_inputs(state: Any) -> Any:
    """Returns what a site needs of the server's `state` beside the weights. It has the rest from its own settings."""
    aggregator = () if _HYPERPARAMETERS in state.aggregator else state.aggregator
    return state.client_work["round"], state.client_work["memory"], aggregator
