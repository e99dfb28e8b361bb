"""Ends a command within seconds of Ctrl-C, whatever its threads are doing.

Python raises KeyboardInterrupt only between two bytecodes of the main thread, and unwinding waits for the other
threads. A TensorFlow call or a registration can delay either without limit, so a watchdog thread bounds the wait.
Every write is atomic, which makes exiting at any point safe.
"""

import contextlib
import multiprocessing.resource_tracker
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

import psutil

from tff_ad.storage.staging import discard_staged_output

INTERRUPTED_STATUS = 128 + signal.SIGINT
_UNWIND_TIMEOUT_SECONDS = 3
_MESSAGE = b"tff-ad: interrupted. The same command resumes.\n"
# A progress bar hides the cursor, and shows it again only when it is unwound.
_SHOW_CURSOR = b"\x1b[?25h\n"
_interrupted = threading.Event()
_exit_lock = threading.Lock()


def start_interrupt_watchdog() -> None:
    """Call it from the main thread, after any fork. It does nothing if SIGINT is ignored, as in a background job."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        return
    read_descriptor, write_descriptor = os.pipe()
    os.set_blocking(write_descriptor, False)
    # The C-level handler writes each signal's number here, even while the main thread is inside a native call.
    signal.set_wakeup_fd(write_descriptor)
    signal.signal(signal.SIGINT, _raise_first_interrupt)
    threading.Thread(target=_exit_after_interrupt, args=(read_descriptor,), daemon=True).start()


def exit_if_interrupted() -> None:
    """Ends the process and its descendants with `INTERRUPTED_STATUS` if SIGINT has been handled."""
    if _interrupted.is_set():
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        _exit_process(_MESSAGE)


@contextlib.contextmanager
def block_interrupts() -> Iterator[None]:
    """Blocks SIGINT in this thread, and for good in the processes that the block starts."""
    # Starting the tracker unblocks SIGINT, and multiprocessing starts it on demand.
    multiprocessing.resource_tracker.ensure_running()
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _raise_first_interrupt(*_: object) -> None:
    """A second KeyboardInterrupt would abort the cleanup of the first."""
    if not _interrupted.is_set():
        _interrupted.set()
        raise KeyboardInterrupt


def _exit_after_interrupt(read_descriptor: int) -> None:
    while signal.SIGINT not in os.read(read_descriptor, 64):
        pass
    time.sleep(_UNWIND_TIMEOUT_SECONDS)
    _exit_process(_SHOW_CURSOR + _MESSAGE if sys.stderr.isatty() else _MESSAGE)


def _exit_process(message: bytes) -> NoReturn:
    """Terminates the child processes, removes unfinished output, writes `message` to stderr and exits."""
    _exit_lock.acquire()
    try:
        for child in psutil.Process().children(recursive=True):
            # Not SIGKILL: multiprocessing's resource tracker ignores SIGTERM, and removes the semaphores afterwards.
            with contextlib.suppress(psutil.NoSuchProcess):
                child.terminate()
        discard_staged_output()
        # Not through sys.stderr, whose lock the blocked thread may hold.
        os.write(sys.stderr.fileno(), message)
    finally:
        os._exit(INTERRUPTED_STATUS)
