"""Tells a scan's format, and which files belong to it."""

import re
from pathlib import Path

from tff_ad.cohorts.preparation import file_digest
from tff_ad.errors import UserError

PLANES = ("axial", "coronal")
# An Analyze volume goes by its voxels' file, which has a header beside it.
VOLUME_SUFFIXES = (".nii", ".nii.gz", ".mgz", ".mgh", ".img", ".img.gz")
SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".tif", ".tiff", ".dcm", *VOLUME_SUFFIXES})
# A little-endian tag of group 2 or 8, and then either a value representation or a short length.
_FIRST_DICOM_ELEMENT = re.compile(rb"[\x02\x08]\x00[\x00-\x18]\x00([A-Z]{2}|.\x00\x00\x00)", re.DOTALL)


def select_planes(plane: str) -> list[str]:
    """The `PLANES` that this value of `--plane` stands for."""
    return [name for name in PLANES if plane in (name, "both")]


def is_dicom(path: Path) -> bool:
    """Archives often give these files no suffix, so they are known by their content."""
    if path.name.lower().endswith(tuple(SUFFIXES)):
        return path.suffix.lower() == ".dcm"
    return has_dicom_signature(path) and path.name != "DICOMDIR"


def has_dicom_signature(path: Path) -> bool:
    """True if the file at `path` has the DICM mark or, as older exports do, starts with its first element."""
    with path.open("rb") as stream:
        prefix = stream.read(132)
    return prefix[128:] == b"DICM" or bool(_FIRST_DICOM_ELEMENT.match(prefix))


def is_volume(path: Path) -> bool:
    return path.name.lower().endswith(VOLUME_SUFFIXES) or path.is_dir() or is_dicom(path)


def find_companion(path: Path, suffix: str) -> Path | None:
    """The path with this `suffix` that belongs to the Analyze volume at `path`, or None for any other scan."""
    stem = path.with_suffix("") if path.suffix.lower() == ".gz" else path
    if stem.suffix.lower() != ".img":
        return None
    return path.with_name(
        stem.stem + (suffix.upper() if stem.suffix.isupper() else suffix) + path.name[len(stem.name) :]
    )


def header_digest(path: Path) -> str:
    """Of the header beside an Analyze volume and of SPM's matrix file, or "" for any other scan."""
    if not (header := find_companion(path, ".hdr")):
        return ""
    if not header.is_file():
        raise UserError(f"its header {header.name} is missing")
    matrix_file = find_companion(path, ".mat")
    return file_digest(header) + (file_digest(matrix_file) if matrix_file and matrix_file.is_file() else "")
