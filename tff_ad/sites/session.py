"""One session at a site: a handshake, and then requests in order. It holds all that the coordinator has sent.

Masks are derived from a hash of all the session's requests, so they cancel only if every site received the same ones.
Nothing that a request sets outlives the session, and any refusal ends it.
"""

import dataclasses
import hashlib
import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tff_ad.models.flat import Weights
from tff_ad.runs.process_cache import RunCache
from tff_ad.runs.seen import SEEN
from tff_ad.settings import DataSettings, RunSettings, as_flags
from tff_ad.sites import census, planning, scoring, tuning  # noqa: F401  They declare procedures.
from tff_ad.sites.approvals import Approvals
from tff_ad.sites.blocks import assign_blocks, hash_subjects
from tff_ad.sites.collective import Collective
from tff_ad.sites.disclosure import DisclosureControl
from tff_ad.sites.key_agreement import KeyAgreement, Statement
from tff_ad.sites.keystore import Keystore
from tff_ad.sites.kits import MIN_SITES, Kit
from tff_ad.sites.messages import Message, layout_of
from tff_ad.sites.migrations import has_changed_since_last_run, migrate_ledger
from tff_ad.sites.procedures import ARRAYS, ProcedureContext, SessionContext, find_procedure
from tff_ad.sites.refusals import Reason, Refusal, refused_as
from tff_ad.sites.registry import SubjectRegistry
from tff_ad.sites.secure_aggregation import SealedSum, encode_arrays
from tff_ad.sites.site_budget import SiteLedger
from tff_ad.sites.site_cohort import CohortLoader
from tff_ad.sites.site_evaluation import SiteEvaluation
from tff_ad.sites.site_run import SiteRun, validate_record
from tff_ad.sites.terms import Terms, accepted

_MAX_NUMBERS_LOGGED = 64
_logger = logging.getLogger(__name__)


@dataclasses.dataclass
class SiteResources:
    """What a site keeps from session to session. The coordinator can set none of it.

    Attributes:
      settings: How the site reads its data.
      directory: Its output directory.
      command: Its flags, for its own reports.
    """

    settings: DataSettings
    directory: Path
    command: Mapping[str, Any]
    keystore: Keystore
    approvals: Approvals
    cohort_loader: CohortLoader
    run_cache: RunCache


