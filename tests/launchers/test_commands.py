import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import psutil
import pytest
from commands import assert_ended, start, tff_ad, wait_for

from tff_ad.launchers.main import VERBS, run

TRAIN = ("train", "--task=mri", "--rounds=6", "--algorithm=fedopt", "--clients_per_round=4")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return out, tff_ad(*TRAIN, f"--out={out}")


def digest(out):
    return json.loads((out / "summary.json").read_text())["weights_sha256"]


def test_train_prints_a_table_and_no_noise(trained):
    assert "majority baseline" in trained[1].stdout
    assert "SYNTHETIC" in trained[1].stdout
    assert all(line.endswith(" left") for line in trained[1].stderr.splitlines())


@pytest.mark.long
def test_flag_file_repeats_the_run_through_kills_and_other_worker_counts(trained, tmp_path):
    command = ("train", f"--flagfile={trained[0] / 'flags.cfg'}", f"--out={tmp_path}")
    for workers, sign in ((1, "checkpoints/round-000002.npz"), (3, ".saved_model.partial")):
        process = start(*command, f"--workers={workers}")
        wait_for((tmp_path / sign).exists, process)
        process.kill()
        process.wait()
        assert not (tmp_path / "summary.json").exists()
    tff_ad(*command)
    assert digest(tmp_path) == digest(trained[0])
    assert (tmp_path / "predictions.csv").read_text() == (trained[0] / "predictions.csv").read_text()
    assert list(pd.read_csv(tmp_path / "rounds.csv")["round"]) == [1, 2, 3, 4, 5, 6]


@pytest.mark.long
def test_stock_worker_dies_with_a_killed_command(tmp_path):
    process = start(*TRAIN, "--engine=tff", f"--out={tmp_path}")
    wait_for((tmp_path / "checkpoints/round-000001.npz").exists, process)
    children = psutil.Process(process.pid).children()
    assert any(child.net_connections("unix") for child in children)
    process.kill()
    process.wait()
    assert_ended(children, 3)


PLAIN_TENSORFLOW = """
import json, sys, tensorflow as tf
answer = tf.saved_model.load(sys.argv[1]).signatures["serving_default"](
    images=tf.constant([open(path, "rb").read() for path in sys.argv[2:]]))
assert not {"tff_ad", "tensorflow_federated", "tensorflow_io"} & set(sys.modules)
print(json.dumps([answer["classes"].numpy().astype(str).tolist(), answer["probabilities"].numpy().tolist()]))
"""


@pytest.mark.long
def test_exported_model_gives_the_runs_probabilities_from_raw_files(trained, phantoms, tmp_path):
    model = tmp_path / "model"
    assert "SYNTHETIC" in tff_ad("export", f"--run={trained[0]}", f"--out={model}").stdout
    assert "not empty" in tff_ad("export", f"--run={trained[0]}", f"--out={tmp_path}", status=2).stderr
    expected = pd.read_csv(trained[0] / "predictions.csv")
    paths = [str(phantoms / path) for path in expected["path"]]

    output = subprocess.run([sys.executable, "-c", PLAIN_TENSORFLOW, model, *paths], capture_output=True, check=True)
    classes, probabilities = json.loads(output.stdout)
    columns = [f"p_{name}" for name in classes]
    np.testing.assert_allclose(probabilities, expected[columns], atol=1e-5)

    done = tff_ad("predict", f"--model={model}", *paths, "=missing.png", status=2)
    printed = pd.read_csv(io.StringIO(done.stdout))
    assert list(printed.columns) == ["path", "predicted", *columns]
    np.testing.assert_allclose(printed[columns][:-1], expected[columns], atol=1e-5)
    assert printed.iloc[-1].dropna().to_dict() == {"path": "'=missing.png"}
    assert "=missing.png: No such file" in done.stderr


def test_inspect_and_evaluate_print_what_they_found(trained, capsys):
    assert run(["inspect", "--task=mri"]) == run(["evaluate", f"--run={trained[0]}", "--data=synthetic"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "Non_Demented 60 360 360" in printed
    assert "has seen them: 96 subjects" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit", "fit is not a verb"),
        ("train --task=mri", "--out is required"),
        ("train --task=mri --out=x --round=3", "Did you mean --rounds?"),
        ("train --task=mri --out=x --rounds=many", "--rounds=many"),
        ("train --task=mri --out=x --batch_size=0", "--batch_size=0: must be a number at least 1"),
        ("train --task=mri --out=x --learning_rate=nan", "--learning_rate=nan"),
        ("train --task=mri --out=x --algorithm=best", "choose one of centralized"),
        ("train --task=mri --out=x --model=huge", "choose one of default, paper"),
        ("train --task=mri --out=x --data=", "--data=: no such file"),
        ("train --task=mri --out=x --clients_per_round=6", "more than the 5 clients"),
        ("train --task=eeg --out=x", "--task=eeg: choose one of"),
        ("train --flagfile=absent.cfg", "absent.cfg"),
        ("inspect --task=mri --data=absent", "--data=absent: no such file"),
        ("evaluate --run=. --data=.", "not a run folder"),
        ("predict --model=. a.png", "neither an exported model"),
    ],
)
def test_mistake_gets_status_2_and_one_line(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_help_and_mistyped_flags_import_nothing_heavy():
    script = f"""
import sys
from tff_ad.launchers.main import run
assert run([]) == 0
for verb in {VERBS}:
    assert (run([verb, "--help"]), run([verb, "--mistyped"])) == (0, 2)
assert not {{"tensorflow", "numpy"}} & set(sys.modules)
"""
    assert (
        "--local_epochs"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout.decode()
    )
