"""DICOM as scanners export it. Each form must give the voxels and the geometry that were written."""

import os
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from benchmarks.head_forms import dicom_slices, write_dicom
from tff_ad.errors import UserError
from tff_ad.tasks.mri.volumes.reading import Volume, read_volume

VOXELS = np.random.default_rng(0).integers(4000, size=(24, 18, 14)).astype(float)
VOXELS[0, 0, 0] = 4000
AXES = Rotation.from_euler("xz", [10, 5], degrees=True).as_matrix() @ np.diag([1.2, 1, 0.9])
HEAD = Volume(VOXELS, nibabel.affines.from_matvec(AXES, [-5, 7, 11]))
OTHER = HEAD._replace(voxels=VOXELS[::-1])


def assert_is_head(path):
    found = read_volume(path)
    np.testing.assert_array_equal(found.voxels, HEAD.voxels)
    np.testing.assert_allclose(found.affine, HEAD.affine, atol=1e-3)


def test_t1_is_found_among_a_visits_other_series(tmp_path):
    others = [
        dicom_slices(OTHER, SeriesDescription="t1_localizer", SeriesNumber=1)[:3],
        dicom_slices(OTHER, SeriesDescription="t2_tse", SeriesNumber=2),
        dicom_slices(OTHER, SeriesDescription="MPRAGE", SeriesNumber=3, ImageType=["ORIGINAL", "PRIMARY", "P"]),
        dicom_slices(OTHER, SeriesDescription="MPRAGE_cor", SeriesNumber=4, ImageType=["DERIVED", "SECONDARY"]),
        dicom_slices(OTHER, SeriesDescription="MPRAGE repeat", SeriesNumber=10),
    ]
    wanted = dicom_slices(HEAD, SeriesDescription="MPRAGE", SeriesNumber=5, ImageType=["ORIGINAL", "PRIMARY", "M"])
    assert_is_head(write_dicom(tmp_path, [header for series in (*others, wanted) for header in series], "{}"))


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({"SeriesDescription": "a"}, {"SeriesDescription": "b"}, "none is clearly the T1"),
        ({"PatientID": "a"}, {"PatientID": "b"}, "several patients"),
        ({"StudyInstanceUID": "1.2"}, {"StudyInstanceUID": "1.3"}, "several visits"),
    ],
)
def test_folder_that_leaves_a_doubt_is_refused(tmp_path, first, second, cause):
    with pytest.raises(UserError, match=cause):
        read_volume(write_dicom(tmp_path, dicom_slices(HEAD, **first) + dicom_slices(OTHER, **second)))


def group(**macros):
    made = pydicom.Dataset()
    for name, attributes in macros.items():
        setattr(made, name, [pydicom.Dataset()])
        getattr(made, name)[0].update(attributes)
    return made


def test_enhanced_multi_frame_file(tmp_path):
    slices, header = dicom_slices(HEAD)[::-1], pydicom.Dataset()
    header.SOPClassUID, header.SeriesInstanceUID = pydicom.uid.EnhancedMRImageStorage, "1.2.3"
    header.SharedFunctionalGroupsSequence = [
        group(
            PlaneOrientationSequence={"ImageOrientationPatient": slices[0].ImageOrientationPatient},
            PixelMeasuresSequence={"PixelSpacing": slices[0].PixelSpacing},
        )
    ]
    header.PerFrameFunctionalGroupsSequence = [
        group(PlanePositionSequence={"ImagePositionPatient": own.ImagePositionPatient}) for own in slices
    ]
    header.set_pixel_data(np.stack([own.pixel_array for own in slices]), "MONOCHROME2", 16)
    assert_is_head(write_dicom(tmp_path, [header]) / "IM0.dcm")


@pytest.mark.parametrize(
    ("compressor", "syntax"), [("JPEG", pydicom.uid.JPEGLosslessSV1), ("JPEG2000", pydicom.uid.JPEG2000Lossless)]
)
def test_lossless_compression(tmp_path, compressor, syntax):
    slices = dicom_slices(HEAD)
    for header in slices:
        sitk.WriteImage(
            sitk.GetImageFromArray(header.pixel_array), tmp_path / "one.dcm", True, -1, compressor=compressor
        )
        packed = pydicom.dcmread(tmp_path / "one.dcm")
        assert packed.file_meta.TransferSyntaxUID == syntax
        header["PixelData"], header.file_meta.TransferSyntaxUID = packed["PixelData"], syntax
    assert_is_head(write_dicom(tmp_path / "series", slices))


def test_jpeg_ls_gives_the_pixels_of_the_uncompressed_file():
    from tff_ad.tasks.mri.volumes.dicom_files import read_frames, read_pixels

    folder = pydicom.data.data_manager.DATA_ROOT + "/test_files/"
    plain = pydicom.dcmread(folder + "MR_small.dcm").pixel_array
    np.testing.assert_array_equal(
        read_pixels(list(read_frames(Path(folder, "MR_small_jpeg_ls_lossless.dcm"))))[0], plain
    )


