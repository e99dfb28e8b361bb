"""Processes that draw a report's plots while the command does something else."""

import concurrent.futures
import importlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_HELPERS = 2
_pools: list[concurrent.futures.ProcessPoolExecutor] = []


def start_helpers(module: str) -> None:
    """They import `module` meanwhile. Only a command may call this, before it has threads, since it forks."""
    pool = concurrent.futures.ProcessPoolExecutor(_HELPERS, multiprocessing.get_context("fork"), _begin, (module,))
    pool.submit(int)
    _pools.append(pool)


def map_in_helpers(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """In this process, if none was started."""
    return _pools[0].map(function, items) if _pools else map(function, items)


def follow_parent() -> None:
    """Makes a child process leave Ctrl-C to its parent, and end with it even if that is killed."""

    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()


def _begin(module: str) -> None:
    follow_parent()
    importlib.import_module(module)
