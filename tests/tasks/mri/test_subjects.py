import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageEnhance, ImageOps

from tff_ad.cohorts.cohort import load_cohort
from tff_ad.settings import DataSettings
from tff_ad.task import load_task
from tff_ad.tasks.mri import patterns, subjects
from tff_ad.tasks.mri.subjects import infer_brains, link_slices, recognise_slices


def signatures(paths, change=lambda image: image):
    images = np.stack([change(Image.open(path).convert("L")).resize((64, 64), Image.BOX) for path in paths])
    return np.uint8(images / images.max((1, 2), keepdims=True) * 255)


def augmenter(seed):
    generator = np.random.default_rng(seed)

    def change(image):
        image = image.resize((128, 128), Image.BICUBIC).rotate(generator.uniform(0, 360), Image.BILINEAR)
        edge = generator.uniform(-12, 4)
        image = image.transform((128, 128), Image.EXTENT, (edge, edge, 128 - edge, 128 - edge), Image.BILINEAR)
        image = ImageEnhance.Brightness(image).enhance(generator.uniform(0.7, 1.15))
        return ImageOps.mirror(image) if generator.random() < 0.5 else image

    return change


def table(root, manifest):
    rows = pd.read_csv(manifest)
    return rows.assign(path=f"{root}/" + rows["path"], target=rows["label"].factorize()[0])


@pytest.fixture(scope="module")
def kaggle(real_data):
    reference = real_data.parent / "reference/mri-subjects.csv"
    if not reference.exists():
        pytest.skip("reference/mri-subjects.csv is not beside the real data")
    rows = table(real_data / "mri", reference)
    return rows, signatures(rows["path"])


def cohort_under_random_names(truth, folder, **flags):
    truth = truth.sample(frac=1, random_state=0)
    truth["new"] = [f"{row.label}/{number}{row.path[-4:]}" for number, row in enumerate(truth.itertuples())]
    for row in truth.itertuples():
        (folder / row.label).mkdir(exist_ok=True)
        (folder / row.new).symlink_to(row.path)
    settings = DataSettings(task="mri", data=str(folder), **flags)
    cohort = load_cohort(load_task(settings), settings)
    return cohort, truth.set_index("new")["subject"][cohort.files["path"]].to_numpy()


def assert_same_people(found, true):
    assert len(set(found)) == len(set(true)) == len(set(zip(found, true, strict=True)))


def test_phantoms_subjects_are_inferred(phantoms, tmp_path):
    cohort, true = cohort_under_random_names(table(phantoms, phantoms / "manifest.csv"), tmp_path)
    assert cohort.people.origin == "inferred"
    assert_same_people(cohort.files["subject"], true)


def test_content_can_contradict_the_user(phantoms, tmp_path):
    rows = table(phantoms, phantoms / "manifest.csv")
    cohort, _ = cohort_under_random_names(rows, tmp_path, one_file_per_subject=True)
    assert "matching content joins 600 of 720" in cohort.people.doubt


def test_content_contradicts_given_ids_that_name_visits(phantoms, tmp_path):
    rows = table(phantoms, phantoms / "manifest.csv")[["path", "label"]]
    rows.assign(subject=[f"exam{index // 3}" for index in rows.index]).to_csv(tmp_path / "manifest.csv", index=False)
    settings = DataSettings(task="mri", data=str(tmp_path))
    assert "matching content joins 120 of 240" in load_cohort(load_task(settings), settings).people.doubt


def test_slices_are_linked_above_the_limit_for_comparing_every_pair(phantoms, monkeypatch):
    monkeypatch.setattr(subjects, "MAX_LINKED", 100)
    rows = table(phantoms, phantoms / "manifest.csv").iloc[::6]
    images = np.concatenate([signatures(rows["path"]), signatures(rows["path"], augmenter(2))])
    assert_same_people(link_slices(images), [*rows["subject"], *rows["subject"]])


def test_slices_with_little_tissue_are_not_linked(phantoms):
    specks = np.zeros((2, 64, 64), np.uint8)
    specks[0, 10:14, 20:23] = 255
    specks[1, 40:44, 30:33] = 255
    brains = signatures(table(phantoms, phantoms / "manifest.csv")["path"][::6])
    assert len(set(link_slices(np.concatenate([specks, brains])))) == 2 + len(brains)


