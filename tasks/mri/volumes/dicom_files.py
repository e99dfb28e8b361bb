"""Reads the headers and the pixels of DICOM files, within the limits."""

import struct
import tempfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydicom
import SimpleITK as sitk

from tff_ad.cohorts.listing import files_of
from tff_ad.errors import UserError

from ..formats import has_dicom_signature
from ..limits import MAX_DICOM_BYTES, MAX_VOXELS, validate_count

_JPEG_START = b"\xff\xd8"
_JPEG_2000_START = b"\xff\x4f\xff\x51"
# The start-of-frame markers of JPEG and of JPEG-LS.
_FRAME_MARKERS = frozenset({*range(0xC0, 0xD0), 0xF7}) - {0xC4, 0xC8, 0xCC}


class Frame(NamedTuple):
    """One slice. `groups` may hold its attributes: an enhanced file's functional groups, and then the file's header."""

    path: Path
    number: int
    groups: list[pydicom.Dataset]

    def get(self, name: str, default: Any = None) -> Any:
        return next((group.get(name) for group in self.groups if group.get(name) not in (None, "")), default)

    def numbers(self, name: str) -> np.ndarray:
        return np.array(self.get(name), float)

    def get_rescale(self) -> tuple[float, float]:
        """The slope and the intercept."""
        return float(self.get("RescaleSlope", 1)), float(self.get("RescaleIntercept", 0))


def read_frames(path: Path) -> Iterator[Frame]:
    """The frames of the file or directory at `path`, without their pixels."""
    for file in files_of(path):
        if file.name == "DICOMDIR":
            continue
        if has_dicom_signature(file):
            _validate_file_size(file)
            yield from _split_frames(file, pydicom.dcmread(file, stop_before_pixels=True, force=True))
        elif file.suffix.lower() == ".dcm":
            raise UserError(f"{file.name} is not a DICOM file")


def read_pixels(frames: Collection[Frame]) -> list[np.ndarray]:
    """The rescaled pixels of each of the `frames`."""
    # A file is decoded whole, however few of its frames are needed.
    headers = {frame.path: frame.groups[-1] for frame in frames}
    validate_count(sum(map(_count_samples, headers.values())), MAX_VOXELS, "voxels")
    for file, header in headers.items():
        _validate_codestreams(file, header)
    pixels = {file: _decode_file(file, header) for file, header in headers.items()}
    return [pixels[frame.path][frame.number] for frame in frames]


def _split_frames(file: Path, header: pydicom.Dataset) -> Iterator[Frame]:
    shared = list(header.get("SharedFunctionalGroupsSequence", []))
    for number, own in enumerate(header.get("PerFrameFunctionalGroupsSequence") or [pydicom.Dataset()]):
        macros = (macro for group in (own, *shared) for macro in group if macro.VR == "SQ" and macro.value)
        yield Frame(file, number, [*(macro.value[0] for macro in macros), header])


def _count_samples(header: pydicom.Dataset) -> int:
    samples_per_frame = int(header.get("Rows") or 0) * int(header.get("Columns") or 0)
    return samples_per_frame * int(header.get("SamplesPerPixel") or 1) * _count_frames(header)


def _count_frames(header: pydicom.Dataset) -> int:
    return max(int(header.get("NumberOfFrames") or 1), 1)


def _validate_file_size(file: Path) -> None:
    """pydicom inflates a deflated file whole, even to read its header."""
    validate_count(file.stat().st_size, MAX_DICOM_BYTES, "bytes")
    with file.open("rb") as stream:
        # pydicom leaves the stream after the preamble, or at its start if there is none.
        pydicom.filereader.read_preamble(stream, force=True)
        meta = pydicom.filereader.read_dataset(stream, False, True, stop_when=lambda tag, *_: tag.group != 2)
        if meta.get("TransferSyntaxUID") != pydicom.uid.DeflatedExplicitVRLittleEndian:
            return
        decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
        byte_count = 0
        while chunk := stream.read(16384):
            byte_count += len(decompressor.decompress(chunk))
            if byte_count > MAX_DICOM_BYTES:
                raise UserError(f"over the limit of {MAX_DICOM_BYTES:,} bytes when inflated")


