"""Finds and reads the tables that come with an archive."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tff_ad.cohorts.listing import is_junk
from tff_ad.errors import UserError
from tff_ad.storage.tables import HeaderNotFoundError, Records

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")


class TableFinder(NamedTuple):
    """The tables anywhere `inside` an archive's directory, and those directly `beside` it."""

    inside: list[Path]
    beside: list[Path]

    def read_tables(self, read: Callable[[Path], Records], name_patterns: Sequence[str]) -> dict[Path, Records]:
        """The records of one kind of table, by path.

        Args:
          read: Reads a table of this kind, or raises `HeaderNotFoundError`.
          name_patterns: What the archive calls such tables, the most authoritative first. If no name matches,
            any table with the right columns is taken.
        """
        for pattern in name_patterns:
            for tables in self:
                if named := [table for table in tables if re.search(pattern, table.name, re.IGNORECASE)]:
                    # If all lack the columns, the first one's error says which.
                    return _read_matching(read, named) or {named[0]: read(named[0])}
        return _read_matching(read, self.inside) or _read_matching(read, self.beside)


def find_tables(root: Path, paths: Iterable[PurePosixPath]) -> TableFinder:
    """`paths` are all the files below `root`, relative to it."""
    inside = [root / path for path in paths if _is_table(path.name)]
    beside = [path for path in sorted(root.parent.glob("*")) if _is_table(path.name) and path.is_file()]
    return TableFinder(inside, beside)


class RowMerger:
    """Collects the rows of one or more tables by key, and refuses two that contradict each other."""

    def __init__(self) -> None:
        self.rows: dict[tuple[str, ...], dict[str, str]] = {}
        self._locations: dict[tuple[tuple[str, ...], str], str] = {}

    def add_row(self, key: tuple[str, ...], values: Mapping[str, str], location: str) -> None:
        """An empty one of the `values` contradicts nothing. `location` names the table and the line."""
        row = self.rows.setdefault(key, {})
        for name, value in values.items():
            if not row.get(name):
                row[name] = value
                self._locations[key, name] = location
            elif value and not _is_same_value(value, row[name]):
                raise UserError(
                    f"{location}: the {name} of {' '.join(filter(None, key))} is {value}, but {row[name]} in "
                    f"{self._locations[key, name]}. Correct or remove one of the two rows."
                )


def _is_same_value(first: str, second: str) -> bool:
    return first.casefold().removesuffix(".0") == second.casefold().removesuffix(".0")


def _is_table(name: str) -> bool:
    return name.lower().endswith(TABLE_SUFFIXES) and not is_junk(name) and not name.startswith("~$")


def _read_matching(read: Callable[[Path], Records], tables: Iterable[Path]) -> dict[Path, Records]:
    records = {}
    for table in tables:
        try:
            records[table] = read(table)
        except HeaderNotFoundError:
            continue
    return records
