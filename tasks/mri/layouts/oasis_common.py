"""What the readers of OASIS-1, 2 and 3 share: telling the archive from class directories, and the CDR."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from tff_ad.cohorts.labels import is_usual_class
from tff_ad.cohorts.listing import is_junk
from tff_ad.cohorts.missing_values import is_missing_value
from tff_ad.errors import UserError

_RATINGS = ("0", "0.5", "1", "2", "3")
# Directories between the root and a session, as in oasis_cross-sectional_disc1/disc1/.
_MAX_PARENT_COUNT = 3
_ARCHIVE_DIRECTORY = re.compile(r".*(dis[ck] ?\d|oas(is|[123])).*", re.IGNORECASE)


def find_sessions(root: Path, is_session: Callable[[Path], bool]) -> list[PurePosixPath]:
    """The directories near the top of `root` for which `is_session` holds, or none if they lie in class directories."""
    sessions = list(_search_sessions(root, PurePosixPath(), is_session))
    return [] if any(is_usual_class(part) for session in sessions for part in session.parts[:-1]) else sessions


def has_archive_names(sessions: Sequence[PurePosixPath]) -> bool:
    """True if every directory above the `sessions` is named as a download is, so that none can be a class."""
    return all(_ARCHIVE_DIRECTORY.fullmatch(part) for session in sessions for part in session.parts[:-1])


def parse_cdr(value: str, location: str) -> str:
    """The label for the Clinical Dementia Rating `value`, or "" if it is missing. `location` names the row."""
    if is_missing_value(value):
        return ""
    for rating in _RATINGS:
        if re.fullmatch(r"\d*[.,]?\d+", value) and float(value.replace(",", ".")) == float(rating):
            return f"CDR {rating}"
    raise UserError(f"{location}: the CDR is {value}, and not one of {', '.join(_RATINGS)}. Correct or empty the cell.")


def _search_sessions(root: Path, parent: PurePosixPath, is_session: Callable[[Path], bool]) -> Iterator[PurePosixPath]:
    for directory in sorted((root / parent).glob("*/")):
        if is_junk(directory.name):
            continue
        if is_session(directory):
            yield parent / directory.name
        elif len(parent.parts) < _MAX_PARENT_COUNT:
            yield from _search_sessions(root, parent / directory.name, is_session)
