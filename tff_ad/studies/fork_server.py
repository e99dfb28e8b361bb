"""The process that a study's workers are forked from, so that TensorFlow is imported once for all of them."""

import multiprocessing
import multiprocessing.forkserver
from typing import Any


def start_fork_server() -> Any:
    """Returns its context at once, while it imports. It runs no TensorFlow op, which is what makes forking safe."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tff_ad.studies.workers"])
    multiprocessing.forkserver.ensure_running()
    return context