def create_enhanced_file(slices, stored_pixels, rescales):
    header = pydicom.Dataset()
    header.SOPClassUID = pydicom.uid.EnhancedMRImageStorage
    header.SharedFunctionalGroupsSequence = [
        group(
            PlaneOrientationSequence={"ImageOrientationPatient": slices[0].ImageOrientationPatient},
            PixelMeasuresSequence={"PixelSpacing": slices[0].PixelSpacing},
        )
    ]
    header.PerFrameFunctionalGroupsSequence = [
        group(
            PlanePositionSequence={"ImagePositionPatient": frame.ImagePositionPatient},
            PixelValueTransformationSequence={"RescaleSlope": slope, "RescaleIntercept": intercept},
        )
        for frame, (slope, intercept) in zip(slices, rescales, strict=True)
    ]
    header.set_pixel_data(stored_pixels, "MONOCHROME2", 16)
    return header


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("rescales", [[(0.5, -20), (0.125, 0), (1, -300)] * 8, [(0.25, -7)] * 24])
def test_each_frame_gets_its_own_rescale(tmp_path, rescales, is_compressed):
    slices = dicom_slices(HEAD)
    slopes, intercepts = np.transpose(rescales)[:, :, None, None]
    stored_pixels = np.uint16((np.stack([frame.pixel_array for frame in slices]) - intercepts) / slopes)
    header = create_enhanced_file(slices, stored_pixels, rescales)
    if is_compressed:
        header.compress(pydicom.uid.RLELossless)
    assert_is_head(write_dicom(tmp_path, [header]))


@pytest.mark.parametrize(
    "attributes",
    [
        {"SeriesDescription": "T1 SE TRA"},
        {"SeriesDescription": "tfl_b1map"},
        {"SeriesDescription": "t1_mp2rage_sag_INV2"},
        {"SeriesDescription": "t1_mp2rage_sag_UNI-DEN"},
        {"SeriesDescription": "BRAVO +C"},
        {"SeriesDescription": "BRAVO", "ContrastBolusAgent": "Dotarem"},
        {"SeriesDescription": "BRAVO", "MRAcquisitionType": "2D"},
        {"SeriesDescription": "BRAVO", "Modality": "CT"},
        {"SeriesDescription": "BRAVO met kleurstof"},
        {"SeriesDescription": "Protokoll 7"},
    ],
    ids=str,
)
def test_best_3d_t1_wins_over_an_earlier_series(tmp_path, attributes):
    earlier = dicom_slices(OTHER, SeriesNumber=1, **attributes)
    assert_is_head(write_dicom(tmp_path, earlier + dicom_slices(HEAD, SeriesDescription="BRAVO", SeriesNumber=9)))


def test_thin_slices_win_over_thick_ones_of_the_same_name(tmp_path):
    thick = OTHER._replace(affine=HEAD.affine @ np.diag([3, 1, 1, 1]))
    series = [
        dicom_slices(head, SeriesDescription="T1", SeriesNumber=number) for number, head in enumerate([thick, HEAD])
    ]
    assert_is_head(write_dicom(tmp_path, series[0] + series[1]))


@pytest.mark.parametrize("other_description", ["t2_tse", "other", "T1 foo"])
def test_unknown_description_is_not_guessed_and_t1_series_settles_it(tmp_path, other_description):
    description = "T1 bar" if "T1" in other_description else "Struktur"
    series = dicom_slices(OTHER, SeriesDescription=other_description) + dicom_slices(
        HEAD, SeriesDescription=description
    )
    write_dicom(tmp_path, series)
    with pytest.raises(UserError, match=f"{description}.*--t1_series"):
        read_volume(tmp_path)
    np.testing.assert_array_equal(read_volume(tmp_path, description).voxels, HEAD.voxels)


def test_lone_inversion_image_is_refused(tmp_path):
    with pytest.raises(UserError, match="INV1' is not named as a T1"):
        read_volume(write_dicom(tmp_path, dicom_slices(HEAD, SeriesDescription="t1_mp2rage_INV1")))


def test_identical_duplicate_is_dropped_and_a_differing_one_refused(tmp_path):
    slices = dicom_slices(HEAD)
    assert_is_head(write_dicom(tmp_path / "copies", slices + slices[3:9]))
    second_volume = dicom_slices(OTHER, SeriesInstanceUID=slices[0].SeriesInstanceUID)
    with pytest.raises(UserError, match="repeated with different pixels"):
        read_volume(write_dicom(tmp_path / "dynamic", slices + second_volume))


def test_slice_of_another_orientation_is_refused(tmp_path):
    slices = dicom_slices(HEAD)
    slices[5].ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
    with pytest.raises(UserError, match="differ in ImageOrientationPatient"):
        read_volume(write_dicom(tmp_path, slices))


@pytest.mark.parametrize(("name", "implicit_vr"), [("{}.dcm", True), ("IM{}", True), ("IM{}", False)])
def test_files_without_a_preamble_are_read(tmp_path, name, implicit_vr):
    for index, header in enumerate(dicom_slices(HEAD)):
        pydicom.dcmwrite(tmp_path / name.format(index), pydicom.Dataset(dict(header)), implicit_vr=implicit_vr)
    assert_is_head(tmp_path)


def test_deflated_files_are_read(tmp_path):
    slices = dicom_slices(HEAD)
    for header in slices:
        header.file_meta.TransferSyntaxUID = pydicom.uid.DeflatedExplicitVRLittleEndian
    assert_is_head(write_dicom(tmp_path, slices))


def test_directory_name_that_is_not_utf_8(tmp_path):
    assert_is_head(write_dicom(tmp_path / os.fsdecode(b"K\xf6ln"), dicom_slices(HEAD)))
