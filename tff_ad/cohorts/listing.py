"""The one table that every reader produces."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path

import pandas as pd

from tff_ad.settings import MANIFEST_COLUMNS

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_JUNK = frozenset({"__macosx", "thumbs.db", "desktop.ini"})
_LATIN_1_BY_SURROGATE = {0xDC00 + byte: byte for byte in range(0x80, 0x100)}


@dataclasses.dataclass(frozen=True)
class Listing:
    """Files and what is known of them before any is opened.

    Attributes:
      root: The folder that paths are relative to.
      files: Text in `MANIFEST_COLUMNS`. Unknown is "".
      notes: What the user should know about how the data was read.
      family: Names a group of corpora that may hold the same people under different ids.
      split_by_file: True if the split in `files` may have been drawn without regard to people.
      corpus: Its name, if the task knows it.
      from_table: True if a table was read, with the task's `columns`.
      subjects_are_folders: True if `subject` is only a reading of the folders.
      doubt: Why `subject`, or the lack of it, cannot be trusted; or "".
      repeats_people: True if a column that may name the people has one on several rows.
      visits_without_files: The `subject`, `visit` and `label` of other visits, which tell how a person fared.
      other_columns: The rest of a manifest, indexed by path.
      unsupported_files: The `path`, `label` and `cause` of each file that may be data but cannot be listed as such.
    """

    root: Path
    files: pd.DataFrame
    notes: tuple[str, ...] = ()
    family: str = ""
    split_by_file: bool = False
    corpus: str = ""
    from_table: bool = False
    subjects_are_folders: bool = False
    doubt: str = ""
    repeats_people: bool = False
    visits_without_files: pd.DataFrame | None = None
    other_columns: pd.DataFrame = dataclasses.field(default_factory=pd.DataFrame)
    unsupported_files: pd.DataFrame = dataclasses.field(
        default_factory=lambda: pd.DataFrame(columns=["path", "label", "cause"])
    )


def make_listing(root: Path, rows: Iterable[Mapping[str, str]], notes: Iterable[str] = (), family: str = "") -> Listing:
    """Sorts by path, so that the order of a manifest's rows does not change a run."""
    files = pd.DataFrame(list(rows), columns=MANIFEST_COLUMNS, dtype=object).fillna("")
    return Listing(root, files.sort_values("path", ignore_index=True), tuple(notes), family)


def decode_name(name: str) -> str:
    """Returns a `name` taken from a path with each byte that is not UTF-8 read as Latin-1.

    Python holds such bytes as surrogates, and pandas groups all strings that have one as a single value.
    """
    return name if name.isascii() else name.translate(_LATIN_1_BY_SURROGATE)


def files_of(path: Path) -> list[Path]:
    """The file itself, or the files of a folder that counts as one, such as a DICOM series."""
    return sorted(e for e in path.iterdir() if e.is_file() and not is_junk(e.name)) if path.is_dir() else [path]


def is_junk(name: str) -> bool:
    """True for what operating systems leave in folders."""
    return name.startswith(".") or name.lower() in _JUNK


def missing(path: Path) -> str:
    """Why a path that should be a file or folder is none."""
    return "a link to content that is not there (git annex get fetches it)" if path.is_symlink() else "no such file"
