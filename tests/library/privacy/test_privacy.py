import json
import os

import numpy as np
import pandas as pd
import psutil
import pytest
import scipy.stats
import tensorflow as tf
from toys import clients, examples

from tff_ad.aggregators import private_mean
from tff_ad.aggregators.private_mean import PrivateMeanFactory, secret_normal, with_fresh_noise
from tff_ad.algorithms import build_process, client_dataset
from tff_ad.errors import UserError
from tff_ad.execution import LocalEngine
from tff_ad.models.flat import FlatModel
from tff_ad.privacy.audit import audit_scores, membership_guesses
from tff_ad.privacy.budget import Budget
from tff_ad.runs.export import export
from tff_ad.runs.participation import participation_in
from tff_ad.runs.process_cache import RunCache
from tff_ad.runs.train import train
from tff_ad.runs.training import training
from tff_ad.settings import AlgorithmSettings
from tff_ad.storage.history import History
from tff_ad.task import run_settings


def exact_delta(budget):
    """For adding a subject, by convolving the privacy loss of every step on a fine grid."""
    grid = np.linspace(-40, 40, 2**16 + 1)[:-1]

    def spectrum(noise, sampling):
        x = np.linspace(-12 * noise, 12 * noise + 1, 400_001)
        losses = np.logaddexp(np.log(1 - sampling + 1e-300), np.log(sampling) + (2 * x - 1) / (2 * noise**2))
        mass = scipy.stats.norm.pdf(x, 0, noise) * np.exp(losses) * (x[1] - x[0])
        nearest = np.round(losses / (grid[1] - grid[0])).astype(int) % len(grid)
        return np.fft.rfft(np.bincount(nearest, mass, len(grid)))

    total = spectrum(budget.noise_multiplier, budget.sampling_probability) ** budget.steps
    mass = np.fft.fftshift(np.fft.irfft(total * (spectrum(budget.count_noise, 1) if budget.count_noise else 1)))
    return mass @ np.maximum(1 - np.exp(budget.epsilon - grid), 0)


@pytest.mark.parametrize(
    ("epsilon", "sampling", "steps", "subjects"), [(1, 0.5, 20, None), (3, 0.1, 200, None), (8, 1.0, 5, 100)]
)
def test_epsilon_matches_an_independent_computation(epsilon, sampling, steps, subjects):
    given = {"dp_epsilon": epsilon, "dp_sampling": sampling, "rounds": steps, "dp_subjects": subjects}
    budget = Budget.plan(run_settings("mri", **given), steps, 100)
    assert 0.999 * epsilon < budget.epsilon <= epsilon
    assert exact_delta(budget) == pytest.approx(1e-5, rel=0.05)


def test_count_of_subjects_has_its_noise_or_is_the_users():
    budgets = [Budget.plan(run_settings("mri", dp_epsilon=1), 20, 1000) for _ in range(500)]
    assert np.std([2 * own.expected_subjects for own in budgets]) == pytest.approx(budgets[0].count_noise, rel=0.2)
    assert Budget.plan(run_settings("mri", dp_epsilon=1, dp_subjects=70), 20, 1000).expected_subjects == 35


def test_sampling_is_poisson():
    budget = Budget(1, 1e-5, 1, 0.3, 1, 1, 30)
    sizes = [len(budget.sample(100)) for _ in range(2000)]
    assert (np.mean(sizes), np.var(sizes)) == (pytest.approx(30, abs=0.7), pytest.approx(21, abs=4.5))


def private_steps(rounds, noise=0, width=8):
    layers = tf.keras.layers
    model = FlatModel(
        lambda: tf.keras.Sequential([layers.Input((5,)), layers.Dense(width), layers.Dense(3, "softmax")])
    )
    with LocalEngine(build_process(model, AlgorithmSettings(), PrivateMeanFactory(0.05))) as engine:
        start = engine.initialize()
        fresh = (start._replace(aggregator=with_fresh_noise(start.aggregator, noise, 4)) for _ in rounds)
        states = [engine.next(state, datasets)[0] for state, datasets in zip(fresh, rounds, strict=True)]
        assert np.isnan(engine.next(states[0], [])[0].global_model_weights.trainable).all()
    return np.array([state.global_model_weights.trainable - model.initial_weights.trainable for state in states])


