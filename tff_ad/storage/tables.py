"""Reads a table as people save it."""

import contextlib
import csv
import io
import itertools
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

from bs4.dammit import UnicodeDammit

from tff_ad.errors import UserError
from tff_ad.settings import MAX_FILES

Rows = Iterator[tuple[int, list[str]]]
Records = list[tuple[int, dict[str, str]]]
_HeaderFinder = Callable[[Rows], list[str] | None]
_RecordReader = Callable[[list[str], Rows], Records]
MAX_BYTES = 100_000_000
_MISSING = frozenset({"na", "n/a", "#n/a", "nan", "null"})
_HEADER_WITHIN_ROWS = 50
_SEPARATORS = ",;\t|"


class HeaderNotFoundError(UserError):
    """No row of the table names the required columns."""


def read_table(
    path: Path,
    required: Collection[str],
    aliases: Mapping[str, str] | None = None,
    chosen: Mapping[str, str] | None = None,
    hint: str = "",
) -> Records:
    """Each row's line number and its cells by lower-case column name. A missing value is "".

    The header is the first row that holds all the `required` and `chosen` columns, under any usual separator.
    In a workbook, all sheets with such a header must have the same rows.
    `aliases` and `chosen` are as for `find_columns`. `hint` is the way on if there is no such row.
    """
    _refuse_large(path, path.stat().st_size)
    aliases, chosen = aliases or {}, chosen or {}
    wanted = list(dict.fromkeys(filter(None, [*(chosen.get(name, name) for name in required), *chosen.values()])))

    def find_header(rows: Rows) -> list[str] | None:
        for _, cells in itertools.islice(rows, _HEADER_WITHIN_ROWS):
            names = [cell.lower() for cell in cells]
            if set(wanted) <= {*names, *map(aliases.get, names)}:
                return cells
        return None

    def read_records(header: list[str], rows: Rows) -> Records:
        return _records(path, find_columns(path, header, aliases, chosen), len(header), rows)

    read = _read_workbook if path.suffix.lower() == ".xlsx" else _read_delimited
    records = read(path, find_header, read_records)
    if records is not None:
        return records
    problem = f"{path} is not a text or xlsx table with a header row that names {' and '.join(wanted)}."
    raise HeaderNotFoundError(f"{problem} {hint}".strip())


def find_columns(
    path: Path, header: Sequence[str], aliases: Mapping[str, str], chosen: Mapping[str, str]
) -> dict[str, int]:
    """Each column's position, by the name to use.

    Args:
      path: The table, for messages.
      header: Its columns' own names.
      aliases: Maps usual other names of a column to the one to use.
      chosen: Maps a name to use to the user's column, or to "" for none. It overrules the other two.
    """
    positions: dict[str, int] = {}
    for position, own in enumerate(name.lower() for name in header):
        usual = aliases.get(own, own)
        picked = [name for name, column in chosen.items() if own and column == own]
        for name in picked or ([usual] if own and usual not in chosen else []):
            if positions.setdefault(name, position) != position:
                both = f"{header[positions[name]]} and {header[position]}"
                raise UserError(f"{path} has two columns for {name}: {both}. Rename one, or pick one with --columns.")
    return positions


def _read_delimited(path: Path, find_header: _HeaderFinder, read_records: _RecordReader) -> Records | None:
    """Returns the records under the separator with which `find_header` succeeds, or None."""
    # A byte-order mark, else these in order. Statistical detection takes short UTF-8 files for other encodings.
    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    # With an empty line after it, an unclosed quote on the last line also spans several lines.
    lines = io.StringIO(text + "\n\n", newline="").readlines()
    quote_errors = []
    for separator in _SEPARATORS:
        rows = _filled(_parse_lines(path, lines, separator))
        try:
            header = find_header(rows)
        except UserError as error:
            # Quotes may be unbalanced only because the separator is the wrong one.
            quote_errors.append(error)
            continue
        if header:
            return read_records(header, rows)
    if len(quote_errors) == len(_SEPARATORS):
        raise quote_errors[0]
    return None


def _parse_lines(path: Path, lines: Sequence[str], separator: str) -> Rows:
    """Yields each row of `lines` with the number of its first line. Raises `UserError` at an unclosed quote."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line_count = 0
    column_count = 0
    try:
        for cells in reader:
            row_lines = lines[line_count : reader.line_num]
            column_count = max(column_count, len(cells))
            if len(row_lines) > 1:
                _validate_multiline_row(row_lines, separator, column_count)
            yield line_count + 1, cells
            line_count = reader.line_num
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line_count + 1}: a cell starts with a quotation mark that is not closed in its row "
            f"({error}). Close or remove it."
        ) from None


def _validate_multiline_row(lines: Sequence[str], separator: str, column_count: int) -> None:
    """Raises `csv.Error` unless the `lines` are one row, in a table of `column_count` columns."""
    next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    # A later stray quotation mark closes the cell validly, with whole rows inside it.
    separator_counts = [line.count(separator) for line in lines]
    if column_count > 1 and separator_counts[0] >= column_count - 1 and column_count - 1 in separator_counts[1:]:
        raise csv.Error("the lines after it are rows of their own")


def _read_workbook(path: Path, find_header: _HeaderFinder, read_records: _RecordReader) -> Records | None:
    """Returns the records of the sheet in which `find_header` succeeds, or None."""
    import openpyxl

    tables: dict[str, Records] = {}
    try:
        with zipfile.ZipFile(path) as archive:
            _refuse_large(path, sum(member.file_size for member in archive.infolist()))
        with contextlib.closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
            for sheet in book:
                # Some programs state a smaller range than they fill.
                sheet.reset_dimensions()
                cells = (["" if cell is None else str(cell) for cell in row] for row in sheet.values)
                rows = _filled(enumerate(cells, 1))
                if header := find_header(rows):
                    tables[sheet.title] = read_records(header, rows)
    except (zipfile.BadZipFile, zlib.error, KeyError, SyntaxError) as error:
        raise UserError(f"{path} is not a readable table: {error}.") from None
    if not tables:
        return None
    contents = {title: [row for _, row in records] for title, records in tables.items() if records}
    if any(first != second for first, second in itertools.pairwise(contents.values())):
        raise UserError(
            f"{path} has different rows under the same header in the sheets {', '.join(contents)}. "
            "Merge them into one sheet, or save the one to use as a file of its own."
        )
    return max(tables.values(), key=len)


def _filled(rows: Rows) -> Rows:
    return ((line, cells) for line, row in rows if any(cells := [cell.strip() for cell in row]))


def _refuse_large(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES:,} bytes, the limit for a table.")


def _records(path: Path, columns: Mapping[str, int], width: int, rows: Rows) -> Records:
    records: Records = []
    for line, cells in rows:
        if len(records) == MAX_FILES:
            raise UserError(f"{path} is over the limit of {MAX_FILES:,} rows.")
        if any(cells[width:]):
            raise UserError(f"{path}, line {line}: {len(cells)} cells under {width} columns.")
        values = ["" if cell.lower() in _MISSING else cell for cell in cells] + [""] * width
        records.append((line, {name: values[position] for name, position in columns.items()}))
    return records
