"""What a coordinator that deviates from the protocol, or repeats runs, can and cannot get from the sites."""

import itertools
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from consortia import (
    MARKER,
    NAMES,
    Hospitals,
    ManualCoordinator,
    edit_kit,
    get_refusals,
    unmask_update,
    write_kits,
    write_manifests,
    write_vector_sites,
)

from tff_ad import TrainingError, UserError, evaluate
from tff_ad.cohorts.sources import SYNTHETIC_MARKER
from tff_ad.launchers.main import run
from tff_ad.settings import DataSettings
from tff_ad.sites.messages import Message
from tff_ad.sites.site import Site

PRIVATE = {"dp_epsilon": 1.0, "dp_subjects": 150, "rounds": 4}


@pytest.fixture
def files(tmp_path):
    return write_vector_sites(tmp_path / "data")


@pytest.fixture
def sites(files, tmp_path):
    with Hospitals(tmp_path) as hospitals:
        yield hospitals


@pytest.fixture
def coordinator(sites):
    return ManualCoordinator(sites)


def set_budgets(sites, epsilon):
    for name in NAMES:
        edit_kit(sites.kits / name, epsilon=epsilon)


def read_ledger(sites, name="east"):
    return json.loads((sites.kits / name / "spent.json").read_text())


def get_pending_code(sites, name):
    (path,) = (sites.directory / name / "approvals").glob("*.pending")
    return path.stem


def approve(sites, name):
    assert run(["site", f"--out={sites.directory / name}", f"--approve={get_pending_code(sites, name)}"]) == 0


def test_weights_do_not_outlive_a_session(coordinator):
    terms = coordinator.build_terms()
    coordinator.open_session(terms)
    job = coordinator.get_job()
    server = {"server": coordinator.build_round(job)["server"]}
    expected = unmask_update(coordinator.send("train", parts=server))
    coordinator.send("train", parts=coordinator.build_round(job, shift=5.0), receivers=["north", "west"])
    coordinator.open_session(terms)
    assert np.array_equal(unmask_update(coordinator.send("train", parts=server)), expected)


def test_refusal_ends_the_session(coordinator):
    coordinator.open_session(coordinator.build_terms())
    parts = coordinator.build_round(coordinator.get_job())
    assert get_refusals(coordinator.send("call", {"procedure": "unknown"})) == dict.fromkeys(NAMES, "REQUEST")
    replies = coordinator.send("train", parts=parts, repeats_number=True)
    assert get_refusals(replies) == dict.fromkeys(NAMES, "RESTARTED")


def test_masks_do_not_cancel_over_client_states_from_different_inputs(coordinator):
    terms = coordinator.build_terms(algorithm="scaffold")
    coordinator.open_session(terms)
    job = coordinator.get_job()
    coordinator.send("train", parts=coordinator.build_round(job, 1))
    coordinator.open_session(terms)
    assert unmask_update(coordinator.send("train", parts=coordinator.build_round(job, 2))) is not None
    coordinator.send("train", parts=coordinator.build_round(job, 1, shift=5.0), receivers=["north", "west"])
    coordinator.open_session(terms)
    replies = coordinator.send("train", parts=coordinator.build_round(job, 2))
    assert not get_refusals(replies)
    assert unmask_update(replies) is None


def test_private_round_in_a_new_session_has_new_noise_and_is_paid_for(sites, coordinator):
    set_budgets(sites, 1)
    terms = coordinator.build_terms(**PRIVATE)
    terms_by_site = {name: [] for name in NAMES}
    for _ in range(4):
        coordinator.open_session(terms)
        parts = coordinator.build_round(coordinator.get_job())
        coordinator.send("train", parts=parts)
        for name, values in terms_by_site.items():
            values.append(json.dumps(sites.sites[name]._session.log_entry["under_the_mask"]))
    assert [len(set(values)) for values in terms_by_site.values()] == [4, 4, 4]
    assert [entry["rounds"] for entry in read_ledger(sites)["runs"].values()] == [4]
    assert get_refusals(coordinator.send("train", parts=parts)) == dict.fromkeys(NAMES, "ROUNDS_SPENT")


