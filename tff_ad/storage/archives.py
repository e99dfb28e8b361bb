"""Checks that zipfile lacks, for zip archives and .npz files."""

import os
import zipfile
from typing import IO

# zipfile decompresses bzip2 and LZMA without a bound on the output, whatever size a member declares.
BOUNDED_ZIP_METHODS = frozenset({zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED})
_END_RECORD_SIGNATURE = b"PK\x05\x06"
# The record's 22 bytes and the longest comment.
_MAX_END_RECORD_BYTES = 22 + 0xFFFF
_MEMBER_COUNT_BYTES = slice(10, 12)
_ZIP64_MEMBER_COUNT = 0xFFFF


def open_archive(stream: IO[bytes]) -> zipfile.ZipFile:
    """Opens the zip archive in `stream`. Raises `BadZipFile` if it lists fewer members than its end record counts.

    A damaged length in the central directory hides the members after it, and zipfile does not notice.
    """
    archive = zipfile.ZipFile(stream)
    stream.seek(max(0, stream.seek(0, os.SEEK_END) - _MAX_END_RECORD_BYTES))
    tail = stream.read()
    end_record = tail[tail.rfind(_END_RECORD_SIGNATURE) :]
    declared_count = int.from_bytes(end_record[_MEMBER_COUNT_BYTES], "little")
    # Some programs write the count modulo 2**16 in place of a Zip64 record.
    if declared_count not in (len(archive.infolist()) % 2**16, _ZIP64_MEMBER_COUNT):
        raise zipfile.BadZipFile(f"{len(archive.infolist())} of {declared_count} members are listed.")
    return archive
