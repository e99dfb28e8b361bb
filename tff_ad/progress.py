"""Progress with the time left: a bar on a terminal, an occasional log line elsewhere."""

import datetime
import logging
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

import rich.console
import rich.progress

Item = TypeVar("Item")
_SECONDS_BETWEEN_LINES = 10
_logger = logging.getLogger(__name__)


def silence() -> None:
    """For a process that works for another, which shows the progress."""
    _logger.disabled = True


def track(items: Iterable[Item], description: str, total: int, done: int = 0) -> Iterator[Item]:
    if _logger.disabled or total == done:
        yield from items
        return
    if sys.stderr.isatty():
        columns = (*rich.progress.Progress.get_default_columns(), rich.progress.MofNCompleteColumn())
        console = rich.console.Console(stderr=True)
        with rich.progress.Progress(
            *columns, console=console, transient=True, refresh_per_second=2, speed_estimate_period=3600
        ) as bar:
            yield from bar.track(items, total, completed=done, description=description)
        return
    start = last_line = time.monotonic()
    for count, item in enumerate(items, 1):
        yield item
        now = time.monotonic()
        if now - last_line >= _SECONDS_BETWEEN_LINES:
            left = datetime.timedelta(seconds=round((now - start) / count * (total - done - count)))
            _logger.info("%s: %d of %d, %s left", description, done + count, total, left)
            last_line = now
