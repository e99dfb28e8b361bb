"""Seeded sequences of opens, replays, partial deliveries and restarts, against oracles that watch the sites."""

import collections
import hashlib
import itertools
import json
import random
from unittest import mock

import pytest
from consortia import NAMES, Hospitals, ManualCoordinator, add_if_possible, edit_kit, write_vector_sites

from tff_ad.sites.messages import Message
from tff_ad.sites.site_run import SiteRun

EPSILON = 3
PRIVATE_ROUNDS = 6
MIN_SUBJECTS = 5
STEP_COUNT = 25


@pytest.mark.long
@pytest.mark.parametrize("has_budget", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_invariants_hold_over_random_sequences(tmp_path, seed, has_budget):
    files = write_vector_sites(tmp_path / "data", (40, 35, 45), probabilities=(0.65, 0.35), seed=seed)
    with Hospitals(tmp_path, key_seed=seed) as hospitals:
        machine = ProtocolMachine(hospitals, files, random.Random(2 * seed + has_budget), has_budget)
        # Under a budget, the splits that are tried before any training decide who can still be trained on.
        for split_seed in (0, 1):
            machine.open_run({"test_fraction": 0.4, "split_seed": split_seed}, NAMES)
        for _ in range(STEP_COUNT):
            machine.take_step()
            machine.check_sums_unmask_only_on_equal_inputs()
            machine.check_released_totals_differ_by_the_minimum()
            machine.check_ledger_covers_what_was_released()
            assert not machine.trained & machine.scored
    # The sequence must have reached what the invariants are about.
    assert machine.unmasked_count >= 2 and len(machine.released_sets) >= 4
    assert bool(machine.trained) == has_budget and machine.scored


class ProtocolMachine:
    def __init__(self, hospitals, files, generator, has_budget):
        self.hospitals = hospitals
        self.coordinator = ManualCoordinator(hospitals)
        self.subjects = files.set_index("subject")
        self.generator = generator
        self.has_budget = has_budget
        self.accepted_terms = []
        self.plan = None
        # By site: the checksum residual of each masked update, with the inputs that it was computed on.
        self.updates = {name: {} for name in NAMES}
        self.state_histories = collections.defaultdict(tuple)
        self.last_inputs = {}
        self.unmasked_count = 0
        self.released_sets = set()
        self.trained = set()
        self.scored = set()
        self.noisy_rounds = collections.Counter()
        self.noisy_runs = set()
        for name in NAMES:
            edit_kit(hospitals.kits / name, epsilon=EPSILON if has_budget else None)
            self._watch_replies(name)
        for method, spy in (("train", self._spy_on_train), ("_get_noisy_count", self._spy_on_count)):
            hospitals.enter_context(mock.patch.object(SiteRun, method, spy(getattr(SiteRun, method))))

    def take_step(self):
        """Disturbs the sites, or asks them for something. A session that has ended is first opened again."""
        disturbances = [self.open_new_run, self.open_new_run, self.reopen, self.restart_site, self.replay_request]
        requests = [self.train_round, self.train_round, self.resume_interrupted_round, self.call_procedure]
        step = self.generator.choice(
            [*disturbances, *requests, *requests] if self.accepted_terms else [self.open_new_run]
        )
        if step in requests and not (self.plan and all(site._session for site in self.hospitals.sites.values())):
            self.reopen()
        if step in disturbances or self.plan:
            step()

    def _draw_receivers(self):
        return NAMES if self.generator.random() < 0.6 else self.generator.sample(NAMES, self.generator.randint(1, 2))

    def open_new_run(self):
        choice = self.generator.choice
        flags = {"test_fraction": choice([0.3, 0.4, 0.41, 0.5, 0.6]), "split_seed": choice([0, 0, 0, 1])}
        self.open_run(flags, self._draw_receivers())

    def open_run(self, flags, receivers):
        if self.has_budget:
            flags |= {"dp_epsilon": 1.0, "rounds": PRIVATE_ROUNDS}
        else:
            flags |= {"algorithm": self.generator.choice(["scaffold", "fedavg"]), "class_weights": True}
        self._open(self.coordinator.build_terms(**flags), receivers)
        if self.plan:
            self.accepted_terms.append(self.terms)
            self._call("describe_test", None, NAMES)

    def reopen(self):
        self._open(self.generator.choice(self.accepted_terms[-2:]), NAMES)

    def restart_site(self):
        name = self.generator.choice(NAMES)
        self.hospitals.restart(name)
        self._watch_replies(name)

    def replay_request(self):
        payload = self.generator.choice(self.coordinator.payloads[-self.generator.choice([1, 3, 1000]) :])
        for name in self._draw_receivers():
            self.hospitals.sites[name].reply_to(payload)

    def train_round(self):
        choice = self.generator.choice
        self._train(1, choice([None, 0.0, 1.0]), self._draw_receivers(), others_shift=choice([None, 2.0]))

    def resume_interrupted_round(self):
        self._train(1, 0.0, NAMES)
        self._train(1, 1.0, self._draw_receivers())
        self._open(self.terms, NAMES)
        if self.plan:
            self._train(2, self.generator.choice([None, 0.0]), NAMES)

    def call_procedure(self):
        procedure = self.generator.choice(["describe_data", "describe_test", "validate_model", "count_with_noise"])
        self._call(procedure, self.generator.choice([None, None, *range(0, 12, 4)]), self._draw_receivers())

    def _open(self, terms, receivers):
        self.terms = terms
        replies = self.coordinator.open_session(terms, receivers)
        self.plan = replies.get(NAMES[0], Message({})).header.get("result")
        if self.plan:
            self.job = self.coordinator.get_job()
            if self.plan["validation_subjects"]:
                self._note_release(self._get_subjects("validation"))

    def _train(self, number, shift, receivers, others_shift=None):
        """A `shift` of None sends no weights. The sites that are not `receivers` get other weights, or nothing."""
        parts = self.coordinator.build_round(self.job, number, shift or 0.0)
        if shift is None:
            del parts["weights"]
        replies = self.coordinator.send("train", parts=parts, receivers=receivers)
        if others_shift:
            others = [name for name in NAMES if name not in receivers]
            parts = self.coordinator.build_round(self.job, number, others_shift)
            replies |= self.coordinator.send("train", parts=parts, receivers=others, repeats_number=True)
        if add_if_possible(replies) is None:
            self.plan = None
            return
        self.unmasked_count += 1
        if not self.has_budget:
            self._note_release(self._get_subjects("train"))

    def _call(self, procedure, last_step, receivers):
        arguments = [1.0] if procedure == "describe_test" else []
        replies = self.coordinator.call(procedure, *arguments, last_step=last_step, last_receivers=receivers)
        result = next((reply.header["result"] for reply in replies.values() if "result" in reply.header), None)
        if result is None:
            self.plan = None
            return
        test = self._get_subjects("test")
        if procedure == "validate_model":
            self._note_release(self._get_subjects("validation"))
        if procedure == "describe_data":
            splits = [
                "test",
                *["validation"] * bool(self.plan["validation_subjects"]),
                *["train"] * (not self.has_budget),
            ]
            described = self._get_subjects(*splits)
            for label, counts in result["classes"].items():
                if counts["subjects"] is not None:
                    assert counts["subjects"] == described["label"].eq(label).sum()
                    self._note_release(described[described["label"] == label])
        if procedure == "describe_test":
            groups = [test[test["sex"] == sex] for sex in result["groups"].get("sex", {}).get("groups", ())]
            for rows, labels in itertools.product([test, *groups], (["CN"], ["AD"], ["CN", "AD"])):
                self._note_release(rows[rows["label"].isin(labels)])

    def _get_subjects(self, *splits):
        split = self.hospitals.read_splits(self.terms["run"])
        return self.subjects.loc[split.index[split.isin(splits)]]

    def _note_release(self, rows):
        self.released_sets.add(frozenset(rows.index))

    def _spy_on_train(self, train):
        def spy(job, request, weighting):
            reply = train(job, request, weighting)
            run_id = job._folder.path.name
            number = int(request.parts["server"][0])
            inputs = hashlib.sha256(Message({}, {"weights": job.weights, "server": request.parts["server"]}).encode())
            history = (*self.state_histories[job._site_name, run_id, number - 1], inputs.hexdigest())
            if job._session.settings.algorithm == "scaffold":
                self.state_histories[job._site_name, run_id, number] = history
            self.last_inputs[job._site_name] = (run_id, repr(weighting), history)
            if job._budget:
                self.noisy_rounds[job._site_name, run_id] += 1
                self._note_noisy_release(job)
            return reply

        return spy

    def _spy_on_count(self, get_noisy_count):
        def spy(job):
            count = get_noisy_count(job)
            self._note_noisy_release(job)
            return count

        return spy

    def _note_noisy_release(self, job):
        self.noisy_runs.add((job._site_name, job._folder.path.name))
        self.trained |= set(job.data.get_files("train")["subject"])

    def _watch_replies(self, name):
        site = self.hospitals.sites[name]
        reply_to = site.reply_to

        def watch(payload):
            self.last_inputs.pop(name, None)
            encoded = reply_to(payload)
            reply = Message.decode(encoded) if encoded else Message({})
            if "masked" in reply.parts and name in self.last_inputs:
                words = reply.parts["masked"][0]
                self.updates[name][(int(words[:-1].sum()) - int(words[-1])) % 2**64] = self.last_inputs[name]
            elif "masked" in reply.parts and "layout" not in reply.header:
                self.scored |= set(site._session._job.data.get_files("test", "validation")["subject"])
            return encoded

        site.reply_to = watch

    def check_sums_unmask_only_on_equal_inputs(self):
        east, north, west = self.updates.values()
        for (first, first_inputs), (second, second_inputs) in itertools.product(east.items(), north.items()):
            if (third := -(first + second) % 2**64) in west:
                assert first_inputs == second_inputs == west[third]

    def check_released_totals_differ_by_the_minimum(self):
        for first, second in itertools.combinations({frozenset(), *self.released_sets}, 2):
            assert len(first ^ second) >= MIN_SUBJECTS
            assert self.subjects.loc[list(first ^ second), "site"].nunique() == len(NAMES)

    def check_ledger_covers_what_was_released(self):
        for name, run_id in self.noisy_runs:
            entries = json.loads((self.hospitals.kits / name / "spent.json").read_text())["runs"]
            (entry,) = (entry for key, entry in entries.items() if key.startswith(run_id))
            assert self.noisy_rounds[name, run_id] <= entry["rounds"] <= PRIVATE_ROUNDS
            assert sum(entry["epsilon"] for entry in entries.values()) <= EPSILON
