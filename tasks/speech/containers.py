"""Detects truncation from a container's structure. FFmpeg decodes what is there and reports no error."""

import os
import re
import struct
from typing import BinaryIO, NamedTuple

# A recorder that writes to a pipe states a size of 2 GB or more.
_UNKNOWN_WAV_SIZE = 0x7FFF0000
_WAV_BYTE_ORDERS = {b"RIFF": "<", b"RF64": "<", b"BW64": "<", b"RIFX": ">"}
_OGG_HEADER = struct.Struct("<4sxB8xI8xB")
_OGG_END_OF_STREAM = 4
_MATROSKA_SEGMENT = 0x18538067
# The Xing and Info tags have flags, of which bit 0 says that the frame count follows.
_MP3_FRAME_COUNT = re.compile(rb"(?:(?:Xing|Info)\0\0\0[\1\3\5\7\x09\x0b\x0d\x0f]|VBRI\0\x01.{8})(.{4})", re.DOTALL)
_MAX_MP3_FRAME_BYTES = 1441


class WavSizes(NamedTuple):
    """The bytes of audio that a WAV header states and that are present. All fields are 0 for another format."""

    stated: int = 0
    present: int = 0
    bytes_per_second: int = 0

    @property
    def missing_seconds(self) -> float:
        if not self.present < self.stated < _UNKNOWN_WAV_SIZE:
            return 0.0
        return (self.stated - self.present) / max(self.bytes_per_second, 1)


def read_wav_sizes(file: BinaryIO) -> WavSizes:
    """Reads the chunk headers of `file` up to its data chunk."""
    file_size = _rewind(file)
    byte_order = _WAV_BYTE_ORDERS.get(file.read(12)[:4])
    bytes_per_second = 0
    rf64_length = 0
    while byte_order and len(header := file.read(8)) == 8:
        name, length = struct.unpack(f"{byte_order}4sI", header)
        start = file.tell()
        fields = file.read(16).ljust(16, b"\0")
        if name == b"fmt ":
            (bytes_per_second,) = struct.unpack_from(f"{byte_order}I", fields, 8)
        elif name == b"ds64":
            (rf64_length,) = struct.unpack_from("<Q", fields, 8)
        elif name == b"data":
            length = rf64_length or length
            remaining = file_size - start
            file.seek(min(start + length + length % 2, file_size))
            is_exact = length <= remaining and _is_tag(file.read(8), remaining - length)
            return WavSizes(length, length if is_exact else remaining, bytes_per_second)
        file.seek(start + length + length % 2)
    return WavSizes()


def is_truncated_ogg(file: BinaryIO) -> bool:
    """True if a page of `file` is incomplete, or a logical stream lacks its end-of-stream page."""
    file_size = _rewind(file)
    open_streams: set[int] = set()
    while len(header := file.read(_OGG_HEADER.size)) == _OGG_HEADER.size and header.startswith(b"OggS"):
        _, flags, serial_number, segment_count = _OGG_HEADER.unpack(header)
        page_end = file.tell() + segment_count + sum(file.read(segment_count))
        if page_end > file_size:
            return True
        if flags & _OGG_END_OF_STREAM:
            open_streams.discard(serial_number)
        else:
            open_streams.add(serial_number)
        file.seek(page_end)
    return bool(open_streams)


def is_truncated_mp4(file: BinaryIO) -> bool:
    """True if a top-level box of `file` extends past its end, or the last fragment has no data."""
    file_size = _rewind(file)
    name = b""
    while len(header := file.read(8)) == 8:
        start = file.tell() - 8
        length, name = struct.unpack(">I4s", header)
        if length == 1:
            length = int.from_bytes(file.read(8))
        # Length 0 extends to the end of the file. A name that is not ASCII letters is a vendor's trailer.
        if length < 8 or not name.isalpha():
            return False
        if start + length > file_size:
            return name in (b"mdat", b"moof", b"moov")
        file.seek(start + length)
    return name == b"moof"


def is_truncated_matroska(file: BinaryIO) -> bool:
    """True if an element of `file` extends past its end. A live recording's elements of unknown size are entered."""
    file_size = _rewind(file)
    while file.tell() < file_size:
        element_id, _ = _read_ebml_integer(file)
        encoded_length, byte_count = _read_ebml_integer(file)
        if not byte_count:
            return True
        length_marker = 1 << 7 * byte_count
        length = encoded_length - length_marker
        if length == length_marker - 1:
            continue
        if file.seek(length, os.SEEK_CUR) > file_size:
            return True
        if element_id == _MATROSKA_SEGMENT:
            return False
    return False


def read_mp3_frame_count(file: BinaryIO, first_frame_offset: int) -> int:
    """The count in the Xing, Info or VBRI frame that precedes `first_frame_offset` in `file`, or 0 without one."""
    start = file.seek(max(first_frame_offset - _MAX_MP3_FRAME_BYTES, 0))
    match = _MP3_FRAME_COUNT.search(file.read(first_frame_offset - start))
    return int.from_bytes(match[1]) if match else 0


def _read_ebml_integer(file: BinaryIO) -> tuple[int, int]:
    """A variable-length integer with its length marker, and its byte count. Both are 0 if it is incomplete."""
    first_byte = file.read(1)
    byte_count = 9 - int.from_bytes(first_byte).bit_length()
    encoded = first_byte + file.read(byte_count - 1)
    if byte_count > 8 or len(encoded) < byte_count:
        return 0, 0
    return int.from_bytes(encoded), byte_count


def _is_tag(header: bytes, remaining: int) -> bool:
    """Whether the `remaining` bytes of a WAV file, which start with `header`, are a chunk or a tag and not audio."""
    is_chunk = all(32 <= byte < 127 for byte in header[:4]) and int.from_bytes(header[4:], "little") <= remaining
    return len(header) < 8 or header[:3] in (b"ID3", b"TAG") or is_chunk


def _rewind(file: BinaryIO) -> int:
    """Seeks to the start of `file`, and returns its size."""
    file_size = file.seek(0, os.SEEK_END)
    file.seek(0)
    return file_size
