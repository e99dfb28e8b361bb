import contextlib

import pytest

from tff_ad.algorithms.registry import installed_algorithms
from tff_ad.errors import UserError
from tff_ad.runs.fitness import checked_federation, idle_settings
from tff_ad.runs.process_cache import RunCache
from tff_ad.runs.train import train
from tff_ad.studies.jobs import jobs_of, refuse_unfit_jobs
from tff_ad.studies.plan import read_plan, shipped_studies
from tff_ad.studies.validation_sets import select_validation_sets, validate_choices
from tff_ad.task import load_task, resolved, run_settings

RUN_CACHE = RunCache()


def idle(model="small", **given):
    settings = resolved(run_settings("mri", model, **given))
    task = load_task(settings)
    return set(idle_settings(task, checked_federation(task, RUN_CACHE.cohort(task, settings), settings), settings))


@pytest.mark.parametrize(
    ("changed", "without", "needed"),
    [
        ({"proximal": 1}, {}, {"algorithm": "fedprox"}),
        ({"server_learning_rate": 0.5}, {}, {"algorithm": "fedyogi"}),
        ({"server_momentum": 0.1}, {"algorithm": "fedopt", "server_optimizer": "adam"}, {"algorithm": "fedopt"}),
        ({"trim_fraction": 0.3}, {"algorithm": "fedmedian"}, {"algorithm": "multikrum"}),
        ({"q": 2}, {}, {"fair_groups": "sex"}),
        ({"lipschitz": 3}, {}, {"algorithm": "qfedsgd"}),
        ({"learning_rate": 1}, {"algorithm": "qfedsgd"}, {}),
        ({"attack_scale": 3}, {"attack": "flip_labels", "attackers": 1}, {"attack": "scale", "attackers": 1}),
        ({"clients_per_round": 2}, {"algorithm": "centralized"}, {}),
        ({"dirichlet_alpha": 2}, {}, {"partition": "dirichlet"}),
        ({"dp_clip": 1}, {}, {"dp_epsilon": 3}),
        ({"early_stopping": True}, {"validation_fraction": 0}, {}),
        ({"calibrate": True}, {"validation_fraction": 0.05}, {}),
        ({"test_fraction": 0.3}, {"folds": 3}, {}),
        ({"group_norm": True}, {}, {"model": "default"}),
    ],
)
def test_setting_is_idle_without_what_it_needs(changed, without, needed):
    assert (idle(**changed, **without), idle(**changed, **needed)) == (set(changed), set())


def test_no_default_is_idle_and_train_refuses_a_setting_that_is(tmp_path):
    assert not any(idle(algorithm=algorithm) for algorithm in installed_algorithms())
    with pytest.raises(UserError, match=r"--q=2\.0 has no effect here"):
        train(run_settings("mri", "small", q=2), tmp_path)


@pytest.mark.parametrize(("algorithm", "clients"), [("fedtrimmedavg", 4), ("multikrum", 4), ("fedmedian", 2)])
def test_robust_rule_must_set_somebody_aside(algorithm, clients):
    with pytest.raises(UserError, match="sets nobody aside"):
        idle(algorithm=algorithm, clients=10, clients_per_round=clients)
    assert not idle(algorithm=algorithm, clients=clients, trim_fraction=0) | idle(
        algorithm=algorithm, clients=clients + 1
    )


@pytest.mark.parametrize("name", shipped_studies())
def test_shipped_study_has_no_idle_setting(name, tmp_path):
    plan = read_plan(name)
    # The phantoms have all that is looked at here, and spare preparing hours of speech.
    first = resolved(run_settings("mri", "small"))
    cohort = RUN_CACHE.cohort(load_task(first), first)
    jobs = [job for job in jobs_of(plan, cohort) if job.row.trains]
    # The synthetic cohort has only slices.
    needs_volumes = pytest.raises(UserError, match="it needs volumes")
    with needs_volumes if name == "mri-planes" else contextlib.nullcontext():
        assert refuse_unfit_jobs(jobs, tmp_path, plan, cohort) is None
    choosing_jobs = [job for job in jobs if job.row.chooses]
    validate_choices(choosing_jobs, select_validation_sets(choosing_jobs, tmp_path, cohort), tmp_path, plan.choose_on)