def test_private_run_ends_short_of_a_round_lost_to_a_restart(sites):
    rounds = []

    def restart_west(name, payload):
        if name == "west" and Message.decode(payload).header["verb"] == "train":
            rounds.append(payload)
            if len(rounds) == 2:
                sites.sites[name]._session = None

    sites.on_request = restart_west
    summary = sites.train("private", **PRIVATE)
    assert (summary["rounds"], summary["privacy"]["steps"]) == (3, 4)
    assert sites.train("private", **PRIVATE)["weights_sha256"] == summary["weights_sha256"]


def test_ledger_records_scored_subjects_before_the_first_sum(sites, coordinator):
    set_budgets(sites, 1)
    first = coordinator.build_terms(**PRIVATE, test_fraction=0.6, split_seed=1)
    replies = coordinator.open_session(first, receivers=["east"])
    assert not get_refusals(replies) and not (sites.kits / "east/spent.json").exists()
    replies = coordinator.send("call", {"procedure": "plan_releases", "arguments": []}, receivers=["east"])
    assert "masked" in replies["east"].parts
    assert len(read_ledger(sites)["roles"]["scored"]["blocks"]) == 7
    assert get_refusals(coordinator.open_session(coordinator.build_terms(**PRIVATE))) == {"east": "SPLIT"}


def test_trained_subjects_are_never_scored_even_under_new_ids(sites, coordinator, files):
    set_budgets(sites, 2)
    first = coordinator.build_terms(**PRIVATE)
    coordinator.open_session(first)
    coordinator.send("train", parts=coordinator.build_round(coordinator.get_job()))
    replies = coordinator.open_session(coordinator.build_terms(**PRIVATE, test_fraction=0.5))
    assert get_refusals(replies) == dict.fromkeys(NAMES, "SPLIT")

    write_manifests(
        files.assign(subject=files["subject"].mask(files["site"] == "east", "new" + files["subject"])),
        sites.directory / "data",
    )
    second = coordinator.build_terms(**PRIVATE)
    coordinator.open_session(second)
    approve(sites, "east")
    assert not get_refusals(coordinator.open_session(second))
    before = sites.read_splits(first["run"])
    after = sites.read_splits(second["run"]).rename(lambda subject: subject.removeprefix("new"))
    assert before.eq("train").equals(after[before.index].eq("train"))


def test_holder_of_all_kits_cannot_pose_as_a_peer(sites, coordinator, tmp_path):
    assert not get_refusals(coordinator.open_session(coordinator.build_terms()))
    assert not list(sites.kits.rglob("keys.json"))
    replace_with_impostors(sites, tmp_path)
    assert get_refusals(coordinator.open_session(coordinator.build_terms()))["east"] == "PEER_KEY_CHANGED"


def test_stated_fingerprints_protect_the_first_contact(sites, coordinator, tmp_path):
    fingerprints = {name: sites.sites[name].resources.keystore.get_fingerprint() for name in ("north", "west")}
    edit_kit(sites.kits / "east", fingerprints=fingerprints)
    replace_with_impostors(sites, tmp_path)
    assert get_refusals(coordinator.open_session(coordinator.build_terms())) == {"east": "PEER_KEY_CHANGED"}
    for name in fingerprints:
        sites.restart(name)
    assert not get_refusals(coordinator.open_session(coordinator.build_terms()))


def replace_with_impostors(sites, directory):
    for name in ("north", "west"):
        kit = shutil.copytree(sites.kits / name, directory / "copies" / name)
        settings = DataSettings(task="vectors", data=str(directory / "data" / name))
        sites.sites[name] = Site(kit, settings, directory / f"impostor-{name}")


def test_site_rejects_a_forged_replayed_or_missing_offer(coordinator):
    terms = coordinator.build_terms()
    earlier = coordinator.send_open(terms)["west"].header["offer"]
    for replace in (lambda offers: offers["north"], lambda offers: earlier, lambda offers: None):
        offers = {name: reply.header["offer"] for name, reply in coordinator.send_open(terms).items()}
        replies = coordinator.send("agree", {"offers": offers | {"west": replace(offers)}}, receivers=["east"])
        assert get_refusals(replies) == {"east": "PEER_KEY"}


def test_consortium_key_never_reaches_the_coordinator(tmp_path, files):
    with Hospitals(tmp_path, key_seed=0x1234567890ABCDEF1122) as sites:
        sites.train("run")
    keys = {json.loads((tmp_path / name / "keys.json").read_text())["consortium_key"] for name in NAMES}
    (key,) = keys
    assert not any(key[-20:].encode() in reply or bytes.fromhex(key[-20:]) in reply for reply in sites.replies)


