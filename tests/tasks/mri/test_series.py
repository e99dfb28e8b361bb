"""Series descriptions as Siemens, GE and Philips scanners and ADNI write them."""

import pytest

from tff_ad.tasks.mri.series import SeriesType, parse_description

DESCRIPTIONS = {
    SeriesType.T1: [
        "MP-RAGE REPEAT2",
        "Accelerated Sagittal MPRAGE Phase A-P",
        "MPR; GradWarp; B1 Correction; N3; Scaled",
        "MT1__N3m",
        "t1_mpr_ns_sag_p2_iso",
        "Sag IR-FSPGR",
        "Ax BRAVO",
        "sT1W_3D_TFE",
        "3DT1",
        "t1_mp2rage_UNI-DEN",
    ],
    SeriesType.OTHER: [
        "Double_TSE",
        "HighResHippocampus",
        "t1_mp2rage_INV1",
        "t1_mp2rage_T1_Images",
        "tfl_b1map",
        "MPRAGE SENSE localizer",
        "t2_space_MPR_cor",
        "Ax T1 FLAIR",
        "MPR; GradWarp; B1 Correction; Mask",
    ],
    SeriesType.UNKNOWN: ["", "3D SAG", "series 11", "test1", "Cal Head 24"],
}


@pytest.mark.parametrize("expected", SeriesType)
def test_description_is_classified(expected):
    assert [text for text in DESCRIPTIONS[expected] if parse_description(text).series_type is not expected] == []


def test_t1_series_overrules_the_lists_in_any_spelling():
    assert parse_description("Ax T1 FLAIR", "3d sag, ax_t1_flair").series_type is SeriesType.T1
    assert parse_description("", "a,").series_type is SeriesType.UNKNOWN


def test_contrast_agent_is_told_from_its_absence():
    descriptions = ["T1 +C", "T1 SE C+", "MPRAGE post", "t1_KM", "T1 pre contrast", "T1 w/o Gd", "T1 cor"]
    assert [parse_description(text).has_contrast_agent for text in descriptions] == [True] * 4 + [False] * 3
