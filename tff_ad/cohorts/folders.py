"""Reads a folder of class folders."""

import collections
import dataclasses
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path, PurePosixPath

import pandas as pd

from tff_ad.cohorts.labels import label_key
from tff_ad.cohorts.listing import SPLITS, Listing, is_junk, make_listing
from tff_ad.errors import UserError
from tff_ad.settings import MAX_FILES

# Names of a part of a study or of a person's files, and so of no person.
_NAMES_A_PART = re.compile(
    r"(?<![a-z])(ses(sion)?|visit|wave|batch|site|cent(re|er)|task|part|fold|run|take|day|month|year|time(point)?|baseline"
    r"|follow.?up|train(ing)?|test(ing)?|val(id(ation)?)?|orig(inal)?|aug(mented)?|slices?|im(g|ages?)|scans?"
    r"|rec(ordings?)?|audio|anat|t1w?|axial|coronal|sagittal)([ _.-]?\d+|[ _.-][a-z]\d*)?(?![a-z])",
    re.IGNORECASE,
)
_MOST_VISITS = 3
# Documents, tables, code and sidecars, which accompany data and are not examples themselves.
_COMPANION_FILE = re.compile(
    r"(readme|licen[cs]e|changes|changelog|citation|dicomdir|version|lockfile|(md5|sha\d+)sums?)(\.\w+)?"
    r"|.*\.(txt|md|rst|pdf|docx?|html?|log|csv|tsv|xlsx?|json|xml|ya?ml|toml|ini|cfg|py|ipynb|r|m|sh|md5|sha256"
    r"|hdr|hdr\.gz|bval|bvec|cha|textgrid|eaf|lab|srt|vtt)",
    re.IGNORECASE,
)


def walk(root: Path) -> Iterator[PurePosixPath]:
    """Every file below `root`, relative to it and in a fixed order. Follows links, but not in a circle."""

    def fail(error: OSError) -> None:
        raise UserError(f"{error.filename}: {error.strerror}.")

    above, entries = {str(root): {os.path.realpath(root)}}, 0
    for folder, subfolders, names in os.walk(root, onerror=fail, followlinks=True):
        entries += len(names) or 1
        if entries > MAX_FILES:
            raise UserError(f"{root} is over the limit of {MAX_FILES:,} files.")
        way = above.pop(folder)
        real = {name: os.path.realpath(f"{folder}/{name}") for name in subfolders if not is_junk(name)}
        subfolders[:] = sorted(name for name in real if real[name] not in way)
        above |= {os.path.join(folder, name): way | {real[name]} for name in subfolders}
        relative = PurePosixPath(os.path.relpath(folder, root))
        yield from (relative / name for name in sorted(names) if not is_junk(name))


def read_class_folders(root: Path, suffixes: Collection[str], is_part: Callable[[Path], bool]) -> Listing:
    """Takes CLASS/FILE or CLASS/SUBJECT/.../FILE, also inside train/ and test/."""
    paths = list(walk(root))
    units = {path: path.parent if is_part(root / path) else path for path in paths if len(path.parts) > 1}
    found = {path: unit for path, unit in units.items() if unit != path or path.name.lower().endswith(tuple(suffixes))}
    if not found:
        raise UserError(f"{root} has no manifest and no class folders with {', '.join(sorted(suffixes))} files.")
    in_splits = all(len(path.parts) > 2 and path.parts[0].lower() in SPLITS for path in found)
    # train/ and test/ may spell a class differently.
    labels = sorted({unit.parts[in_splits] for unit in found.values()}, reverse=True)
    spellings = {label_key(label): label for label in labels}
    spelled = {label: spellings[label_key(label)] for label in labels}
    below_split = {unit: (spelled[unit.parts[in_splits]], *unit.parts[in_splits + 1 :]) for unit in found.values()}
    has_subjects = any(len(parts) > 2 for parts in below_split.values())
    rows = [
        {
            "path": str(unit),
            "label": parts[0],
            "subject": "/".join(parts[:2]) if has_subjects else "",
            "split": SPLITS[unit.parts[0].lower()] if in_splits else "",
        }
        for unit, parts in below_split.items()
    ]
    unread_paths = [path for path in paths if path not in found]
    notes = []
    if companions := [path for path in unread_paths if _COMPANION_FILE.fullmatch(path.name)]:
        notes.append(f"Documents, tables and sidecar files: {len(companions)}, as {companions[0]}.")
    unsupported_paths = [path for path in unread_paths if not _COMPANION_FILE.fullmatch(path.name)]
    doubt = _doubt_of_subject_folders(list(below_split.values()), in_splits) if has_subjects else ""
    return dataclasses.replace(
        make_listing(root, rows, notes),
        split_by_file=True,
        subjects_are_folders=has_subjects,
        doubt=doubt,
        unsupported_files=_list_unsupported_files(unsupported_paths, in_splits, suffixes),
    )


