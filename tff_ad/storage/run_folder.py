"""A run's folder: what it was started with, and who may write to it."""

import contextlib
import dataclasses
import json
import logging
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from tff_ad.errors import UserError, listed
from tff_ad.settings import RunSettings, as_flags
from tff_ad.storage.files import list_content, replacing, write_json
from tff_ad.storage.migrations import migrated, with_todays_options
from tff_ad.storage.staging import PARTIAL_SUFFIX

FORMAT_VERSION = 3
# These change no round's result, but for rounding. The data may move, too: its fingerprint is compared instead.
_FREE_TO_CHANGE = frozenset({"rounds", "workers", "data", "engine", "ray_address", "device", "kit", "timeout"})
_LOCK, LEDGER, SITES = ".lock", "ledger.json", "sites.json"
DESCRIPTION = "assets.extra/tff_ad.json"
# The files of a run's saved_model/. The description is first, so that a model being replaced is no longer opened.
MODEL_FILE_PATTERNS = (
    DESCRIPTION,
    "saved_model.pb",
    "fingerprint.pb",
    "variables/variables.index",
    "variables/variables.data-?????-of-?????",
    "assets/*",
)


def read_versioned(path: Path) -> dict[str, Any]:
    """A JSON file that this or an earlier release wrote."""
    try:
        content = json.loads(path.read_bytes())
        is_newer = content["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged, or was not written by tff-ad.") from None
    if is_newer:
        raise UserError(f"{path} was written by a newer tff-ad. Upgrade to open it.")
    return content


def read_summary(folder: Path) -> dict[str, Any]:
    """A run's or a study's summary.json, in today's format."""
    return migrated(read_versioned(folder / "summary.json"))


