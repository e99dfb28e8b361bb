"""Starts the installed command as a user would."""

import contextlib
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

COMMAND = str(Path(sys.executable).with_name("tff-ad"))
ROOT = Path(__file__).parents[1]


def tff_ad(*arguments, status=0, env=None):
    done = subprocess.run([COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False, env=env)
    assert done.returncode == status, done.stderr
    return done


def start(*arguments, env=None):
    # A shell makes its background jobs ignore Ctrl-C, and a child would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return subprocess.Popen(
        [COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=env
    )


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr and process.stderr.read()
        time.sleep(0.002)


def blocks(page, language):
    """The examples on a page of the manual."""
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def assert_ended(processes, seconds):
    """An orphan may stay a zombie, since nothing need reap it."""
    deadline = time.monotonic() + seconds
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.01)
