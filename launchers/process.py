"""Process-wide choices that a command may make and a library may not."""

import ctypes
import gc
import logging
import os
import sys
from typing import NoReturn

from tff_ad.reports.escaping import escape_control_characters

_MALLOC = {"TRIM_THRESHOLD": (-1, 192 << 20), "TOP_PAD": (-2, 64 << 20), "MMAP_THRESHOLD": (-3, 32 << 20)}


class _EscapingFormatter(logging.Formatter):
    """Keeps an escape sequence in a label or a path from controlling the terminal."""

    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(super().format(record))


def tune_process() -> None:
    # Work is spread over cores a client or a file at a time, so threads inside an op only get in the way.
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
    # By default glibc hands each batch's activations back to the kernel and faults them in again.
    mallopt = ctypes.CDLL(None).mallopt
    for name, (option, size) in _MALLOC.items():
        mallopt(option, size)
        os.environ[f"MALLOC_{name}_"] = str(size)  # For a study's worker processes.
    # Importing TensorFlow makes a million objects that the collector would otherwise scan again and again.
    gc.set_threshold(50_000, 20, 20)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    logger = logging.getLogger("tff_ad")
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False


def exit_now(status: int) -> NoReturn:
    """Skips TensorFlow's teardown, which takes most of a second. Every file is closed by now."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
