"""What a site's operator must approve before the site replies. Each request is a file, named by a short code."""

import hashlib
import logging
import re
import shlex
from pathlib import Path

from tff_ad.errors import UserError

# What the coordinator prints after a waiting site's name, by the kind of approval that the site sends as its status.
WAITING_STATUSES = {
    "run": "its operator must approve this run",
    "cohort": "its cohort has changed, which its operator must approve",
}
_DIRECTORY = "approvals"
_logger = logging.getLogger(__name__)


class ApprovalPendingError(Exception):
    """The request must wait. `category` is a key of `WAITING_STATUSES`."""

    def __init__(self, category: str) -> None:
        super().__init__(category)
        self.category = category


class Approvals:
    """The approvals in `site_directory`."""

    def __init__(self, site_directory: Path) -> None:
        self._site_directory = site_directory
        self._directory = site_directory / _DIRECTORY
        self._logged_codes: set[str] = set()

    def require(self, category: str, identity: str, description: str) -> None:
        """Raises `ApprovalPendingError` until the operator has approved.

        Args:
          category: A key of `WAITING_STATUSES`.
          identity: All that the approval covers. Any other value needs another approval.
          description: What the operator is shown.
        """
        code = hashlib.sha256(f"{category} {identity}".encode()).hexdigest()[:32]
        if (self._directory / f"{code}.approved").exists():
            return
        if code not in self._logged_codes:
            self._directory.mkdir(mode=0o700, exist_ok=True)
            (self._directory / f"{code}.pending").write_text(description + "\n", "utf-8")
            self._logged_codes.add(code)
            command = shlex.join(["tff-ad", "site", f"--out={self._site_directory}", f"--approve={code}"])
            _logger.warning("%s\nThis site waits. To approve, run in another terminal:\n  %s", description, command)
        raise ApprovalPendingError(category)

    def approve(self, code: str) -> str:
        """Approves the request with this `code`, and returns its description."""
        approved = self._directory / f"{code}.approved"
        pending = self._directory / f"{code}.pending"
        if not re.fullmatch("[0-9a-f]+", code) or not (pending.exists() or approved.exists()):
            raise UserError(f"--approve={code}: the site of --out={self._site_directory} has not asked for that code.")
        if pending.exists():
            pending.rename(approved)
        return approved.read_text("utf-8").strip()
