"""The cache serves no result after its input, or the code that computed it, has changed."""

import functools
import importlib
import shutil
import sys
import types
import zipfile

import numpy as np
import pandas as pd
import pytest

from tff_ad.cohorts import packed
from tff_ad.cohorts.preparation import file_digest, prepare_files
from tff_ad.errors import UserError
from tff_ad.settings import RunSettings
from tff_ad.storage import code_digest
from tff_ad.storage.cache import cached_folder
from tff_ad.storage.code_digest import get_class_digest
from tff_ad.task import Task
from tff_ad.user_code import code_bytes


class NumberTask(Task):
    """Reads a number from a file, or one from each file of a directory, scaled by a sidecar."""

    suffixes = frozenset({".txt", ".hex"})

    def detail(self, path):
        sidecar = path.with_suffix(".scale")
        return file_digest(sidecar) if sidecar.exists() else ""

    def load(self, path, detail=""):
        scale = int(path.with_suffix(".scale").read_text()) if detail else 1
        files = sorted(path.rglob("*.txt")) if path.is_dir() else [path]
        return [scale * int(file.read_text(), 16 if file.suffix == ".hex" else 10) for file in files]

    def build_model(self, classes):
        raise NotImplementedError


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TFF_AD_CACHE", str(tmp_path / "cache"))


def prepare_path(path, before_load=lambda: None, after_load=lambda: None):
    """Returns the numbers of `path`, or the cause of its refusal."""
    task = NumberTask("numbers", "default", None)
    files = pd.DataFrame([{"path": path.name, "digest": file_digest(path), "detail": task.detail(path)}])

    def load(path, detail):
        before_load()
        numbers = NumberTask.load(task, path, detail)
        after_load()
        return numbers

    task.load = load
    (result,) = prepare_files(task, path.parent, files, 1)
    return str(result) if isinstance(result, UserError) else np.ravel(result.features["features"]).tolist()


@pytest.mark.parametrize("changed_name", ["a.txt", "a.scale"])
def test_input_changed_after_hashing_is_refused_and_not_cached(tmp_path, changed_name):
    for name in ("a.txt", "a.scale"):
        (tmp_path / name).write_text("2")
    assert "changed while" in prepare_path(tmp_path / "a.txt", lambda: (tmp_path / changed_name).write_text("5"))
    (tmp_path / changed_name).write_text("2")
    assert prepare_path(tmp_path / "a.txt") == [4]


