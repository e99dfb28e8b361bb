"""Algorithms and tasks from outside, and the numbers that a compiled process takes as inputs."""

import dataclasses
import importlib

import numpy as np
import pytest
from commands import ROOT
from toys import examples, network, process_for, run

from tff_ad import Checked, TaskSpec, run_settings, setting, task
from tff_ad.algorithms import Hyperparameters, algorithm, build_process, registry
from tff_ad.algorithms.client_data import client_dataset
from tff_ad.errors import UserError
from tff_ad.execution import LocalEngine
from tff_ad.launchers.arguments import Command
from tff_ad.models import FlatModel
from tff_ad.runs.process_cache import graph_key
from tff_ad.settings import AlgorithmSettings

CLIENTS = {"seed": 3, "learning_rate": 0.03, "momentum": 0.2, "batch_size": 7, "local_epochs": 3}


@pytest.mark.parametrize(
    ("fixed", "inputs"),
    [
        ({"algorithm": "qfedavg"}, {"q": 0, "lipschitz": 2, "client_dropout": 0.3}),
        ({"algorithm": "qfedsgd"}, {"q": 3, "lipschitz": 9}),
        ({"algorithm": "fedopt"}, {"server_learning_rate": 0.4, "server_momentum": 0.8}),
        ({"algorithm": "fedyogi", "fair_groups": "sex"}, {"server_learning_rate": 0.1, "q": 4}),
        ({"algorithm": "fedprox", "client_optimizer": "adam"}, {"proximal": 2}),
        ({"algorithm": "multikrum", "attack": "scale"}, {"trim_fraction": 0.4, "attackers": 3, "attack_scale": 2}),
    ],
)
def test_process_restarted_with_other_numbers_equals_one_compiled_for_them(fixed, inputs):
    datasets = [client_dataset(k, *examples(20 + k, k), groups=np.arange(20 + k) % 2) for k in range(5)]
    process, settings = process_for(**fixed), AlgorithmSettings(**fixed, **inputs, **CLIENTS)
    with LocalEngine(process) as engine:
        state = process.restarted(engine.initialize(), settings)
        for _ in range(2):
            state, _ = engine.next(state, datasets)
        with pytest.raises(UserError, match="more than the process's inputs"):
            process.restarted(state, dataclasses.replace(settings, attack="noise"))
    expected = run(process_for(**fixed, **inputs, **CLIENTS), [datasets] * 2)[0][-1]
    np.testing.assert_array_equal(np.concatenate(state.global_model_weights), expected)


def test_grid_over_rates_and_q_shares_one_graph_but_a_users_own_number_does_not():
    grid = [run_settings("mri", algorithm="qfedavg", q=q, learning_rate=rate) for q in (0, 5) for rate in (0.1, 1)]
    own = [run_settings("mri", algorithm=f"{ROOT}/examples/new_rule.py:near_median", keep=keep) for keep in (0.5, 1)]
    assert (len(set(map(graph_key, grid))), len(set(map(graph_key, own)))) == (1, 2)


def test_misspelt_or_misplaced_hyperparameter_is_named():
    with pytest.raises(UserError, match="no setting qq"):
        build_process(FlatModel(network), AlgorithmSettings(algorithm="qfedavg", qq=2))
    with pytest.raises(UserError, match="--q=-1"):
        run_settings("mri", q=-1)
    with pytest.raises(UserError, match="general setting"):
        algorithm(dataclasses.make_dataclass("Own", [("seed", int, 0)], bases=(Hyperparameters,), frozen=True))


def test_package_adds_an_algorithm_and_a_task_whose_flags_share_names_with_others(tmp_path, monkeypatch, request):
    (tmp_path / "lone_module.py").write_text((ROOT / "examples/new_rule.py").read_text())
    (tmp_path / "own-1.dist-info").mkdir()
    (tmp_path / "own-1.dist-info/METADATA").write_text("Name: own\nVersion: 1")
    (tmp_path / "own-1.dist-info/entry_points.txt").write_text("[tff_ad.algorithms]\nmine = lone_module:near_median")
    monkeypatch.syspath_prepend(tmp_path)
    registry.installed_algorithms.cache_clear()
    request.addfinalizer(registry.installed_algorithms.cache_clear)

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Options(Checked):
        side: str = setting("left", "Which hand.")
        q: bool = setting(False, "Quiet.")

    monkeypatch.setitem(task.task_specs(), "hands", TaskSpec("lone_module:Hands", options=Options))

    def parsed(chosen, *flags):
        command = Command("")
        command.add_hyperparameters(["mine"])
        command.add_task_options(chosen, task_required=False)
        return run_settings(chosen, algorithm="mine", **command.parse(flags))

    own = parsed("hands", "--side=right", "--q", "--keep=0.9")
    assert (own.task_options, own.hyperparameters) == ({"side": "right", "q": True}, {"keep": 0.9})
    assert parsed("mri", "--side=16").task_options == {"side": 16}
    with pytest.raises(UserError, match="both declare q"):
        run_settings("hands", algorithm="qfedavg")


def test_task_in_a_lone_module_is_hashed_without_its_neighbours(tmp_path, monkeypatch):
    own = tmp_path / "lone_task.py"
    own.write_text((ROOT / "examples/third_task.py").read_text())
    monkeypatch.syspath_prepend(tmp_path)
    kind = importlib.import_module("lone_task").TappingTask
    before = kind("", "", None).source_digest
    (tmp_path / "neighbour.py").write_text("x = 1")
    assert kind("", "", None).source_digest == before
    own.write_text(own.read_text() + "x = 1")
    assert kind("", "", None).source_digest != before
