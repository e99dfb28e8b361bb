"""The Pitt corpus's Cookie Theft descriptions. Its other tasks were given almost only to patients."""

import re
from pathlib import Path

from ..interviewer import find_markup, read_transcript
from .download import LABELS, Download, Row

_PATH = re.compile(r"/(control|dementia)/cookie/(\d+)-\d+\.\w+$", re.IGNORECASE)


def read(download: Download) -> list[Row]:
    rows, by_folder = [], 0
    for path in download.recordings:
        if match := _PATH.search(path.as_posix()):
            known = _participant(path)
            by_folder += "label" not in known and match[1].lower() == "dementia"
            rows.append(download.row(path, match[2], "", {"label": match[1].lower(), **known}))
    if by_folder:
        download.notes.append(
            f"Labelled dementia by their folder alone, which also holds MCI and other cases: {by_folder} recordings."
        )
    controls, patients = ({row["subject"] for row in rows if (row["label"] == "control") == well} for well in (1, 0))
    if both := controls & patients:
        download.notes.append(f"Left out, being both a control and a patient: {', '.join(sorted(both))}.")
    return [row for row in rows if row["subject"] not in both]


def _participant(recording: Path) -> Row:
    """What the transcript's @ID line says. Its group is the diagnosis."""
    for path in find_markup(recording):
        transcript = read_transcript(path)
        for person in transcript.chat.participants():
            if person.code == transcript.participant_code:
                diagnosis = {"label": LABELS.get(person.group.lower(), person.group)} if person.group else {}
                return {"sex": person.sex or "", "age": str(person.age.years) if person.age else "", **diagnosis}
    return {}
