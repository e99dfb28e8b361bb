"""The pattern of a slice's folds, in a form that can be compared however the brain lies in the image.

Each brain is centred, scaled and turned to its axis of symmetry. That leaves eight ways in which two copies may
differ (mirrored, upside down, or sideways), and on cosine coefficients these are only changes of sign and order.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.fft
import scipy.ndimage

from tff_ad.execution.threads import map_in_threads
from tff_ad.storage.cache import RowFile

_SIDE, _FREQUENCIES = 48, 36
# In radii of the brain.
_GRID, _RIM = np.meshgrid(*[np.linspace(-1.05, 1.05, _SIDE, dtype=np.float32)] * 2, indexing="ij"), 0.15
_RINGS, _SPOKES, _HARMONICS, _ANGLES = 16, 96, 10, 768
# Of 255: a pixel counts towards the brain's outline from the first, and fully from the second.
_DARK, _LIT = 15, 45
_BATCH, _BLOCK, _MOST_FOR_COVARIANCE = 256, 1024, 8192
_BUCKETS_PER_PATTERN = 8

# The coefficients are kept in four equal parts, by whether they are odd down the image and across it.
_DOWN, _ACROSS = np.divmod(np.arange(_FREQUENCIES**2), _FREQUENCIES)
_ORDER = np.argsort(2 * (_DOWN % 2) + _ACROSS % 2, kind="stable")
_TRANSPOSED = np.argsort(_ORDER)[(_ACROSS * _FREQUENCIES + _DOWN)[_ORDER]]
_PART = np.arange(len(_ORDER)) // (len(_ORDER) // 4)
_SIGNS = np.array([[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]], np.float32)
VIEWS = 2 * len(_SIGNS)


class Matches(NamedTuple):
    """Pairs of patterns: `ours[rows]` is most like `viewed(theirs[columns], views)`."""

    rows: np.ndarray
    columns: np.ndarray
    views: np.ndarray
    correlations: np.ndarray


def anatomy(signatures: np.ndarray, turn: float = 0.0) -> np.ndarray:
    """A unit vector for each image: its edges at an even contrast, whatever its position, size and brightness.

    `turn` is added, in radians, to the axis of symmetry that is found.
    """
    batches = np.split(signatures, range(_BATCH, len(signatures), _BATCH))
    return np.concatenate(list(map_in_threads(lambda batch: _anatomy(batch, turn), batches, None)))


class Whitening:
    """Turns `anatomy` into patterns, by damping what a cohort's brains share, such as outline and ventricles."""

    def __init__(self, cohort: np.ndarray) -> None:
        sample = cohort[:: len(cohort) // _MOST_FOR_COVARIANCE + 1]
        moments = sample.T @ sample / len(sample)
        # Averaged over the eight views, so that none is favoured. That leaves the four parts uncorrelated.
        moments = (moments + moments[_TRANSPOSED][:, _TRANSPOSED]) / 2
        parts = (np.linalg.eigh(moments[part == _PART][:, part == _PART]) for part in range(4))
        self._matrices = [axes / np.sqrt(variances + 1 / len(_PART)) @ axes.T for variances, axes in parts]

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        parts = zip(np.split(vectors, 4, 1), self._matrices, strict=True)
        return as_unit_vectors(np.concatenate([part @ matrix for part, matrix in parts], 1))


def compute_patterns(signatures: np.ndarray) -> RowFile:
    """Returns the whitened `anatomy` of the `signatures`, on disk, so that a large cohort's need not fit in memory."""
    shapes = RowFile(np.zeros((0, len(_PART)), np.float32))
    blocks = np.split(np.arange(len(signatures)), range(_MOST_FOR_COVARIANCE, len(signatures), _MOST_FOR_COVARIANCE))
    for indices in blocks:
        shapes.append(anatomy(signatures[indices]))
    whiten = Whitening(shapes[np.arange(0, len(shapes), len(shapes) // _MOST_FOR_COVARIANCE + 1)])
    patterns = RowFile(np.zeros((0, len(_PART)), np.float32))
    for indices in blocks:
        patterns.append(whiten(shapes[indices]))
    return patterns


def assign_buckets(patterns: RowFile) -> list[np.ndarray]:
    """Returns overlapping sets of indices into `patterns`, such that similar patterns very likely share one.

    This is locality-sensitive hashing: a pattern goes to the buckets of the random directions onto which its
    projection is largest in any view. Comparing within buckets takes time in proportion to len(patterns) ** 1.5.
    """
    bucket_count = round(_BUCKETS_PER_PATTERN * np.sqrt(len(patterns) / 2)) + _BUCKETS_PER_PATTERN
    directions = as_unit_vectors(np.random.default_rng(0).standard_normal((bucket_count, len(_PART)), np.float32))
    direction_parts = np.split(directions, 4, 1)
    blocks = []
    for indices in np.split(np.arange(len(patterns)), range(_BLOCK, len(patterns), _BLOCK)):
        block = patterns[indices]
        projections = np.zeros((len(block), bucket_count), np.float32)
        for sideways in (0, len(_SIGNS)):
            pairs = zip(np.split(viewed(block, sideways), 4, 1), direction_parts, strict=True)
            # A flip changes only the signs of the four parts.
            np.maximum(projections, sum(np.abs(part @ direction.T) for part, direction in pairs), out=projections)
        blocks.append(np.argpartition(projections, -_BUCKETS_PER_PATTERN)[:, -_BUCKETS_PER_PATTERN:].copy())
    buckets = np.concatenate(blocks).ravel()
    members = np.argsort(buckets, kind="stable") // _BUCKETS_PER_PATTERN
    return np.split(members, np.unique(buckets, return_counts=True)[1].cumsum()[:-1])


def viewed(patterns: np.ndarray, view: int) -> np.ndarray:
    """The patterns of the same images when mirrored or turned, for a `view` below `VIEWS`."""
    sideways, flip = divmod(view, len(_SIGNS))
    return (patterns[:, _TRANSPOSED] if sideways else patterns) * _SIGNS[flip, _PART]


def opposite(views: np.ndarray) -> np.ndarray:
    """The views that undo these. Only the two quarter turns are not their own."""
    return np.array([0, 1, 2, 3, 4, 6, 5, 7])[views]


def matches(ours: np.ndarray, theirs: np.ndarray, least: float) -> Iterator[Matches]:
    """The pairs that correlate above `least` in some view, a block at a time. Within one array, each pair once."""
    for left in range(0, len(theirs), _BLOCK):
        for sideways in (0, len(_SIGNS)):
            their_parts = np.split(viewed(theirs[left : left + _BLOCK], sideways), 4, 1)
            for top in range(0, left + 1 if ours is theirs else len(ours), _BLOCK):
                pairs = zip(np.split(ours[top : top + _BLOCK], 4, 1), their_parts, strict=True)
                parts = [our_part @ their_part.T for our_part, their_part in pairs]
                # No choice of signs can beat the sum of the sizes, which rules out nearly every pair.
                bound = np.abs(parts[1])
                bound += parts[0]
                bound += np.abs(parts[2])
                bound += np.abs(parts[3])
                down, across = np.divmod(np.flatnonzero(bound > least), bound.shape[1])
                by_flip = _SIGNS @ np.stack([part[down, across] for part in parts])
                found = Matches(top + down, left + across, sideways + by_flip.argmax(0), by_flip.max(0))
                kept = (found.correlations > least) & ((found.rows < found.columns) | (ours is not theirs))
                yield Matches(*(column[kept] for column in found))


def as_unit_vectors(rows: np.ndarray) -> np.ndarray:
    """Scales the rows in place."""
    rows /= np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None] + 1e-6
    return rows


def _anatomy(signatures: np.ndarray, turn: float) -> np.ndarray:
    blur = scipy.ndimage.gaussian_filter1d(np.eye(_SIDE, dtype=np.float32), 2, axis=0)
    cosines = scipy.fft.dct(np.eye(_SIDE, dtype=np.float32), axis=0, norm="ortho")[:_FREQUENCIES]
    images = _squared_up(signatures.astype(np.float32), turn)
    edges = images - blur @ images @ blur.T
    energy = blur @ edges**2 @ blur.T
    edges /= np.sqrt(energy + 0.1 * energy.mean((1, 2), keepdims=True) + 1e-6)
    # The rim is where a frame may have cut the brain, which would make different people alike.
    edges *= np.clip((1 - np.hypot(*_GRID)) / _RIM, 0, 1)
    return as_unit_vectors((cosines @ edges @ cosines.T).reshape(len(images), -1)[:, _ORDER])


def _squared_up(images: np.ndarray, turn: float) -> np.ndarray:
    """Each brain as a disc that fills the frame, with its axis of symmetry along one of the frame's."""
    centres, radii = _ellipses(images)

    def resampled(frames: np.ndarray, down: np.ndarray, across: np.ndarray) -> np.ndarray:
        points = (centres[:, :, None] + frames @ np.stack([down.ravel(), across.ravel()])).astype(np.float32)
        return _bilinear(images, points[:, 0], points[:, 1]).reshape(-1, *down.shape)

    rings, spokes = np.linspace(0.1, 1.0, _RINGS)[:, None], np.arange(_SPOKES) * 2 * np.pi / _SPOKES
    spectra = scipy.fft.rfft(resampled(radii, rings * np.cos(spokes), rings * np.sin(spokes)))
    # A ring convolved with itself peaks at twice the angle of its mirror axis.
    angles = scipy.fft.irfft((spectra**2).sum(1)[:, :_HARMONICS], _ANGLES).argmax(1) * np.pi / _ANGLES + turn
    turns = np.stack([np.cos(angles), -np.sin(angles), np.sin(angles), np.cos(angles)], 1).reshape(-1, 2, 2)
    return resampled(radii @ turns, *_GRID)


def _ellipses(images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each brain's centre, and the matrix that takes the unit circle to its outline."""
    lit, filled = np.clip((images - _DARK) / (_LIT - _DARK), 0, 1), np.ones_like(images)
    for axis in (1, 2):
        # Ventricles and sulci are inside: they have brain on every side.
        forwards, backwards = (np.maximum.accumulate(way, axis) for way in (lit, np.flip(lit, axis)))
        filled = np.minimum(filled, np.minimum(forwards, np.flip(backwards, axis)))
    shares = filled.reshape(len(images), -1) + 1e-9
    shares /= shares.sum(1, keepdims=True)
    grid = np.indices(images.shape[1:], np.float32).reshape(2, -1)
    centres = shares @ grid.T
    squares = (shares @ (grid[:, None] * grid).reshape(4, -1).T).reshape(-1, 2, 2)
    variances, axes = np.linalg.eigh(squares - centres[:, :, None] * centres[:, None])
    return centres, 2 * (axes * np.sqrt(variances.clip(0))[:, None]) @ axes.transpose(0, 2, 1)


def _bilinear(images: np.ndarray, down: np.ndarray, across: np.ndarray) -> np.ndarray:
    """A row of values for each image, at its own points. Outside the image it is black."""
    padded = np.pad(images, ((0, 0), (1, 2), (1, 2)))
    width = padded.shape[1]
    (low, top), (far, left) = (np.modf(np.clip(points + 1, 0, width - 2)) for points in (down, across))
    corner = (top * width + left).astype(np.intp) + np.arange(len(images))[:, None] * width**2
    upper, lower = (padded.take(corner + row) * (1 - far) + padded.take(corner + row + 1) * far for row in (0, width))
    return upper * (1 - low) + lower * low
