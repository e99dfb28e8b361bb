"""A site's part in one session of a run. It leaves a run directory with the split and results of its own subjects."""

import collections
import hashlib
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
import tree

from tff_ad.cohorts.cohort import Cohort
from tff_ad.execution.map_reduce import MapReduceEngine
from tff_ad.models.flat import FlatModel, Weights
from tff_ad.runs.client_datasets import ClientDatasets, Participant, Weighting
from tff_ad.runs.federation import Federation
from tff_ad.runs.fitness import idle_settings
from tff_ad.runs.participation import participation_in
from tff_ad.runs.process_cache import RunCache, feature_shapes
from tff_ad.runs.seen import record_seen
from tff_ad.runs.served import TrainedModel, replayed
from tff_ad.runs.train import finish
from tff_ad.runs.training import TrainedRun, fingerprint_of
from tff_ad.settings import class_names
from tff_ad.sites.blocks import select_site_blocks, split_by_blocks
from tff_ad.sites.kits import Kit
from tff_ad.sites.messages import Message
from tff_ad.sites.procedures import Predictions, SessionContext, SiteData
from tff_ad.sites.refusals import Reason, Refusal, refused_as
from tff_ad.sites.site_budget import SCORED, TRAINED, SiteBudget, SiteLedger
from tff_ad.sites.summaries import Summaries, get_server_inputs
from tff_ad.storage.checkpoints import Checkpoints
from tff_ad.storage.files import write_json
from tff_ad.storage.history import History
from tff_ad.storage.run_folder import FORMAT_VERSION, RunFolder, read_versioned

BLOCKS = "blocks.json"
_logger = logging.getLogger(__name__)


class RoundReply(NamedTuple):
    """A site's part of a round.

    Attributes:
      leaves: What it sends of the round's summary.
      example_count: Its examples in an epoch.
      lineage: A hash of the inputs of all earlier rounds that its client state derives from, or empty.
    """

    leaves: list[np.ndarray]
    example_count: int
    lineage: bytes = b""


def validate_record(record_directory: Path, session: SessionContext, cohort: Cohort) -> None:
    """Raises `Refusal` unless the run in `record_directory`, if there is one, can continue with this `cohort`."""
    folder = RunFolder(record_directory)
    if not folder.record.is_file():
        return
    if folder.get_initial_format_version() < 3:
        raise Refusal(Reason.OLD_RUN)
    with refused_as(Reason.SETTINGS):
        folder.refuse_other_settings(session.settings)
    if read_versioned(folder.record)["fingerprint"] != fingerprint_of(cohort, session.settings):
        raise Refusal(Reason.DATA_CHANGED)