def test_one_subject_moves_the_sum_by_at_most_the_clip_however_many_files_they_have():
    others, rounds = clients(10, 20, 30), []
    for count, scale in ((3000, 1), (40, 30), (5, np.nan)):
        features, labels = examples(count, 9)
        rounds.append([*others, client_dataset(3, features * np.float32(scale), labels)])
    without, *steps = private_steps([others, *rounds])
    assert 4 * np.linalg.norm(steps - without, axis=1) == pytest.approx([0.05, 0.05, 0], abs=1e-5)


def test_noise_is_normal_and_comes_from_the_operating_system_even_with_nobody_sampled(monkeypatch):
    steps = private_steps([[]] * 3, noise=0.1, width=1000)
    assert scipy.stats.kstest(steps.ravel(), "norm", (0, 0.1 / 4)).statistic < 0.02
    assert np.abs(np.corrcoef(steps) - np.eye(3)).max() < 0.07
    monkeypatch.setattr(os, "urandom", lambda size: bytes([64]) * size)
    assert secret_normal((2,)) == pytest.approx([scipy.stats.norm.ppf(64 / 255)] * 2)


@pytest.fixture(scope="module")
def run_cache():
    with RunCache() as run_cache:
        yield run_cache


@pytest.mark.parametrize(
    ("task", "model"), [("mri", "default"), ("mri", "paper"), ("mri", "small"), ("speech", "default")]
)
@pytest.mark.long
def test_from_files_to_update_one_person_moves_the_sum_by_at_most_the_clip(
    task, model, request, run_cache, tmp_path, monkeypatch
):
    root = request.getfixturevalue("phantoms" if task == "mri" else "voices")
    rows = pd.read_csv(root / "manifest.csv").assign(path=lambda table: f"{root}/" + table["path"])
    rows = rows[rows["subject"].factorize()[0] % (5 if task == "mri" else 4) == 0]
    monkeypatch.setattr(private_mean, "secret_normal", np.zeros)
    given = {
        "rounds": 1,
        "dp_epsilon": 3,
        "dp_sampling": 1,
        "dp_subjects": 1,
        "dp_clip": 0.01,
        "learning_rate": 0.05,
        "batch_size": 4,
    }

    def summed(name, table):
        table.to_csv(tmp_path / f"{name}.csv", index=False)
        with training(
            run_cache, run_settings(task, model, data=str(tmp_path / f"{name}.csv"), **given), tmp_path / name
        ) as trained_run:
            trained = trained_run.federation.cohort.files["subject"][trained_run.federation.file_split == "train"]
            return trained_run.model.weights.trainable.astype(float), set(trained)

    everyone, trained = summed("all", rows)
    for person in (*sorted(trained)[:: len(trained) // 2], min(set(rows["subject"]) - trained)):
        weights, others = summed(person, rows[rows["subject"] != person])
        assert others == trained - {person}
        assert np.linalg.norm(weights - everyone) == pytest.approx(0.01 * (person in trained), abs=2e-5)
    rediagnosed = rows["label"].mask(rows["subject"] == min(trained), rows["label"].iloc[-1])
    weights, others = summed("changed", rows.assign(label=rediagnosed))
    assert (others, np.linalg.norm(weights - everyone) <= 0.02002) == (trained, True)


def test_train_samples_subjects_and_adds_the_budgets_noise(run_cache, tmp_path):
    settings = private(model="paper", rounds=3, dp_epsilon=0.1, dp_sampling=0.3, dp_clip=0.01)
    with training(run_cache, settings, tmp_path) as trained_run:
        moved, budget = (
            trained_run.model.weights.trainable - trained_run.process.model.initial_weights.trainable,
            Budget(**trained_run.model.privacy),
        )
        share = np.mean([row["usable_clients"] for row in trained_run.history]) / len(
            participation_in(trained_run.federation, settings).participants
        )
    assert moved.std() == pytest.approx(3**0.5 * budget.noise_multiplier * 0.01 / budget.expected_subjects, rel=0.02)
    assert 0.15 < share < 0.45
    assert not [name for name in np.load(tmp_path / "checkpoints/round-000003.npz") if "noise" in name]


@pytest.mark.parametrize("lost", ["checkpoints", "rounds.csv"])
def test_finished_private_model_outlives_its_lost_history(tmp_path, lost):
    first = train(private(rounds=2), tmp_path)
    assert train(private(rounds=2), tmp_path) == first
    (tmp_path / lost).rename(tmp_path / "elsewhere")
    with pytest.raises(UserError, match="finished model is untouched"):
        train(private(rounds=2), tmp_path)
    assert export(tmp_path, tmp_path / "model") == first


def test_class_of_one_person_must_be_stated_as_public(phantoms, tmp_path):
    rows = pd.read_csv(phantoms / "manifest.csv").assign(path=lambda table: f"{phantoms}/" + table["path"])
    rows.loc[:5, "label"] = "CJD"
    rows.to_csv(tmp_path / "manifest.csv", index=False)
    with pytest.raises(UserError, match="Only one subject is CJD"):
        train(private(data=str(tmp_path / "manifest.csv"), labels="CJD:CJD", folds=50), tmp_path / "run")


def private(**given):
    return run_settings("mri", **{"model": "small", "dp_epsilon": 3, "rounds": 4, **given})


def test_interrupted_run_spends_no_more_and_its_export_names_nobody(tmp_path, monkeypatch):
    append = History.append

    def fail_in_round_three(history, row, devices):
        assert json.loads((tmp_path / "ledger.json").read_text())["rounds_spent"] == row["round"]
        if row["round"] == 3:
            raise KeyboardInterrupt
        append(history, row, devices)

    children = set(psutil.Process().children())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(History, "append", fail_in_round_three)
        train(private(), tmp_path)
    summary = train(private(), tmp_path)
    assert set(psutil.Process().children()) <= children
    assert (summary["rounds"], summary["privacy"]["steps"], summary["privacy"]["unit"]) == (3, 4, "subject")
    assert (summary["temperature"], summary["kept_round"]) == (1, 3)
    assert (pd.read_csv(tmp_path / "rounds.csv").eval("examples / usable_clients") == 2 * 6).all()
    assert 0 < summary["audit"]["auc"] < 1
    assert not any(
        b"synthetic-0" in path.read_bytes() for path in tmp_path.glob("saved_model/**/*.*") if path.is_file()
    )
    with pytest.raises(UserError, match="--rounds is 4 there, 5 here"):
        train(private(rounds=5), tmp_path)
    (tmp_path / "ledger.json").unlink()
    with pytest.raises(UserError, match="already spent is unknown"):
        train(private(), tmp_path)


@pytest.mark.parametrize(
    "given",
    [
        {"algorithm": "qfedavg"},
        {"algorithm": "fedmedian"},
        {"class_weights": True},
        {"early_stopping": True},
        {"calibrate": True},
        {"fair_groups": "sex"},
        {"split": "example"},
        {"partition": "iid"},
        {"clients_per_round": 2},
    ],
)
def test_what_would_escape_the_budget_is_refused(given):
    with pytest.raises(UserError, match=f"cannot cover .*--{next(iter(given))}"):
        private(**given)


def test_batch_norm_is_refused_and_the_default_model_gives_up_its_validation(tmp_path):
    settings = run_settings("speech", "paper", dp_epsilon=3)
    with pytest.raises(UserError, match="BatchNorm"), RunCache() as run_cache, training(run_cache, settings, tmp_path):
        pass
    assert run_settings("mri").calibrate
    assert not private(model="default").calibrate


def test_audit_sees_memorising_but_not_an_easy_class():
    people = pd.DataFrame({"subject": range(200), "target": np.arange(200) // 100})
    people["trained_on"] = np.arange(200) % 10 < np.where(people["target"], 2, 8)
    for losses, expected in ((people["target"], 0.5), (people["target"] - 0.5 * people["trained_on"], 1)):
        assert audit_scores(membership_guesses(people, losses)).point()["auc"] == pytest.approx(expected)
