"""The sites as the clients of the coordinator's training loop."""

from typing import Any, cast

import numpy as np
import tree

from tff_ad.aggregators.private_mean import with_fresh_noise
from tff_ad.errors import TrainingError
from tff_ad.execution.map_reduce import MapReduceEngine, MergeTree
from tff_ad.models.flat import Weights
from tff_ad.privacy.budget import Budget
from tff_ad.runs.process_cache import RunningProcess
from tff_ad.runs.rounds import RoundResult
from tff_ad.settings import RunSettings
from tff_ad.sites import tuning
from tff_ad.sites.consortium import Consortium, Replies, add_replies, wrap_reply_errors
from tff_ad.sites.messages import Message
from tff_ad.sites.secure_aggregation import SMALLEST_SUM, count_words, decode_arrays
from tff_ad.sites.summaries import Summaries, get_server_inputs


class RemoteClients:
    """The `Clients` of `train_rounds`. `budget` is that of a private run, as a summary has it."""

    def __init__(
        self, consortium: Consortium, settings: RunSettings, process: RunningProcess, budget: dict[str, Any] | None
    ) -> None:
        self._consortium = consortium
        self._settings = settings
        self._process = process
        self._engine = cast(MapReduceEngine, process.engine)
        self._summaries = Summaries(self._engine, process.initial_state(settings))
        self._budget = Budget(**budget) if budget else None

    def train(self, state: Any, number: int) -> RoundResult:
        initial_byte_count = self._consortium.byte_count
        request = Message({}, {"server": tree.flatten(get_server_inputs(state))})
        replies = self._consortium.ask("train", request, state.global_model_weights)
        summary = self._merge_unmasked(replies) if self._settings.unmasked else self._add_masked(replies)
        if self._budget:
            # The noise is already in the sum.
            noiseless = with_fresh_noise(self._process.noise_slots, 0, self._budget.expected_subjects)
            state, metrics = self._engine.advance(state._replace(aggregator=noiseless), summary)
            state = state._replace(aggregator=())
        else:
            state, metrics = self._engine.advance(state, summary)
        has_failed = metrics["client_work"]["non_finite_clients"] == len(replies)
        return RoundResult(state, metrics, self._consortium.byte_count - initial_byte_count, has_failed)

    def validate(self, weights: Weights) -> dict[str, Any] | None:
        if not self._consortium.get_plan()["validation_subjects"]:
            return {}
        return self._consortium.call(tuning.validate_model, weights=weights)

    def account(self) -> None:
        """Each site has paid for the round in its own ledger."""

    def devices(self) -> set[str]:
        return {"the sites' own machines"}

    def _add_masked(self, replies: Replies) -> Any:
        layout = self._summaries.layout
        for site, reply in replies.items():
            with wrap_reply_errors(site):
                if reply.header["layout"] != layout or reply.parts["masked"][0].size != count_words(layout) + 1:
                    raise ValueError("The update has another layout.")
        sums = decode_arrays(add_replies(replies), layout)
        precise = [leaf for leaf in sums if leaf.dtype == np.float64]
        if precise and np.abs(max(precise, key=np.size)).max() < SMALLEST_SUM:
            raise TrainingError(
                "The updates are too small for secure aggregation. Try a lower --q, with another --out."
            )
        return self._summaries.restore(sums)

    def _merge_unmasked(self, replies: Replies) -> Any:
        """Merges in the simulation's order, largest first, so that the sums round alike."""
        parts = []
        for site, reply in replies.items():
            with wrap_reply_errors(site):
                parts.append((-int(reply.header["size"]), self._summaries.restore(reply.parts["update"])))
            if not all(np.isfinite(leaf).all() for leaf in reply.parts["update"]):
                raise TrainingError(f"{site} sent an update that is not finite. The last checkpoint is kept.")
        merge_tree: MergeTree[Any] = MergeTree(len(parts), self._engine.merge)
        for index, (_, summary) in enumerate(sorted(parts, key=lambda part: part[0])):
            merge_tree.add(index, summary)
        return merge_tree.root