class SiteRun:
    """Splits the cohort, and records the split before anything leaves.

    Args:
      kit: The site's.
      session: What all parties know.
      cohort: The site's data.
      blocks: Each subject's block.
      ledger: The site's.
      record_directory: The site's directory of this run, which `validate_record` has accepted.
      run_cache: Holds the compiled process.

    Attributes:
      acceptance: What the site tells the coordinator when the session starts.
      data: What procedures may add up.
      weights: The model's, as last sent in this session.
    """

    def __init__(
        self,
        kit: Kit,
        session: SessionContext,
        cohort: Cohort,
        blocks: pd.Series,
        ledger: SiteLedger,
        record_directory: Path,
        run_cache: RunCache,
    ) -> None:
        settings = session.settings
        self._site_name = kit.name
        self._session = session
        self._ledger = ledger
        self._folder = RunFolder(record_directory)
        self._run_cache = run_cache
        with refused_as(Reason.DATA):
            self._selection = select_site_blocks(cohort, settings)
        ledger.validate_selection(self._selection)
        file_split = split_by_blocks(cohort, blocks, self._selection)
        self._training_subjects = cohort.files["subject"][file_split == "train"].unique()
        if len(self._training_subjects) < kit.policy.least_subjects:
            raise Refusal(Reason.FEW_SUBJECTS, f"This split trains on {len(self._training_subjects)}.")
        self._federation = Federation.from_split(cohort, file_split, settings)
        self._participants = participation_in(self._federation, settings).participants
        self._budget = None
        if settings.dp_epsilon:
            self._budget = SiteBudget(ledger, record_directory.name, kit.sites, settings, len(self._participants))
            self.data = SiteData(cohort, file_split, self._predict, get_noisy_count=self._get_noisy_count)
        else:
            # The number that a simulation gives this site, and so the same shuffling and dropout.
            self._participants = [Participant(kit.sites.index(kit.name), self._participants[0].rows)]
            self.data = SiteData(cohort, file_split, self._predict, federation=self._federation)

        with refused_as(Reason.SETTINGS):
            self._process = run_cache.process(session.task, cohort.classes, feature_shapes(cohort), settings, True)
        if not (settings.unmasked or self._process.sums_updates):
            raise Refusal(Reason.NOT_A_SUM)
        self._engine = cast(MapReduceEngine, self._process.engine)
        self._state = self._process.initial_state(settings, len(kit.sites))
        self._summaries = Summaries(self._engine, self._state)
        self._write_record()

        unused_settings = sorted(idle_settings(session.task, self._federation, settings))
        self.acceptance = {"features": feature_shapes(cohort), "idle": unused_settings}
        self.weights: Weights = self._state.global_model_weights
        initial = {"states": self._state.client_work["client_states"], "lineage": np.zeros(32, np.uint8)}
        self._client_states = Checkpoints(record_directory, initial)
        self._datasets: ClientDatasets | None = None
        self._predictions: dict[str, tuple[Weights, Predictions]] = {}

    def record_scored_subjects(self) -> None:
        """Writes the held-out subjects to the ledger. Call it before the first sum over them."""
        cohort = self.data.cohort
        if self._ledger.policy.epsilon:
            held_out_blocks = self._selection["test"] + self._selection["validation"]
            self._ledger.add_role(SCORED, held_out_blocks, cohort, self.data.get_files("test", "validation")["subject"])
            self._ledger.write()

    def train(self, request: Message, weighting: Weighting) -> RoundReply:
        """Trains the round of `request`. `weighting` is the same throughout a session."""
        number, memory, aggregator = tree.unflatten_as(get_server_inputs(self._state), request.parts["server"])
        client_work = collections.OrderedDict(self._state.client_work, round=number, memory=memory)
        state = self._state._replace(
            global_model_weights=self.weights, client_work=client_work, aggregator=aggregator or self._state.aggregator
        )
        settings = self._session.settings
        if not self._datasets:
            self._datasets = ClientDatasets(self._session.task, self._federation, settings, True, weighting)
        if self._budget:
            return RoundReply(self._train_privately(state, self._datasets, self._budget), 0)

        keeps_state = bool(tree.flatten(client_work["client_states"]))
        lineage = b""
        if keeps_state:
            stored = self._client_states.load(int(number) - 1)
            if not stored:
                raise Refusal(Reason.RECORD_LOST, f"Its state after round {number - 1} is missing.")
            client_work["client_states"] = stored["states"]
            lineage = stored["lineage"].tobytes()
        clients = self._datasets.of_round(self._participants, self._process.model.features_spec, int(number))
        summary = self._engine.summarize(state, clients)
        # As if it were the only site, which gives its new state and its own counts.
        next_state, metrics = self._engine.advance(state, summary)
        if not (settings.unmasked or metrics["client_work"]["usable_clients"]):
            # Its part would be zero, and the sum would then be that of fewer sites.
            raise Refusal(Reason.NOT_FINITE)
        if keeps_state:
            inputs = Message({"weighting": weighting}, {"weights": self.weights, "server": request.parts["server"]})
            next_lineage = np.frombuffer(hashlib.sha256(lineage + inputs.encode()).digest(), np.uint8)
            stored = {"states": next_state.client_work["client_states"], "lineage": next_lineage}
            self._client_states.save(int(number), stored, spare={number - 2})
        return RoundReply(self._summaries.select_sent(summary), self._datasets.size(self._participants[0]), lineage)

    def finish(self, request: Message, command: Mapping[str, Any]) -> None:
        """Tests the final model on the site's own subjects, and writes it with a report that names `command`."""
        header = request.header
        History(self._folder, header["history"]).close()
        self._folder.add_devices(self._engine.devices())
        if not self.data.split.eq("test").any():
            _logger.info("This site has no subject in the test blocks, so it has no report of its own.")
            return
        model = build_received_model(
            self._session, self._process.model, self.weights, header, request.parts["screening"]
        )
        run = TrainedRun(model, self._folder, self._federation, self._process, header["history"], header["kept_round"])
        sites = {"names": self._session.sites, "masked": not self._session.settings.unmasked, "own": self._site_name}
        finish(self._run_cache, run, "site", command, sites=sites)

    def _write_record(self) -> None:
        cohort = self.data.cohort
        settings = self._session.settings
        fingerprint = fingerprint_of(cohort, settings)
        with refused_as(Reason.DATA_CHANGED), self._folder.claim(settings, fingerprint):
            self._folder.write_settings(settings, fingerprint)
            self._federation.write_split(self._folder.path / "split.csv")
            write_json(self._folder.path / BLOCKS, {"format_version": FORMAT_VERSION, **self._selection})
            record_seen(self._folder.path, cohort, self.data.split.ne("test").to_numpy())

    def _mark_as_trained(self) -> None:
        """The budget writes this to the ledger with its charge. Until then, a run can still hold out more blocks."""
        self._ledger.add_role(TRAINED, self._selection["train"], self.data.cohort, self._training_subjects)

    def _get_noisy_count(self) -> float:
        self._mark_as_trained()
        return cast(SiteBudget, self._budget).get_noisy_count()

    def _train_privately(self, state: Any, datasets: ClientDatasets, budget: SiteBudget) -> list[np.ndarray]:
        self._mark_as_trained()
        sampled = [self._participants[index] for index in budget.spend_round()]
        clients = datasets.of_round(sampled, self._process.model.features_spec, int(state.client_work["round"]))
        summary = self._engine.summarize(state._replace(aggregator=self._process.noise_slots), clients)
        return budget.add_noise(self._summaries.select_sent(summary))

    def _predict(self, split: str) -> Predictions:
        if split not in self._predictions or self._predictions[split][0] is not self.weights:
            cohort = self.data.cohort
            rows = self._federation.rows(split)
            probabilities = np.zeros((0, len(cohort.classes)), np.float32)
            if len(rows):
                probabilities = self._process.predictor(self.weights, cohort.features, rows)
            if not np.isfinite(probabilities).all():
                raise Refusal(Reason.NOT_FINITE)
            self._predictions[split] = (self.weights, (cohort.examples.iloc[rows], probabilities))
        return self._predictions[split][1]


def build_received_model(
    session: SessionContext,
    network: FlatModel,
    weights: Weights,
    description: Mapping[str, Any],
    screening: Sequence[np.ndarray],
) -> TrainedModel:
    """Returns the site's own `network` with the coordinator's `weights`, `description` and `screening` statistics."""
    return TrainedModel(
        settings=session.settings,
        task=session.task,
        classes=class_names(session.settings),
        network=network,
        weights=weights,
        temperature=float(description["temperature"]),
        synthetic=bool(description["synthetic"]),
        privacy=description["privacy"],
        summed=replayed(screening, description["format_version"]),
    )
