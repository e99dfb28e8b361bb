"""Reads JPEG, PNG and TIFF files as encoded slices, upright as a viewer shows them."""

import io
import warnings
from pathlib import Path

import numpy as np
import PIL.ExifTags
import PIL.Image
import PIL.ImageOps
import PIL.ImageSequence

from tff_ad.errors import UserError

from .limits import MAX_IMAGE_BYTES, MAX_PAGES, MAX_PIXELS, validate_count

NOT_AN_IMAGE = "not a whole JPEG, PNG or TIFF image"
_TAGS = PIL.ExifTags.Base
# The bits of a TIFF page's NewSubfileType that mark a thumbnail or a transparency mask.
_AUXILIARY_PAGE = 0b101


def read_images(path: Path) -> list[bytes]:
    """A JPEG or PNG for each slice of the file at `path`."""
    validate_count(path.stat().st_size, MAX_IMAGE_BYTES, "bytes")
    content = path.read_bytes()
    try:
        image = PIL.Image.open(io.BytesIO(content), formats=("JPEG", "PNG", "TIFF"))
        if image.format == "TIFF":
            return _read_pages(image)
        _validate_pixel_count(image.width * image.height)
        if image.format == "PNG" and getattr(image, "is_animated", False):
            raise UserError("an animated PNG. Save each slice as a file, or as a page of a TIFF")
        # Without this test, Pillow would decode every PNG in search of the tag.
        if "exif" in image.info and image.getexif().get(_TAGS.Orientation, 1) != 1:
            return [encode_rescaled(np.asarray(PIL.ImageOps.exif_transpose(image).convert("F")))]
    except UserError:
        raise
    except PIL.Image.DecompressionBombError:
        raise UserError(f"over the limit of {MAX_PIXELS:,} pixels") from None
    except (OSError, ValueError, TypeError, SyntaxError, EOFError, KeyError):
        raise UserError(NOT_AN_IMAGE) from None
    return [content]


def encode_rescaled(pixels: np.ndarray) -> bytes:
    """A 16-bit PNG in which the brightest of the `pixels` is white."""
    pixels = np.nan_to_num(pixels, posinf=0).clip(0)
    return encode_png(np.round(pixels / (pixels.max() or 1) * 65535).astype(np.uint16))


def encode_png(pixels: np.ndarray) -> bytes:
    PIL.Image.fromarray(pixels).save(encoded := io.BytesIO(), "PNG", compress_level=1)
    return encoded.getvalue()


def _validate_pixel_count(pixel_count: int) -> None:
    if pixel_count > MAX_PIXELS:
        raise UserError(f"over the limit of {MAX_PIXELS:,} pixels, with {pixel_count:,}")


def _read_pages(image: PIL.Image.Image) -> list[bytes]:
    """Pages differ in size, so all their headers are checked first. Pillow applies a page's orientation itself."""
    slice_indices = []
    pixel_count = 0
    for index, page in enumerate(PIL.ImageSequence.Iterator(image)):
        if index == MAX_PAGES:
            raise UserError(f"over the limit of {MAX_PAGES:,} pages")
        tags = page.tag_v2  # type: ignore[attr-defined]
        if not tags.get(_TAGS.NewSubfileType, 0) & _AUXILIARY_PAGE:
            slice_indices.append(index)
            # A tile is decoded whole, even if it is larger than the page.
            pixel_count += max(page.width, tags.get(_TAGS.TileWidth, 0)) * max(
                page.height, tags.get(_TAGS.TileLength, 0)
            )
    _validate_pixel_count(pixel_count)
    if not slice_indices:
        raise UserError("a TIFF with only thumbnails")
    slices = []
    for index in slice_indices:
        image.seek(index)
        slices.append(encode_rescaled(np.asarray(image.convert("F"))))
    return slices


# Pillow's warnings about a damaged or huge file would only repeat the messages above.
warnings.filterwarnings("ignore", module="PIL")
