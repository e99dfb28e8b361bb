"""Where in a slice the model looks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tff_ad.storage.cache import RowFile

from .formats import PLANES

_MOST_SUBJECTS, _SLICES_A_SUBJECT, _LEAST_SIDE = 128, 4, 8


def attention_maps(
    classify: Callable[[Any], tf.Tensor], features: Mapping[str, RowFile], subjects: Sequence[np.ndarray]
) -> dict[str, dict[str, list[list[float]]]]:
    """For each plane, the mean `anatomy`, and each pixel's mean `effect`.

    That is how far the probability of disease would move, to first order, if the pixel were the average one.
    """
    if features["image"].shape[1] < _LEAST_SIDE:
        return {}
    subjects = [subjects[position] for position in _spread(len(subjects), _MOST_SUBJECTS)]
    maps = {}
    for number, plane in enumerate(PLANES):
        in_plane = (rows[features["plane"][rows] == number] for rows in subjects)
        chosen = [rows[_spread(len(rows), _SLICES_A_SUBJECT)] for rows in in_plane if len(rows)]
        if not chosen:
            continue
        images = features["image"][np.concatenate(chosen)]
        weights = np.concatenate([np.full(len(rows), 1 / len(rows)) for rows in chosen])
        mean = np.average(images, 0, weights)
        with tf.GradientTape() as tape:
            tape.watch(watched := tf.constant(images))
            healthy = classify({"image": watched})[:, 0]
        gradient = tape.gradient(healthy, watched, unconnected_gradients="zero").numpy()
        effect = np.average(np.abs((gradient * (images - mean)).sum(-1)), 0, weights)
        # The channels of tissue maps are levels of brightness.
        anatomy = mean @ np.arange(1, mean.shape[-1] + 1)
        maps[plane] = {"anatomy": _scaled(anatomy - anatomy.min()), "effect": _scaled(effect)}
    return maps


def _spread(count: int, most: int) -> np.ndarray:
    taken = min(count, most)
    return ((np.arange(taken) + 0.5) * count / taken).astype(int)


def _scaled(values: np.ndarray) -> list[list[float]]:
    return np.round(values / (values.max() or 1), 2).tolist()
