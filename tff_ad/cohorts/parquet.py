"""Reads Parquet files with a row an image, as the Hugging Face hub holds them."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import pyarrow
import pyarrow.parquet

from tff_ad.cohorts.listing import SPLITS, Listing
from tff_ad.cohorts.manifest import ALIASES, listing_of
from tff_ad.cohorts.packed import refuse_large
from tff_ad.cohorts.preparation import file_digest
from tff_ad.errors import UserError, listed
from tff_ad.storage.cache import cached_folder
from tff_ad.storage.inputs import require_unchanged
from tff_ad.storage.tables import Records, find_columns

_MAX_BATCH_ROWS = 256
_MAX_BATCH_BYTES = 1 << 30
_DIRECTORY_NAME = re.compile(r"[^./\0][^/\0]{0,254}")


def get_file_splits(paths: Sequence[Path]) -> list[str]:
    """Returns the split that the name of each of the `paths` states, or "" if it states none or several."""
    splits = []
    for path in paths:
        stated = {SPLITS[word] for word in re.findall(r"[a-z]+", path.stem.lower()) if word in SPLITS}
        splits.append(stated.pop() if len(stated) == 1 else "")
    return splits


def read_parquet(
    paths: Sequence[Path],
    splits: Sequence[str],
    columns: Mapping[str, str],
    numbered_classes: Sequence[str],
    numbered_classes_digests: Collection[str] = (),
) -> Listing:
    """Unpacks the column `image` into the cache. The other columns are a manifest's.

    Args:
      paths: The Parquet files.
      splits: The split of each file's rows, or "". A column named split takes precedence.
      columns: The value of `--columns`, by the name that a column takes.
      numbered_classes: The names of the labels 0, 1, ... in a file whose metadata has none.
      numbered_classes_digests: If not empty, the SHA-256 of each file that `numbered_classes` applies to.
    """
    if len({path.stem for path in paths}) < len(paths):
        raise UserError("Several Parquet files have one name, so they may be copies. Name one folder of them.")
    if len(set(splits)) == 1 or columns.get("split") == "":
        splits = [""] * len(paths)
    try:
        tables = [_Table(path, columns, numbered_classes, numbered_classes_digests) for path in paths]
        has_split_column = all("split" in table.columns for table in tables)
        if any(splits) and not all(splits) and not has_split_column:
            unnamed_paths = [path for path, split in zip(paths, splits, strict=True) if not split]
            raise UserError(
                "The names of these Parquet files, unlike the others, do not state one of train, validation and test. "
                f"Rename them, or ignore the split with --columns=split:none.{listed(unnamed_paths)}"
            )
        rows = [table.rows(split) for table, split in zip(tables, splits, strict=True)]
        all_records = [record for records in rows for record in records]
        image_paths = [row["path"] for _, row in all_records]
        content = ascii([[table.digest for table in tables], sorted(columns.items()), image_paths])
        name = f"parquet-{hashlib.sha256(content.encode()).hexdigest()[:16]}"
        root = cached_folder(name, functools.partial(_unpack_images, tables, rows))
    except (pyarrow.ArrowException, json.JSONDecodeError, AttributeError, KeyError, TypeError):
        names = " or ".join(map(str, paths))
        raise UserError(f"{names} is not a whole Parquet file with the columns image and label.") from None
    listing = listing_of(paths[0], root, all_records, columns, "row")
    # A split that only the files' names give may have been drawn image by image.
    return dataclasses.replace(listing, split_by_file=not has_split_column)


class _Table:
    def __init__(
        self, path: Path, chosen: Mapping[str, str], numbered_classes: Sequence[str], digests: Collection[str]
    ) -> None:
        self.path = path
        with _prefix_errors(path):
            self.digest = file_digest(path)
        # As bytes, because pyarrow cannot encode a path that is not UTF-8.
        self._file = pyarrow.parquet.ParquetFile(pyarrow.OSFile(os.fsencode(path)))
        groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
        group_sizes = [group.total_byte_size for group in groups]
        refuse_large(path, self._file.metadata.num_rows, sum(group_sizes))
        # With dictionary encoding, every row of a group may decode to the size of the whole group.
        self._batch_size = max(1, min(_MAX_BATCH_ROWS, _MAX_BATCH_BYTES // max([1, *group_sizes])))
        schema = self._file.schema_arrow
        for name in chosen.values():
            if name and name not in map(str.lower, schema.names):
                raise UserError(f"--columns: {path} has no column {name}.")
        found = find_columns(path, schema.names, ALIASES, {"path": "image", **chosen})
        self._image = schema.names[found.pop("path")]
        self.columns = {name: schema.names[n] for name, n in found.items() if not schema.types[n].num_fields}
        about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        names = about.get("info", {}).get("features", {}).get(self.columns["label"], {}).get("names")
        numbered = pyarrow.types.is_integer(schema.field(self.columns["label"]).type)
        # A column that the user picked keeps its numbers.
        if not names and "label" not in chosen and (not digests or self.digest in digests):
            names = numbered_classes
        self._classes = dict(enumerate(names or ())) if numbered else {}

    def rows(self, split: str) -> Records:
        records = []
        for number, cells in enumerate(self._file.read(list(set(self.columns.values()))).to_pylist(), 1):
            row = {name: _text(cells[column]) for name, column in self.columns.items()}
            label = self._classes.get(cells[self.columns["label"]], row["label"])
            class_directory = label if _DIRECTORY_NAME.fullmatch(label) else "label"
            path = f"{split + '/' if split else ''}{class_directory}/{self.path.stem}-row{number}.jpg"
            records.append((number, {"split": split, **row, "label": label, "path": path}))
        return records

    def read_images(self) -> Iterator[bytes]:
        """Yields each row's image. Raises `UserError` at the end if the file no longer has its `digest`."""
        with (
            _prefix_errors(self.path),
            require_unchanged(self.path, self.digest, functools.partial(file_digest, self.path)),
        ):
            for batch in self._file.iter_batches(self._batch_size, columns=[self._image]):
                for cell in batch[0].to_pylist():
                    yield (cell["bytes"] if isinstance(cell, dict) else cell) or b""


def _unpack_images(tables: Sequence[_Table], rows: Sequence[Records], directory: Path) -> None:
    """Writes the image of each of the `rows` of the `tables` to its path in `directory`."""
    byte_count = 0
    for table, records in zip(tables, rows, strict=True):
        for (_, row), image in zip(records, table.read_images(), strict=True):
            byte_count += len(image)
            refuse_large(table.path, len(records), byte_count)
            target = directory / row["path"]
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(image)


@contextlib.contextmanager
def _prefix_errors(path: Path) -> Iterator[None]:
    """Adds `path` to a `UserError` that has the cause alone."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{path}: {error}.") from None


def _text(cell: object) -> str:
    return "" if cell is None or cell != cell else str(cell).strip()
