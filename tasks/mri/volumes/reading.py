"""Reads a volume of any format as voxels with a place in space."""

import io
import math
import struct
import warnings
from pathlib import Path
from typing import NamedTuple

import nibabel
import numpy as np

from tff_ad.errors import UserError

from ..formats import find_companion, is_dicom
from ..limits import MAX_HEADER_BYTES, MAX_VOXELS, validate_count
from .dicom import read_dicom

_INT16_SPAN = 2**16
# SPM's file holds two 4 x 4 matrices, and may be compressed a thousandfold.
_MAX_MAT_BYTES = 100_000


class Volume(NamedTuple):
    """`affine` maps an index of `voxels` to millimetres, if the header states the voxel size (`has_spacing`).

    The axes run nearest to the right, the front and the top, if the header says how the head is `oriented`.
    """

    voxels: np.ndarray
    affine: np.ndarray
    oriented: bool = True
    has_spacing: bool = True

    @property
    def spacing(self) -> np.ndarray:
        return nibabel.affines.voxel_sizes(self.affine)


def read_volume(path: Path, t1_series: str = "") -> Volume:
    """The volume at `path`. `t1_series` is the value of `--t1_series`, for a DICOM session."""
    dicom = path.is_dir() or is_dicom(path)
    try:
        with warnings.catch_warnings(action="ignore"):
            if dicom:
                voxels, affine, has_spacing = read_dicom(path, t1_series)
                return _standardize(Volume(voxels, affine, has_spacing=has_spacing))
            return _standardize(_read_with_nibabel(path))
    except (UserError, MemoryError):
        raise
    # The libraries raise many kinds, whose messages may quote a header.
    except Exception:
        kind = "DICOM series with positions, in a known compression" if dicom else "NIfTI, Analyze or MGZ volume"
        raise UserError(f"not a whole {kind}") from None


def _standardize(volume: Volume) -> Volume:
    turn = nibabel.io_orientation(volume.affine)
    voxels = np.nan_to_num(nibabel.apply_orientation(volume.voxels, turn), posinf=0, neginf=0)
    affine = volume.affine @ nibabel.orientations.inv_ornt_aff(turn, volume.voxels.shape)
    return volume._replace(voxels=_unwrap_overflow(voxels), affine=affine)


def _unwrap_overflow(voxels: np.ndarray) -> np.ndarray:
    """Undoes a converter's storing of unsigned 16-bit values as signed, which turns the brightest tissue negative.

    Only one of the two readings is continuous: in the other, neighbouring voxels differ by nearly the whole range.
    """
    limit = _INT16_SPAN / 2
    if not (-limit <= voxels.min() < -limit / 2 and voxels.max() < limit):
        return voxels
    unsigned = np.where(voxels < 0, voxels + _INT16_SPAN, voxels)
    signed_jumps, unsigned_jumps = ((np.abs(np.diff(values)) > 1.5 * limit).sum() for values in (voxels, unsigned))
    return unsigned if signed_jumps > 10 * unsigned_jumps else voxels


def _read_with_nibabel(path: Path) -> Volume:
    _validate_header(path)
    image: nibabel.Nifti1Image = nibabel.load(path)  # type: ignore[assignment]
    validate_count(math.prod(map(int, image.shape)), MAX_VOXELS, "voxels")
    if math.prod(image.shape[3:]) > 1:
        raise UserError("a series of volumes, not one structural scan")
    if image.get_data_dtype().kind not in "iuf":
        raise UserError("its voxels are complex numbers or colours, not magnitudes")
    affine, oriented = image.affine.copy(), isinstance(image, nibabel.MGHImage)
    if isinstance(image, nibabel.Nifti1Pair):
        oriented = bool(image.header["sform_code"] or image.header["qform_code"])
        affine[:3] *= {"meter": 1000, "micron": 0.001}.get(image.header.get_xyzt_units()[0], 1)
    return Volume(image.get_fdata(dtype=np.float32).reshape((*image.shape, 1)[:3]), affine, oriented)


def _validate_header(path: Path) -> None:
    """Bounds what `nibabel.load` reads before it knows the shape: NIfTI's extensions, and MGZ up to its footer."""
    if (matrix_file := find_companion(path, ".mat")) and matrix_file.is_file():
        validate_count(matrix_file.stat().st_size, _MAX_MAT_BYTES, f"bytes in {matrix_file.name}")
    header_file = find_companion(path, ".hdr")
    with nibabel.openers.ImageOpener(str(header_file or path)) as stream:
        prefix = stream.read(MAX_HEADER_BYTES + 1)
    if header_file:
        validate_count(len(prefix), MAX_HEADER_BYTES, "bytes of header or more")
    elif path.suffix.lower() in (".mgz", ".mgh"):
        validate_count(math.prod(struct.unpack_from(">4I", prefix, 4)), MAX_VOXELS, "voxels")
    else:
        header_class = nibabel.Nifti2Header if nibabel.Nifti2Header.may_contain_header(prefix) else nibabel.Nifti1Header
        offset = int(header_class(prefix[: header_class.sizeof_hdr], check=False)["vox_offset"])
        validate_count(offset, MAX_HEADER_BYTES, "bytes of header")
        # After an extension that runs past the start of the voxels, nibabel would read on without a bound.
        header = header_class.from_fileobj(io.BytesIO(prefix), check=False)
        if header.extensions.get_sizeondisk() > offset:
            raise UserError("an extension of its header overlaps the voxels")
