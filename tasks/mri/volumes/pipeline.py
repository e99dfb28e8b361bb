"""Registers and cuts each volume once, whichever command or model asks for it."""

import contextlib
import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.ndimage

from tff_ad.cohorts.preparation import file_digest
from tff_ad.storage.cache import ArrayCache, Arrays
from tff_ad.storage.inputs import get_reading_key, require_unchanged

from ..formats import PLANES, header_digest
from .planes import template_slices
from .reading import read_volume
from .registration import Registered, register
from .template import template
from .truncation import MAX_EXPOSED_VOLUME, measure_exposed_white_matter

_YELLOW, _BLUE = (240, 228, 66), (86, 180, 233)
# The modules outside this package that decide what is read.
_OTHER_SOURCES = ("formats.py", "limits.py", "series.py")


class Cut(NamedTuple):
    """A registered volume.

    Attributes:
      slices: Those of each plane.
      preview: Three views in colour, with the outlines of its own brain and of the template's ventricles.
      fit: The correlation with the template.
      voxel_size: In millimetres, from the least to the greatest.
      fault: Why none of it can be used, or "".
      exposed_volumes: For each plane, the millilitres of white matter at a cut through its slices.
    """

    slices: dict[str, np.ndarray]
    preview: np.ndarray
    fit: float
    voxel_size: np.ndarray
    fault: str
    exposed_volumes: dict[str, float]

    def get_fault(self, planes: Sequence[str]) -> str:
        """Why the slices of these `planes` cannot be used, or ""."""
        truncated = [plane for plane in planes if self.exposed_volumes[plane] > MAX_EXPOSED_VOLUME]
        if self.fault or not truncated:
            return self.fault
        return (
            f"not a whole brain: defacing, stripping or the field of view has cut through its {truncated[0]} slices, "
            "which would pass for atrophy"
        )


def cut_volume(path: Path, t1_series: str = "") -> Cut:
    """Registers and cuts the volume at `path`. `t1_series` is the value of `--t1_series`."""

    def get_identity() -> tuple[str, str]:
        return file_digest(path), header_digest(path)

    identity = get_identity()
    key = ("registered", _source_digest(), identity, get_reading_key(path), t1_series)
    with contextlib.closing(ArrayCache()) as cache:
        if not (found := cache.get(*key)):
            with require_unchanged(path, identity, get_identity):
                found = _computed(path, t1_series)
            cache.put(found, *key)
    slices = {plane: found[plane] for plane in PLANES}
    fault = found["fault"].tobytes().decode()
    exposed_volumes = dict(zip(PLANES, found["exposed volumes"], strict=True))
    return Cut(slices, found["preview"], float(found["fit"]), found["voxel size"], fault, exposed_volumes)


def _computed(path: Path, t1_series: str) -> Arrays:
    volume = read_volume(path, t1_series)
    registered = register(volume)
    return {
        **template_slices(registered),
        "preview": _preview(registered),
        "fit": np.array(registered.fit),
        "voxel size": np.sort(volume.spacing).round(2),
        "fault": np.frombuffer(registered.fault.encode(), np.uint8),
        "exposed volumes": measure_exposed_white_matter(registered),
    }


def _preview(registered: Registered) -> np.ndarray:
    grid = template(2)
    head, depth = registered.on(grid.image)
    panels = []
    # Through the ventricles, the hippocampi and beside the midline.
    for view in (np.s_[50, ::-1], np.s_[::-1, 52], np.s_[::-1, :, 49]):
        panel = np.repeat(np.clip(200 * head[view], 0, 255)[..., None], 3, 2)
        for mask, colour in ((depth[view] > 0, _YELLOW), (grid.ventricles[view], _BLUE)):
            panel[scipy.ndimage.binary_dilation(mask) & ~mask] = colour
        panels.append(np.pad(panel, [(0, max(head.shape) - len(panel)), (0, 0), (0, 0)]))
    return np.concatenate(panels, 1).astype(np.uint8)


@functools.cache
def _source_digest() -> str:
    directory = Path(__file__).parent
    sources = [*sorted(directory.glob("*.py")), *(directory.parent / name for name in _OTHER_SOURCES)]
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
