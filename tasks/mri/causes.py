"""Says what an image that a model refused seems to be, by comparing it with sections of the template."""

import io

import numpy as np
import PIL.Image
import scipy.ndimage

from .plausibility import PLANE_NAMES, correlate_with_template
from .scans import Scan

_LEAST_LIKENESS = 0.6


def likely_cause(scan: Scan, familiar: np.ndarray) -> str:
    """`familiar` says which of the scan's images the model accepted."""
    if not np.isnan(scan.fit):
        return (
            f"it registered, but {np.sum(~familiar)} of its {len(familiar)} slices differ from them, "
            "so the model was trained on slices of another frame or contrast"
        )
    pixels = np.asarray(PIL.Image.open(io.BytesIO(scan.images[familiar.argmin()])).convert("F"))
    if not np.ptp(pixels):
        return "it is blank"
    if _has_skull(pixels):
        return "it seems to show a head with its skull. Give the whole volume, which is then stripped"
    correlations = correlate_with_template(pixels[..., None] / pixels.max()).numpy()
    likeness = dict(zip(PLANE_NAMES, correlations, strict=True))
    plane = max(likeness, key=likeness.__getitem__)
    if likeness[plane] < _LEAST_LIKENESS:
        return "it does not seem to be a T1 slice of a brain"
    return f"it seems to be a brain's {plane} slice, and they are of another plane, height, frame or rotation"


def _has_skull(pixels: np.ndarray) -> bool:
    """A head has a dark band of bone under a brighter scalp, where a stripped brain only gets brighter inwards."""
    whole = scipy.ndimage.binary_fill_holes(pixels > 0.15 * np.percentile(pixels, 99))
    depth = scipy.ndimage.distance_transform_edt(whole)
    rings = np.ceil(40 * depth / max(depth.max(), 1)).astype(int)
    brightness = scipy.ndimage.mean(pixels, rings, [ring for ring in np.unique(rings) if 1 <= ring <= 10])
    return bool(len(brightness) and (brightness < 0.75 * np.maximum.accumulate(brightness)).any())
