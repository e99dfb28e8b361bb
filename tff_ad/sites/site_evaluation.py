"""A site's part in `evaluate --engine=sites`. It builds the model from its own code and the weights that it is sent."""

import secrets
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tff_ad.cohorts.cohort import Cohort
from tff_ad.models.flat import FlatModel, Weights
from tff_ad.runs.evaluate import answer_unseen, write_evaluation
from tff_ad.runs.process_cache import feature_shapes, model_builder
from tff_ad.runs.seen import SEEN, lacks_signatures, read_seen, recognise_seen
from tff_ad.runs.seen_migration import restore_signatures
from tff_ad.runs.served import ServedModel, save_model
from tff_ad.sites.messages import Message
from tff_ad.sites.procedures import SessionContext, SiteData
from tff_ad.sites.refusals import Reason, Refusal, refused_as
from tff_ad.sites.site_budget import SCORED, SiteLedger
from tff_ad.sites.site_run import BLOCKS, build_received_model
from tff_ad.storage.run_folder import read_versioned


class SiteEvaluation:
    """Predicts for every subject whom the model has not seen, and keeps the predictions under evaluations/.

    Args:
      session: What all parties know.
      cohort: The site's data.
      blocks: Each subject's block.
      ledger: The site's.
      record_directory: The site's directory of the run, which exists only if it took part.
      request: The session's first, which holds the model.

    Attributes:
      acceptance: What the site tells the coordinator when the session starts.
      data: What procedures may add up.
    """

    def __init__(
        self,
        session: SessionContext,
        cohort: Cohort,
        blocks: pd.Series,
        ledger: SiteLedger,
        record_directory: Path,
        request: Message,
    ) -> None:
        settings = session.settings
        description = request.header["evaluate"]
        recognised = _recognise_subjects(session, cohort, record_directory, request)
        allowed_blocks = set(blocks)
        if (record_directory / BLOCKS).is_file():
            # A subject who is new here, in a training block, may have been trained on at another site.
            allowed_blocks &= set(read_versioned(record_directory / BLOCKS)["test"])
        if ledger.policy.epsilon:
            allowed_blocks &= set(ledger.get_blocks(SCORED))
        recognised["a block that was not held out"] = (
            ~cohort.files["subject"].map(blocks).isin(allowed_blocks).to_numpy()
        )

        directory = record_directory.parents[1] / "evaluations" / f"{record_directory.name}-{secrets.token_hex(4)}"
        network = FlatModel(model_builder(session.task, cohort.classes, feature_shapes(cohort), settings))
        weights = Weights(*request.parts["model"])
        model = build_received_model(session, network, weights, description, request.parts["screening"])
        directory.mkdir(parents=True, mode=0o700)
        save_model(model, directory / "saved_model", description["rounds"])
        with refused_as(Reason.DATA):
            served = ServedModel(directory / "saved_model", settings.columns)
            evaluation = answer_unseen(served, cohort, recognised, settings)
        write_evaluation(directory, evaluation, evaluation.summary)
        if ledger.policy.epsilon:
            ledger.add_role(SCORED, allowed_blocks, cohort, evaluation.examples["subject"])
            ledger.write()

        is_tested = cohort.files.index.isin(evaluation.examples["file"])
        split = pd.Series("seen", cohort.files.index).mask(is_tested, "test")
        self.data = SiteData(evaluation.cohort, split, lambda _: (evaluation.examples, evaluation.probabilities))
        self.acceptance: dict[str, Any] = {}


def _recognise_subjects(
    session: SessionContext, cohort: Cohort, record_directory: Path, request: Message
) -> dict[str, np.ndarray]:
    """Returns `recognise_seen` for the digests in `request` and for the site's own record of the run together."""
    records = [{"digests": np.frombuffer(request.parts["seen"][0].tobytes(), "S64"), "subjects": np.array([], str)}]
    recognised: dict[str, np.ndarray] = {}
    with refused_as(Reason.RECORD_LOST):
        if (record_directory / SEEN).is_file():
            seen = read_seen(record_directory)
            records.append(restore_signatures(seen, cohort) if lacks_signatures(seen, cohort) else seen)
            if lacks_signatures(records[-1], cohort):
                raise Refusal(Reason.RECORD_LOST, "The record has no signatures, and some of its files are gone.")
        for record in records:
            for match_method, is_matched in recognise_seen(record, session.task, cohort, "same").items():
                recognised[match_method] = is_matched | recognised.get(match_method, False)
    return recognised
