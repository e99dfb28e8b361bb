"""What the adapters share: a download's recordings, and its tables of people."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Mapping
from pathlib import Path

from tff_ad.cohorts.folders import walk
from tff_ad.cohorts.listing import Listing, make_listing
from tff_ad.errors import UserError, listed
from tff_ad.storage.tables import Records, read_table

from .. import SpeechOptions
from ..audio import SUFFIXES

Row = dict[str, str]
LABELS = {
    **dict.fromkeys(("cc", "cn", "nc", "control"), "control"),
    **dict.fromkeys(("cd", "ad", "probablead"), "AD"),
    "mci": "MCI",
}
# Only the ADReSS challenges define numeric codes.
ADRESS_LABELS = LABELS | {"0": "control", "1": "AD"}
_COLUMNS = {
    **dict.fromkeys(("adressfname", "addressfname", "tkdname"), "id"),
    **dict.fromkeys(("dx", "diagnosis"), "label"),
    "gender": "sex",
}


class Download:
    """Paths are absolute, so that an adapter also sees the folders above the one that the user named."""

    def __init__(self, root: Path, options: SpeechOptions, columns: Mapping[str, str]) -> None:
        self.root, self.options = root, options
        self._chosen = {"id" if name == "subject" else name: own for name, own in columns.items()}
        self._has_chosen = False
        self._files = [root / path for path in walk(root)]
        self.recordings = [path for path in self._files if path.suffix.lower() in SUFFIXES]
        self.notes: list[str] = []

    def people(self, *names: str, labels: Mapping[str, str] = ADRESS_LABELS) -> dict[str, Row]:
        """The `label`, `sex` and `age` that the tables of these `names` give, by lower-case id.

        `labels` maps each lower-case diagnosis that the corpus uses to its class.
        """
        people: dict[str, Row] = {}
        for path in (path for path in self._files if path.name.lower() in names):
            for line, row in self._read(path):
                if label := re.sub(r"[.,]0*$", "", row.get("label", "")):
                    if label.lower() not in labels:
                        raise UserError(
                            f"{path}, line {line}: {label} is not a known diagnosis ({', '.join(labels)}). "
                            "Correct it, or name the column of diagnoses with --columns=label:COLUMN."
                        )
                    row["label"] = labels[label.lower()]
                if not row["id"]:
                    raise UserError(f"{path}, line {line}: no id.")
                for name in filter(row.get, ("label", "sex", "age")):
                    person = people.setdefault(Path(row["id"]).stem.lower(), {})
                    if person.setdefault(name, row[name]).lower() != row[name].lower():
                        raise UserError(f"{path}, line {line}: {row['id']} is also listed with another {name}.")
        return people

    def _read(self, path: Path) -> Records:
        """With the user's `--columns`, if this is a table that has them."""
        if self._chosen:
            with contextlib.suppress(UserError):
                records = read_table(path, ("id",), _COLUMNS, self._chosen)
                self._has_chosen = True
                return records
        return read_table(path, ("id",), _COLUMNS)

    def validate_disjoint(self, **people_by_split: Mapping[str, Row]) -> None:
        """Raises `UserError` if the tables of two splits list the same id."""
        for first, second in itertools.combinations(people_by_split, 2):
            if shared_ids := sorted(people_by_split[first].keys() & people_by_split[second].keys()):
                raise UserError(f"{self.root}: its {first} and {second} tables both list:{listed(shared_ids)}")

    def row(self, recording: Path, subject: str, split: str, known: Row) -> Row:
        return {"label": "", **known, "path": str(recording.relative_to(self.root)), "subject": subject, "split": split}

    def listing(self, corpus: str, rows: list[Row], family: str) -> Listing:
        labelled = [row for row in rows if row["label"]]
        unlabelled = [row for row in rows if not row["label"]]
        # A test set without any labels is how the challenges were released. Other gaps are mistakes.
        if unlabelled and (not labelled or {row["split"] for row in unlabelled} & {row["split"] for row in labelled}):
            paths = [row["path"] for row in unlabelled]
            raise UserError(f"{self.root} holds {corpus}, but no table in it labels these:{listed(paths)}")
        notes = [f"Read as {corpus}.", *self.notes]
        if unlabelled:
            notes.append(
                f"Left out, as no table labels them: {len(unlabelled)} recordings, as {unlabelled[0]['path']}."
            )
        if unread := sorted(set(self.recordings) - {self.root / row["path"] for row in rows}):
            notes.append(f"Other recordings, not read: {len(unread)}, as {unread[0].relative_to(self.root)}.")
        return dataclasses.replace(
            make_listing(self.root, labelled, notes, family), corpus=corpus, from_table=self._has_chosen
        )
