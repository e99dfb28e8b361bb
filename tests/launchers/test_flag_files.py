from pathlib import Path

import pytest

from tff_ad.launchers.main import run

STORED_DIRECTORY = Path(__file__).parents[1] / "library/runs/stored"
MRI_OPTIONS = ("--side", "--intensity", "--jitter", "--group_norm", "--ordinal")


class TrainingStartedError(Exception):
    pass


@pytest.fixture(autouse=True)
def stop_before_training(monkeypatch):
    def raise_settings(settings, out):
        raise TrainingStartedError(settings)

    monkeypatch.setattr("tff_ad.runs.train.train", raise_settings)


@pytest.fixture
def speech_flag_file(tmp_path):
    """The general flags of a format 1 run, with the default speech model."""
    lines = (STORED_DIRECTORY / "format-1/run/flags.cfg").read_text().splitlines()
    general_lines = [line for line in lines if not line.startswith(("--task", "--model", *MRI_OPTIONS))]
    (tmp_path / "flags.cfg").write_text("\n".join(["--task=speech", "--model=default", *general_lines]))
    return tmp_path / "flags.cfg"


def test_train_refuses_format_1_flag_file_until_changed_defaults_are_given(speech_flag_file, tmp_path, capsys):
    arguments = ["train", f"--flagfile={speech_flag_file}", f"--out={tmp_path / 'new'}"]
    assert run(arguments) == 2
    message = capsys.readouterr().err
    assert "--detector=level as in that release" in message
    assert "--subject_weights=False as in that release" in message
    with pytest.raises(TrainingStartedError, match="subject_weights=False"):
        run([*arguments, "--detector=level", "--subject_weights=False"])


def test_train_refuses_format_1_mri_flag_file_only_for_a_new_run(tmp_path, capsys):
    run_directory = STORED_DIRECTORY / "format-1/run"
    arguments = ["train", f"--flagfile={run_directory / 'flags.cfg'}"]
    assert run([*arguments, f"--out={tmp_path}"]) == 2
    assert "--register=False as in that release" in capsys.readouterr().err
    with pytest.raises(TrainingStartedError):
        run([*arguments, f"--out={run_directory}"])


def test_train_accepts_format_2_flag_file(tmp_path):
    with pytest.raises(TrainingStartedError):
        run(["train", f"--flagfile={STORED_DIRECTORY / 'format-2/run/flags.cfg'}", f"--out={tmp_path}"])


def test_train_refuses_flag_file_that_is_not_utf_8(tmp_path, capsys):
    (tmp_path / "flags.cfg").write_text("--task=mri\n", "utf-16")
    assert run(["train", f"--flagfile={tmp_path / 'flags.cfg'}", f"--out={tmp_path / 'new'}"]) == 2
    assert "--flagfile is not UTF-8" in capsys.readouterr().err
