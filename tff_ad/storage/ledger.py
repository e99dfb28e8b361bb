"""Keeps a private run's budget and its noisy rounds on disk, so that no sequence of kills and reruns can overspend."""

from typing import Any

from tff_ad.errors import UserError
from tff_ad.storage.files import write_json
from tff_ad.storage.run_folder import FORMAT_VERSION, LEDGER, RunFolder, read_versioned


class Ledger:
    """Open it before the folder's settings are first written.

    Attributes:
      is_new: True if the run has not begun.
      budget: As it was stored, which format 1 did not do.
      spent: The noisy rounds so far.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._path, self.is_new = folder.path / LEDGER, not folder.record.exists()
        stored = read_versioned(self._path) if self._path.exists() else {}
        if not (stored or self.is_new):
            raise UserError(f"{self._path} is missing, so the privacy already spent is unknown. The run cannot go on.")
        self.budget: dict[str, Any] = stored.get("budget", {})
        self.spent: int = stored.get("rounds_spent", 0)

    @property
    def began_in_format_1(self) -> bool:
        """Such a run keeps the stratified split that it was started with."""
        return not self.is_new and self.budget.get("accountant", "rdp") == "rdp"

    def write(self, budget: dict[str, Any], spent: int) -> None:
        self.budget, self.spent = budget, spent
        write_json(self._path, {"format_version": FORMAT_VERSION, "rounds_spent": spent, "budget": budget})
