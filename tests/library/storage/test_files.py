"""No write deletes or overwrites a file that tff-ad did not create."""

import errno
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tff_ad.errors import UserError
from tff_ad.storage.files import replacing, require_vacant, write_json
from tff_ad.storage.history import History
from tff_ad.storage.run_folder import RunFolder, claimed


def write_files(directory, contents):
    for name, text in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_text() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("exists", [False, True])
def test_replacing_keeps_files_created_while_it_writes(tmp_path, exists):
    target = tmp_path / "out"
    if exists:
        target.mkdir()
    with replacing(require_vacant(target)) as partial:
        write_files(partial, {"data.json": "ours", "pages/1.png": "ours"})
        write_files(target, {"notes.txt": "theirs", "pages/notes.txt": "theirs"})
    assert read_files(tmp_path) == {
        "out/data.json": "ours",
        "out/pages/1.png": "ours",
        "out/notes.txt": "theirs",
        "out/pages/notes.txt": "theirs",
    }


@pytest.mark.parametrize("conflict", ["out/b.json", "out/b.json/notes.txt", "out/pages", "out/pages/1.png", "out"])
def test_replacing_raises_and_changes_nothing_when_name_is_taken(tmp_path, conflict):
    with pytest.raises(UserError, match="Nothing was written"), replacing(tmp_path / "out") as partial:
        write_files(partial, {"a.json": "ours", "b.json": "ours", "pages/1.png": "ours"})
        write_files(tmp_path, {conflict: "theirs"})
    assert read_files(tmp_path) == {conflict: "theirs"}


def test_replacing_deletes_only_files_that_match_owned_patterns(tmp_path):
    target = tmp_path / "q[5]"
    write_files(target, {"roc.svg": "old", "stale.svg": "old", "roc-edited.svg": "theirs"})
    with replacing(target, owned_patterns=["roc.svg", "stale.svg"]) as partial:
        write_files(partial, {"roc.svg": "new"})
    assert read_files(target) == {"roc.svg": "new", "roc-edited.svg": "theirs"}


def test_replacing_removes_its_files_when_interrupted_between_moves(tmp_path, monkeypatch):
    replace = Path.replace

    def interrupt_second_move(source, destination):
        if source.name == "b":
            raise KeyboardInterrupt
        replace(source, destination)

    monkeypatch.setattr(Path, "replace", interrupt_second_move)
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path) as partial:
        write_files(partial, {"a/1": "ours", "b": "ours"})
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("sibling", [".data.json.partial", ".data.json.partial/content/notes.txt"])
def test_write_json_keeps_foreign_partial_sibling(tmp_path, sibling):
    write_files(tmp_path, {sibling: "theirs"})
    write_json(tmp_path / "data.json", 1)
    assert read_files(tmp_path) == {sibling: "theirs", "data.json": "1\n"}


@pytest.mark.parametrize("exists", [False, True])
def test_require_vacant_raises_while_another_command_writes(tmp_path, exists):
    target = tmp_path / "out"
    if exists:
        target.mkdir()
    with replacing(require_vacant(target)) as partial:
        write_files(partial, {"summary.json": "first"})
        with pytest.raises(UserError, match="in use by another command"):
            require_vacant(target)
    assert read_files(tmp_path) == {"out/summary.json": "first"}


def test_second_of_two_overlapping_writes_raises(tmp_path):
    target = tmp_path / "out"
    with pytest.raises(UserError, match=r"summary\.json"), replacing(target) as slower:
        write_files(slower, {"summary.json": "slower"})
        with replacing(target) as faster:
            write_files(faster, {"summary.json": "faster"})
    assert read_files(tmp_path) == {"out/summary.json": "faster"}


KILLED_WRITER = """
import os, pathlib, sys
from tff_ad.storage.staging import stage_output
with stage_output(pathlib.Path(sys.argv[1])) as partial:
    partial.mkdir()
    (partial / "incomplete").touch()
    os._exit(0)
"""


@pytest.mark.parametrize("exists", [False, True])
def test_replacing_removes_what_a_killed_command_staged(tmp_path, exists):
    target = tmp_path / "out"
    if exists:
        target.mkdir()
    subprocess.run([sys.executable, "-c", KILLED_WRITER, target], check=True)
    assert list(tmp_path.rglob("incomplete"))
    with replacing(require_vacant(target)) as partial:
        write_files(partial, {"data.json": "ours"})
    assert set(tmp_path.rglob("*")) == {target, target / "data.json"}


def test_replacing_fills_mount_point_and_keeps_private_content_private(tmp_path, monkeypatch):
    mount_point = tmp_path / "mount"
    (mount_point / "lost+found").mkdir(parents=True)
    mount_point.chmod(0o755)
    replace = Path.replace

    def replace_within_file_system(source, destination):
        if destination == mount_point or mount_point not in source.parents:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        replace(source, destination)

    monkeypatch.setattr(Path, "replace", replace_within_file_system)
    with replacing(require_vacant(mount_point)) as partial:
        partial.mkdir(mode=0o700)
        write_files(partial, {"slice.png": "ours", "kit/own.key": "ours"})
    modes = {name: stat.S_IMODE((mount_point / name).stat().st_mode) for name in (".", "slice.png", "kit")}
    assert modes == {".": 0o755, "slice.png": 0o600, "kit": 0o700}


@pytest.mark.parametrize("name", ["sites.json", "ledger.json", ".lock", "download.partial"])
def test_claimed_raises_for_foreign_file_with_a_name_of_ours(tmp_path, name):
    write_files(tmp_path, {name: '{"hospital": "A"}'})
    with pytest.raises(UserError, match="is not a run folder"), claimed(tmp_path, tmp_path / "run.json", "run"):
        pass
    assert read_files(tmp_path) == {name: '{"hospital": "A"}'}


@pytest.mark.parametrize("run_name", ["run", "q[5]", os.fsdecode(b"r\xe9sultats")], ids=ascii)
def test_history_replaces_only_its_own_event_file(tmp_path, run_name):
    events_directory = tmp_path / run_name / "events"
    foreign_files = {"notes.txt": "theirs", "finetuning/events.out.tfevents.1.host": "", "events.out.tfevents.1.h": ""}
    write_files(events_directory, foreign_files)
    rows = [{"round": number, "examples": 10 * number} for number in (1, 2, 3)]
    History(RunFolder(events_directory.parent), rows).close()
    History(RunFolder(events_directory.parent), rows[:2]).close()
    (event_file,) = events_directory.glob("*.tff-ad")
    event_file = event_file.rename(tmp_path / event_file.name)
    assert [event.value for event in EventAccumulator(str(event_file)).Reload().Scalars("examples")] == [10, 20]
    assert read_files(events_directory) == foreign_files
