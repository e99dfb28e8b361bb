"""Tells whether an image is like those trained on, and which way up, by comparing its coarse outline with theirs."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tff_ad.task import Summed

from .formats import PLANES

# Keeps the pixels that never vary in training, such as the corners, from deciding alone.
_LEAST_DEVIATION = 0.04
_CLEARLY_CLOSER, _FAMILIAR_SHARE = 0.9, 0.99
# The silhouette tells planes apart, and its margin is wide since other tools strip a brain otherwise.
_OUTLINE_MARGIN, _SILHOUETTE_MARGIN, _SILHOUETTE_LEVEL = 1.5, 2.5, 0.15
# Of a histogram of distances, each 0.2% above the last.
_EDGES = np.geomspace(0.01, 100, 4096)
# As `Summed`, for a function of a batch of outlines.
_SummedOutlines = Callable[..., np.ndarray]
Features = dict[str, tf.Tensor]


class Familiarity:
    """Holds the mean and deviation of each plane's training outlines, and none of the outlines."""

    def __init__(self, summed: Summed) -> None:
        def of_plane(plane: int) -> _SummedOutlines:
            return lambda term, finalize=None: summed(
                lambda batch: term(batch["outline"][batch["plane"] == plane]), finalize
            )

        planes = summed(lambda batch: np.bincount(batch["plane"], minlength=len(PLANES)), np.flatnonzero)
        self._planes = [_Plane(of_plane(plane)) for plane in planes]

    def checked(self, features: Features) -> tuple[tf.Tensor, Features]:
        """Whether each image is familiar, and the images the right way up."""
        familiar, upright = tf.zeros(tf.shape(features["outline"])[:1], tf.bool), features
        for plane in self._planes:
            flipped = {name: batch[:, ::-1] for name, batch in features.items()}
            turned = _either(plane.is_upside_down(features["outline"]), flipped, features)
            accepted = plane.accepts(turned["outline"])
            familiar, upright = familiar | accepted, _either(accepted, turned, upright)
        return familiar, upright


class _Range:
    """How far from their mean the training images lie, as some `view` shows them."""

    def __init__(self, summed: _SummedOutlines, view: Callable[[tf.Tensor], tf.Tensor], margin: float) -> None:
        count, total, squares = summed(
            lambda batch: np.stack([(np.float64(view(batch)) ** n).sum(0) for n in range(3)])
        )
        mean = total / count
        self._view, self._mean = view, np.float32(mean)
        self._deviation = np.float32(np.sqrt(np.maximum(squares / count - mean**2, 0)) + _LEAST_DEVIATION)
        quantile = summed(
            lambda batch: np.bincount(np.searchsorted(_EDGES[:-1], self.distances(batch)), minlength=len(_EDGES)),
            lambda histogram: _EDGES[(np.cumsum(histogram) >= _FAMILIAR_SHARE * sum(histogram)).argmax()],
        )
        self._limit = margin * float(quantile)

    def distances(self, outlines: tf.Tensor) -> tf.Tensor:
        return tf.sqrt(tf.reduce_mean(tf.square((self._view(outlines) - self._mean) / self._deviation), (1, 2)))

    def holds(self, outlines: tf.Tensor) -> tf.Tensor:
        return self.distances(outlines) <= self._limit


class _Plane:
    def __init__(self, summed: _SummedOutlines) -> None:
        self._outline = _Range(summed, tf.identity, _OUTLINE_MARGIN)
        self._silhouette = _Range(summed, lambda batch: tf.minimum(batch / _SILHOUETTE_LEVEL, 1), _SILHOUETTE_MARGIN)
        # Where the training images themselves lie several ways, there is no right one.
        self._has_an_up = not summed(
            lambda batch: np.sum(self._fits_flipped(batch) | self._fits_sideways(batch)), np.any
        )

    def is_upside_down(self, outlines: tf.Tensor) -> tf.Tensor:
        """Some archives put the front of the head at the top, and others, such as the Kaggle set, at the bottom."""
        return self._fits_flipped(outlines) & self._has_an_up

    def accepts(self, outlines: tf.Tensor) -> tf.Tensor:
        sideways = self._fits_sideways(outlines) & self._has_an_up
        return self._outline.holds(outlines) & self._silhouette.holds(outlines) & ~sideways

    def _fits_flipped(self, outlines: tf.Tensor) -> tf.Tensor:
        return self._outline.distances(outlines[:, ::-1]) < _CLEARLY_CLOSER * self._outline.distances(outlines)

    def _fits_sideways(self, outlines: tf.Tensor) -> tf.Tensor:
        distances, sideways = self._outline.distances, tf.transpose(outlines, [0, 2, 1])
        return tf.minimum(distances(sideways), distances(sideways[:, ::-1])) < _CLEARLY_CLOSER * distances(outlines)


def _either(first_wanted: tf.Tensor, first: Features, second: Features) -> Features:
    """Image by image."""
    return {
        name: tf.where(first_wanted[(slice(None), *[None] * (len(batch.shape) - 1))], batch, second[name])
        for name, batch in first.items()
    }
