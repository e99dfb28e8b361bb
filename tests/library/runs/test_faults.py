import errno
import json
import os
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import start, tff_ad, wait_for

from tff_ad.errors import UserError
from tff_ad.reports.pages import report
from tff_ad.runs.evaluate import evaluate
from tff_ad.runs.export import export
from tff_ad.runs.served import ServedModel
from tff_ad.runs.train import train
from tff_ad.task import run_settings

FLAGS = ("train", "--task=mri", "--model=small", "--rounds=40")


@pytest.mark.plots
def test_full_disk_at_any_write_loses_nothing(tmp_path, monkeypatch):
    settings, sync = run_settings("mri", "small", rounds=2), os.fsync
    expected = train(settings, tmp_path / "undisturbed")
    # In turn: the settings, a row of rounds.csv, a checkpoint, the exported model and a plot.
    for victim in ("flags.cfg", "/rounds.csv", "round-000002", "saved_model.pb", "roc.pdf"):

        def fail(file, victim=victim):
            if victim in os.readlink(f"/proc/self/fd/{file if isinstance(file, int) else file.fileno()}"):
                raise OSError(errno.ENOSPC, "No space left on device")
            sync(file)

        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left on device"):
            patch.setattr(os, "fsync", fail)
            train(settings, tmp_path / "run")
        assert not (tmp_path / "run/summary.json").exists()
    assert train(settings, tmp_path / "run") == expected


@pytest.mark.long
def test_two_commands_share_a_new_cache_and_signals_lose_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TFF_AD_CACHE", str(tmp_path / "cache"))
    undisturbed = start(*FLAGS, f"--out={tmp_path / 'a'}")
    for number, status in ((signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM)):
        saved = set(tmp_path.glob("b/checkpoints/*.npz"))
        process = start(*FLAGS, f"--out={tmp_path / 'b'}")
        wait_for(lambda saved=saved: set(tmp_path.glob("b/checkpoints/*.npz")) - saved, process)
        process.send_signal(number)
        assert process.wait() == status
    tff_ad(*FLAGS, f"--out={tmp_path / 'b'}")
    assert undisturbed.wait() == 0
    assert (tmp_path / "a/summary.json").read_text() == (tmp_path / "b/summary.json").read_text()


@pytest.mark.parametrize("fixture", sorted(Path(__file__).parent.glob("stored/format-*")), ids=lambda path: path.name)
@pytest.mark.plots
def test_stored_run_opens_whole(fixture, tmp_path):
    """Never regenerate these. A new format gets a new folder, and the old ones must still pass."""
    root = shutil.copytree(fixture, tmp_path / "copy")
    run, stored = root / "run", pd.read_csv(root / "run/predictions.csv")
    export(run, tmp_path / "model")
    answers = ServedModel(tmp_path / "model").predict([root / "data" / path for path in stored["path"]])
    np.testing.assert_allclose(np.concatenate(answers), stored.filter(like="p_"), atol=1e-5)
    assert evaluate(run, root / "data")["test"]["example"]["count"] == len(stored)
    assert "SYNTHETIC" in report(run).read_text()
    before = (run / "rounds.csv").read_text().splitlines()
    train(run_settings("mri", "small", data=str(root / "data"), algorithm="fedyogi", clients=2, rounds=3), run)
    assert (run / "rounds.csv").read_text().splitlines()[:3] == before


def test_stored_run_keeps_its_subjects_split_and_class_order_but_claims_nothing(tmp_path):
    """Format 1 took each of these files for a person, and put AD before EMCI."""
    root = shutil.copytree(Path(__file__).parent / "stored", tmp_path / "copy") / "unnamed-1"
    settings, split = (
        run_settings("mri", "small", data=str(root / "manifest.csv"), clients=2, rounds=2),
        root / "run/split.csv",
    )
    with pytest.raises(UserError, match="does not say whose"):
        train(settings, tmp_path / "new")
    before = split.read_text()
    assert list(train(settings, root / "run")["data"]["classes"]) == ["CN", "AD", "EMCI"]
    assert split.read_text() == before
    export(root / "run", tmp_path / "model")
    for page in (root / "run/report.html", tmp_path / "model/MODEL_CARD.md"):
        assert "SUBJECTS ARE UNKNOWN" in page.read_text()
        assert not re.search("never seen|No subject is in both|Whole subjects", page.read_text())


def test_private_run_of_format_1_keeps_its_split_and_exports_no_count_and_no_guarantee(tmp_path):
    root = shutil.copytree(Path(__file__).parent / "stored", tmp_path / "copy")
    run, given = root / "private-1", {"clients": 2, "rounds": 2, "dp_epsilon": 3}
    before = (run / "split.csv").read_text(), (run / "rounds.csv").read_text()
    train(run_settings("mri", "small", data=str(root / "format-1/data"), **given), run)
    assert ((run / "split.csv").read_text(), (run / "rounds.csv").read_text()) == before
    export(run, tmp_path / "model")
    assert json.loads((tmp_path / "model/assets.extra/tff_ad.json").read_text())["privacy"]["expected_subjects"] is None
    assert "DOES NOT HOLD" in (tmp_path / "model/MODEL_CARD.md").read_text()