@contextlib.contextmanager
def claimed(folder: Path, record: Path, kind: str) -> Iterator[None]:
    """Holds a folder for one command, if it is new or `record` shows that it is of this kind."""
    _refuse_foreign(folder, record, kind)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / _LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"--out={folder} is in use by another command.") from None
    with lock:
        yield


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.record = self.path / "run.json"
        self.summary = self.path / "summary.json"
        self.command = self.path / "command.txt"
        self.saved_model = self.path / "saved_model"

    def settings(self) -> RunSettings:
        return RunSettings(**with_todays_options(read_versioned(self.record)["settings"], self.path / "split.csv"))

    def with_inherited(self, settings: RunSettings, defaults: RunSettings) -> RunSettings:
        """A run that is older than a setting goes on as it began, so the command that started it still resumes it."""
        if not self.record.is_file():
            return settings
        stored, wanted, usual = (as_flags(dataclasses.asdict(own)) for own in (self.settings(), settings, defaults))
        kept = {n: stored[n] for n in self._inherited() if n in wanted and stored[n] != wanted[n] == usual[n]}
        for name, value in kept.items():
            logging.getLogger(__name__).info("This run is older than --%s, and goes on with %s.", name, value)
        options = {name: kept.pop(name, value) for name, value in settings.task_options.items()}
        return dataclasses.replace(settings, **kept, task_options=options)

    def _inherited(self) -> list[str]:
        if not self.record.is_file():
            return []
        record = read_versioned(self.record)
        missing = as_flags(dataclasses.asdict(self.settings())).keys() - as_flags(record["settings"]).keys()
        return sorted(missing.union(record.get("inherited", ())))

    def get_initial_format_version(self) -> int:
        """Returns the format in which the run was started, which resuming it does not change."""
        if not self.record.is_file():
            return FORMAT_VERSION
        record = read_versioned(self.record)
        return record.get("initial_format_version", record["format_version"])

    def require_finished(self) -> None:
        if not self.record.is_file():
            raise UserError(f"--run={self.path} is not a run folder.")
        if not self.summary.is_file():
            raise UserError(f"--run={self.path} has not finished. Repeat its train command to resume it.")

    def finished_rounds(self) -> int:
        """How many rounds the model that the folder holds was trained for, or 0 if it holds none."""
        stored = (path for path in (self.summary, self.saved_model / DESCRIPTION) if path.is_file())
        for path in stored:
            # A damaged summary is simply written again.
            with contextlib.suppress(UserError, KeyError):
                return read_versioned(path)["rounds"]
        return (self.settings().rounds or 0) if self.saved_model.exists() else 0

    def refuse_other_settings(self, settings: RunSettings) -> None:
        if not self.record.is_file():
            _refuse_foreign(self.path, self.record, "run")
            return
        # The noise of a private run was calibrated to its number of rounds.
        free = _FREE_TO_CHANGE - {"rounds"} if settings.dp_epsilon else _FREE_TO_CHANGE
        stored, wanted = (as_flags(dataclasses.asdict(own)) for own in (self.settings(), settings))
        # Format 1 stored every algorithm's hyperparameters, whichever the run used.
        free = free.union(self.settings().hyperparameters.keys() - settings.hyperparameters.keys())
        changes = [
            f"--{name} is {stored.get(name)} there, {wanted.get(name)} here"
            for name in sorted((stored.keys() | wanted.keys()) - free)
            if stored.get(name) != wanted.get(name)
        ]
        if changes:
            raise UserError(f"--out={self.path} holds a run with other settings. Choose another.{listed(changes)}")

    @contextlib.contextmanager
    def claim(self, settings: RunSettings, fingerprint: str) -> Iterator[None]:
        """Holds the folder for one command, if it is new or has the same settings and data."""
        with claimed(self.path, self.record, "run"):
            self.refuse_other_settings(settings)
            if self.record.is_file() and read_versioned(self.record)["fingerprint"] != fingerprint:
                raise UserError(
                    f"--out={self.path} holds a run on other data or code, or its split.csv changed. Choose another."
                )
            yield

    def devices(self) -> list[str]:
        """All that have trained any of the run's rounds. A record that names none is from before GPUs were used."""
        return read_versioned(self.record).get("devices", ["CPU"]) if self.record.is_file() else []

    def add_devices(self, devices: set[str]) -> None:
        write_json(self.record, read_versioned(self.record) | {"devices": sorted({*self.devices(), *devices})})

    def write_settings(self, settings: RunSettings, fingerprint: str) -> None:
        content = {"fingerprint": fingerprint, "settings": dataclasses.asdict(settings), "devices": self.devices()}
        versions = {"format_version": FORMAT_VERSION, "initial_format_version": self.get_initial_format_version()}
        write_json(self.record, {**versions, **content, "inherited": self._inherited()})
        values = as_flags(dataclasses.asdict(settings))
        with replacing(self.path / "flags.cfg", private=True) as partial:
            lines = (f"--{name}={value}\n" for name, value in values.items() if value is not None)
            partial.write_text("".join(lines), "utf-8", "surrogateescape")

    def write_command(self, verb: str, flags: Mapping[str, Any]) -> None:
        words = ["tff-ad", verb, *(f"--{name}={value}" for name, value in flags.items()), "--out=NEW"]
        with replacing(self.command, private=True) as partial:
            partial.write_text(shlex.join(words) + "\n", "utf-8", "surrogateescape")


def _refuse_foreign(folder: Path, record: Path, kind: str) -> None:
    if record.is_file() or not folder.exists():
        return
    if not folder.is_dir() or not all(map(_is_startup_file, list_content(folder))):
        raise UserError(f"--out={folder} exists and is not a {kind} folder. Choose another.")


def _is_startup_file(entry: Path) -> bool:
    """True if `entry` was left by a command that ended before it wrote its record."""
    if entry.name == _LOCK:
        return entry.is_file() and not entry.stat().st_size
    if entry.name in (LEDGER, SITES):
        try:
            read_versioned(entry)
        except UserError:
            return False
        return True
    # Formats 1 and 2 staged a file under such a name.
    return entry.name.startswith(".") and entry.name.endswith(PARTIAL_SUFFIX)
