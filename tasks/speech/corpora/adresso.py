"""ADReSSo 2021, the diagnosis task."""

import re

from tff_ad.errors import UserError

from .download import LABELS, Download, Row

# The progression task's recordings are named adrsp and adrspt.
_TRAINING_NAME = re.compile(r"adrso\d+", re.IGNORECASE)
_TEST_NAME = re.compile(r"adrsdt\d+", re.IGNORECASE)


def read(download: Download) -> list[Row]:
    training = [
        path
        for path in download.recordings
        if _TRAINING_NAME.fullmatch(path.stem) and path.parent.name.lower() in ("ad", "cn")
    ]
    test = [
        path
        for path in download.recordings
        if _TEST_NAME.fullmatch(path.stem) and path.parent.as_posix().lower().endswith("/test-dist/audio")
    ]
    if not (training or test):
        return []
    people = download.people("task1.csv", "test_results_task1_groundtruth.csv")
    rows = [download.row(path, path.stem, "test", people.get(path.stem.lower(), {})) for path in test]
    for path in training:
        label = LABELS[path.parent.name.lower()]
        if (table_label := people.get(path.stem.lower(), {}).get("label", label)) != label:
            raise UserError(f"{path} is in the folder of {label}, but a table labels it {table_label}.")
        rows.append(download.row(path, path.stem, "train", {"label": label}))
    return rows
