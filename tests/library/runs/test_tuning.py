import json

import pandas as pd
import pytest

from tff_ad.errors import UserError
from tff_ad.metrics.validation import has_enough_validation_subjects
from tff_ad.reports.caveats import result_caveats
from tff_ad.runs.process_cache import RunCache
from tff_ad.runs.train import train
from tff_ad.runs.training import training
from tff_ad.task import load_task, resolved, run_settings

# At this rate the validation loss is lowest before the last round.
TUNED = {"rounds": 7, "learning_rate": 3, "early_stopping": True, "calibrate": True}


def train_model(output_directory, **arguments):
    """Trains as a study does, which lets a setting have no effect in some of its runs."""
    settings = resolved(run_settings("mri", "small", **TUNED | arguments))
    with RunCache() as cache:
        cohort = cache.cohort(load_task(settings), settings)
        with training(cache, settings, output_directory, cohort) as run:
            return run


def read_manifest(directory):
    manifest = pd.read_csv(directory / "manifest.csv")
    return manifest.assign(path=f"{directory}/" + manifest["path"])


@pytest.mark.parametrize(
    ("counts_by_class", "expected"), [([5, 5], True), ([5, 3, 2, 0], True), ([4, 50], False), ([50, 2, 2], False)]
)
def test_has_enough_validation_subjects(counts_by_class, expected):
    assert has_enough_validation_subjects(counts_by_class) is expected


def test_default_model_on_few_validation_subjects_is_not_calibrated_and_says_so(tmp_path):
    summary = train(run_settings("mri", rounds=1, validation_fraction=0.04), tmp_path)
    assert summary["temperature"] == 1
    assert summary["tuning"]["skipped"] == ["calibrate"]
    message = "Not tuned: the validation set has under 5 controls or under 5 patients (2 and 2)"
    assert any(line.startswith(message) for line in result_caveats(summary))
    assert message in (tmp_path / "report.html").read_text()


def test_train_rejects_explicit_early_stopping_on_few_validation_subjects(tmp_path):
    with pytest.raises(UserError, match=r"--early_stopping=True has no effect.* gives 2 control"):
        train(run_settings("mri", "small", early_stopping=True, validation_fraction=0.04), tmp_path)


def test_few_validation_subjects_keep_last_round_unless_run_began_in_format_2(tmp_path):
    run = train_model(tmp_path, validation_fraction=0.04)
    best_round = min(run.history, key=lambda row: row["validation_subject_loss"])["round"]
    assert (run.kept_round, run.model.temperature) == (7, 1)
    assert best_round < 7

    record = json.loads((tmp_path / "run.json").read_text())
    del record["initial_format_version"]
    (tmp_path / "run.json").write_text(json.dumps(record | {"format_version": 2}))
    # The first repetition rewrites the record in the present format.
    for _ in range(2):
        repeated = train_model(tmp_path, validation_fraction=0.04)
        assert repeated.kept_round == best_round
        assert repeated.model.temperature != 1


@pytest.mark.parametrize("validation_period", [2, 10])
def test_site_alone_is_independent_of_other_sites(validation_period, phantoms, tmp_path):
    manifest = read_manifest(phantoms)
    subject_index = manifest.groupby(["site", "subject"]).ngroup()
    manifest["split"] = "train"
    manifest.loc[subject_index % 8 == 1, "split"] = "test"
    manifest.loc[subject_index % validation_period == 0, "split"] = "validation"
    manifest["label"] = manifest["label"].eq("Non_Demented").map({True: "CN", False: "AD"})
    is_own = manifest["site"] == "west"
    flipped_labels = manifest["label"].where(is_own, manifest["label"].map({"CN": "AD", "AD": "CN"}))
    changed = manifest.assign(label=flipped_labels)[is_own | (manifest.index % 3 > 0)]
    arguments = {"algorithm": "centralized", "partition": "site", "class_weights": True, "subject_weights": True}

    models = []
    for name, table in (("original", manifest), ("changed", changed)):
        table.to_csv(tmp_path / f"{name}.csv", index=False)
        run = train_model(tmp_path / name, data=str(tmp_path / f"{name}.csv"), alone="west", **arguments)
        screening_sum = run.model.summed(lambda features: sum(values.sum() for values in features.values()))
        losses = [row["validation_subject_loss"] for row in run.history]
        models.append((run.kept_round, run.model.temperature, list(run.model.weights.trainable), losses, screening_sum))
        assert run.validation_set.tuning.is_applied == (validation_period == 2)
    assert models[0] == models[1]
