import openpyxl
import pandas as pd
import pytest

from tff_ad.cohorts.demographics import normalize_demographics
from tff_ad.cohorts.folders import read_class_folders, walk
from tff_ad.cohorts.manifest import read_manifest
from tff_ad.errors import UserError
from tff_ad.settings import chosen_columns

CLEAN = "path,label,subject,split\na/1.png,control,007,train\na/2.png,AD,07,test\n"


def manifest(folder, text, encoding="utf-8"):
    (folder / "m.csv").write_bytes(text.encode(encoding))
    return read_manifest(folder / "m.csv")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN.replace(",", ";"), "utf-8-sig"),
        (CLEAN.replace(",", "\t").replace("\n", "\r\n"), "utf-16"),
        (CLEAN.replace("split", "split,notes").replace("train", 'train,"two\nlines, ""quoted"""'), "utf-8"),
        (CLEAN.replace("split", "split,notes").replace("train", 'train,"moved" a bit'), "utf-8"),
        ("Cohort of May, second visit\n\n" + CLEAN.replace("\n", "\n,,,\n"), "utf-8"),
        (" Subject , PATH,Label,Split\n07, a\\2.png ,AD,Test\n007,./a/1.png,control,Training\n", "utf-8"),
    ],
)
def test_manifest_as_people_save_it_reads_like_a_clean_one(tmp_path, text, encoding):
    clean = manifest(tmp_path, CLEAN).files
    assert list(clean["subject"]) == ["007", "07"]
    pd.testing.assert_frame_equal(manifest(tmp_path, text, encoding).files, clean)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\na,b\n", "names path and label"),
        ("path,label\n", "lists no files"),
        (CLEAN + "b.png,NA,9,test\n", "line 4: no label"),
        (CLEAN + "b.png,AD,,test\n", "line 4: no subject"),
        (CLEAN + "a/1.png,AD,9,test\n", "also on line 2"),
        (CLEAN + "b.png,AD,9,holdout\n", "line 4: split is holdout"),
        (CLEAN + "b,c.png,AD,9,test\n", "line 4: 5 cells"),
        ('path,label,notes\na,CN,"moved\nb,AD,ok\n', "line 2: a cell starts with a quotation mark"),
        ('path;label;notes\na;CN;"moved\nb;AD;ok\nc;AD;2"\nd;AD;ok\n', "line 2: a cell starts with a quotation mark"),
        ('path,label,x,y\na,CN,"moved,ok\nb,AD,ok,2"\n', "line 2: a cell starts with a quotation mark"),
        ('path,label,subject\na,CN,1\nb,"AD,2', "line 3: a cell starts with a quotation mark"),
        pytest.param('path,label\na,"CN\n' + "b,AD\n" * 30_000, "line 2: a cell starts", id="over the field limit"),
    ],
)
def test_faulty_manifest_is_refused_with_its_line(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        manifest(tmp_path, text)


def test_class_folders_skip_junk_and_report_other_files(tmp_path):
    for name in ("cn/a/1.PNG", "cn/b/1.png", "ad/c/1.png", "ad/c/1.json", "ad/.DS_Store", "__MACOSX/ad/1.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    listing = read_class_folders(tmp_path, {".png"}, lambda _: False)
    assert list(listing.files["subject"]) == ["ad/c", "cn/a", "cn/b"]
    assert "1, as ad/c/1.json" in listing.notes[-1]


def test_columns_are_mapped_and_displace_those_of_the_usual_name(tmp_path):
    (tmp_path / "m.csv").write_text("File,DX,label,RID,subject\na.png,CN,x,7,scan1\n")
    columns = chosen_columns("path:file, Label:dx,subject:RID")
    assert read_manifest(tmp_path / "m.csv", columns).files.iloc[0, :3].tolist() == ["a.png", "CN", "7"]
    with pytest.raises(UserError, match="ptid"):
        read_manifest(tmp_path / "m.csv", columns | {"subject": "ptid"})
    with pytest.raises(UserError, match="write person:rid"):
        chosen_columns("person:RID")


@pytest.mark.parametrize("name", ["RID", "record_id", "speaker_name", "mrn", "Patient ID", "PTID", "kennung"])
def test_column_that_looks_like_people_is_asked_about(tmp_path, name):
    rows = "".join(f"{n}.png,{'AD' if n // 2 % 2 else 'CN'},x{n // 2},{n % 3},{n // 2 % 2}\n" for n in range(24))
    assert f"--columns=subject:{name.lower()}" in manifest(tmp_path, f"path,label,{name},mmse,cdr\n{rows}").doubt
    assert not read_manifest(tmp_path / "m.csv", chosen_columns("subject:none")).doubt


def test_other_columns_are_not_taken_for_people(tmp_path):
    rows = "".join(f"{n}.png,{'AD' if n % 2 else 'CN'},{n % 7},{n % 2},{n}\n" for n in range(28))
    assert not manifest(tmp_path, f"path,label,mmse,cdr,seconds\n{rows}").doubt


@pytest.mark.parametrize(
    ("files", "doubt"),
    [
        ("cn/a/1 cn/retake ad/b/1", "cn/retake.png"),
        ("cn/a/1 ad/early/b/1", "unequal depths"),
        ("cn/visit1/a cn/visit2/a ad/x/b", "cn/visit1"),
        ("cn/a/1 ad/A/1", "folder a in ad and in cn"),
        ("cn/may/a cn/may/b cn/may/c cn/june/a cn/june/b cn/june/c ad/x/d", "3 names, such as a, recur"),
        ("cn/a/z1 cn/a/z2 cn/a/z3 cn/a/z4 cn/b/z1 cn/b/z2 cn/b/z3 cn/b/z4 cn/c/z1 ad/d/z1", ""),
        ("cn/a/1 cn/b/ses-1/1 cn/b/ses-2/1 ad/c/1 ad/d/1", ""),
        ("train/C_N/a/1 test/cn/a/2 train/ad/c/1", ""),
    ],
)
def test_folders_that_may_not_be_people_are_named(tmp_path, files, doubt):
    for name in files.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{name}.png").touch()
    found = read_class_folders(tmp_path, {".png"}, lambda _: False).doubt
    assert doubt in found if doubt else not found


def test_links_are_followed_but_not_in_a_circle(tmp_path):
    for folder in ("data/cn/a", "data/cn/b", "store"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "store/1.png").touch()
    for link, target in {"cn/a/ses": "store", "cn/b/ses": "store", "cn/a/up": "data"}.items():
        (tmp_path / "data" / link).symlink_to(tmp_path / target)
    assert list(map(str, walk(tmp_path / "data"))) == ["cn/a/ses/1.png", "cn/b/ses/1.png"]


@pytest.mark.parametrize(
    ("site", "encoding"), [("Zürich 辟憾蔽岗", "utf-8"), ("Galo ✅", "utf-8"), ("Zürich", "cp1252")]
)
def test_short_manifest_keeps_its_letters(tmp_path, site, encoding):
    (tmp_path / "m.csv").write_text(f"path;label;site;age;gender\na.png;control;{site};7,15E+01;F\n", encoding)
    listing = normalize_demographics(read_manifest(tmp_path / "m.csv"))
    assert listing.files[["site", "age", "sex"]].values.tolist() == [[site, "71.5", "female"]]


def test_workbook_with_different_tables_in_two_sheets_is_refused(tmp_path):
    book = openpyxl.Workbook()
    for title, rows in {"template": [], "first": [["a.png", "CN"]], "second": [["a.png", "CN"]]}.items():
        sheet = book.create_sheet(title)
        for row in [["path", "label"], *rows]:
            sheet.append(row)
    book.save(tmp_path / "m.xlsx")
    assert list(read_manifest(tmp_path / "m.xlsx").files["path"]) == ["a.png"]
    book["second"].append(["b.png", "AD"])
    book.save(tmp_path / "m.xlsx")
    with pytest.raises(UserError, match="the sheets first, second"):
        read_manifest(tmp_path / "m.xlsx")
