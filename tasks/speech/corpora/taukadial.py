"""TAUKADIAL: three recordings a subject."""

import re

from .download import LABELS, Download, Row

_NAME = re.compile(r"(taukdial-\d+)-\d")


def read(download: Download) -> list[Row]:
    found = {path: match[1] for path in download.recordings if (match := _NAME.fullmatch(path.stem.lower()))}
    if not found:
        return []
    training = download.people("groundtruth.csv", labels=LABELS)
    test = download.people("meta_test.csv", "testgroundtruth.csv", labels=LABELS)
    download.validate_disjoint(training=training, test=test)
    rows = []
    for path, subject in found.items():
        name = path.stem.lower()
        is_test = name in test or (name not in training and path.parent.name.lower() == "test")
        split, people = ("test", test) if is_test else ("train", training)
        rows.append(download.row(path, subject, split, people.get(name, {})))
    return rows
