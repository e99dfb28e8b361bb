"""Subject IDs that name visits, and the content check of given IDs, with a task whose signature is a file's text."""

import zlib

import numpy as np
import pandas as pd
import pytest

from tff_ad.cohorts.cohort import load_cohort
from tff_ad.cohorts.signatures import SignatureFile, decode_signatures, encode_signatures
from tff_ad.cohorts.visit_ids import find_visit_ids
from tff_ad.errors import UserError
from tff_ad.settings import DataSettings
from tff_ad.task import Prepared, Task

PERSON_COUNT = 20


class FirstWordTask(Task):
    """Links the files that start with the same word."""

    suffixes = frozenset({".txt"})
    build_model = None

    def load(self, path, detail=""):
        return path.read_text()

    def prepare(self, raw):
        signature = np.array(zlib.crc32(raw.split()[self.options].encode()))
        return Prepared({"length": np.array([len(raw)])}, {"signature": signature})

    def link(self, signatures):
        return signatures


def load_manifest(directory, rows, word_index=0, **flags):
    """Writes the `text` of each of the `rows` to a file, and loads them with the other columns as a manifest."""
    table = pd.DataFrame(rows)
    table["path"] = [f"{index:03d}.txt" for index in table.index]
    for path, text in zip(table["path"], table.pop("text"), strict=True):
        (directory / path).write_text(f"{text} {path}")
    table.to_csv(directory / "manifest.csv", index=False)
    return load_cohort(FirstWordTask("words", "default", word_index), DataSettings(data=str(directory), **flags))


def create_row(person, subject, text, **columns):
    return {"label": ("control", "AD")[person % 2], "subject": subject, "text": text, **columns}


def find_in_ids(ids, labels):
    files = pd.DataFrame({"subject": ids, "label": labels, "sex": ""})
    return find_visit_ids(files, files["subject"].factorize()[0])


@pytest.mark.parametrize(
    "templates",
    [
        ("P{:02d}_bl", "P{:02d}_m12"),
        ("OAS2_{:04d}_MR1", "OAS2_{:04d}_MR2"),
        ("ses-1_sub-{:02d}", "ses-2_sub-{:02d}"),
        ("P{:02d}V1", "P{:02d}V2"),
        ("{:03d}-0", "{:03d}-1", "{:03d}-3"),
        ("P{:02d}a", "P{:02d}b"),
        ("P{:02d}", "P{:02d}_again"),
        ("P{:02d}_2019-03-04", "P{:02d}_2021-11-30"),
    ],
)
@pytest.mark.parametrize("repeated_count", [1, PERSON_COUNT])
def test_visit_ids_are_found(templates, repeated_count):
    people = [(p, t) for p in range(PERSON_COUNT) for t in (templates if p < repeated_count else templates[:1])]
    example_ids = find_in_ids([t.format(p) for p, t in people], [p % 2 for p, _ in people])
    assert example_ids == (templates[0].format(0), templates[1].format(0))


@pytest.mark.parametrize(
    "format_id",
    [
        lambda person: f"sub-{person:02d}",
        lambda person: f"M{person}",
        lambda person: f"OAS1_{person:04d}_MR1",
        lambda person: f"{person // 5:03d}_S_{person:04d}",
        lambda person: f"{101 + person // 4}-{person % 4:03d}",
        lambda person: f"{('CN', 'AD')[person % 2]}_{person // 2:02d}",
        lambda person: f"{('CN', 'AD')[person % 2]}_M{person // 2:02d}",
    ],
)
def test_person_ids_are_accepted(format_id):
    assert find_in_ids([format_id(person) for person in range(60)], [person % 2 for person in range(60)]) is None


def test_visit_ids_are_rejected_until_subject_id_pattern_is_given(tmp_path):
    rows = [create_row(p, f"P{p:02d}_{visit}", f"{p}{visit}") for p in range(PERSON_COUNT) for visit in ("bl", "m12")]
    with pytest.raises(UserError, match=r"(?s)P00_bl and P00_m12.*--subject_id_pattern"):
        load_manifest(tmp_path, rows).people.require_known()
    cohort = load_manifest(tmp_path, rows, subject_id_pattern="(.+)_")
    assert (cohort.people.origin, cohort.files["subject"].nunique()) == ("given", PERSON_COUNT)
    assert load_manifest(tmp_path, rows, subject_id_pattern=".+").files["subject"].nunique() == 2 * PERSON_COUNT


def test_coarser_person_column_is_rejected(tmp_path):
    rows = [create_row(index // 2, f"E{index}", index, rid=index // 2) for index in range(2 * PERSON_COUNT)]
    assert "--columns=subject:rid" in load_manifest(tmp_path, rows).people.doubt


def test_given_ids_that_content_contradicts_are_rejected(tmp_path):
    rows = [create_row(index // 2, f"E{index}", f"person{index // 2}") for index in range(2 * PERSON_COUNT)]
    cohort = load_manifest(tmp_path, rows)
    with pytest.raises(UserError, match="matching content joins 20 of 40"):
        cohort.people.require_known()
    assert cohort.people.names.nunique() == 2 * PERSON_COUNT
    # The files are the same and the signatures are not, so the cached links must not be used.
    assert load_manifest(tmp_path, rows, word_index=1).people.origin == "given"


def test_one_duplicated_subject_is_joined_except_in_a_private_run(tmp_path):
    rows = [create_row(person, f"E{person}", f"person{person}") for person in range(PERSON_COUNT)]
    load_manifest(tmp_path, rows).people.require_independent_grouping()
    cohort = load_manifest(tmp_path, [*rows, create_row(4, "X", "person4")])
    assert cohort.people.origin == "given"
    assert cohort.files["subject"].iloc[-1] == "E4"
    with pytest.raises(UserError, match=r"(?s)private run.*004.txt, 020.txt"):
        cohort.people.require_independent_grouping()


def test_duplicated_subject_with_another_label_is_rejected(tmp_path):
    rows = [create_row(person, f"E{person}", f"person{person}") for person in range(PERSON_COUNT)]
    cohort = load_manifest(tmp_path, [*rows, create_row(5, "X", "person4")])
    assert "004.txt is control, and 020.txt is AD" in cohort.people.doubt


@pytest.mark.parametrize("lengths", [(3, 0, 5, 2), (2, 2, 2, 2), (0, 0, 0, 0)])
def test_signatures_of_any_length_are_restored(lengths):
    signatures = [np.arange(length, dtype=np.uint32) + index for index, length in enumerate(lengths)]
    stored = SignatureFile()
    for signature in signatures:
        stored.append(signature)
    arrays = encode_signatures(stored[np.array([True, True, False, True])])
    assert all(array.dtype != object for array in arrays.values())
    assert [row.tolist() for row in decode_signatures(arrays)] == [signatures[index].tolist() for index in (0, 1, 3)]
