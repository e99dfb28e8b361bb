"""Gathers the rows of a summary that only stacks them. Merging pairwise would copy each row at every level."""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tff_ad.execution.graphs import ALIGNMENT, Leaves, SerializedGraph

# Names a merge's concatenation of a leaf to which each client gives one row or none, and uses for nothing else.
STACKED = "tff_ad_stacked"


def stacked_leaves(merge: SerializedGraph) -> list[int]:
    """The positions of the results that are such a concatenation."""
    nodes = {node.name: node for node in tf.compat.v1.GraphDef.FromString(merge.graph).node}

    def is_stacked(tensor: str) -> bool:
        node = nodes[tensor.partition(":")[0]]
        return is_stacked(node.input[0]) if node.op == "Identity" else node.op == "ConcatV2" and STACKED in node.name

    return [index for index, tensor in enumerate(merge.results) if is_stacked(tensor)]


class Stacks:
    """A place for each client's row of the `stacked` leaves. `zero` is the summary of no clients."""

    def __init__(self, stacked: Sequence[int], zero: Leaves, clients: int) -> None:
        self._zero = zero
        self._rows = {index: _aligned((clients, *zero[index].shape[1:]), zero[index].dtype) for index in stacked}
        self._given = {index: np.zeros(clients, bool) for index in stacked}

    def take_from(self, position: int, summary: Leaves) -> Leaves:
        """One client's `summary` without its rows, which are kept here."""
        for index, rows in self._rows.items():
            if len(summary[index]):
                rows[position], self._given[index][position] = summary[index][0], True
        return [self._zero[index] if index in self._rows else leaf for index, leaf in enumerate(summary)]

    def put_into(self, summary: Leaves) -> Leaves:
        """The merged `summary` with all the rows, in the clients' order."""
        whole = list(summary)
        for index, rows in self._rows.items():
            given = np.flatnonzero(self._given[index])
            for place in np.flatnonzero(given != np.arange(len(given))):
                rows[place] = rows[given[place]]
            whole[index] = rows[: len(given)]
        return whole


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)
