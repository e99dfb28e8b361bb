"""The MNI152 template that nilearn ships, on the grids that registration works on. Points are in MNI millimetres."""

import functools
import importlib.metadata
from typing import NamedTuple

import nibabel
import numpy as np
import scipy.ndimage
import SimpleITK as sitk

# Corners of a box that holds the brain with room to spare.
_LOWEST, _HIGHEST = np.array([-90, -124, -84]), np.array([90, 92, 102])


class Template(NamedTuple):
    """The arrays are indexed [z, y, x], as SimpleITK gives them.

    Attributes:
      image: The T1 of the brain alone.
      depth: How many millimetres each voxel lies inside the brain, and negative outside.
      grey: Where grey matter is likely.
      white: Where white matter is nearly certain.
    """

    image: sitk.Image
    depth: np.ndarray
    grey: np.ndarray
    white: np.ndarray

    @property
    def voxels(self) -> np.ndarray:
        return sitk.GetArrayViewFromImage(self.image)

    @property
    def ventricles(self) -> np.ndarray:
        return (self.depth > 25) & (self.voxels < 0.45 * self.voxels.max())

    def placed(self, array: np.ndarray) -> sitk.Image:
        """An array on this grid, as an image."""
        image = sitk.GetImageFromArray(array.astype(np.uint8 if array.dtype == bool else np.float32))
        image.CopyInformation(self.image)
        return image

    def sampled(self, image: sitk.Image, transform: sitk.Transform, outside: float = 0.0) -> np.ndarray:
        """The `image` on this grid. `transform` maps the template's points to the image's."""
        return sitk.GetArrayFromImage(sitk.Resample(image, self.image, transform, sitk.sitkLinear, outside))


@functools.cache
def template(millimetres: int) -> Template:
    def on_grid(kind: str) -> sitk.Image:
        size = ((_HIGHEST - _LOWEST) // millimetres + 1).tolist()
        coarse = sitk.BinShrink(_shipped(kind), [millimetres] * 3)
        return sitk.Resample(coarse, size, sitk.Transform(), sitk.sitkLinear, _LOWEST.tolist(), [millimetres] * 3)

    image = on_grid("t1")
    voxels = sitk.GetArrayFromImage(image)
    brain = scipy.ndimage.binary_fill_holes(voxels > 0.2 * voxels.max())
    grey, white = (sitk.GetArrayFromImage(on_grid(kind)) for kind in ("gm", "wm"))
    return Template(image, depth_in(brain, millimetres), grey > 0.75 * grey.max(), white > 0.9 * white.max())


def depth_in(mask: np.ndarray, millimetres: float) -> np.ndarray:
    """Each voxel's distance from the mask's edge: positive inside, negative outside."""
    image = sitk.GetImageFromArray(mask.astype(np.uint8))
    return millimetres * (sitk.GetArrayFromImage(sitk.SignedMaurerDistanceMap(image, True, False, False)) + 0.5)


def as_image(voxels: np.ndarray, affine: np.ndarray) -> sitk.Image:
    """Keeps NIfTI's directions, so that points are MNI's. `voxels` is indexed [x, y, z]."""
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    image = sitk.GetImageFromArray(np.ascontiguousarray(voxels.T, np.float32))
    image.SetSpacing(spacing.tolist())
    image.SetDirection((affine[:3, :3] / spacing).ravel().tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    return image


def _shipped(kind: str) -> sitk.Image:
    # Found without importing nilearn, which takes seconds.
    name = f"nilearn/datasets/data/mni_icbm152_{kind}_tal_nlin_sym_09a_converted.nii.gz"
    image = nibabel.Nifti1Image.from_filename(str(importlib.metadata.distribution("nilearn").locate_file(name)))
    return as_image(image.get_fdata(dtype=np.float32), image.affine)


# One thread a scan, so that sums keep their order. The scans are spread over the cores instead.
sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