def _validate_codestreams(file: Path, header: pydicom.Dataset) -> None:
    """A JPEG decoder allocates the size that its codestream states, whatever the header says."""
    if header.file_meta.get("TransferSyntaxUID") not in (
        *pydicom.uid.JPEGTransferSyntaxes,
        *pydicom.uid.JPEGLSTransferSyntaxes,
        *pydicom.uid.JPEG2000TransferSyntaxes,
    ):
        return
    encapsulated = pydicom.dcmread(file, force=True).PixelData
    for codestream in pydicom.encaps.generate_frames(encapsulated, number_of_frames=_count_frames(header)):
        if _read_codestream_shape(codestream) != (header.Rows, header.Columns, header.get("SamplesPerPixel", 1)):
            raise UserError("a compressed frame has another size than its header states")


def _read_codestream_shape(codestream: bytes) -> tuple[int, int, int]:
    """The rows, columns and components of a JPEG, JPEG-LS or JPEG 2000 image."""
    if not codestream.startswith(_JPEG_START):
        offset = codestream.index(_JPEG_2000_START)
        right, bottom, left, top, components = struct.unpack_from(">4I16xH", codestream, offset + 8)
        return bottom - top, right - left, components
    offset = len(_JPEG_START)
    while (marker := codestream[offset + 1]) not in _FRAME_MARKERS:
        is_padding = marker == 0xFF
        offset += 1 if is_padding else 2 + struct.unpack_from(">H", codestream, offset + 2)[0]
    return struct.unpack_from(">HHB", codestream, offset + 5)


def _decode_file(file: Path, header: pydicom.Dataset) -> np.ndarray:
    frames = list(_split_frames(file, header))
    if len(frames) != _count_frames(header):
        raise UserError(f"a file of {_count_frames(header)} frames states the positions of {len(frames)}")
    if header.get("SamplesPerPixel", 1) != 1:
        raise UserError("a colour image, not the scanner's own series")
    if len({frame.get_rescale() for frame in frames}) == 1:
        return _decode_with_itk(file) - _compute_inversion_offset(frames[0])
    # ITK would apply the first frame's rescale to all frames.
    slopes, intercepts = np.array([frame.get_rescale() for frame in frames], np.float32).T[:, :, None, None]
    sign = -1 if header.PhotometricInterpretation == "MONOCHROME1" else 1
    return sign * (_decode_stored_values(file) * slopes + intercepts)


def _decode_stored_values(file: Path) -> np.ndarray:
    """Decodes a copy of `file` that has only the image pixel module, and so no rescale."""
    source = pydicom.dcmread(file, force=True)
    copy = source.group_dataset(0x0028)
    for name in ("RescaleSlope", "RescaleIntercept"):
        copy.pop(name, None)
    copy.add(source["PixelData"])
    copy.PhotometricInterpretation = "MONOCHROME2"
    copy.SOPClassUID = pydicom.uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage
    copy.SOPInstanceUID = pydicom.uid.generate_uid()
    copy.ensure_file_meta()
    copy.file_meta.TransferSyntaxUID = source.file_meta.get("TransferSyntaxUID", pydicom.uid.ImplicitVRLittleEndian)
    with tempfile.NamedTemporaryFile(suffix=".dcm") as stream:
        copy.save_as(stream.name, enforce_file_format=True)
        return _decode_with_itk(Path(stream.name))


def _decode_with_itk(file: Path) -> np.ndarray:
    """A file's frames, rescaled. ITK brings the JPEG decoders that pydicom lacks."""
    # SimpleITK aborts the process on a path that is not UTF-8.
    with file.open("rb") as stream:
        return sitk.GetArrayFromImage(sitk.ReadImage(f"/dev/fd/{stream.fileno()}", sitk.sitkFloat32, "GDCMImageIO"))


def _compute_inversion_offset(frame: Frame) -> float:
    """ITK inverts MONOCHROME1 before it rescales, which leaves each frame on a level of its own."""
    if frame.get("PhotometricInterpretation") != "MONOCHROME1":
        return 0.0
    slope, intercept = frame.get_rescale()
    return (2 ** frame.get("BitsStored") - 1) * slope + 2 * intercept


# ITK would print its remarks on a header, which may quote it.
sitk.ProcessObject.SetGlobalWarningDisplay(False)
