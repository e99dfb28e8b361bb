import json

import pandas as pd
import pytest
from clusters import Cluster, addresses, free_port, kill
from commands import start, tff_ad, wait_for

from tff_ad.errors import UserError
from tff_ad.runs.train import train
from tff_ad.studies.workers import _train
from tff_ad.task import run_settings

STUDY = 'folds = 2\n[settings]\ntask = "mri"\nmodel = "small"\nrounds = 2\n'


@pytest.mark.long
def test_a_cluster_runs_a_study_and_a_run_outlives_a_node_and_then_the_head(tmp_path):
    (tmp_path / "plan.toml").write_text(STUDY)
    study, run, rounds = tmp_path / "study", tmp_path / "run", 5000

    def rounds_done():
        return len((run / "rounds.csv").read_text().splitlines()) - 1 if (run / "rounds.csv").exists() else 0

    with Cluster() as cluster:
        tff_ad("study", f"--study={tmp_path / 'plan.toml'}", f"--out={study}", *cluster.flags, env=cluster.environment)
        flags = ("--task=mri", "--model=small", f"--rounds={rounds}", f"--out={run}")
        process = start("train", *flags, *cluster.flags, env=cluster.environment)
        try:
            wait_for(lambda: rounds_done() >= 2, process)
            assert addresses(cluster.holder) == {"127.0.0.1"}
            kill(cluster.worker_apart_from(process))
            at_loss = rounds_done()
            wait_for(lambda: rounds_done() >= at_loss + 3, process)
            kill(cluster.head)
            assert process.wait(120) != 0
        finally:
            process.kill()
    assert pd.read_csv(study / "results.csv")["subject.auc"].gt(0.5).all()

    settings = run_settings("mri", "small", rounds=rounds_done() + 1)
    resumed = train(settings, run)
    assert resumed["weights_sha256"] == train(settings, tmp_path / "undisturbed")["weights_sha256"]
    assert [name.partition(" node")[0] for name in resumed["devices"]] == ["CPU", "CPU of Ray", "CPU of Ray"]
    assert json.loads((study / "summary.json").read_text())["failures"] == []


def test_an_address_where_nothing_listens_is_named(tmp_path):
    for address in (f"127.0.0.1:{free_port()}", "127.0.0.1"):
        with pytest.raises(UserError, match=f"--ray_address={address}: no Ray head answers"):
            train(run_settings("mri", engine="ray", ray_address=address), tmp_path / "run")


def test_a_node_that_cannot_see_the_study_says_so(tmp_path):
    with pytest.raises(UserError, match="shared file system"):
        _train([], tmp_path / "study.json")
