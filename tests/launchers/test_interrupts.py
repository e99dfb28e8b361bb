"""Ctrl-C ends a command within seconds, and leaves no child process and no partial output."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest
from commands import COMMAND, assert_ended, wait_for

from tff_ad.runs.train import train
from tff_ad.task import run_settings

TIMEOUT_SECONDS = 10
MARKER_NAME = "blocked"

BLOCKED_MAIN_THREAD = """
import ctypes, pathlib, subprocess
from tff_ad.launchers import main
from tff_ad.storage.staging import stage_output

def block_in_native_call(arguments):
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    with stage_output(pathlib.Path("out")) as partial:
        partial.touch()
        lock_mutex, mutex = ctypes.CDLL(None).pthread_mutex_lock, ctypes.create_string_buffer(64)
        lock_mutex(mutex)
        pathlib.Path("blocked").touch()
        lock_mutex(mutex)

main.run = block_in_native_call
main.main()
"""

REPLACED_EXCEPTION = """
import pathlib, time
from tff_ad.launchers import main

def fail_like_an_interrupted_import(arguments):
    try:
        pathlib.Path("blocked").touch()
        time.sleep(600)
    except KeyboardInterrupt:
        raise ImportError

main.run = fail_like_an_interrupted_import
main.main()
"""

BLOCK_IN_TENSORFLOW = """
import pathlib
import tff_ad
import tensorflow as tf

def block_in_tensorflow(*_):
    pathlib.Path("blocked").touch()
    tf.queue.FIFOQueue(1, tf.int32).dequeue()
"""

BLOCKED_LOAD = f"""{BLOCK_IN_TENSORFLOW}
from tff_ad.launchers.main import main
from tff_ad.tasks.mri.task import MriTask

MriTask.load = block_in_tensorflow
main()
"""

BLOCKED_SECOND_ROUND = f"""{BLOCK_IN_TENSORFLOW}
from tff_ad.execution.workers import Worker
from tff_ad.launchers.main import main

train_client = Worker.train
checkpoint = pathlib.Path("run/checkpoints/round-000001.npz")
Worker.train = lambda *arguments: (block_in_tensorflow if checkpoint.exists() else train_client)(*arguments)
main()
"""


def assert_interrupt_ends(command, directory):
    """Sends SIGINT to the process group of `command`, as a terminal does, once it has written the marker."""
    # A shell makes its background jobs ignore SIGINT, and a child would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(command, cwd=directory, stderr=subprocess.PIPE, text=True, start_new_session=True)
    try:
        wait_for((directory / MARKER_NAME).exists, process)
        children = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        _, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
        assert_ended(children, TIMEOUT_SECONDS)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 130
    assert stderr.count("tff-ad: interrupted") == 1
    assert "Traceback" not in stderr
    assert list(directory.rglob("*.partial")) == []
    return children


@pytest.mark.parametrize("script", [BLOCKED_MAIN_THREAD, REPLACED_EXCEPTION], ids=["blocked", "replaced"])
def test_interrupt_ends_command_that_does_not_unwind(script, tmp_path):
    assert_interrupt_ends([sys.executable, "-c", script], tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [MARKER_NAME]


@pytest.mark.long
def test_interrupt_ends_inspect_while_preparing(tmp_path):
    (tmp_path / "a.png").write_text("not in any cache")
    (tmp_path / "b.png").write_text("nor is this")
    (tmp_path / "manifest.csv").write_text("path,label,subject\na.png,CN,1\nb.png,AD,2\n")
    arguments = ["inspect", "--task=mri", "--data=manifest.csv", "--out=out"]
    assert_interrupt_ends([sys.executable, "-c", BLOCKED_LOAD, *arguments], tmp_path)
    assert not (tmp_path / "out").exists()


@pytest.mark.long
def test_interrupt_ends_train_and_predict_and_the_run_resumes(tmp_path, phantoms):
    settings = run_settings("mri", "small", rounds=3)
    expected = train(settings, tmp_path / "undisturbed")
    arguments = ["train", "--task=mri", "--model=small", "--rounds=3", "--out=run"]
    assert assert_interrupt_ends([sys.executable, "-c", BLOCKED_SECOND_ROUND, *arguments], tmp_path)
    assert train(settings, tmp_path / "run") == expected

    (tmp_path / MARKER_NAME).unlink()
    arguments = ["predict", "--model=run", next(phantoms.glob("*/*.png"))]
    assert_interrupt_ends([sys.executable, "-c", BLOCKED_LOAD, *arguments], tmp_path)


@pytest.mark.long
def test_interrupt_ends_study_and_its_workers(tmp_path):
    (tmp_path / "model.py").write_text(BLOCK_IN_TENSORFLOW)
    (tmp_path / "study.toml").write_text(
        'seeds = [0, 1]\n[settings]\ntask = "mri"\nkeras_model = "model.py:block_in_tensorflow"\n'
    )
    children = assert_interrupt_ends([COMMAND, "study", "--study=study.toml", "--out=study", "--workers=2"], tmp_path)
    assert len(children) >= 3
