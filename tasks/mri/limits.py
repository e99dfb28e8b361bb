"""The limits on a scan's size. Each is checked from headers, before anything is decoded."""

from tff_ad.errors import UserError

MAX_PIXELS = 25_000_000
MAX_PAGES = 1000
MAX_VOXELS = 200_000_000
MAX_HEADER_BYTES = 4_000_000
# Uncompressed, with the widest usual samples: four 16-bit channels of an image, and 32 bits of a DICOM voxel.
MAX_IMAGE_BYTES = 8 * MAX_PIXELS + MAX_HEADER_BYTES
MAX_DICOM_BYTES = 4 * MAX_VOXELS + MAX_HEADER_BYTES


def validate_count(count: int, limit: int, unit: str) -> None:
    """Raises `UserError` if `count` exceeds `limit`. `unit` is the plural of what is counted."""
    if count > limit:
        raise UserError(f"{count:,} {unit}, over the limit of {limit:,}")
