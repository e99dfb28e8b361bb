"""Runs a command and measures it from outside."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

TFF_AD = str(Path(sys.executable).with_name("tff-ad"))


class Measured(NamedTuple):
    """`megabytes` holds the process's resident memory, ten times a second."""

    seconds: float
    megabytes: list[float]
    output: str


def as_flags(settings: Mapping[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in settings.items()]


def measure(command: Sequence[object], environment: Mapping[str, str] | None = None) -> Measured:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start, megabytes = time.perf_counter(), []
        process = psutil.Popen([str(part) for part in command], env=environment, stdout=output, stderr=errors)
        while process.poll() is None:
            megabytes.append(process.memory_info().rss / 1e6)
            time.sleep(0.1)
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise subprocess.SubprocessError(f"{command} failed:\n{errors.read()}")
        return Measured(seconds, megabytes, output.read())
