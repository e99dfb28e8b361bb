"""How evenly the global model serves the clients."""

import math
from typing import Any

import numpy as np

_SHUFFLES = 1000


def spread(accuracies: np.ndarray) -> dict[str, np.ndarray]:
    """The speech paper's four figures for each row of clients' accuracies. A client with NaN is left out."""
    tenth = math.ceil(accuracies.shape[1] / 10)
    return {
        "mean": np.nanmean(accuracies, 1),
        "worst_10": np.nanmean(np.sort(accuracies)[:, :tenth], 1),
        "best_10": -np.nanmean(np.sort(-accuracies)[:, :tenth], 1),
        "std_points": 100 * np.nanstd(accuracies, 1),
    }


def client_fairness(correct: np.ndarray, clients: np.ndarray, units: np.ndarray) -> dict[str, Any]:
    """The spread of the clients' accuracies, beside the spread that chance alone would give.

    Args:
      correct: Whether each held-out example was classified rightly.
      clients: The name of each example's client.
      units: What was dealt to clients whole (a subject, or the example itself). Chance shuffles these.
    """
    _, first, unit = np.unique(units, return_index=True, return_inverse=True)
    hits, sizes = np.bincount(unit, correct), np.bincount(unit)
    measured, owner = np.unique(clients[first], return_inverse=True)

    def accuracies(owners: np.ndarray) -> np.ndarray:
        return np.bincount(owners, hits) / np.bincount(owners, sizes)

    actual = accuracies(owner)
    generator = np.random.default_rng(0)
    by_chance = [100 * accuracies(generator.permutation(owner)).std() for _ in range(_SHUFFLES)]
    # With one unit a client, shuffling only renames the clients.
    can_shuffle = len(first) > len(measured)
    return {
        **{name: float(values[0]) for name, values in spread(actual[None]).items()},
        "shuffled_std_points": np.percentile(by_chance, [2.5, 97.5]).tolist() if can_shuffle else None,
        "accuracy_by_client": {str(client): float(a) for client, a in zip(measured, actual, strict=True)},
    }
