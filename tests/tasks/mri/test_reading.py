"""Images and volumes as viewers and converters save them."""

import io

import nibabel
import numpy as np
import pytest
import scipy.io
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from tff_ad.errors import UserError
from tff_ad.tasks.mri.formats import header_digest
from tff_ad.tasks.mri.images import read_images
from tff_ad.tasks.mri.volumes.reading import read_volume

PIXELS = np.uint8(np.add.outer(np.linspace(0, 200, 48), np.linspace(0, 55, 32)))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize(("orientation", "inverse"), [(2, 2), (3, 3), (5, 5), (6, 8), (8, 6)])
def test_exif_orientation_is_applied(tmp_path, suffix, orientation, inverse):
    upright = Image.fromarray(PIXELS)
    upright.getexif()[ExifTags.Base.Orientation] = inverse
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(upright).save(tmp_path / f"a.{suffix}", exif=exif)
    (encoded,) = read_images(tmp_path / f"a.{suffix}")
    pixels = np.asarray(Image.open(io.BytesIO(encoded)))
    np.testing.assert_allclose(pixels / pixels.max(), PIXELS / 255, atol=0.03)


def test_thumbnail_page_is_no_slice(tmp_path):
    with TiffImagePlugin.AppendingTiffWriter(tmp_path / "a.tif", new=True) as writer:
        for subfile_type in (0, 1, 2):
            Image.fromarray(PIXELS).save(writer, "TIFF", tiffinfo={ExifTags.Base.NewSubfileType: subfile_type})
            writer.newFrame()
    assert len(read_images(tmp_path / "a.tif")) == 2


def test_unsigned_voxels_stored_as_signed_are_restored_and_signed_ones_kept(tmp_path):
    ramp = np.broadcast_to(np.linspace(0, 50_000, 40), (8, 8, 40)).round()
    for stored, expected in ((np.uint16(ramp).view(np.int16), ramp), (np.int16(ramp - 25_000), ramp - 25_000)):
        nibabel.Nifti1Image(stored, np.eye(4)).to_filename(tmp_path / "a.nii.gz")
        np.testing.assert_array_equal(read_volume(tmp_path / "a.nii.gz").voxels, expected)


def test_complex_voxels_are_refused(tmp_path):
    nibabel.Nifti1Image(np.full((4, 4, 4), 1j, np.complex64), np.eye(4)).to_filename(tmp_path / "a.nii")
    with pytest.raises(UserError, match="complex"):
        read_volume(tmp_path / "a.nii")


def test_spm_matrix_file_is_part_of_the_digest(tmp_path):
    nibabel.AnalyzeImage(np.ones((4, 4, 4), np.int16), np.eye(4)).to_filename(tmp_path / "a.img")
    digest = header_digest(tmp_path / "a.img")
    scipy.io.savemat(tmp_path / "a.mat", {"mat": 2 * np.eye(4)})
    assert header_digest(tmp_path / "a.img") != digest
