import hashlib
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from consortia import CLASSES, MARKER, NAMES, Hospitals, write_mri_sites

from tff_ad import ServedModel, TrainingError, UserError, evaluate, export
from tff_ad.sites.messages import Message
from tff_ad.sites.site_run import SiteRun

WEIGHTED = {"class_weights": True, "subject_weights": True, "calibrate": True, "early_stopping": True}


@pytest.fixture(scope="module")
def hospitals(phantoms, tmp_path_factory):
    directory = tmp_path_factory.mktemp("consortium")
    write_mri_sites(phantoms, directory / "data")
    with Hospitals(directory, "mri", "small", CLASSES, labels="binary") as running:
        running.start_serving()
        yield running


@pytest.fixture(scope="module")
def masked(hospitals):
    return hospitals.train("masked", **WEIGHTED)


def weights(run, number=3):
    return np.load(run / f"checkpoints/round-{number:06d}.npz")["global_model_weights.trainable"]


def assert_figures_agree(ours, theirs):
    for level in ("subject", "example"):
        assert ours[level]["confusion"] in (None, theirs[level]["confusion"])
        for metric, interval in theirs[level]["intervals"].items():
            assert ours[level][metric] == pytest.approx(theirs[level][metric], abs=0.005)
            assert ours[level]["intervals"][metric] == pytest.approx(interval, abs=0.03)


def test_masked_run_agrees_with_the_simulation(hospitals, masked):
    simulated = hospitals.simulate("simulated", **WEIGHTED)
    assert weights(hospitals.directory / "masked") == pytest.approx(
        weights(hospitals.directory / "simulated"), abs=1e-6
    )
    assert_figures_agree(masked["test"], simulated["test"])
    for name in ("kept_round", "temperature", "validation_subjects"):
        assert masked[name] == simulated[name]
    assert masked["data"]["classes"] == simulated["data"]["classes"]
    assert masked["groups"]["sex"]["groups"].keys() == {"female", "male"}
    for name, group in masked["groups"]["sex"]["groups"].items():
        assert group["auc"] == pytest.approx(simulated["groups"]["sex"]["groups"][name]["auc"], abs=0.005)
    assert "site" not in masked["groups"]
    scan = next((hospitals.directory / "data/east").glob("*.png"))
    ours, theirs = (ServedModel(hospitals.directory / run).predict([scan])[0] for run in ("masked", "simulated"))
    assert ours == pytest.approx(theirs, abs=1e-5)


def test_names_stay_at_the_sites(hospitals, masked):
    export(hospitals.directory / "masked", hospitals.directory / "exported")
    stored = [
        path for run in ("masked", "exported") for path in (hospitals.directory / run).rglob("*") if path.is_file()
    ]
    for content in [*filter(None, hospitals.replies), *(path.read_bytes() for path in stored)]:
        assert MARKER.encode() not in content
    assert "3 site(s) that kept their files" in (hospitals.directory / "exported/MODEL_CARD.md").read_text()
    tested = [
        pd.read_csv(hospitals.get_record_directory(name, "masked") / "predictions.csv")["subject"] for name in NAMES
    ]
    assert pd.concat(tested).str.startswith(MARKER).all()
    assert pd.concat(tested).nunique() == masked["test"]["subject"]["count"]
    lines = [line for name in NAMES for line in (hospitals.directory / name / "sent.jsonl").read_text().splitlines()]
    sent_digests = {hashlib.sha256(reply).hexdigest() for reply in filter(None, hospitals.replies)}
    assert {json.loads(line)["sha256"] for line in lines} == sent_digests


def test_restarts_change_nothing_and_no_mask_is_used_twice(hospitals, masked):
    rounds = []

    def restart_west(name, payload):
        if name == "west" and Message.decode(payload).header["verb"] == "train":
            rounds.append(payload)
            if len(rounds) in (2, 4):
                hospitals.sites[name]._session = None

    hospitals.replies.clear()
    hospitals.on_request = restart_west
    disturbed = hospitals.train("disturbed", **WEIGHTED)
    hospitals.on_request = lambda name, payload: None
    assert len(rounds) == 5
    assert (disturbed["weights_sha256"], disturbed["test"]) == (masked["weights_sha256"], masked["test"])
    words = np.concatenate(
        [a for reply in set(hospitals.replies) for a in Message.decode(reply).parts.get("masked", ())]
    )
    assert len(np.unique(words)) == len(words)


@pytest.mark.parametrize("given", [{"algorithm": "scaffold", "fair_groups": "sex"}, {"algorithm": "fedmedian"}])
def test_unmasked_weights_equal_the_simulations(hospitals, given):
    with hospitals.override_policy(unmasked_updates=True, site_figures=True):
        if given["algorithm"] == "scaffold":
            # Its sites keep state, which must outlive the command.
            hospitals.train(given["algorithm"], unmasked=True, site_figures=True, rounds=2, **given)
        ours = hospitals.train(given["algorithm"], unmasked=True, site_figures=True, **given)
    assert ours["weights_sha256"] == hospitals.simulate(given["algorithm"] + "-simulated", **given)["weights_sha256"]
    assert ours["groups"]["site"]["groups"].keys() <= set(NAMES)


