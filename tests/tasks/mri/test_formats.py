import gzip
import io
import struct
import zlib

import nibabel
import numpy as np
import pandas as pd
import pydicom
import pytest
import tensorflow as tf
from PIL import Image

from tff_ad.cohorts.cohort import load_cohort
from tff_ad.errors import UserError
from tff_ad.runs.evaluate import evaluate
from tff_ad.runs.served import ServedModel
from tff_ad.runs.train import train
from tff_ad.settings import DataSettings
from tff_ad.task import load_task, run_settings
from tff_ad.tasks.mri.familiarity import Familiarity

# These volumes are too small to be heads. test_heads.py has registration.
UNREGISTERED = {"register": False}
TASK = load_task(DataSettings(task="mri", model="paper", task_options=UNREGISTERED))


def features(path):
    return TASK.prepare(TASK.load(path)).features["image"]


def brain(seed=0):
    """Axes towards the right, the front and the top, with a bright mark at the front on the left."""
    x, y, z = np.meshgrid(*(np.linspace(-1.3, 1.3, size) for size in (30, 36, 24)), indexing="ij")
    voxels = (x**2 + y**2 + z**2 < 1) * np.random.default_rng(seed).integers(400, 600, x.shape)
    return np.int16(voxels + 900 * (np.hypot(x + 0.4, y - 0.5) < 0.15) * (voxels > 0))


def write_nifti(path, voxels, turn=((0, 1), (1, 1), (2, 1))):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(voxels, np.eye(4)).as_reoriented(np.array(turn)).to_filename(path)
    return path


