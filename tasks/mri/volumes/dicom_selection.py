"""Selects the best 3D T1 among the series of one DICOM session."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tff_ad.errors import UserError

from ..series import SeriesName, SeriesType, parse_description
from .dicom_files import Frame

_MIN_SLICES = 20
# In millimetres: the slice spacing of a 3D acquisition, and the width of a brain.
_MAX_3D_SPACING = 2.05
_MIN_COVERAGE = 120
# Values of ImageType, which is free text, that mark something other than a magnitude image.
_OTHER_IMAGE_TYPES = frozenset(
    {"LOCALIZER", "P", "PHASE", "PHASE MAP", "R", "REAL", "I", "IMAGINARY", "T1 MAP", "T1_MAP", "PROJECTION IMAGE"}
)


class _Series(NamedTuple):
    frames: list[Frame]
    description: str
    name: SeriesName
    # The distinct slice positions along the normal, in millimetres.
    positions: np.ndarray


def select_t1_series(frames: Sequence[Frame], t1_series: str) -> list[Frame]:
    """The `frames` of the best T1. `t1_series` is the value of `--t1_series`."""
    _validate_one_patient(frames)
    all_series = [_describe_series(series_frames, t1_series) for series_frames in _group_by_series(frames)]
    if not all_series:
        raise UserError("holds no MR magnitude image with a position")
    if len({str(series.frames[0].get("StudyInstanceUID")) for series in all_series}) > 1:
        raise UserError("holds several visits, and each needs a folder of its own")
    stacks = [series for series in all_series if len(series.positions) >= _MIN_SLICES] or all_series
    # With nothing to choose from, a series of unknown name is judged by its voxels, as a NIfTI file is.
    if len(stacks) == 1 and stacks[0].name.series_type is SeriesType.UNKNOWN:
        return stacks[0].frames
    candidates = [series for series in stacks if series.name.series_type is SeriesType.T1]
    if not candidates:
        raise UserError(_format_ambiguity(stacks))
    best_rank = min(map(_rank_series, candidates))
    best = [series for series in candidates if _rank_series(series) == best_rank]
    # A word that is not understood may be all that tells two contrasts apart.
    if len({series.name.unknown_words for series in best}) > 1:
        raise UserError(_format_ambiguity(best))
    return min(best, key=_rank_equivalent_series).frames


def compute_normal(frame: Frame) -> np.ndarray:
    return np.cross(*frame.numbers("ImageOrientationPatient").reshape(2, 3))


def get_patient(frame: Frame) -> tuple[str, str]:
    """The PatientID of `frame` and its issuer, in lower case, or "" for what is not stated."""
    qualifiers = frame.get("IssuerOfPatientIDQualifiersSequence") or [{}]
    issuer = frame.get("IssuerOfPatientID") or qualifiers[0].get("UniversalEntityID") or ""
    return str(frame.get("PatientID", "")).strip().casefold(), str(issuer).strip().casefold()


def _validate_one_patient(frames: Sequence[Frame]) -> None:
    patients = set(map(get_patient, frames))
    if len({patient_id for patient_id, _ in patients}) > 1 or len({issuer for _, issuer in patients if issuer}) > 1:
        raise UserError("holds scans of several patients, and each needs a folder of their own")


def _group_by_series(frames: Sequence[Frame]) -> list[list[Frame]]:
    """Each echo of a series is a group."""
    groups = collections.defaultdict(list)
    for frame in filter(_is_magnitude_image, frames):
        groups[frame.get("SeriesInstanceUID"), _get_echo(frame)].append(frame)
    return list(groups.values())


def _is_magnitude_image(frame: Frame) -> bool:
    return (
        bool(frame.get("ImagePositionPatient") and frame.get("ImageOrientationPatient"))
        and frame.get("Modality", "MR") == "MR"
        and frame.get("ComplexImageComponent", "MAGNITUDE") == "MAGNITUDE"
        and not _OTHER_IMAGE_TYPES & _get_image_types(frame)
    )


def _get_image_types(frame: Frame) -> set[str]:
    return set(np.atleast_1d(frame.get("FrameType") or frame.get("ImageType", ())))


def _get_echo(frame: Frame) -> float:
    return float(np.min(frame.get("EchoNumbers", frame.get("EffectiveEchoTime", 0))))


def _describe_series(frames: list[Frame], t1_series: str) -> _Series:
    first = frames[0]
    description = str(first.get("SeriesDescription", ""))
    name = parse_description(description, t1_series)
    # Anonymisers often remove the description, and sites invent their own.
    for attribute in ("ProtocolName", "SequenceName", "PulseSequenceName", "AcquisitionContrast"):
        if name.series_type is SeriesType.UNKNOWN and first.get(attribute):
            name = parse_description(f"{description} {first.get(attribute)}")
    normal = compute_normal(first)
    positions = np.unique([(normal @ frame.numbers("ImagePositionPatient")).round(2) for frame in frames])
    return _Series(frames, description, name, positions)


def _rank_series(series: _Series) -> tuple[bool, ...]:
    """Lower is better. Each element is a disadvantage, the gravest first."""
    first = series.frames[0]
    return (
        not series.name.is_requested,
        np.ptp(series.positions) < _MIN_COVERAGE,
        _compute_slice_spacing(series) > _MAX_3D_SPACING or first.get("MRAcquisitionType", "3D") != "3D",
        series.name.has_background_noise,
        series.name.has_contrast_agent or bool(first.get("ContrastBolusAgent")),
        series.name.is_mp2rage,
        "DERIVED" in _get_image_types(first),
        not series.name.names_3d_sequence,
        bool(series.name.unknown_words),
    )


def _rank_equivalent_series(series: _Series) -> tuple[float, int, float]:
    """The smallest voxels, and of those the first acquisition and its first echo."""
    first = series.frames[0]
    voxel_volume = _compute_slice_spacing(series) * np.prod(first.get("PixelSpacing", np.inf), dtype=float)
    return round(voxel_volume, 1), int(first.get("SeriesNumber", 0)), _get_echo(first)


def _compute_slice_spacing(series: _Series) -> float:
    return float(np.median(np.diff(series.positions))) if len(series.positions) > 1 else np.inf


def _format_ambiguity(candidates: Sequence[_Series]) -> str:
    descriptions = ", ".join(sorted({ascii(series.description) for series in candidates}))
    if len(candidates) == 1:
        return f"its DICOM series {descriptions} is not named as a T1. If it is one, train with --t1_series=NAME"
    return (
        f"of its DICOM series ({descriptions}), none is clearly the T1. "
        "Give that a folder of its own, or train with --t1_series=NAME"
    )