def test_augmented_copies_go_with_their_originals_and_are_no_evidence_by_themselves(phantoms):
    rows = table(phantoms, phantoms / "manifest.csv").iloc[::2]
    images = np.concatenate([signatures(rows["path"]), signatures(rows["path"], augmenter(0))])
    both = pd.concat([rows, rows])
    assert_same_people(infer_brains(images, both["target"].to_numpy()).groups, both["subject"])
    assert "too few" in infer_brains(images[::3], both["target"].to_numpy()[::3]).failure


def test_brain_is_recognised_whichever_way_it_lies(phantoms):
    rows = table(phantoms, phantoms / "manifest.csv")
    known = rows["subject"].factorize()[0] % 2 == 0
    found = recognise_slices(signatures(rows["path"][known]), signatures(rows["path"][::6], augmenter(1)))
    assert found.tolist() == known[::6].tolist()


def test_matches_are_the_best_of_the_eight_views_compared_in_full(monkeypatch):
    monkeypatch.setattr(patterns, "_BLOCK", 70)
    generator = np.random.default_rng(0)
    originals = generator.normal(size=(40, 1296)).astype(np.float32)
    copies = np.concatenate([patterns.viewed(originals, view)[view : view + 20] for view in (*range(7), 0)])
    ours = patterns.as_unit_vectors(
        copies + np.float32(generator.uniform(0, 1.5, (160, 1)) * generator.normal(size=copies.shape))
    )
    full = np.stack([ours @ patterns.viewed(ours, view).T for view in range(8)])
    rows, columns, views, _ = map(np.concatenate, zip(*patterns.matches(ours, ours, 0.6), strict=True))
    assert sorted(zip(rows, columns, strict=True)) == list(map(tuple, np.argwhere(np.triu(full.max(0), 1) > 0.6)))
    assert set(views) == set(range(8))
    np.testing.assert_array_equal(views, full.argmax(0)[rows, columns])
    np.testing.assert_array_equal(patterns.opposite(views), full.argmax(0)[columns, rows])


def test_real_subjects_equal_the_reference(kaggle, tmp_path):
    cohort, true = cohort_under_random_names(kaggle[0], tmp_path)
    assert len(set(true)) == 200
    assert_same_people(cohort.files["subject"], true)


@pytest.mark.parametrize(("missing", "most_divided"), [(0.1, 2), (0.2, 4)])
def test_real_people_stay_whole_with_slices_missing(kaggle, missing, most_divided):
    rows, images = kaggle
    kept = np.random.default_rng(0).random(len(rows)) > missing
    groups = infer_brains(images[kept], rows["target"].to_numpy()[kept]).groups
    assert rows[kept].assign(group=groups).groupby("subject")["group"].nunique().gt(1).sum() <= most_divided
    assert len(set(groups)) > 175


@pytest.mark.parametrize(
    ("kept", "cause"),
    [("chance < 0.5", "fragments"), ("slice % 8 == 0", "too few"), ("slice < 13 or slice > 20", "heights")],
)
def test_real_fragments_are_a_failure(kaggle, kept, cause):
    rows, images = kaggle
    rows = rows.assign(chance=np.random.default_rng(0).random(len(rows))).query(kept)
    inference = infer_brains(images[rows.index], rows["target"].to_numpy())
    assert inference.groups is None
    assert cause in inference.failure


def test_real_overlap_with_oasis_is_found(kaggle, real_data):
    if not (real_data / "oasis-slices").exists():
        pytest.skip("the real data has no oasis-slices/")
    rows, images = kaggle
    oasis = table(real_data / "oasis-slices", real_data / "oasis-slices/axial.csv")
    overlap = pd.read_csv(real_data.parent / "reference/oasis-overlap.csv")
    seen = rows["subject"].factorize()[0] % 5 > 0
    expected = set(overlap["oasis"][overlap["mri_subject"].isin(rows["subject"][seen])])
    assert set(oasis["subject"][recognise_slices(images[seen], signatures(oasis["path"]))]) == expected
