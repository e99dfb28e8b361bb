"""ADReSS 2020: whole recordings, or the chunks cut from them."""

import re
from pathlib import Path

from tff_ad.errors import UserError

from ..audio import stated_seconds
from .download import LABELS, Download, Row

_NAME = re.compile(r"(S\d{3})((?:-\d+)*)")
_FOLDERS = frozenset({"cc", "cd", "full_wave_enhanced_audio", "normalised_audio-chunks"})
_TABLES = ("cc_meta_data.txt", "cd_meta_data.txt", "meta_data.txt", "meta_data_test.txt", "test_results.txt")
_DROPPED_BY_THE_PAPER = 4


def read(download: Download) -> list[Row]:
    found = [path for path in download.recordings if _NAME.fullmatch(path.stem) and _folder(path) in _FOLDERS]
    full, chunks = ([path for path in found if ("-" in path.stem) == is_chunk] for is_chunk in (False, True))
    chosen = (chunks or full) if download.options.adress_audio == "chunks" else (full or chunks)
    if not chosen:
        return []
    if download.options.adress_audio == "chunks" and not chunks:
        raise UserError(f"--adress_audio=chunks: {download.root} holds only ADReSS 2020's whole recordings.")
    if chosen is chunks:
        download.notes.append("The chunks are read. They lack the long pauses, and may hold the interviewer.")
    if download.options.adress_subset == "paper":
        training = [path for path in full if _folder(path) in LABELS]
        if len(training) <= _DROPPED_BY_THE_PAPER:
            raise UserError("--adress_subset=paper needs the whole recordings of ADReSS's training set.")
        kept = {path.stem for path in sorted(training, key=_seconds)[_DROPPED_BY_THE_PAPER:]}
        chosen = [path for path in chosen if path.stem[:4] in kept]
    people, rows = download.people(*_TABLES), []
    for path in chosen:
        subject, label = path.stem[:4], LABELS.get(_folder(path))
        known = people.get(subject.lower(), {})
        if label and known.get("label", label) != label:
            raise UserError(f"{path} is in the folder of {label}, but a table labels {subject} {known['label']}.")
        rows.append(download.row(path, subject, _get_split(path), known | ({"label": label} if label else {})))
    return rows


def _get_split(path: Path) -> str:
    """The split that the nearest directory names. Without one, only the training set has class directories."""
    for directory in path.parents[:3]:
        if directory.name.lower() in ("train", "test"):
            return directory.name.lower()
    return "train" if _folder(path) in LABELS else "test"


def _folder(path: Path) -> str:
    return path.parent.name.lower()


def _seconds(path: Path) -> float:
    try:
        return stated_seconds(path)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
