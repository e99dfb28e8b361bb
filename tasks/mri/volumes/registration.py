"""Brings a head, raw or stripped, onto the template with an affine transform. A warp would shrink the ventricles."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import nibabel
import numpy as np
import scipy.fft
import scipy.linalg
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from tff_ad.errors import UserError

from .brain import bias_field, brain_depth, stripped, white_level
from .reading import Volume
from .symmetry import list_symmetric_rotations
from .template import as_image, template

# Every scan is brought to voxels of this size, since sharpness alone would shift the shares of the tissues.
RESOLUTION = 2.0
LEAST_FIT = 0.35
_THICKEST, _LEAST_EXTENT, _MOST_EXTENT = 5.0, 80.0, 1000.0
_MOST_UNSCANNED, _LEAST_CONTRAST = 0.1, 1.05
# As fractions of the brightness of white matter, and of the scan's range.
_BRIGHTEST_FLUID = 0.65
_BRIGHTEST_AIR = 0.25
# The fit is judged on the brain's outer shell, so that wide ventricles do not count against a patient.
_SHELL = 25
_PITCHES, _LIKELIEST, _ITERATIONS = (-0.25, 0.1, 0.45), 4, 15
_CENTRE = (0.0, -22.0, 10.0)
_BRAIN_RADII = (70, 90, 70)
# Under the first fit, a wrong optimum is ruled out by a search. Under the second, more passes are not tried.
_CLEAR_FIT = 0.55
_HOPELESS_FIT = 0.3
# In degrees: the poses that one pass reaches from its starts.
_MAX_USUAL_SIDEWAYS_ANGLE = 10
_USUAL_PITCHES = (-20, 32)
# In millimetres.
_CONVERGENCE_TOLERANCE = 2.0
_MAX_PASSES = 4


class Registered(NamedTuple):
    """A head and what was found out about it.

    Attributes:
      head: The scan in its own space, at `RESOLUTION`.
      transform: From the template's points to the head's.
      rough: From the template's points to those of `white` and `depth`.
      white: How bright white matter is at each place.
      depth: How many millimetres each place lies inside the brain.
      fit: The correlation with the template.
      fault: Why the scan cannot be used, or "".
    """

    head: sitk.Image
    transform: sitk.Transform
    rough: sitk.Transform
    white: sitk.Image
    depth: sitk.Image
    fit: float
    fault: str

    def on(self, grid: sitk.Image, interpolator: int = sitk.sitkLinear) -> tuple[np.ndarray, np.ndarray]:
        """On a `grid` in the template's space: the head with white matter at 1, and each voxel's depth in the brain."""
        head = sitk.GetArrayFromImage(sitk.Resample(self.head, grid, self.transform, interpolator))
        white, depth = (
            sitk.GetArrayFromImage(sitk.Resample(image, grid, self.rough, useNearestNeighborExtrapolator=True))
            for image in (self.white, self.depth)
        )
        return head / white, depth


def register(volume: Volume) -> Registered:
    """The same for the same voxels, on any number of cores."""
    head = _cleaned(volume)
    coarse = sitk.BinShrink(head, [2, 2, 2])
    try:
        return _search_registration(head, coarse, volume.oriented)
    except (RuntimeError, ValueError, IndexError):
        raise UserError("no brain was found in it, so it is probably not a T1 scan of a head") from None


def _search_registration(head: sitk.Image, coarse: sitk.Image, oriented: bool) -> Registered:
    """One pass suffices for a head that lies as its header states. Any other must be shown to have converged."""
    found = _refined(head, coarse, _best_start(coarse, [np.eye(3)]))
    if not oriented:
        turned = _refined(head, coarse, _best_start(coarse, _right_angle_turns()))
        found = max(found, turned, key=lambda registered: registered.fit)
    elif found.fit >= _CLEAR_FIT and _has_usual_pose(found.transform):
        return found
    found = _converge(found, coarse)
    if found.fit >= _CLEAR_FIT:
        return found
    rotations = list_symmetric_rotations(coarse, _points_of_head(coarse))
    searched = _refined(head, coarse, _best_start(coarse, rotations))
    if _measure_displacement(found.transform, searched.transform) < _CONVERGENCE_TOLERANCE:
        return found
    return max(found, _converge(searched, coarse), key=lambda registered: registered.fit)


def _converge(found: Registered, coarse: sitk.Image) -> Registered:
    """Each pass has a fixed number of bounded steps, which can end short of the optimum with a passable fit."""
    for _ in range(_MAX_PASSES):
        if found.fit < _HOPELESS_FIT:
            return found
        repeated = _refined(found.head, coarse, _flatten_transform(found.transform))
        displacement = _measure_displacement(found.transform, repeated.transform)
        if displacement < _CONVERGENCE_TOLERANCE:
            return found
        found = repeated
    fault = f"its registration did not converge: the last of {_MAX_PASSES} passes moved it by {displacement:.1f} mm"
    return found._replace(fault=found.fault or fault)


def _flatten_transform(transform: sitk.Transform) -> sitk.AffineTransform:
    """A composite of affine transforms as a new, single one."""
    centre = np.array(transform.TransformPoint(_CENTRE))
    matrix = np.transpose([transform.TransformPoint(point) - centre for point in (_CENTRE + np.eye(3)).tolist()])
    return sitk.AffineTransform(matrix.ravel(), centre - _CENTRE, _CENTRE)


def _has_usual_pose(transform: sitk.Transform) -> bool:
    rotation = scipy.linalg.polar(np.reshape(_flatten_transform(transform).GetMatrix(), (3, 3)))[0]
    sideways = np.degrees(np.arccos(np.clip(rotation[0, 0], -1, 1)))
    pitch = np.degrees(np.arctan2(rotation[2, 1], rotation[1, 1]))
    return sideways < _MAX_USUAL_SIDEWAYS_ANGLE and _USUAL_PITCHES[0] < pitch < _USUAL_PITCHES[1]


def _measure_displacement(first: sitk.Transform, second: sitk.Transform) -> float:
    """The greatest distance in millimetres between the two images of a pole of the brain."""
    poles = _CENTRE + np.concatenate([np.diag(_BRAIN_RADII), -np.diag(_BRAIN_RADII)])
    return max(math.dist(first.TransformPoint(pole), second.TransformPoint(pole)) for pole in poles.tolist())


def _cleaned(volume: Volume) -> sitk.Image:
    """From 0 to 1 between percentiles, which stray voxels do not move."""
    if not volume.has_spacing:
        raise UserError("the header gives no PixelSpacing")
    extent = volume.spacing * volume.voxels.shape
    if volume.spacing.max() > _THICKEST or not _LEAST_EXTENT < extent.min() <= extent.max() < _MOST_EXTENT:
        size, step = (" x ".join(f"{length:.3g}" for length in lengths) for lengths in (extent, volume.spacing))
        raise UserError(f"not a 3D scan of a whole head: it covers {size} mm in voxels of {step} mm")
    sample = volume.voxels[::2, ::2, ::2]
    # Splines and filters leave negative ripples around a background of 0.
    background = max(np.percentile(sample, 5), 0 if np.median(sample) >= 0 else -np.inf)
    if not (sample > background).any():
        raise UserError("the volume is blank")
    brightest = np.percentile(sample[sample > background], 99.8)
    voxels = np.clip((volume.voxels - background) / (brightest - background), 0, 1)
    if _has_bright_background(voxels):
        raise UserError(
            "its background is bright noise, as in MP2RAGE's UNI image, so the head cannot be told from the air. "
            "Give the denoised image (UNI-DEN)"
        )
    return as_image(*_at_resolution(volume._replace(voxels=voxels)))


def _has_bright_background(voxels: np.ndarray) -> bool:
    """Judged in the eight corners, of which the neck and shoulders may fill four."""
    ends = [(slice(size // 10 + 1), slice(-(size // 10 + 1), None)) for size in voxels.shape]
    return sum(np.median(voxels[corner]) > _BRIGHTEST_AIR for corner in itertools.product(*ends)) > 4


def _at_resolution(volume: Volume) -> tuple[np.ndarray, np.ndarray]:
    """Drops the finer frequencies. A blur would also change a scan that was only upsampled."""
    voxels, shape = volume.voxels, np.array(volume.voxels.shape)
    wanted = np.minimum(np.round(shape * volume.spacing / RESOLUTION).astype(int), shape)
    for axis in np.flatnonzero(wanted < shape):
        voxels = scipy.fft.idct(
            scipy.fft.dct(voxels, axis=axis, norm="forward"), n=wanted[axis], axis=axis, norm="forward"
        )
    zoom = shape / wanted
    return voxels, volume.affine @ nibabel.affines.from_matvec(np.diag(zoom), (zoom - 1) / 2)


def _points_of_head(coarse: sitk.Image) -> np.ndarray:
    mask = sitk.RelabelComponent(sitk.ConnectedComponent(sitk.OtsuThreshold(coarse, 0, 1))) == 1
    offsets = np.argwhere(sitk.GetArrayFromImage(mask))[:, ::-1] * coarse.GetSpacing()
    return offsets @ np.reshape(coarse.GetDirection(), (3, 3)).T + coarse.GetOrigin()


def _right_angle_turns() -> list[np.ndarray]:
    signs = itertools.product((1, -1), repeat=3)
    matrices = (np.array(axes) * sign for sign in signs for axes in itertools.permutations(np.eye(3)))
    return [matrix for matrix in matrices if np.linalg.det(matrix) > 0]


def _best_start(coarse: sitk.Image, turns: Sequence[np.ndarray]) -> sitk.AffineTransform:
    """Tries the head as if it lay in each of these ways, and the likeliest of them with the chin up and down."""
    points = _points_of_head(coarse)

    def tried(turn: np.ndarray, pitch: float) -> tuple[float, sitk.Similarity3DTransform]:
        # The centre of the top 130 mm, so that the neck does not pull the start down.
        heights = points @ turn[:, 2]
        centre = points[heights > np.percentile(heights, 99.8) - 130].mean(0)
        transform = sitk.Similarity3DTransform()
        transform.SetCenter(_CENTRE)
        # The template is larger than most heads.
        transform.SetMatrix((0.9 * turn @ Rotation.from_euler("x", pitch).as_matrix()).ravel().tolist())
        transform.SetTranslation((centre - _CENTRE).tolist())
        return _optimise(transform, coarse, 4, 0.1, steps=(5, 2)), transform

    if len(turns) > _LIKELIEST:
        turns = sorted(turns, key=lambda turn: tried(turn, _PITCHES[1])[0])[:_LIKELIEST]
    _, best = min((tried(turn, pitch) for turn in turns for pitch in _PITCHES), key=lambda pair: pair[0])
    return sitk.AffineTransform(best.GetMatrix(), best.GetTranslation(), best.GetCenter())


def _refined(head: sitk.Image, coarse: sitk.Image, first: sitk.AffineTransform) -> Registered:
    """The last fit is to the stripped brain, so that it does not matter whether the scan had a skull."""
    grid = template(2)
    _optimise(first, coarse, 4, 0.25, steps=(2, 1, 0.5))
    bias = sitk.Resample(bias_field(head, first), grid.image, useNearestNeighborExtrapolator=True)
    voxels = grid.sampled(head, first, outside=np.nan) / sitk.GetArrayFromImage(bias)
    unscanned, voxels = np.isnan(voxels[grid.depth > 0]).mean(), np.nan_to_num(voxels)
    white = max(white_level(voxels, grid), 1e-6)
    depth = brain_depth(voxels / white)
    brain = grid.placed(stripped(voxels / white, depth))
    rest = sitk.AffineTransform(np.eye(3).ravel(), (0, 0, 0), _CENTRE)
    _optimise(rest, brain, 2, 0.08, steps=(0.6, 0.2))

    aligned, shell = grid.sampled(grid.placed(voxels), rest), (grid.depth > 0) & (grid.depth < _SHELL)
    fit = float(np.nan_to_num(np.corrcoef(aligned[shell], grid.voxels[shell])[0, 1]))
    fault = _fault(fit, unscanned) or _find_contrast_fault(aligned)
    return Registered(head, sitk.CompositeTransform([first, rest]), rest, bias * white, grid.placed(depth), fit, fault)


def _fault(fit: float, unscanned: float) -> str:
    if fit < LEAST_FIT:
        return f"it did not register (a fit of {fit:.2f}, under {LEAST_FIT}), so it is probably no T1 of a whole head"
    if unscanned > _MOST_UNSCANNED:
        return f"not a whole head: about {unscanned:.0%} of the brain lies outside the scan"
    return ""


def _find_contrast_fault(aligned: np.ndarray) -> str:
    grid = template(2)
    white = white_level(aligned, grid)
    if white <= _LEAST_CONTRAST * np.percentile(aligned[grid.grey], 75):
        return "not a T1 scan: its white matter is no brighter than its grey matter"
    # A low percentile, since narrow ventricles fill little of the template's.
    if np.percentile(aligned[grid.ventricles], 5) > _BRIGHTEST_FLUID * white:
        return "not a T1 scan: its ventricles are not dark, as in a proton-density or MP2RAGE inversion image"
    return ""


def _optimise(
    transform: sitk.Transform, moving: sitk.Image, millimetres: int, share: float, steps: Sequence[float]
) -> float:
    """Changes `transform`, and returns minus the mutual information on this `share` of the template's brain.

    Each of the `steps` is how many millimetres the brain moves in each of several iterations. A step that is not
    bounded so can fold an affine transform.
    """
    grid, method = template(millimetres), sitk.ImageRegistrationMethod()
    method.SetMetricAsMattesMutualInformation(32)
    # Without the mask, the whole head would be squeezed into the template, which is of the brain alone.
    method.SetMetricFixedMask(grid.placed(grid.depth >= -4))
    method.SetMetricSamplingStrategy(method.RANDOM)
    method.SetMetricSamplingPercentage(share, seed=1)
    method.SetMetricUseFixedImageGradientFilter(False)
    method.SetMetricUseMovingImageGradientFilter(False)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetInitialTransform(transform, inPlace=True)
    # A copy, since threads must not share an image's pipeline.
    fixed = grid.placed(grid.voxels)
    for step in steps:
        method.SetOptimizerAsGradientDescent(1, _ITERATIONS, 0, _ITERATIONS + 1, method.EachIteration, step)
        method.Execute(fixed, moving)
    return method.GetMetricValue()
