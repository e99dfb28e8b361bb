"""Registration, on a synthetic head made from the template, whose true place is known, and on real ones."""

import json
import stat

import nibabel
import numpy as np
import pandas as pd
import pytest
import scipy.ndimage
import SimpleITK as sitk
from PIL import Image
from scipy.spatial.transform import Rotation

from benchmarks import head_forms
from tff_ad.cohorts.description import inspect_data
from tff_ad.errors import UserError
from tff_ad.launchers.main import run
from tff_ad.runs.served import ServedModel
from tff_ad.runs.train import train
from tff_ad.settings import DataSettings
from tff_ad.task import run_settings
from tff_ad.tasks.mri.volumes.pipeline import cut_volume
from tff_ad.tasks.mri.volumes.reading import Volume, read_volume
from tff_ad.tasks.mri.volumes.registration import register
from tff_ad.tasks.mri.volumes.template import as_image, template

GRID = template(2)
TO_SCANNER = nibabel.affines.from_matvec(
    Rotation.from_euler("xyz", [14, -6, 8], degrees=True).as_matrix() @ np.diag([0.86, 0.92, 0.84]), [30, -12, 45]
)


def head(brain=lambda voxels: voxels, skull=True):
    """Tilted and squeezed by TO_SCANNER."""
    voxels = np.where(GRID.depth > 0, brain(GRID.voxels / GRID.voxels.max()), 0)
    voxels += skull * np.select([GRID.depth > 0, GRID.depth > -7, GRID.depth > -13], [0, 0.08, 0.9])
    to_template = nibabel.affines.from_matvec(2 * np.eye(3), GRID.image.GetOrigin())
    affine = nibabel.affines.from_matvec(2 * np.eye(3), [-65, -140, -55])
    indices = np.linalg.inv(TO_SCANNER @ to_template) @ affine
    voxels = scipy.ndimage.affine_transform(voxels.T, indices, output_shape=(96, 112, 104), order=1)
    return Volume(np.float32(voxels + np.abs(np.random.default_rng(0).normal(0, 0.01, voxels.shape))), affine)


def worst_error(registered):
    points = np.array([[0, -20, 10], [-45, -20, 0], [45, -20, 0], [0, 45, 10], [0, -85, 0], [0, -20, 60]], float)
    found = np.array([registered.transform.TransformPoint(point) for point in points.tolist()])
    return np.linalg.norm(found - nibabel.affines.apply_affine(TO_SCANNER, points), axis=1).max()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return head_forms.write_volume(tmp_path_factory.mktemp("head") / "plain.nii.gz", head())


def test_patient_with_huge_ventricles_under_a_bias_field_is_put_in_place():
    ventricles = scipy.ndimage.binary_dilation(
        (GRID.depth > 30) & (GRID.voxels < 0.4 * GRID.voxels.max()), iterations=5
    )
    registered = register(head_forms.biased(head(lambda voxels: np.where(ventricles, 0.2, voxels))))
    assert not registered.fault and worst_error(registered) < 3
    voxels, depth = registered.on(GRID.image)
    assert (depth[GRID.depth > 2] > 0).mean() > 0.99 and (depth[GRID.depth < -7] > 0).mean() < 0.001
    white = GRID.white & ~ventricles
    assert voxels[:, :35][white[:, :35]].mean() == pytest.approx(voxels[:, 70:][white[:, 70:]].mean(), rel=0.05)


def test_analyze_volume_that_lies_on_its_side_is_turned(tmp_path):
    nibabel.AnalyzeImage(head().voxels.transpose(1, 2, 0)[::-1], np.diag([2, 2, 2, 1])).to_filename(tmp_path / "a.img")
    assert cut_volume(tmp_path / "a.img").fit > 0.8
    (tmp_path / "a.hdr").unlink()
    with pytest.raises(UserError, match=r"its header a\.hdr is missing"):
        cut_volume(tmp_path / "a.img")


def test_stripped_head_with_stray_voxels_gives_the_raw_ones_slices(plain, tmp_path):
    other = head_forms.write_volume(tmp_path / "a.mgz", head_forms.with_stray_voxels(head(skull=False)))
    for plane, slices in cut_volume(plain).slices.items():
        assert np.abs(cut_volume(other).slices[plane] - slices.astype(float)).mean() < 3
        assert slices.shape == (32, 128, 128) and not slices[:, [0, 0, -1, -1], [0, -1, 0, -1]].any()


