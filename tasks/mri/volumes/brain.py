"""Finds the brain in a head that lies roughly on the template, and evens out its brightness."""

import itertools

import numpy as np
import scipy.ndimage
import SimpleITK as sitk

from .template import Template, depth_in, template

# Brightness as a share of white matter's.
_DARKEST_TISSUE, _SURELY_TISSUE, _BRIGHTEST_TISSUE = 0.35, 0.45, 1.3
FLUID, _USUAL_MISFIT = 0.25, 0.15
# In millimetres: how far a brain may pass the template's or fall short of it, and half a bridge to the scalp.
_MOST_OUTSIDE, _MOST_INSIDE, _BRIDGE = 6, 4, 3.5
# Sulci up to twice this wide are closed over, and the margin keeps the fluid on the cortex.
_CLOSING, _MARGIN = 10, 1.8


def bias_field(head: sitk.Image, transform: sitk.Transform) -> sitk.Image:
    """In the template's space, from the brain's tissue alone, which a stripped scan has too."""
    grid = template(4)
    voxels = np.maximum(grid.sampled(head, transform), 1e-3)
    trend = _trend(voxels, grid)
    voxels /= trend
    tissue = (grid.depth > 0) & (voxels > _SURELY_TISSUE * white_level(voxels, grid))
    n4 = sitk.N4BiasFieldCorrectionImageFilter()
    n4.SetMaximumNumberOfIterations([10, 10])
    n4.Execute(grid.placed(voxels), grid.placed(tissue))
    return grid.placed(trend * np.exp(sitk.GetArrayFromImage(n4.GetLogBiasFieldAsImage(grid.image))))


def _trend(voxels: np.ndarray, grid: Template) -> np.ndarray:
    """A quadratic field by which the head differs from the template. N4 alone leaves part of a strong field."""
    axes = np.meshgrid(*(np.linspace(-1, 1, size) for size in voxels.shape), indexing="ij")
    pairs = itertools.combinations_with_replacement([np.ones(voxels.shape), *axes], 2)
    terms = np.stack([first * second for first, second in pairs], -1)
    inside = (grid.depth > 4) & (grid.voxels > 0.6 * grid.voxels.max())
    # The last term takes up the scanner's own contrast.
    known = np.column_stack([terms[inside], np.log(grid.voxels[inside] / grid.voxels.max())])
    logarithms = np.log(voxels[inside])
    weights = np.ones(len(known))
    # Fluid where the template has tissue is atrophy, not bias, and soon has no weight.
    for _ in range(6):
        coefficients = np.linalg.lstsq(known * weights[:, None], logarithms * weights, rcond=None)[0]
        weights = 1 / (1 + ((logarithms - known @ coefficients) / _USUAL_MISFIT) ** 2)
    return np.exp(terms @ coefficients[:-1])


def white_level(voxels: np.ndarray, grid: Template) -> float:
    """The upper quartile, since wide ventricles take the place of some of the template's white matter."""
    return float(np.percentile(voxels[grid.white], 75))


def brain_depth(voxels: np.ndarray) -> np.ndarray:
    """How far each voxel of the 2 mm grid lies inside this head's own brain and its fluid. White matter is 1.

    The template's mask would clip a large brain, and hide the atrophy of a small one.
    """
    grid = template(2)
    tissue = (voxels > _DARKEST_TISSUE) & (voxels < _BRIGHTEST_TISSUE) & (grid.depth > -_MOST_OUTSIDE)
    # Ventricles and sulci count as brain, however wide.
    solid = tissue | (grid.depth > _MOST_INSIDE)
    parts, _ = scipy.ndimage.label(depth_in(solid, 2) > _BRIDGE)
    core = parts == 1 + np.bincount(parts.ravel())[1:].argmax()
    cortex = solid & (depth_in(core, 2) > -_BRIDGE - 2)
    grown = scipy.ndimage.binary_fill_holes(depth_in(cortex, 2) > -_CLOSING)
    return depth_in(grown, 2) - _CLOSING + _MARGIN


def stripped(voxels: np.ndarray, depth: np.ndarray) -> np.ndarray:
    """The brain alone, with nothing in it darker than fluid, since stripping tools set some of that to 0."""
    return np.maximum(voxels, FLUID) * np.clip(depth / 2 + 0.5, 0, 1)
