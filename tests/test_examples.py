import json
import runpy
import shlex
import sys

import pytest
from commands import ROOT

from tff_ad import task
from tff_ad.launchers.main import run


@pytest.fixture
def printed_by(capsys, monkeypatch):
    def last_words(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return [line.split()[-1] for line in capsys.readouterr().out.splitlines()]

    yield last_words
    task.task_specs.cache_clear()


def test_new_rule_has_its_flag_and_withstands_an_attacker_only_while_it_sets_one_aside(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    (line,) = (line for line in (ROOT / "examples/new_rule.py").read_text().splitlines() if "tff-ad train" in line)
    command = [*shlex.split(line)[1:], "--model=small", "--attack=flip_sign", "--attackers=1", "--attack_scale=10"]
    aucs = []
    for name, flags in (("near", []), ("all", ["--keep=1"])):
        assert run([*command, *flags, f"--out={tmp_path / name}"]) == 0
        summary = json.loads((tmp_path / name / "summary.json").read_text())
        aucs.append(summary["test"]["subject"]["auc"])
    assert aucs[0] > 0.8 > 0.6 > aucs[1]
    assert summary["algorithm"] == "near_median"
    assert (run([*command, "--keep=2"]), run([*command, "--help"])) == (2, 0)
    assert "The share of the updates" in " ".join(capsys.readouterr().out.split())


def test_third_task_trains_and_its_export_predicts(printed_by, tmp_path):
    auc, predicted = printed_by("third_task.py", tmp_path)
    assert (float(auc) > 0.9, predicted) == (True, "AD")


def test_tffs_fed_avg_learns_from_tfrecords(printed_by):
    assert float(*printed_by("tff_fed_avg.py")) > 0.95