def test_sheet_shows_the_worst_first_also_when_scans_are_refused(plain, tmp_path):
    data = tmp_path / "data"
    head_forms.write_volume(data / "AD/flair.nii", head(lambda v: np.where(v > 0.6, 0.62 - 0.1 * v, v)))
    head_forms.write_volume(data / "AD/slab.nii", head()._replace(voxels=head().voxels[:, :, 40:60]))
    (data / "CN").mkdir()
    (data / "CN/good.nii.gz").symlink_to(plain)
    with pytest.raises(UserError, match=r"(?s)flair\.nii: not a T1.*slab\.nii: not a 3D scan of a whole head"):
        inspect_data(DataSettings(task="mri", data=str(data)), tmp_path / "out")
    assert list(pd.read_csv(tmp_path / "out/fits.csv")["path"]) == ["AD/slab.nii", "AD/flair.nii", "CN/good.nii.gz"]
    assert stat.S_IMODE((tmp_path / "out/contact-sheet-001.png").stat().st_mode) == 0o600


def test_slices_of_a_volume_give_its_answer_and_an_earlier_export_keeps_its_cut(plain, tmp_path):
    slices, generator = cut_volume(plain).slices["axial"], np.random.default_rng(0)
    # The model never sees the top slices, and so refuses them, unless they come with the rest.
    for number in range(48):
        (folder := tmp_path / "data" / ("CN", "AD")[number % 2]).mkdir(parents=True, exist_ok=True)
        noisy = slices[number % 20] * generator.normal(1, 0.02, (128, 128))
        Image.fromarray(np.uint8(noisy.clip(0, 255))).save(folder / f"{number}.png")
    train(
        run_settings("mri", "small", data=str(tmp_path / "data"), subject_pattern=r"^\w+", split="example", rounds=1),
        tmp_path / "run",
    )
    assert run(["slices", f"--model={tmp_path / 'run'}", f"--out={tmp_path / 'cut'}", str(plain)]) == 0
    whole, *each = ServedModel(tmp_path / "run").predict([plain, *sorted(tmp_path.glob("cut/*.png"))])
    assert whole.shape == (32, 2) and "axial slice" in str(each[-1])
    np.testing.assert_allclose(whole[:20], np.concatenate(each[:20]), atol=1e-6)

    description = tmp_path / "run/saved_model/assets.extra/tff_ad.json"
    stored = json.loads(description.read_text())
    del stored["task_options"]["register"], stored["task_options"]["plane"]
    description.write_text(json.dumps(stored | {"format_version": 1}))
    assert not ServedModel(tmp_path / "run").task.options.register


def test_real_head_keeps_its_brain(real_data):
    path = sorted(real_data.glob("heads/t1/*"))[8]
    registered = register(read_volume(path))
    regions = as_image(*read_volume(real_data / "heads/regions" / path.name.replace("_T1", ""))[:2])
    labels = sitk.GetArrayFromImage(sitk.Resample(regions, GRID.image, registered.transform, sitk.sitkNearestNeighbor))
    mask = registered.on(GRID.image)[1] > 0
    assert not registered.fault and mask[labels > 1].mean() > 0.98
    assert 2 * mask[labels > 0].sum() / (mask.sum() + (labels > 0).sum()) > 0.92


@pytest.mark.parametrize("rotation_vector", [(0, 0, 30), (0, -30, 30)])
def test_head_with_a_rotated_header_is_registered(rotation_vector):
    rotation = Rotation.from_rotvec(rotation_vector, degrees=True).as_matrix()
    volume = head()
    registered = register(volume._replace(affine=nibabel.affines.from_matvec(rotation) @ volume.affine))
    to_original = sitk.CompositeTransform([sitk.AffineTransform(rotation.T.ravel(), (0, 0, 0)), registered.transform])
    assert not registered.fault and worst_error(registered._replace(transform=to_original)) < 3


def test_brain_cut_by_defacing_is_refused_for_the_planes_that_show_the_cut(tmp_path):
    volume = head()
    front = np.flatnonzero(head(skull=False).voxels.max((0, 2)) > 0.3)[-1]
    volume.voxels[:, front - 8 :] = 0
    cut = cut_volume(head_forms.write_volume(tmp_path / "a.nii", volume))
    assert "cut through its axial slices" in cut.get_fault(["axial", "coronal"])
    assert not cut.get_fault(["coronal"])


def test_mp2rage_background_noise_is_named():
    volume = head()
    noise = np.random.default_rng(1).uniform(0, 1, volume.voxels.shape)
    with pytest.raises(UserError, match="MP2RAGE's UNI"):
        register(volume._replace(voxels=np.where(volume.voxels < 0.1, noise, volume.voxels)))


def test_scan_with_bright_ventricles_is_no_t1():
    assert "ventricles are not dark" in register(head(lambda voxels: np.where(GRID.ventricles, 0.9, voxels))).fault
