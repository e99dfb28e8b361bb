"""Brings every form of scan to what the exported model takes: an encoded image for each slice."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tff_ad.cohorts.pseudonyms import create_pseudonym
from tff_ad.errors import UserError
from tff_ad.storage.files import replacing, require_vacant

from . import MriOptions
from .formats import PLANES, is_dicom, is_volume, select_planes
from .images import encode_png, encode_rescaled, read_images

_PLACEHOLDER = re.compile(r"[0\W_x]*|anon(ymi[sz]ed|ymous)?|unknown|none|n/?a|removed|(patient ?)?(id)?")


class Scan(NamedTuple):
    """What the model gets of one file.

    Attributes:
      images: Encoded slices.
      planes: Each slice's position in `PLANES`. One that came as an image counts as the first.
      portrait: The slice by which the person is recognised.
      is_volume: True if the slices were cut here.
      fit: A registered volume's correlation with the template.
      voxel_size: A registered volume's, in millimetres.
    """

    images: list[bytes]
    planes: list[int]
    portrait: bytes
    is_volume: bool = False
    fit: float = np.nan
    voxel_size: Sequence[float] = (np.nan,) * 3


def patient_hash(path: Path) -> str:
    """The keyed hash of the PatientID and its issuer in the DICOM series at `path`, or "" for other scans."""
    if not (path.is_dir() or is_dicom(path)):
        return ""
    from .volumes.dicom import read_patient

    patient_id, issuer = read_patient(path)
    if _PLACEHOLDER.fullmatch(patient_id):
        return ""
    return create_pseudonym(patient_id, "" if _PLACEHOLDER.fullmatch(issuer) else issuer)


def read_scan(path: Path, options: MriOptions) -> Scan:
    if not is_volume(path):
        return _of_one_plane(read_images(path), is_volume=False)
    from .volumes import pipeline, planes, reading

    if not options.register:
        slices = planes.unregistered_slices(reading.read_volume(path, options.t1_series))
        return _of_one_plane(list(map(encode_rescaled, slices)), is_volume=True)
    cut = pipeline.cut_volume(path, options.t1_series)
    chosen = select_planes(options.plane)
    if fault := cut.get_fault(chosen):
        raise UserError(fault)
    images = [encode_png(pixels) for plane in chosen for pixels in cut.slices[plane]]
    numbers = [PLANES.index(plane) for plane in chosen for _ in cut.slices[plane]]
    portrait = encode_png(cut.slices["axial"][len(cut.slices["axial"]) // 2])
    return Scan(images, numbers, portrait, True, cut.fit, cut.voxel_size.tolist())


def write_slices(volume: Path, options: MriOptions, out: Path | str) -> int:
    """Writes a PNG for each slice into a new private folder, and returns their number."""
    folder = require_vacant(out)
    try:
        if not (volume.exists() and is_volume(volume)):
            raise UserError("not a volume" if volume.exists() else "no such file")
        scan = read_scan(volume, options)
    except UserError as error:
        raise UserError(f"{volume}: {error}.") from None
    with replacing(folder) as partial:
        partial.mkdir(mode=0o700)
        for number, (plane, image) in enumerate(zip(scan.planes, scan.images, strict=True)):
            (partial / f"{PLANES[plane]}-{number:02d}.png").write_bytes(image)
    return len(scan.images)


def _of_one_plane(images: list[bytes], is_volume: bool) -> Scan:
    return Scan(images, [0] * len(images), images[len(images) // 2], is_volume)
