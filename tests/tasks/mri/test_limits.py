"""Every limit is checked from headers, before a decoder runs."""

import gzip
import struct

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from PIL import Image, TiffImagePlugin

from benchmarks.head_forms import dicom_slices, write_dicom
from tff_ad.errors import UserError
from tff_ad.tasks.mri import images
from tff_ad.tasks.mri.volumes import dicom_files
from tff_ad.tasks.mri.volumes.reading import Volume, read_volume

VOLUME = Volume(np.random.default_rng(0).uniform(1, 100, (3, 40, 40)), np.eye(4))


def fail_decoding(*arguments, **keywords):
    pytest.fail("A decoder was called.")


@pytest.mark.parametrize(
    ("sizes", "message"), [([(8, 8), (6000, 5000)], "with 30,000,064"), ([(1, 1)] * 1001, "1,000 pages")]
)
def test_later_tiff_pages_count(tmp_path, monkeypatch, sizes, message):
    first, *others = (Image.new("1", size) for size in sizes)
    first.save(tmp_path / "a.tif", save_all=True, append_images=others)
    monkeypatch.setattr(TiffImagePlugin.TiffImageFile, "load", fail_decoding)
    with pytest.raises(UserError, match=message):
        images.read_images(tmp_path / "a.tif")


@pytest.mark.parametrize(("frame_count", "message"), [(200_000, "320,000,000 voxels"), (5, "file of 5 frames")])
def test_frames_without_functional_groups_count(tmp_path, monkeypatch, frame_count, message):
    monkeypatch.setattr(sitk, "ReadImage", fail_decoding)
    with pytest.raises(UserError, match=message):
        read_volume(write_dicom(tmp_path, dicom_slices(VOLUME, NumberOfFrames=frame_count)[:1]))


@pytest.mark.parametrize("compressor", ["JPEG", "JPEG2000"])
def test_codestream_larger_than_its_header_is_refused(tmp_path, monkeypatch, compressor):
    sitk.WriteImage(sitk.Image(64, 64, sitk.sitkUInt16), tmp_path / "large.dcm", True, -1, compressor=compressor)
    large = pydicom.dcmread(tmp_path / "large.dcm")
    header = dicom_slices(VOLUME)[0]
    header["PixelData"] = large["PixelData"]
    header.file_meta.TransferSyntaxUID = large.file_meta.TransferSyntaxUID
    monkeypatch.setattr(sitk, "ReadImage", fail_decoding)
    with pytest.raises(UserError, match="another size than its header"):
        read_volume(write_dicom(tmp_path / "series", [header]))


def test_deflated_dicom_is_measured_before_it_is_inflated(tmp_path, monkeypatch):
    header = dicom_slices(VOLUME, EncapsulatedDocument=bytes(200_000))[0]
    header.file_meta.TransferSyntaxUID = pydicom.uid.DeflatedExplicitVRLittleEndian
    monkeypatch.setattr(dicom_files, "MAX_DICOM_BYTES", 100_000)
    monkeypatch.setattr(pydicom, "dcmread", fail_decoding)
    with pytest.raises(UserError, match="100,000 bytes when inflated"):
        read_volume(write_dicom(tmp_path, [header]))


def test_nifti_extension_and_mgz_shape_are_checked_before_loading(tmp_path, monkeypatch):
    image = nibabel.Nifti1Image(np.float32(VOLUME.voxels), VOLUME.affine)
    for name, size in (("small.nii.gz", 5000), ("large.nii.gz", 5_000_000)):
        image.header.extensions[:] = [nibabel.nifti1.Nifti1Extension("comment", b"x" * size)]
        image.to_filename(tmp_path / name)
    assert read_volume(tmp_path / "small.nii.gz").voxels.shape == VOLUME.voxels.shape
    (tmp_path / "large.mgz").write_bytes(gzip.compress(struct.pack(">5i", 1, 900, 900, 900, 1) + bytes(400)))
    monkeypatch.setattr(nibabel, "load", fail_decoding)
    for name in ("large.nii.gz", "large.mgz"):
        with pytest.raises(UserError, match="over the limit"):
            read_volume(tmp_path / name)


def test_exported_function_decodes_no_image_over_the_limit(monkeypatch):
    import tensorflow as tf

    from tff_ad.tasks.mri import preprocessing

    monkeypatch.setattr(preprocessing, "MAX_PIXELS", 100)
    for encode in (tf.io.encode_png, tf.io.encode_jpeg):
        assert preprocessing.decode_within_limit(encode(tf.ones((10, 10, 1), tf.uint8))).shape == (10, 10, 1)
        with pytest.raises(tf.errors.InvalidArgumentError):
            preprocessing.decode_within_limit(encode(tf.ones((10, 11, 1), tf.uint8)))