def test_nearby_fractions_select_the_same_subjects(sites, coordinator):
    splits = []
    for fraction in (0.6, 0.606, 0.64):
        terms = coordinator.build_terms(test_fraction=fraction)
        assert not get_refusals(coordinator.open_session(terms))
        splits.append(sites.read_splits(terms["run"]))
    assert splits[0].equals(splits[1]) and splits[0].equals(splits[2])
    assert splits[0].eq("test").mean() == pytest.approx(0.6, abs=0.1)


def test_folds_partition_the_subjects_and_one_id_has_one_block(sites, coordinator, files):
    write_manifests(files.assign(subject=files.groupby("site").cumcount().map("P{}".format)), sites.directory / "data")
    tested = []
    for fold in range(1, 6):
        terms = coordinator.build_terms(folds=5, fold=fold, validation_fraction=0)
        assert not get_refusals(coordinator.open_session(terms))
        rows = pd.concat([pd.read_csv(sites.directory / name / "runs" / terms["run"] / "split.csv") for name in NAMES])
        assert rows.groupby("subject")["split"].nunique().eq(1).all()
        tested += list(rows["path"][rows["split"] == "test"])
    assert sorted(tested) == sorted(files["path"])


def test_split_that_differs_by_few_patients_is_refused(sites, coordinator, files):
    small = coordinator.build_terms(test_fraction=0.2)
    large = coordinator.build_terms(test_fraction=0.3)
    for terms in (small, large):
        coordinator.open_session(terms, receivers=NAMES[:2])
    block = [
        pd.read_csv(sites.directory / "east/runs" / terms["run"] / "split.csv").query("split == 'test'")["subject"]
        for terms in (small, large)
    ]
    # The added block then has patients at north and west alone.
    labels = files["label"].mask(files["subject"].isin(set(block[1]) - set(block[0])), "CN")
    write_manifests(files.assign(label=labels), sites.directory / "data")
    (sites.directory / "east/cohort.json").unlink()
    assert not get_refusals(coordinator.open_session(coordinator.build_terms(test_fraction=0.2)))
    with pytest.raises(UserError, match="differ from those of an earlier result"):
        sites.train("second", test_fraction=0.3)


def test_column_of_one_site_gives_no_result(sites, files):
    write_manifests(files.assign(sex=files["sex"].where(files["site"] == "east")), sites.directory / "data")
    summary = sites.train("run", test_fraction=0.6)
    assert "sex" not in summary["groups"] and "age" in summary["groups"]
    assert summary["data"]["confounds"]["sex"].keys() == {"not_checkable"}
    with pytest.raises(UserError, match="under 2 groups for --fair_groups"):
        sites.train("fair", test_fraction=0.6, fair_groups="sex")


def test_controls_of_two_sites_need_every_sites_consent(sites, files):
    write_manifests(files.assign(label=files["label"].mask(files["site"] == "west", "AD")), sites.directory / "data")
    sites.restart("west", class_order="CN,AD")
    with sites.override_policy(NAMES[:2], fewer_than_three_sites=True), pytest.raises(UserError, match="under 3 sites"):
        sites.train("run")
    with sites.override_policy(fewer_than_three_sites=True):
        assert sites.train("run")["data"]["confounds"]["site"]["predicts"]


def test_least_subjects_holds_for_those_trained_on(coordinator):
    replies = coordinator.open_session(coordinator.build_terms(test_fraction=0.9, validation_fraction=0))
    assert "FEW_SUBJECTS" in get_refusals(replies).values()
    with pytest.raises(UserError, match="leave none of a site's 10 blocks"):
        coordinator.hospitals.train("run", test_fraction=0.98, validation_fraction=0)


def test_task_options_cannot_change_who_is_in_the_cohort(tmp_path, files):
    with Hospitals(tmp_path, skip_unusable=True) as sites:
        coordinator = ManualCoordinator(sites)
        replies = coordinator.open_session(coordinator.build_terms(max_level=1.5))
        assert get_refusals(replies) == dict.fromkeys(NAMES, "TASK_OPTIONS")
        assert not get_refusals(coordinator.open_session(coordinator.build_terms(max_level=50.0)))