def test_evaluate_tests_only_those_held_out(hospitals, masked):
    found = evaluate(hospitals.directory / "masked", engine="sites", kit=str(hospitals.kits / "coordinator"))
    assert_figures_agree(found["test"], masked["test"])
    record = hospitals.get_record_directory("east", "masked")
    shutil.move(record, hospitals.directory / "elsewhere")
    with pytest.raises(UserError, match="east has lost its record of this run"):
        evaluate(hospitals.directory / "masked", engine="sites", kit=str(hospitals.kits / "coordinator"))
    shutil.move(hospitals.directory / "elsewhere", record)


@pytest.mark.parametrize(
    ("policy", "given", "message"),
    [
        ({}, {"unmasked": True}, "has not set unmasked_updates"),
        ({}, {"site_figures": True}, "has not set site_figures"),
        ({}, {"algorithm": "fedmedian"}, "needs --unmasked"),
        ({}, {"classes": "Non_Demented,MCI,AD"}, "labels may not fit --classes"),
        ({}, {"dp_clip": 3}, "--dp_clip=3.0 has no effect"),
        ({"least_subjects": 20}, {}, "east has fewer subjects"),
        ({"epsilon": 8}, {}, "east allows only private runs"),
        ({"sites": ["east", "north"]}, {}, "east lists other sites"),
    ],
)
def test_train_raises_when_site_policy_rejects_settings(hospitals, policy, given, message):
    with hospitals.override_policy(["east"], **policy), pytest.raises(UserError, match=message):
        hospitals.train("refused", **given)


def test_changed_data_and_a_removed_site_are_named(hospitals, masked):
    manifest = hospitals.directory / "data/north/manifest.csv"
    text = manifest.read_text()
    manifest.write_text(text.replace(",train", ",test", 3))
    with pytest.raises(UserError, match="north has other data than this run began with"):
        hospitals.train("masked", **WEIGHTED, rounds=4)
    manifest.write_text(text)
    with (
        hospitals.override_policy(["coordinator"], sites=["east", "west"]),
        pytest.raises(UserError, match="keeps its sites"),
    ):
        hospitals.train("masked", **WEIGHTED, rounds=4)


@pytest.mark.parametrize(
    ("damage", "unmasked", "message"),
    [
        (lambda leaf: leaf[..., None], False, "west sent a malformed reply"),
        (lambda leaf: leaf[..., None], True, "west sent a malformed reply"),
        (lambda leaf: leaf + np.float32("nan") if leaf.ndim else leaf, False, "west has a result that is not finite"),
        (lambda leaf: leaf + np.float32("nan") if leaf.ndim else leaf, True, "west sent an update that is not finite"),
        (lambda leaf: open(MARKER), False, "west has failed"),  # noqa: SIM115
    ],
)
def test_a_bad_reply_names_its_site(hospitals, monkeypatch, tmp_path, damage, unmasked, message):
    sound = SiteRun.train

    def train(self, request, weighting):
        reply = sound(self, request, weighting)
        return reply._replace(leaves=list(map(damage, reply.leaves))) if self._site_name == "west" else reply

    monkeypatch.setattr(SiteRun, "train", train)
    with hospitals.override_policy(unmasked_updates=True), pytest.raises(TrainingError, match=message):
        hospitals.train(tmp_path / "run", unmasked=unmasked)
    assert not any(MARKER.encode() in reply for reply in filter(None, hospitals.replies))


def test_private_runs_get_the_sites_noise_and_share_one_budget(hospitals, monkeypatch):
    sent, sound = [], SiteRun.train

    def train(self, request, weighting):
        reply = sound(self, request, weighting)
        sent.append(reply.leaves)
        return reply

    monkeypatch.setattr(SiteRun, "train", train)
    given = {"dp_epsilon": 1, "rounds": 12, "learning_rate": 1e-9}
    with hospitals.override_policy(epsilon=1.5):
        summary = hospitals.train("private", **given)
        with pytest.raises(UserError, match="too little privacy budget"):
            hospitals.train("second", **given)
        with pytest.raises(UserError, match="never trains on a subject that it has scored"):
            hospitals.train("second", **given | {"dp_epsilon": 0.1, "resplit": True})
    noise = np.concatenate([leaf for leaves in sent for leaf in leaves if leaf.ndim])
    budget = summary["privacy"]
    # Any two of the three shares make up the whole.
    assert noise.std() * 2**0.5 == pytest.approx(budget["noise_multiplier"] * budget["clip"], rel=0.15)
    assert not any(leaf for leaves in sent for leaf in leaves if not leaf.ndim)
    (entry,) = json.loads((hospitals.kits / "east/spent.json").read_text())["runs"].values()
    assert entry["rounds"] == 12
    described = sum(counts["subjects"] for counts in summary["data"]["classes"].values())
    assert described == summary["test"]["subject"]["count"] + summary["validation_subjects"]
