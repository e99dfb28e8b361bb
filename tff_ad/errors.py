"""Failures that reach the user as one message instead of a traceback."""

import importlib.util
from collections.abc import Sequence


class UserError(ValueError):
    """A wrong setting or bad input. The message names the flag, file or row."""


class TrainingError(RuntimeError):
    """Training cannot go on. The last good checkpoint is untouched."""


def listed(items: Sequence[object], limit: int = 20) -> str:
    """Indented lines for a message, with the count of any beyond `limit`."""
    lines = [*items[:limit], *([f"and {len(items) - limit} more"] if len(items) > limit else [])]
    return "".join(f"\n  {line}" for line in lines)


def require_sites_extra() -> None:
    if not importlib.util.find_spec("cryptography"):
        raise UserError("Sites need the package cryptography, which the extra `sites` installs. See docs/install.md.")
