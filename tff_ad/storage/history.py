"""A row for each round, in rounds.csv and as TensorBoard events."""

import os
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from tff_ad.errors import UserError
from tff_ad.storage.files import print_csv, replacing
from tff_ad.storage.run_folder import RunFolder
from tff_ad.storage.tables import read_table

Row = dict[str, Any]
_MEND = "Restore it as tff-ad wrote it, or delete it to train again."
# The suffix distinguishes these from the event files of other programs.
_EVENT_FILE_NAME = "events.out.tfevents.{timestamp}.tff-ad"


def read_history(run: Path) -> list[Row]:
    """Also after a spreadsheet has saved it again. Without a last line that a kill cut short."""
    path = run / "rounds.csv"
    content = path.read_bytes().rstrip(b"\0") if path.exists() else b""
    if b"\n" not in content and b"\r" not in content:
        return []
    records, rows = read_table(path, ("round", "examples"), hint=_MEND), []
    for line, cells in records:
        try:
            rows.append({name: _number(cell) for name, cell in cells.items()})
        except ValueError as error:
            # A round is written here before its checkpoint, so a cut line that does parse is never resumed from.
            if line < records[-1][0] or content.endswith(b"\n"):
                raise UserError(f"{path}, line {line}: {error}. {_MEND}") from None
    if rows and rows[-1]["examples"] is None and not content.endswith(b"\n"):
        del rows[-1]
    rows.sort(key=lambda row: row["round"] or 0)
    if [row["round"] for row in rows] != list(range(1, len(rows) + 1)):
        raise UserError(f"{path} does not list each round once. {_MEND}")
    return rows


def _number(cell: str) -> float | None:
    if not cell:
        return None
    return int(cell) if cell.isdecimal() else float(cell.replace(",", "."))


class History:
    """Starts again from `rows`, which end at a checkpoint."""

    def __init__(self, folder: RunFolder, rows: list[Row]) -> None:
        self._folder, self._devices, run = folder, set(folder.devices()), folder.path
        self._path, self.rows = run / "rounds.csv", list(rows)
        with replacing(self._path) as partial, partial.open("w", newline="") as stream:
            if rows:
                print_csv(stream, list(rows[0]), rows)
        self._events = _restart_event_file(run / "events")
        for row in self.rows:
            self._add_event(row)

    def append(self, row: Row, devices: set[str]) -> None:
        """On disk when this returns, so that a checkpoint saved afterwards is never ahead of the history."""
        if not devices <= self._devices:
            self._devices |= devices
            self._folder.add_devices(devices)
        with self._path.open("a", newline="") as stream:
            print_csv(stream, list(self.rows[0] if self.rows else row), [row], header=not self.rows)
            stream.flush()
            os.fsync(stream)
        self.rows.append(row)
        self._add_event(row)

    def close(self) -> None:
        self._events.close()

    def _add_event(self, row: Row) -> None:
        values = [Summary.Value(tag=n, simple_value=v) for n, v in row.items() if n != "round" and v is not None]
        _write_event(self._events, step=int(row["round"]), summary=Summary(value=values))


def _restart_event_file(events_directory: Path) -> RecordWriter:
    """Replaces the run's event file in `events_directory` by one without rounds, and returns its writer."""
    events_directory.mkdir(exist_ok=True)
    for path in events_directory.glob(_EVENT_FILE_NAME.format(timestamp="[0-9]*")):
        path.unlink()
    # Opened by Python, because TensorFlow's file API rejects a path that is not valid UTF-8.
    writer = RecordWriter((events_directory / _EVENT_FILE_NAME.format(timestamp=int(time.time()))).open("xb"))
    _write_event(writer, file_version="brain.Event:2")
    # TensorBoard then discards the rounds of older files, such as those of formats 1 and 2.
    _write_event(writer, step=0, session_log=SessionLog(status=SessionLog.START))
    return writer


def _write_event(writer: RecordWriter, **fields: Any) -> None:
    writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
    writer.flush()