def _list_unsupported_files(paths: Sequence[PurePosixPath], in_splits: bool, suffixes: Collection[str]) -> pd.DataFrame:
    """Returns `Listing.unsupported_files`. `in_splits` is True if the class directories are one level down."""
    rows = []
    for path in paths:
        if len(path.parts) > 1 + in_splits:
            rows.append((str(path), path.parts[in_splits], f"its extension is none of {', '.join(sorted(suffixes))}"))
        else:
            rows.append((str(path), "", "it is in no class directory"))
    return pd.DataFrame(rows, columns=["path", "label", "cause"])


def _doubt_of_subject_folders(paths: Sequence[tuple[str, ...]], in_splits: bool) -> str:
    """Why the folders inside the class folders may not be one a person, or "". Each path starts at its class."""
    loose, deep = (["/".join(parts) for parts in paths if (len(parts) > 2) == inside] for inside in (False, True))
    if loose:
        return (
            f"Some files lie loose in a class folder ({len(loose)}, as {loose[0]}), "
            f"and others in folders below it ({len(deep)}, as {deep[0]})."
        )
    shallowest = {parts[0]: parts for parts in sorted(paths, key=len, reverse=True)}.values()
    if len({len(parts) for parts in shallowest}) > 1:
        depths = "; ".join(f"{len(parts) - 2} in {'/'.join(parts)}" for parts in sorted(shallowest))
        return f"The classes have unequal depths of folders, so it is unclear which are people: {depths}."

    folders = sorted({parts[:2] for parts in paths})
    for label, name in folders:
        if _NAMES_A_PART.fullmatch(name):
            return f"The folder {label}/{name} is named like a part of a study, and not like a person."
    classes_of = collections.defaultdict(set)
    for label, name in folders:
        classes_of[name.casefold()].add(label)
    for name, labels in classes_of.items():
        if len(labels) > 1:
            return (
                f"There is a folder {name} in {' and in '.join(sorted(labels))}, which may be one person. "
                f"If such folders are different people, add --subject_pattern='^{'[^/]+/' * in_splits}([^/]+/[^/]+)'."
            )
    return _doubt_of_visits(folders) or _doubt_of_recurring_names(paths)


def _doubt_of_visits(folders: Sequence[tuple[str, ...]]) -> str:
    """Many beginnings with a few endings, as in P01_a and P01_b, look like people with visits."""
    by_beginning, endings = collections.defaultdict(list), set()
    for label, name in folders:
        match = re.fullmatch(r"(.*\d.*)[ _.-](.+)", name.casefold())
        by_beginning[match[1] if match else name.casefold()].append(f"{label}/{name}")
        endings.add(match[2] if match else "")
    for first, *others in by_beginning.values():
        if others and len(endings) < len(by_beginning):
            return f"The folders {first} and {others[0]} may be visits of one person."
    return ""


def _doubt_of_recurring_names(paths: Sequence[tuple[str, ...]]) -> str:
    """A few folders that each hold the same many names look like visits that each hold the same people."""
    holders = collections.defaultdict(set)
    for label, folder, name, *_ in paths:
        for word in _words(name.partition(".")[0]):
            holders[label, word].add(folder)
    id_shapes = {_shape(word) for folder in {parts[1] for parts in paths} for word in _words(folder)}
    for (label, word), folders in sorted(holders.items()):
        if not word.isdecimal() and _shape(word) in id_shapes and (strangers := [f for f in folders if word not in f]):
            return f"{word} looks like a subject folder's name, but lies inside {label}/{min(strangers)}."

    # The two longest of many numbered series also share names, so only those count that their whole kind's folders do.
    by_kind = collections.defaultdict(list)
    for (label, word), folders in sorted(holders.items()):
        by_kind[label, re.sub(r"\d+", "0", word) if re.search(r"\d", word) else ""].append((word, folders))
    for (label, kind), names in by_kind.items():
        everywhere = set().union(*(folders for _, folders in names))
        recurring = [word for word, folders in names if folders == everywhere]
        # Among many folders, bare numbers are those of each person's slices or sentences.
        if 1 < len(everywhere) < len(recurring) and (kind != "0" or len(everywhere) <= _MOST_VISITS):
            return (
                f"{len(recurring)} names, such as {recurring[0]}, recur in {label}/{min(everywhere)} and "
                f"{label}/{max(everywhere)}, so those may be the people."
            )
    return ""


def _shape(word: str) -> str:
    return re.sub(r"\d", "0", word)


def _words(name: str) -> set[str]:
    """A name, and the parts of it that could be an id."""
    plain = _NAMES_A_PART.sub("", name).strip(" _-")
    return {plain, *(word for word in re.split(r"[ _-]", plain) if re.search(r"\d", word))} - {""}
