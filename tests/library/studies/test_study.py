import io
import json
import time

import numpy as np
import pandas as pd
import psutil
import pytest
from commands import assert_ended, start, tff_ad
from sklearn import metrics

from tff_ad.errors import UserError
from tff_ad.runs.outcome import Outcome
from tff_ad.runs.train import train
from tff_ad.studies.study import run_study
from tff_ad.task import run_settings

STUDY = """
title = "<script>alert(1)</script> & 100% of $x_1$"
seeds = [0, 1]
folds = 2
baselines = ["pooled", "alone", "age_sex"]
metrics = ["subject.auc", "fairness.worst_10", "worst_group.sex", "audit.auc"]
settings = { task = "mri", model = "small", partition = "site", rounds = 3, validation_fraction = 0.4 }
paper = { plain = { "subject.auc" = 0.5 } }
arms = [
    { name = "plain" },
    { name = "=chosen", choose = { learning_rate = [1e-9, 0.01] } },
    { name = "own", keras_model = "own.py:build", aggregator = "own.py:rule", seeds = [1] },
    { name = "broken", keras_model = "own.py:fail", seeds = [0] },
]
"""
OWN_CODE = """
from tensorflow import keras
from tff_ad.aggregators.order_statistics import MedianFactory as rule

def build(classes):
    image = keras.Input((1, 1, 6))
    return keras.Model({"image": image}, keras.layers.Dense(classes, "softmax")(keras.layers.Flatten()(image)))

def fail(classes):
    raise RuntimeError("no such layer")
"""


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Killed once, and then run to its end."""
    folder = tmp_path_factory.mktemp("study")
    (folder / "mine.toml").write_text(STUDY)
    (folder / "own.py").write_text(OWN_CODE)
    command = ("study", f"--study={folder / 'mine.toml'}", f"--out={folder / 'out'}")
    process = start(*command)
    while len(finished := list(folder.glob("out/runs/*/outcome.npz"))) < 3:
        assert process.poll() is None
        time.sleep(0.01)
    servers, stamps = psutil.Process(process.pid).children(), [path.stat().st_mtime_ns for path in finished]
    workers = [worker for server in servers for worker in server.children()]
    assert workers
    process.kill()
    process.wait()
    assert_ended(workers, 2)
    # The fork server trains nothing, and takes seconds to unload TensorFlow.
    assert_ended(servers, 60)
    done = tff_ad(*command)
    assert [path.stat().st_mtime_ns for path in finished] == stamps
    return folder / "out", done, json.loads((folder / "out/summary.json").read_text())


def row(summary, name):
    return next(row for row in summary["rows"] if row["name"] == name)


def test_it_counts_its_runs_and_lists_the_failed_ones(study):
    _, done, summary = study
    # plain 4, of which the chooser shares all; 4 more for it; own 2; broken 2; pooled 4; three sites alone 12.
    assert done.stderr.startswith("mine has 28 runs")
    assert all(line.endswith(" left") for line in done.stderr.splitlines()[1:])
    assert {(f["row"], f["cause"]) for f in summary["failures"]} == {("broken", "RuntimeError: no such layer")}
    assert row(summary, "broken")["metrics"]["subject.auc"] is None
    assert row(summary, "own")["metrics"]["subject.auc"]
    assert not row(summary, "plain")["paper"]


def test_figure_is_the_mean_over_seeds_of_aucs_within_folds(study):
    out, _, summary = study
    aucs = []
    for _, runs in pd.read_csv(out / "results.csv").query("row == 'plain'").groupby("seed"):
        outcomes = [Outcome.load(out / folder / "outcome.npz") for folder in runs["folder"]]
        table = pd.concat(o.examples.assign(ill=1 - o.probabilities[:, 0]) for o in outcomes)
        assert len(table) == table["file"].nunique() == 720
        folds = [
            o.examples.assign(ill=1 - o.probabilities[:, 0]).groupby("subject")[["target", "ill"]].mean()
            for o in outcomes
        ]
        pairs = [people["target"].gt(0).sum() * people["target"].eq(0).sum() for people in folds]
        aucs.append(np.average([metrics.roc_auc_score(p["target"] > 0, p["ill"]) for p in folds], weights=pairs))
    found = row(summary, "plain")["metrics"]["subject.auc"]
    assert found["mean"] == pytest.approx(np.mean(aucs))
    assert 0.5 < found["interval"][0] < found["mean"] < found["interval"][1]
    assert row(summary, "age and sex alone")["difference"]["verdict"] == "lower"


def test_choice_is_made_on_validation_and_losers_show_no_test_figure(study):
    runs = pd.read_csv(study[0] / "results.csv").query('row == "\'=chosen"')
    best = runs.groupby(["seed", "fold"])["validation_subject_loss"].transform("min")
    assert list(runs["chosen"]) == list(runs["validation_subject_loss"] == best) == list(runs["subject.auc"].notna())


def test_shared_graph_gives_the_run_that_train_gives(study, tmp_path):
    folder = pd.read_csv(study[0] / "results.csv").query("row == 'plain' and seed == 1 and fold == 2")["folder"].item()
    split = {"partition": "site", "validation_fraction": 0.4, "folds": 2, "fold": 2}
    train(run_settings("mri", "small", rounds=3, seed=1, **split), tmp_path)
    alone = pd.read_csv(tmp_path / "predictions.csv").filter(like="p_").to_numpy(np.float32)
    np.testing.assert_array_equal(Outcome.load(study[0] / folder / "outcome.npz").probabilities, alone)


def test_users_text_stays_text_and_the_page_needs_no_other_file(study):
    page, latex, markdown = ((study[0] / name).read_text() for name in ("report.html", "table.tex", "table.md"))
    assert "<script" not in page
    assert page.count("src=") == page.count('src="data:image/svg+xml') == 7
    assert r"\textless{}script\textgreater{}alert(1)" in latex
    assert r"\& 100\% of \$x\_1\$" in latex
    assert r"\<script\>" in markdown
    assert all("SYNTHETIC" in text for text in (page, latex, markdown))
    (study[0] / "report.html").unlink()
    tff_ad("report", study[0])
    assert (study[0] / "report.html").read_text() == page
    assert len(pd.read_csv(io.StringIO(markdown.split("\n\n")[1]), sep="|")) == 1 + 7


def test_another_study_is_refused_the_folder(study):
    with pytest.raises(UserError, match="holds another study"):
        run_study("mri-robustness", study[0])


def small_study(folder, text):
    (folder / "small.toml").write_text(text + '\n[settings]\ntask = "mri"\nmodel = "small"\nrounds = 2\nworkers = 1')
    return run_study(str(folder / "small.toml"), folder / "out")


@pytest.mark.plots
@pytest.mark.long
def test_left_out_sites_have_their_own_rows_copies_are_fine_tuned_and_a_confound_is_a_baseline(tmp_path):
    text = 'folds = "site"\nbaselines = ["background"]\ngrid = { finetune_epochs = [0, 5] }'
    plain, tuned, baseline = small_study(tmp_path, text)["rows"]
    assert tuned["difference"]["mean"] != 0
    assert baseline["name"] == "background alone"
    aucs = [site["metrics"]["subject.auc"]["mean"] for site in plain["by_site"].values()]
    assert min(aucs) < plain["metrics"]["subject.auc"]["mean"] < max(aucs)
    table = (tmp_path / "out/table.md").read_text()
    assert all(words in table for words in ("held-out site west", "Sensitivity", "Specificity"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("grid = { q = [1, 2] }", "--q=2.0 has no effect"),
        ("grid = { audit = [true] }", "audit has no effect"),
        ('grid = { algorithm = ["fedtrimmedavg"], clients = [4] }', "sets nobody aside"),
        ('baselines = ["weather"]', "but not weather"),
        ('plot_x = "q"', "names no key"),
    ],
)
def test_row_that_would_not_be_what_it_says_is_refused_before_training(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        small_study(tmp_path, text)
    assert not (tmp_path / "out").exists()