def write_dicom(folder, voxels, sagittal=False, inverted=False, suffix=".dcm", patient=""):
    folder.mkdir(parents=True)
    left_back_up, series = voxels[::-1, ::-1], pydicom.uid.generate_uid()
    planes = left_back_up.transpose(0, 2, 1)[:, ::-1] if sagittal else left_back_up.T
    for name, index in enumerate(np.random.default_rng(0).permutation(len(planes))):
        header, slope = pydicom.Dataset(), 1 / (1 + index % 2)
        header.PatientName, header.SOPClassUID, header.SeriesInstanceUID = (
            "Secret^Name",
            pydicom.uid.MRImageStorage,
            series,
        )
        header.PatientID = patient
        header.ImageOrientationPatient = [0, 1, 0, 0, 0, -1] if sagittal else [1, 0, 0, 0, 1, 0]
        header.ImagePositionPatient = [int(index), 0, 0] if sagittal else [0, 0, int(index)]
        header.RescaleSlope, header.RescaleIntercept = slope, -100
        values = 2000 - planes[index] if inverted else planes[index]
        header.set_pixel_data(np.array((values + 100) / slope, np.uint16, order="C"), f"MONOCHROME{2 - inverted}", 16)
        header.save_as(folder / f"IM{name}{suffix}", enforce_file_format=True)
    return folder


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: write_nifti(folder / "a.nii.gz", brain(), [(2, -1), (0, 1), (1, -1)]),
        lambda folder: write_nifti(folder / "a.nii", np.where(brain(), brain() / 7, np.nan)[..., None]),
        lambda folder: write_dicom(folder / "series", brain()),
        lambda folder: write_dicom(folder / "series", brain(), sagittal=True, inverted=True, suffix=""),
    ],
    ids=["turned NIfTI", "masked NIfTI", "axial DICOM", "sagittal inverted DICOM"],
)
def test_every_form_of_a_volume_gives_the_same_slices(tmp_path, write):
    expected = features(write_nifti(tmp_path / "plain.nii", brain()))
    row, column = np.unravel_index(expected[0].argmax(), (32, 32))
    assert row < 13 < 18 < column
    np.testing.assert_allclose(features(write(tmp_path)), expected, atol=1e-3)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_every_depth_and_colour_of_a_slice_gives_the_same_input(tmp_path, suffix):
    grey = np.uint8(brain()[:, :, 12] // 6)
    forms = [Image.fromarray(grey).convert(mode) for mode in ("L", "RGB", "RGBA", "LA")]
    found = []
    for image in [*forms, Image.fromarray(np.uint16(grey) * 257), Image.fromarray(np.uint16(grey) * 4)]:
        image.save(tmp_path / f"slice.{suffix}")
        found.append(features(tmp_path / f"slice.{suffix}"))
    np.testing.assert_allclose(found, [found[0]] * 6, atol=0.02)


def claiming_pixels(side):
    Image.new("L", (1, 1)).save(encoded := io.BytesIO(), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + encoded.getvalue()[24:29]
    return encoded.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + encoded.getvalue()[33:]


def test_all_faulty_scans_are_listed_together_without_a_word_of_their_headers(tmp_path):
    good = write_nifti(tmp_path / "control/good.nii", brain()).read_bytes()
    Image.fromarray(np.uint8(brain()[:, :, 12])).save(whole := io.BytesIO(), "JPEG")
    contents = {
        "cut.nii.gz": (gzip.compress(good)[:-900], "not a whole NIfTI"),
        "cut.jpg": (whole.getvalue()[:-200], "not a whole JPEG"),
        "huge.png": (claiming_pixels(6000), "over the limit"),
        "huge.nii": (good[:42] + struct.pack("<3h", *[3000] * 3) + good[48:], "27,000,000,000 voxels"),
        "lost.nii": (good[:252] + bytes(4) + good[256:], "the header gives no orientation"),
        "blank.png": (claiming_pixels(1), "the image is blank"),
    }
    (tmp_path / "AD").mkdir()
    for name, (content, _) in contents.items():
        (tmp_path / "AD" / name).write_bytes(content)
    write_nifti(tmp_path / "AD/functional.nii", np.stack([brain()] * 2, -1))
    (write_dicom(tmp_path / "AD/gap", brain()) / "IM3.dcm").unlink()
    (write_dicom(tmp_path / "AD/mixed", brain()) / "IM3.dcm").write_bytes((tmp_path / "AD/gap/IM4.dcm").read_bytes())
    with pytest.raises(UserError) as refusal:
        load_cohort(TASK, DataSettings(task="mri", data=str(tmp_path)))
    causes = {
        "functional.nii": "a series of volumes",
        "gap": "slices of the series are missing",
        "mixed": "slices of the",
    }
    for name, cause in (causes | {name: cause for name, (_, cause) in contents.items()}).items():
        assert f"AD/{name}: {cause}" in str(refusal.value)
    assert "Secret" not in str(refusal.value)


def test_bids_folder_is_trained_on_and_a_dicom_series_gets_its_volumes_answer(tmp_path):
    lines = ["participant_id\tGroup\tage\tsex"]
    for number in range(12):
        lines.append(f"sub-{number:02d}\t{'CN' if number % 2 else 'AD'}\t89+\tn/a")
        for visit in (1, 2):
            name = f"bids/sub-{number:02d}/ses-{visit}/anat/sub-{number:02d}_ses-{visit}_T1w.nii.gz"
            write_nifti(tmp_path / name, brain(10 * number + visit))
    (tmp_path / "bids/participants.tsv").write_text("\n".join(lines))
    summary = train(
        run_settings("mri", "small", data=str(tmp_path / "bids"), rounds=1, **UNREGISTERED), tmp_path / "run"
    )
    assert summary["data"]["classes"]["CN"] == {"subjects": 6, "files": 12, "examples": 12 * 5}
    row = pd.read_csv(tmp_path / "run/predictions.csv").iloc[0]
    series = write_dicom(tmp_path / "series", np.asarray(nibabel.load(tmp_path / "bids" / row["path"]).dataobj))
    assert ServedModel(tmp_path / "run").predict([series])[0][:, 1].mean() == pytest.approx(row["p_AD"], abs=1e-5)


def familiarity(outlines, planes=0):
    batch = {"outline": outlines, "plane": np.broadcast_to(planes, len(outlines))}
    return Familiarity(lambda term, finalize=None: (finalize or np.asarray)(term(batch)))


def test_slice_that_is_upside_down_is_turned_and_a_sideways_one_refused():
    generator = np.random.default_rng(0)
    # Brighter towards the top, but so varied that distance alone refuses nothing.
    outlines = np.float32(np.linspace(0.8, 0.2, 16)[:, None] + generator.normal(0, 0.25, (220, 16, 16)))
    known, new = familiarity(outlines[:200]), tf.constant(outlines[200:])
    mixed = tf.concat([new[:10], new[10:, ::-1]], 0)
    familiar, turned = known.checked({"outline": mixed, "image": mixed[..., None]})
    np.testing.assert_array_equal([turned["outline"], turned["image"][..., 0]], [new, new])
    assert np.all(familiar) and not np.any(known.checked({"outline": tf.transpose(new, [0, 2, 1])})[0])
    outlines[0] = outlines[0, ::-1]
    np.testing.assert_array_equal(familiarity(outlines[:200]).checked({"outline": mixed})[1]["outline"], mixed)


def test_each_plane_is_known_by_its_own_silhouette():
    y, x = np.mgrid[-1:1:16j, -1:1:16j]
    shapes = np.array([np.hypot(x, y / height) < 0.9 for height in (1, 0.5, 0.9)])
    # So varied inside that only the shape tells them apart.
    outlines = np.float32(shapes * np.random.default_rng(0).uniform(0.15, 1, (100, 3, 16, 16)) ** 2).clip(
        np.float32(0.15) * shapes
    )
    known = familiarity(outlines[1:, :2].reshape(-1, 16, 16), np.tile([0, 1], 99))
    faint_rim = np.maximum(outlines[0, 2], 0.15 * (np.hypot(x, y) < 1))
    familiar, _ = known.checked({"outline": tf.constant([*outlines[0, :2], faint_rim], tf.float32)})
    assert familiar.numpy().tolist() == [True, True, False]


def test_image_unlike_the_training_data_gets_no_diagnosis(phantoms, tmp_path):
    train(run_settings("mri", "small", rounds=1), tmp_path / "run")
    familiar = np.asarray(Image.open(phantoms / pd.read_csv(tmp_path / "run/predictions.csv")["path"][0]))
    y, x = np.mgrid[-1:1:64j, -1:1:64j]
    images = {
        "familiar": familiar // 2,
        "with scalp": np.where(np.abs(np.hypot(x / 0.85, y) - 0.97) < 0.07, 255, familiar),
        "other plane": familiar.T * (y < 0.4),
        "photograph": 128 + 100 * np.sin(3 * x + 5 * y**2),
    }
    (tmp_path / "new/control").mkdir(parents=True)
    for name, pixels in images.items():
        Image.fromarray(np.uint8(pixels)).save(tmp_path / f"new/control/{name}.png")
    answers = ServedModel(tmp_path / "run").predict([tmp_path / f"new/control/{name}.png" for name in images])
    assert ["unlike the images" in str(answer) for answer in answers] == [False, True, True, True]
    with pytest.raises(UserError, match="cannot judge 3 of 4"):
        evaluate(tmp_path / "run", tmp_path / "new", split="example")
    assert (
        len(evaluate(tmp_path / "run", tmp_path / "new", split="example", skip_unusable=True)["data"]["skipped"]) == 3
    )


@pytest.mark.parametrize(
    ("patients", "people"),
    [("mrn1 mrn1 mrn2 mrn3 mrn4 mrn4", 4), ("mrn1 " * 6, None), ("Anonymous Anonymous b c d e", None)],
)
def test_patient_id_joins_series_unless_it_is_everyones(tmp_path, patients, people):
    for number, patient in enumerate(patients.split()):
        write_dicom(tmp_path / f"{'AD' if number < 3 else 'CN'}/series{number}", brain(number), patient=patient)
    cohort = load_cohort(TASK, DataSettings(task="mri", data=str(tmp_path)))
    assert (cohort.files["subject"].nunique() if cohort.people.origin == "given" else None) == people
    assert "mrn" not in " ".join([*cohort.files["subject"], *cohort.people.names]).lower()


def test_bids_takes_the_users_columns_and_linked_sessions(tmp_path):
    for number in (1, 2):
        write_nifti(tmp_path / f"store/{number}/anat/sub-{number}_T1w.nii", brain(number))
        (tmp_path / f"bids/sub-{number}").mkdir(parents=True)
        (tmp_path / f"bids/sub-{number}/ses-1").symlink_to(tmp_path / f"store/{number}")
    (tmp_path / "bids/participants.tsv").write_text("participant_id\tgroup\tdx\tDX_bl\n1\ta\tb\tCN\n2\ta\tb\tAD\n")
    settings = DataSettings(task="mri", data=str(tmp_path / "bids"), columns="label:DX_bl", task_options=UNREGISTERED)
    assert load_cohort(load_task(settings), settings).files["label"].tolist() == ["CN", "AD"]


def test_ordinal_model_refuses_an_order_that_it_does_not_know(tmp_path):
    given = {"labels": "Mild_Demented:FTD", "ordinal": True, "rounds": 1}
    with pytest.raises(UserError, match="--class_order="):
        train(run_settings("mri", "small", **given), tmp_path)
    summary = train(run_settings("mri", "small", class_order="Non_Demented,FTD,Moderate_Demented", **given), tmp_path)
    assert list(summary["data"]["classes"]) == ["Non_Demented", "FTD", "Moderate_Demented"]
