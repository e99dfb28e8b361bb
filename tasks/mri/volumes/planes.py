"""Cuts a volume's slices: at fixed places in the template or, without registration, by the volume's own extent."""

import numpy as np
import SimpleITK as sitk

from tff_ad.errors import UserError

from .brain import FLUID, stripped
from .reading import Volume
from .registration import Registered
from .template import as_image, template

_SIDE, _SLICES = 128, 32
# Each maps (column, row, slice, 1) to MNI millimetres.
_FRAMES = {
    # The Kaggle set's: fitted so that the mean of 24 registered heads lies on the mean of its healthy brains.
    "axial": [[-1.45, 0, 0, 91.1], [0, 1.72, 0, -125.4], [0, -0.141, 1, 5.2]],
    # From the back of the hippocampi to their front.
    "coronal": [[-1.375, 0, 0, 87.3], [0, 0, 1, -38.0], [0, -1.375, 0, 100.0]],
}
# Leaves room above white matter in 8 bits.
_WHITE = 200
# Grey matter's share of white matter's brightness in the Kaggle set, measured as below.
_GREY = 0.626


def frame(plane: str) -> sitk.Image:
    """An empty image whose voxels are the pixels of a plane's slices."""
    return as_image(np.zeros((_SIDE, _SIDE, _SLICES)), np.array(_FRAMES[plane]))


def template_slices(registered: Registered) -> dict[str, np.ndarray]:
    """Each plane's, in one contrast. A model would take another scanner's brighter cortex for lost grey matter."""
    brains = {plane: stripped(*registered.on(frame(plane), sitk.sitkBSpline2)) for plane in _FRAMES}
    axial, grid = brains["axial"], template(2)
    in_grey, in_white = (
        sitk.GetArrayFromImage(sitk.Resample(grid.placed(mask), frame("axial"), interpolator=sitk.sitkNearestNeighbor))
        for mask in (grid.grey, grid.white)
    )
    white = max(np.percentile(axial[in_white > 0], 75), FLUID)
    grey = np.clip(np.percentile(axial[in_grey > 0], 60) / white, 0.4, 0.95)
    levels = ([0, FLUID, grey, 1, 2], [0, FLUID, _GREY, 1, 2])
    return {
        plane: np.round(np.clip(_WHITE * np.interp(brain / white, *levels), 0, 255)).astype(np.uint8)
        for plane, brain in brains.items()
    }


# The band of a stripped brain's height that holds the lateral ventricles, and the margin around the brain.
_LOWEST, _HIGHEST, _MARGIN = 0.45, 0.68, 0.1
_BACKGROUND = 0.08


def unregistered_slices(volume: Volume) -> list[np.ndarray]:
    """Axial, from below to above, with the front at the top and the patient's left on the right."""
    if not volume.oriented:
        raise UserError("the header gives no orientation")
    voxels = volume.voxels - volume.voxels.min()
    if not voxels.any():
        raise UserError("the volume is blank")
    if min(voxels.shape[:2]) == 1:
        raise UserError("a single slice that is not axial")
    brain = voxels > _BACKGROUND * np.percentile(voxels[voxels > 0], 99)
    across, along, upward = (np.flatnonzero(brain.any(others)) for others in ((1, 2), (0, 2), (0, 1)))
    heights = np.unique(np.round(upward[0] + np.ptp(upward) * np.linspace(_LOWEST, _HIGHEST, _SLICES)).astype(int))
    band = voxels[across[0] : across[-1] + 1, along[0] : along[-1] + 1, heights]
    framed = np.pad(band, [(round(_MARGIN * size),) * 2 for size in band.shape[:2]] + [(0, 0)])
    return list(framed[::-1, ::-1].T)
