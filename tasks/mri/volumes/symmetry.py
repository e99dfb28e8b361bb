"""Finds a head's midsagittal plane, which leaves one unknown angle of a rotation that the header does not state."""

import numpy as np
import scipy.ndimage
import scipy.optimize
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

_POINT_COUNT = 1500
# About 7 degrees apart on a hemisphere.
_NORMAL_COUNT = 400
_REFINED_NORMAL_COUNT = 6
_PITCH_COUNT = 12
# In millimetres: a shift of the plane that moves the head as much as a rotation by one radian does.
_HEAD_RADIUS = 80


def list_symmetric_rotations(head: sitk.Image, points: np.ndarray) -> list[np.ndarray]:
    """Rotations that put the template's midsagittal plane on the head's, with either side on the left, at each pitch.

    Args:
      head: The scan, in voxels of about 4 mm.
      points: The positions of its foreground voxels.
    """
    normal = _find_symmetry_normal(head, points)
    # Takes the template's left-right axis to the normal.
    alignment = Rotation.from_euler("yz", [-np.arcsin(normal[2]), np.arctan2(normal[1], normal[0])])
    alignments = [alignment, alignment * Rotation.from_euler("z", np.pi)]
    pitches = [Rotation.from_euler("x", angle) for angle in np.linspace(0, 2 * np.pi, _PITCH_COUNT, endpoint=False)]
    return [(alignment * pitch).as_matrix() for alignment in alignments for pitch in pitches]


def _find_symmetry_normal(head: sitk.Image, points: np.ndarray) -> np.ndarray:
    voxels = scipy.ndimage.gaussian_filter(sitk.GetArrayFromImage(head).T, 1)
    to_index = np.linalg.inv(np.reshape(head.GetDirection(), (3, 3)) * head.GetSpacing())
    centre = points.mean(0)
    points = np.random.default_rng(0).choice(points, _POINT_COUNT)

    def sample_voxels(positions: np.ndarray) -> np.ndarray:
        return scipy.ndimage.map_coordinates(voxels, to_index @ (positions - head.GetOrigin()).T, order=1, cval=np.nan)

    values = sample_voxels(points)

    def compute_asymmetry(plane: np.ndarray) -> float:
        """`plane` is a normal and an offset from the centre. Points mirrored out of the field of view do not count."""
        normal = plane[:3] / np.linalg.norm(plane[:3])
        distances = (points - centre) @ normal - _HEAD_RADIUS * plane[3]
        differences = np.abs(values - sample_voxels(points - 2 * np.outer(distances, normal)))
        return float(np.nanmean(differences)) if np.isfinite(differences).mean() > 0.5 else 1.0

    planes = sorted(np.pad(_spread_normals(), [(0, 0), (0, 1)]), key=compute_asymmetry)[:_REFINED_NORMAL_COUNT]
    results = [
        scipy.optimize.minimize(
            compute_asymmetry,
            plane,
            method="Nelder-Mead",
            options={"initial_simplex": plane + 0.1 * np.eye(5, 4), "maxfev": 100},
        )
        for plane in planes
    ]
    normal = min(results, key=lambda result: result.fun).x[:3]
    return normal / np.linalg.norm(normal)


def _spread_normals() -> np.ndarray:
    """A Fibonacci lattice."""
    indices = np.arange(_NORMAL_COUNT)
    heights = (indices + 0.5) / _NORMAL_COUNT
    angles = indices * np.pi * (3 - np.sqrt(5))
    radii = np.sqrt(1 - heights**2)
    return np.column_stack([radii * np.cos(angles), radii * np.sin(angles), heights])
