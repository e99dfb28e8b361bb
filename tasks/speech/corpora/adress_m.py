"""ADReSS-M: English recordings to train on, and Greek ones to validate and test on."""

from .download import Download, Row


def read(download: Download) -> list[Row]:
    english = download.people("training-groundtruth.csv")
    sample, test = download.people("sample-gr-groundtruth.csv"), download.people("test-gr-groundtruth.csv")
    download.validate_disjoint(validation=sample, test=test)
    rows = []
    for path in download.recordings:
        name = path.stem.lower()
        if name.startswith("adrso") and english and path.parent.name.lower() not in ("ad", "cn"):
            rows.append(download.row(path, name, "train", {"site": "English", **english.get(name, {})}))
        elif name.startswith("madrs"):
            is_sample = name in sample or name.startswith("madrs-smpl") or "sample" in path.parent.name.lower()
            split, people = ("validation", sample) if is_sample and name not in test else ("test", test)
            rows.append(download.row(path, name, split, {"site": "Greek", **people.get(name, {})}))
    return rows