def test_changed_cohort_waits_for_the_operator_each_time(sites, files):
    sites.train("first")
    for out, rows in (("second", files[1:]), ("third", files), ("fourth", files[1:])):
        write_manifests(rows, sites.directory / "data")
        with pytest.raises(TrainingError, match=r"--timeout=5 seconds from east \(its cohort has changed"):
            sites.train(out, timeout=5)
        approve(sites, "east")
        assert sites.train(out)["rounds"] == 3


def test_run_waits_for_approval_of_its_settings(sites, caplog, capsys):
    edit_kit(sites.kits / "north", approve_runs=True)
    with pytest.raises(TrainingError, match=r"north \(its operator must approve this run\)"):
        sites.train("run", timeout=5, batch_size=7)
    fingerprint = sites.sites["east"].resources.keystore.get_fingerprint()
    assert "--batch_size=7" in caplog.text and f"signing key of east: {fingerprint}" in caplog.text
    sent = [json.loads(line)["sent"] for line in (sites.directory / "north/sent.jsonl").read_text().splitlines()]
    assert [reply.keys() - {"session", "number"} for reply in sent] == [{"offer"}]
    assert run(["site", f"--out={sites.directory / 'north'}", "--approve=0123"]) == 2

    retries = itertools.count()

    def approve_while_waiting(name, payload):
        if name == "north" and sites.sites[name].pending_approval and next(retries) == 3:
            approve(sites, "north")

    sites.on_request = approve_while_waiting
    assert sites.train("run", batch_size=7, timeout=5)["rounds"] == 3
    with pytest.raises(TrainingError, match="must approve this run"):
        sites.train("run", batch_size=7, rounds=4, timeout=5)


def test_synthetic_site_does_not_join_real_ones(sites, coordinator):
    (sites.directory / "data/west" / SYNTHETIC_MARKER).touch()
    expected = {"east": "SYNTHETIC_PEER", "north": "SYNTHETIC_PEER", "west": "SYNTHETIC"}
    assert get_refusals(coordinator.open_session(coordinator.build_terms())) == expected
    (sites.directory / "data" / SYNTHETIC_MARKER).touch()
    assert sites.train("run")["data"]["synthetic"]


def test_evaluate_does_not_score_a_consortiums_subjects_as_external(sites, tmp_path):
    sites.train("run")
    for run_directory in (tmp_path / "run", sites.get_record_directory("east", "run")):
        with pytest.raises(UserError, match="--disjoint_subjects"):
            evaluate(run_directory, tmp_path / "data/north")
    other_kits = write_kits(tmp_path / "other-kits", ("east", "north", "south"))
    with pytest.raises(UserError, match="south took no part"):
        evaluate(tmp_path / "run", engine="sites", kit=str(other_kits / "coordinator"))
    write_vector_sites(tmp_path / "external", seed=1)
    summary = evaluate(tmp_path / "run", tmp_path / "external/all.csv", disjoint_subjects=True)
    assert summary["test"]["subject"]["count"] == 210 and summary["disjoint_subjects_stated"]


def test_procedures_wait_for_the_plan_and_private_runs_describe_no_training_subject(coordinator):
    replies = coordinator.send_open(coordinator.build_terms(**PRIVATE))
    replies = coordinator.send("agree", {"offers": {name: reply.header["offer"] for name, reply in replies.items()}})
    coordinator.send("start", {"envelopes": {name: reply.header["envelopes"] for name, reply in replies.items()}})
    assert get_refusals(coordinator.call("describe_test", 1.0)) == dict.fromkeys(NAMES, "REQUEST")
    coordinator.open_session(coordinator.build_terms(**PRIVATE))
    assert get_refusals(coordinator.call("compute_screening")) == dict.fromkeys(NAMES, "REQUEST")
    assert not any(MARKER.encode() in reply for reply in filter(None, coordinator.hospitals.replies))


def test_failure_of_a_sites_own_report_does_not_reach_the_coordinator(coordinator, caplog):
    coordinator.open_session(coordinator.build_terms(**PRIVATE))
    description = {"temperature": 1, "synthetic": False, "privacy": None, "format_version": 3, "kept_round": 0}
    weights = coordinator.build_round(coordinator.get_job(), shift=np.inf)["weights"]
    replies = coordinator.send("finish", description | {"history": []}, {"weights": weights, "screening": []})
    assert not get_refusals(replies)
    assert "probabilities are not finite" in caplog.text