class SiteSession:
    """Checks the terms of the opening `request` against `kit` and the data. `answer` then takes that request too.

    Attributes:
      name: The coordinator's for this session.
      request_count: The requests answered so far.
      log_entry: What the last reply held under its mask, for the site's own log.
    """

    def __init__(self, kit: Kit, resources: SiteResources, request: Message) -> None:
        self._kit = kit
        self._resources = resources
        self._opening = request
        try:
            self._terms = Terms(**request.header["terms"])
        except (KeyError, TypeError):
            raise Refusal(Reason.REQUEST) from None
        self._session = SessionContext(*accepted(self._terms, kit, resources.settings), kit.sites)
        self._is_evaluation = "evaluate" in request.header
        self._record_directory = resources.directory / "runs" / self._terms.run
        took_part = (self._record_directory / SEEN).is_file()
        if kit.name in self._terms.keepers and not took_part:
            raise Refusal(Reason.RECORD_LOST, f"{self._record_directory} is missing.")
        if kit.policy.epsilon and not (took_part if self._is_evaluation else self._session.settings.dp_epsilon):
            raise Refusal(Reason.PRIVATE_ONLY)
        self._cohort, subject_tokens = resources.cohort_loader.load_for_session(self._session)
        if len(subject_tokens) < kit.policy.least_subjects:
            raise Refusal(Reason.FEW_SUBJECTS)
        if not self._is_evaluation:
            validate_record(self._record_directory, self._session, self._cohort)
        self._registry = SubjectRegistry(resources.directory, subject_tokens)

        self.name = request.header.get("session")
        self.request_count = 0
        self.log_entry: dict[str, Any] = {}
        self._transcript = b""
        self._handlers = {"open": self._offer}
        self._collective: Collective | None = None

    def answer(self, request: Message, payload: bytes) -> Message:
        """Returns the reply to `request`, whose encoding is `payload`. `ApprovalPendingError` leaves it unanswered."""
        verb = request.header.get("verb")
        if verb not in self._handlers:
            raise Refusal(Reason.REQUEST)
        transcript = hashlib.sha256(self._transcript + hashlib.sha256(payload).digest()).digest()
        self.log_entry = {}
        reply = self._handlers[verb](request, transcript)
        self._transcript = transcript
        self.request_count += 1
        return reply

    def _offer(self, request: Message, transcript: bytes) -> Message:
        self._key_agreement = KeyAgreement(self._kit, self._resources.keystore, transcript)
        statement = Statement(
            is_synthetic=self._cohort.synthetic,
            allows_few_sites=self._kit.policy.fewer_than_three_sites,
            trait_widths=census.get_trait_widths(self._cohort.traits),
            released_sets=self._registry.list_released_ids(),
        )
        self._statements = {self._kit.name: statement}
        self._handlers = {"agree": self._agree}
        return Message({"offer": self._key_agreement.create_offer(statement)})

    def _agree(self, request: Message, transcript: bytes) -> Message:
        self._statements |= self._key_agreement.accept_offers(request.header["offers"])
        if any(statement.is_synthetic != self._cohort.synthetic for statement in self._statements.values()):
            raise Refusal(Reason.SYNTHETIC if self._cohort.synthetic else Reason.SYNTHETIC_PEER)
        # After the peers' keys are pinned and printed, and before any secret is shared with them.
        self._require_approvals()
        self._handlers = {"start": self._start}
        return Message({"envelopes": self._key_agreement.create_envelopes()})

    def _require_approvals(self) -> None:
        approvals = self._resources.approvals
        if self._kit.policy.approve_runs:
            header = {name: self._opening.header.get(name) for name in ("terms", "evaluate")}
            header["terms"] = dataclasses.asdict(dataclasses.replace(self._terms, keepers=[]))
            identity = hashlib.sha256(Message(header, self._opening.parts).encode()).hexdigest()
            pins = self._resources.keystore.get_peer_fingerprints(self._kit)
            peers = "".join(f"\n  signing key of {peer}: {fingerprint}" for peer, fingerprint in pins.items())
            approvals.require("run", identity, f"The coordinator asks for: {self._describe_terms()}{peers}")
        change = self._registry.find_change()
        risk = "Subtracting earlier results from new ones could reveal those subjects."
        if change and self._registry.exists:
            counts = (
                f"{change.added_count} subject(s) are new or changed, and {change.removed_count} removed or changed"
            )
            approvals.require("cohort", change.digest, f"Since this site last replied, {counts}. {risk}")
        elif change and has_changed_since_last_run(self._resources.directory / "runs", self._cohort):
            approvals.require("cohort", change.digest, f"Files were added or removed since the last run. {risk}")

    def _start(self, request: Message, transcript: bytes) -> Message:
        self._consortium_key = self._key_agreement.open_envelopes(request.header["envelopes"])
        self._masks = self._key_agreement.create_masks()
        self._registry.register_cohort()
        _logger.info("%s", self._describe_terms())
        self._job = self._create_job()

        statements = [self._statements[site] for site in self._kit.sites]
        released_ids = set.intersection(*(set(statement.released_sets) for statement in statements))
        min_sites = 1 if all(statement.allows_few_sites for statement in statements) else MIN_SITES
        trait_widths = {name: width for statement in statements for name, width in statement.trait_widths.items()}
        disclosure = DisclosureControl(self._registry, sorted(released_ids), min_sites)
        self._context = ProcedureContext(self._session, self._job.data, disclosure, trait_widths)
        self._await_next_task()
        return Message(self._job.acceptance)

    def _create_job(self) -> SiteRun | SiteEvaluation:
        ledger = SiteLedger(self._kit)
        with refused_as(Reason.DATA):
            migrate_ledger(ledger, self._cohort, self._session.settings)
        subject_hashes = hash_subjects(self._cohort, self._consortium_key)
        blocks = ledger.keep_roles(self._cohort, assign_blocks(self._cohort, subject_hashes), subject_hashes)
        if self._is_evaluation:
            return SiteEvaluation(self._session, self._cohort, blocks, ledger, self._record_directory, self._opening)
        run_cache = self._resources.run_cache
        return SiteRun(self._kit, self._session, self._cohort, blocks, ledger, self._record_directory, run_cache)

    def _await_next_task(self) -> None:
        self._handlers = {"call": self._call, "train": self._train, "finish": self._finish}

    def _call(self, request: Message, transcript: bytes) -> Message:
        function = find_procedure(request.header["procedure"])
        if function is not planning.plan_releases:
            self._context.get_plan()
        elif isinstance(self._job, SiteRun):
            # Not at the start: a run that another site then refuses must not use up this site's blocks.
            self._job.record_scored_subjects()
        self._set_weights(request)
        self._collective = Collective(lambda: function(self._context, *request.header["arguments"]))
        return self._reply_for_collective(self._collective, transcript)

    def _resume(self, request: Message, transcript: bytes) -> Message:
        assert self._collective
        self._collective.resume(self._sealed_sum.unseal(request.parts["total"][0]))
        return self._reply_for_collective(self._collective, transcript)

    def _reply_for_collective(self, collective: Collective, transcript: bytes) -> Message:
        if collective.is_finished:
            self._await_next_task()
            result = dict(collective.value)
            arrays = result.pop(ARRAYS, [])
            return Message({"result": result}, {ARRAYS: arrays})
        self._handlers = {"total": self._resume}
        self._sealed_sum = SealedSum(collective.value, self._consortium_key, transcript)
        words = self._sealed_sum.seal(len(self._kit.sites), adds_pad=self._kit.name == self._kit.sites[0])
        self._log_values([collective.value])
        return Message({}, {"masked": [self._masks.apply(words, transcript)]})

    def _train(self, request: Message, transcript: bytes) -> Message:
        if not isinstance(self._job, SiteRun):
            raise Refusal(Reason.REQUEST)
        self._set_weights(request)
        start = time.perf_counter()
        reply = self._job.train(request, self._context.get_plan().weighting)
        self.log_entry["training_seconds"] = round(time.perf_counter() - start, 4)
        if self._session.settings.unmasked:
            return Message({"size": reply.example_count}, {"update": reply.leaves})
        self._log_values(reply.leaves)
        words = encode_arrays(reply.leaves, len(self._kit.sites))
        # A client state does outlive a session, so the masks also hash the inputs that it derives from.
        masked = self._masks.apply(words, transcript + reply.lineage)
        return Message({"layout": layout_of(reply.leaves)}, {"masked": [masked]})

    def _finish(self, request: Message, transcript: bytes) -> Message:
        self._set_weights(request)
        if isinstance(self._job, SiteRun):
            try:
                self._job.finish(request, self._resources.command)
            except Exception:
                # The report scores training subjects too, so its failure on crafted weights could reveal one.
                _logger.exception("This site's own report has failed. The coordinator is not told.")
        self._handlers = {}
        _logger.info("Finished. This site's own results are under %s.", self._resources.directory)
        return Message({})

    def _set_weights(self, request: Message) -> None:
        if "weights" not in request.parts:
            return
        if not isinstance(self._job, SiteRun) or layout_of(request.parts["weights"]) != layout_of(self._job.weights):
            raise Refusal(Reason.REQUEST)
        self._job.weights = Weights(*request.parts["weights"])

    def _log_values(self, arrays: list[np.ndarray]) -> None:
        if sum(array.size for array in arrays) <= _MAX_NUMBERS_LOGGED:
            self.log_entry["under_the_mask"] = [array.tolist() for array in arrays]

    def _describe_terms(self) -> str:
        flags = " ".join(f"--{name}={value}" for name, value in select_changed_flags(self._terms.settings).items())
        activity = "Evaluation of run" if self._is_evaluation else "Run"
        return f"{activity} {self._terms.run}: {ascii(flags)[1:-1]}"


def select_changed_flags(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `settings` as flags, without those that have the general default."""
    return {name: value for name, value in as_flags(settings).items() if value != getattr(RunSettings, name, None)}