def test_input_replaced_and_restored_during_load_is_refused(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("2")

    def restore():
        (tmp_path / "restored").write_text("2")
        (tmp_path / "restored").replace(path)

    assert "changed while" in prepare_path(path, lambda: path.write_text("5"), restore)
    assert prepare_path(path) == [2]


def test_input_removed_or_damaged_after_hashing_is_refused_with_the_cause(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("2")
    assert prepare_path(path, path.unlink) == "no such file"
    path.write_text("2")
    assert "changed while" in prepare_path(path, lambda: path.write_text("no number"))


def test_same_content_under_another_suffix_is_decoded_again(tmp_path):
    for name, expected in (("a.txt", 10), ("a.hex", 16)):
        (tmp_path / name).write_text("10")
        assert prepare_path(tmp_path / name) == [expected]


def test_directory_is_read_again_after_a_rename_or_a_nested_change(tmp_path):
    series = tmp_path / "series"
    (series / "nested").mkdir(parents=True)
    for name, number in (("a.txt", "1"), ("b.txt", "2"), ("nested/c.txt", "3")):
        (series / name).write_text(number)
    assert prepare_path(series) == [1, 2, 3]
    (series / "a.txt").rename(series / "c.txt")
    assert prepare_path(series) == [2, 1, 3]
    (series / "nested/c.txt").write_text("30")
    assert prepare_path(series) == [2, 1, 30]


def test_class_digest_covers_base_class_and_imported_module(tmp_path, monkeypatch):
    sources = {
        "digest_filters": "WIDTH = 3\n",
        "digest_base": "from digest_filters import WIDTH\nclass Base: pass\n",
        "digest_task": "import digest_base\nclass A(digest_base.Base): pass\nclass B(A): pass\n",
    }
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("digest_task")
    digests = [get_class_digest(module.B), get_class_digest(module.A)]
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(source + "x = 1\n")
        digests.append(get_class_digest(module.A))
    assert len(set(digests)) == 5
    assert get_class_digest(module.A) == digests[-1]
    for name in sources:
        del sys.modules[name]


def test_file_is_prepared_again_after_library_code_changes(tmp_path, monkeypatch, request):
    request.addfinalizer(code_digest.get_library_digest.cache_clear)
    monkeypatch.setattr(code_digest, "_LIBRARY_DIRECTORY", tmp_path)
    (tmp_path / "a.txt").write_text("2")
    loaded_versions = []
    for version in ("1", "1", "2"):
        (tmp_path / "tables.py").write_text(f"VERSION = {version}")
        code_digest.get_library_digest.cache_clear()
        prepare_path(tmp_path / "a.txt", functools.partial(loaded_versions.append, version))
    assert loaded_versions == ["1", "2"]


def test_code_bytes_covers_module_that_the_users_file_imports(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text("import numpy\ndef build(classes):\n    from digest_sizes import WIDTH\n")
    settings = RunSettings(keras_model=f"{tmp_path}/model.py:build")
    assert code_bytes(settings) == (tmp_path / "model.py").read_bytes()
    (tmp_path / "digest_sizes.py").write_text("WIDTH = 8\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert b"WIDTH = 8" in code_bytes(settings)
    assert code_bytes(settings, includes_imports=False) == (tmp_path / "model.py").read_bytes()


def test_cached_folder_is_refilled_without_deleting_a_users_file():
    def write(directory):
        (directory / "a.txt").write_text("original")

    first = cached_folder("cohort", write)
    (first / "a.txt").write_text("damaged")
    assert (cached_folder("cohort", write) / "a.txt").read_text() == "original"
    (first / "manifest.csv").write_text("theirs")
    second = cached_folder("cohort", write)
    assert [path.name for path in second.glob("[!.]*")] == ["a.txt"]
    assert (first / "manifest.csv").read_text() == "theirs"
    assert cached_folder("cohort", pytest.fail) == second


def write_archive(path, members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, compression)
    return path


def test_archive_replaced_during_extraction_is_not_cached(tmp_path, monkeypatch):
    path = write_archive(tmp_path / "a.zip", {"a.txt": "1"})

    def hash_and_replace(path):
        digest = file_digest(path)
        write_archive(path, {"a.txt": "2"})
        return digest

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"a\.zip: it changed while"):
        patch.setattr(packed, "file_digest", hash_and_replace)
        packed.unzipped(path)
    write_archive(path, {"a.txt": "1"})
    assert (packed.unzipped(path) / "a.txt").read_text() == "1"


def test_archive_whose_damaged_directory_hides_a_member_is_refused(tmp_path):
    path = write_archive(tmp_path / "a.zip", {"a.txt": "1", "b.txt": "2"})
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = b"Exported by the archive."
    assert len(list(packed.unzipped(path).glob("*.txt"))) == 2
    content = bytearray(path.read_bytes())
    comment_length_offset = content.index(b"PK\x01\x02") + 32
    content[comment_length_offset] = 0xFF
    path.write_bytes(content)
    with pytest.raises(UserError, match="not a whole zip"):
        packed.unzipped(path)


@pytest.mark.parametrize(
    ("members", "compression", "message"),
    [
        ({"a.txt": "1"}, zipfile.ZIP_BZIP2, "a.txt is compressed with bzip2"),
        ({"a.txt": "1"}, zipfile.ZIP_LZMA, "a.txt is compressed with lzma"),
        ({"a/b": "1", "a/./b": "2"}, zipfile.ZIP_STORED, "two members of one name: a/b"),
        ({"a": "1", "a/b": "2"}, zipfile.ZIP_STORED, "two members of one name: a"),
        ({"a.txt": "0" * 2000}, zipfile.ZIP_DEFLATED, "2,000 bytes, and the cache has room for 1,000"),
    ],
)
def test_archive_is_refused_before_extraction(tmp_path, monkeypatch, members, compression, message):
    path = write_archive(tmp_path / "a.zip", members, compression)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=1000))
    monkeypatch.setattr(zipfile.ZipFile, "open", lambda *_, **__: pytest.fail("A member was extracted."))
    with pytest.raises(UserError, match=message):
        packed.unzipped(path)
