"""Detects a brain that was cut by defacing or by the field of view, which a model would take for atrophy.

Atrophy leaves cortex on the surface. A cut lays white matter open to empty space where the template has brain.
"""

import numpy as np
import scipy.ndimage
import SimpleITK as sitk

from ..formats import PLANES
from .planes import frame
from .registration import Registered
from .template import depth_in, template

# In millilitres of white matter within `_CUT_THICKNESS` of the empty space.
MAX_EXPOSED_VOLUME = 0.5
# A tight mask around an atrophic brain leaves some, which is not counted.
_STRIPPING_ALLOWANCE = 1.0
# Brightness as a fraction of white matter's.
_MAX_EMPTY = 0.03
_MIN_WHITE = 0.85
# In millimetres: how far a whole brain may fall short of the template's, and half the widest fissure.
_MIN_DEPTH = 4
_FISSURE_RADIUS = 5
_CUT_THICKNESS = 6
_SPACING = 2
# The template's depths at which a whole head has skull and scalp.
_SCALP_DEPTHS = (-14, -8)


def measure_exposed_white_matter(registered: Registered) -> np.ndarray:
    """For each of `PLANES`, the millilitres of white matter at a cut within its slices of the `registered` head."""
    grid = template(_SPACING)
    voxels, _ = registered.on(grid.image)
    is_inside = grid.depth > _MIN_DEPTH
    is_missing = is_inside & (voxels < _MAX_EMPTY)
    if is_missing.any():
        is_missing &= _find_exterior(voxels < _MAX_EMPTY)
    is_near_cut = scipy.ndimage.binary_dilation(is_missing, iterations=_CUT_THICKNESS // _SPACING)
    is_exposed = is_near_cut & is_inside & (voxels > _MIN_WHITE)
    counts = [is_exposed[grid.sampled(frame(plane) + 1, sitk.Transform()) > 0].sum() for plane in PLANES]
    is_scalp = (grid.depth > _SCALP_DEPTHS[0]) & (grid.depth < _SCALP_DEPTHS[1])
    is_stripped = np.median(voxels[is_scalp]) < _MAX_EMPTY
    return np.maximum(np.array(counts) * _SPACING**3 / 1000 - _STRIPPING_ALLOWANCE * is_stripped, 0)


def _find_exterior(is_empty: np.ndarray) -> np.ndarray:
    """The empty space around the head, without the ventricles and sulci that some stripping tools also empty."""
    is_wide = np.pad(depth_in(is_empty, _SPACING) > _FISSURE_RADIUS, 1, constant_values=True)
    components, _ = scipy.ndimage.label(is_wide)
    is_outside = (components == components[0, 0, 0])[1:-1, 1:-1, 1:-1]
    if not is_outside.any():
        return is_outside
    return is_empty & (depth_in(is_outside, _SPACING) > -_FISSURE_RADIUS - _SPACING)
