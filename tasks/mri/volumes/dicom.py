"""Stacks the frames of a DICOM session's T1 series.

Only geometry, series descriptions, voxels and the PatientID with its issuer are taken from a header. The last two reach
outputs only as a keyed hash.
"""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tff_ad.errors import UserError

from .dicom_files import Frame, read_frames, read_pixels
from .dicom_selection import compute_normal, get_patient, select_t1_series

# In millimetres.
_SAME_POSITION = 0.01
# How far a slice may lie from its place on an even grid, as a fraction of the slice spacing.
_MAX_DISPLACEMENT = 0.25


def read_dicom(path: Path, t1_series: str) -> tuple[np.ndarray, np.ndarray, bool]:
    """The voxels, their affine, and whether the header states the pixel spacing.

    Args:
      path: A directory, or one multi-frame file.
      t1_series: The value of `--t1_series`.
    """
    frames = select_t1_series(list(read_frames(path)), t1_series)
    for name in ("ImageOrientationPatient", "PixelSpacing", "Rows", "Columns"):
        if not all(np.allclose(frame.get(name, 0), frames[0].get(name, 0), atol=1e-2) for frame in frames):
            raise UserError(f"the slices of the series differ in {name}")
    normal = compute_normal(frames[0])
    frames.sort(key=lambda frame: normal @ frame.numbers("ImagePositionPatient"))
    positions, slices = _drop_duplicates(frames, read_pixels(frames))
    across = _compute_slice_step(positions) if len(positions) > 1 else normal

    along_row, along_column = frames[0].numbers("ImageOrientationPatient").reshape(2, 3)
    between_rows, between_columns = frames[0].get("PixelSpacing", (1, 1))
    axes = [across, along_column * float(between_rows), along_row * float(between_columns), positions[0]]
    # DICOM's first two axes point left and back, and NIfTI's the other way.
    affine = np.diag([-1, -1, 1, 1]) @ np.vstack([np.stack(axes, 1), [0, 0, 0, 1]])
    return np.stack(slices), affine, frames[0].get("PixelSpacing") is not None


def read_patient(path: Path) -> tuple[str, str]:
    """The PatientID and its issuer, in lower case. The series at `path` must be one that `read_dicom` reads."""
    with warnings.catch_warnings(action="ignore"):
        return get_patient(next(read_frames(path)))


def _drop_duplicates(frames: Sequence[Frame], slices: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    """The positions and the `slices` of the sorted `frames`, with one of each set of identical copies."""
    positions = np.array([frame.numbers("ImagePositionPatient") for frame in frames])
    is_repeat = np.r_[False, np.linalg.norm(np.diff(positions, axis=0), axis=1) < _SAME_POSITION]
    if not all(np.array_equal(slices[index], slices[index - 1]) for index in np.flatnonzero(is_repeat)):
        raise UserError("slices of the series are repeated with different pixels, so it holds several volumes")
    return positions[~is_repeat], [slices[index] for index in np.flatnonzero(~is_repeat)]


def _compute_slice_step(positions: np.ndarray) -> np.ndarray:
    step = (positions[-1] - positions[0]) / (len(positions) - 1)
    displacements = positions - np.linspace(positions[0], positions[-1], len(positions))
    if np.linalg.norm(displacements, axis=1).max() > _MAX_DISPLACEMENT * np.linalg.norm(step):
        raise UserError("slices of the series are missing or unevenly spaced")
    return step
