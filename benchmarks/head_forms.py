"""One head, as other scanners, hospitals and tools might hand it over."""

from collections.abc import Callable
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import scipy.ndimage
from scipy.spatial.transform import Rotation

from tff_ad.tasks.mri.volumes.reading import Volume


def write_volume(path: Path, head: Volume) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(np.float32(head.voxels), head.affine), path)
    return path


def dicom_slices(head: Volume, **attributes: object) -> list[pydicom.Dataset]:
    """A sagittal series in 12 bits."""
    affine, series, slices = np.diag([-1, -1, 1, 1]) @ head.affine, pydicom.uid.generate_uid(), []
    for index, plane in enumerate(np.round(head.voxels.clip(0) * (4000 / head.voxels.max()))):
        header = pydicom.Dataset()
        header.SOPClassUID, header.SeriesInstanceUID, header.Modality = pydicom.uid.MRImageStorage, series, "MR"
        header.ImageOrientationPatient = (affine[:3, 1:3] / head.spacing[1:]).T.ravel().round(6).tolist()
        header.ImagePositionPatient = (affine @ [index, 0, 0, 1])[:3].round(4).tolist()
        header.PixelSpacing = head.spacing[:0:-1].round(6).tolist()
        header.set_pixel_data(np.array(plane.T, np.uint16, order="C"), "MONOCHROME2", 16)
        header.update(attributes)
        slices.append(header)
    return slices


def write_dicom(folder: Path, slices: list[pydicom.Dataset], name: str = "IM{}.dcm") -> Path:
    """The files' names are in another order than the slices."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, header in zip(np.random.default_rng(0).permutation(len(slices)), slices, strict=True):
        header.save_as(folder / name.format(number), enforce_file_format=True)
    return folder


def _regridded(head: Volume, matrix: np.ndarray, shape: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By cubic splines, about the centre. Also returns the map from new indices to old."""
    offset = (np.array(head.voxels.shape) - 1) / 2 - matrix @ (shape - 1) / 2
    voxels = scipy.ndimage.affine_transform(head.voxels, matrix, offset, tuple(shape))
    return voxels, nibabel.affines.from_matvec(matrix, offset)


def tilted(head: Volume) -> Volume:
    """By 15 degrees in the scanner, partly nodding and partly sideways."""
    turn = Rotation.from_rotvec(np.radians(15) * np.array([0.8, 0.6, 0])).as_matrix()
    matrix = np.diag(1 / head.spacing) @ turn @ np.diag(head.spacing)
    return head._replace(voxels=_regridded(head, matrix, np.array(head.voxels.shape) + 10)[0])


def resampled(head: Volume) -> Volume:
    zoom = np.array([1.2, 1.5, 1.3]) / head.spacing
    voxels, to_old = _regridded(head, np.diag(zoom), np.int64(head.voxels.shape / zoom))
    return Volume(voxels, head.affine @ to_old)


def without_neck(head: Volume, brain: np.ndarray) -> Volume:
    lowest = np.flatnonzero(brain.any((0, 1)))[0]
    return Volume(head.voxels[:, :, lowest:], head.affine @ nibabel.affines.from_matvec(np.eye(3), [0, 0, lowest]))


def biased(head: Volume) -> Volume:
    """About half as bright again on one side of the brain as on the other."""
    x, y, z = np.ix_(*(np.linspace(-1, 1, size) for size in head.voxels.shape))
    return head._replace(voxels=head.voxels * np.exp(0.15 * x + 0.25 * y - 0.2 * z**2))


def with_stray_voxels(head: Volume) -> Volume:
    voxels, generator = head.voxels.copy(), np.random.default_rng(0)
    voxels.flat[generator.integers(voxels.size, size=40)] = 50 * voxels.max() * generator.choice([-1, 1], 40)
    return head._replace(voxels=voxels)


def forms(head: Volume, brain: np.ndarray) -> dict[str, Callable[[Path], Path]]:
    """For each form, what writes it into a folder. `brain` is a mask from another tool."""
    changes: dict[str, Callable[[Volume], Volume]] = {
        "raw": lambda own: own,
        "stripped": lambda own: own._replace(voxels=own.voxels * brain),
        "tilted": tilted,
        "no neck": lambda own: without_neck(own, brain),
        "bias field": biased,
        "resampled": resampled,
        "stray voxels": with_stray_voxels,
    }
    return {
        name: lambda folder, name=name: write_volume(folder / f"{name}.nii", changes[name](head)) for name in changes
    } | {
        "MGZ": lambda folder: write_volume(folder / "head.mgz", head),
        "DICOM": lambda folder: write_dicom(folder / "series", dicom_slices(head)),
    }
