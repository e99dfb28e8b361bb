"""The training loop, for simulated clients and real sites alike."""

import time
from typing import Any, NamedTuple, Protocol

import numpy as np
import tree

from tff_ad.errors import TrainingError
from tff_ad.models.flat import Weights
from tff_ad.progress import track
from tff_ad.storage.checkpoints import Checkpoints
from tff_ad.storage.history import History, Row


class RoundResult(NamedTuple):
    """`bytes` went between the server and the clients. A round `has_failed` if no client's update was finite."""

    state: Any
    metrics: Any
    bytes: int
    has_failed: bool


class Clients(Protocol):
    """Whoever holds the data."""

    def train(self, state: Any, number: int) -> RoundResult:
        """One round."""

    def validate(self, weights: Weights) -> dict[str, Any] | None:
        """The figures on any validation subjects, or None if the model's answers are not finite."""

    def account(self) -> None:
        """Is called before anything about a round is written or shown."""

    def devices(self) -> set[str]:
        """What has trained them, in words."""


def train_rounds(
    clients: Clients, state: Any, remaining: int, history: History, checkpoints: Checkpoints, early_stopping: bool
) -> int:
    """Trains so many rounds from `state`, and returns the `kept_round`. A state that has diverged is never saved."""
    done, kept = len(history.rows), kept_round(history.rows, early_stopping)
    previous_end = time.perf_counter()

    for number in track(range(done + 1, done + remaining + 1), "Training", done + remaining, done):
        start = time.perf_counter()
        state, metrics, exchanged, has_failed = clients.train(state, number)
        train_seconds = time.perf_counter() - start

        counts = {name: value.item() for name, value in metrics["client_work"].items()}
        if has_failed:
            raise _stop(number, f"no client was usable ({counts['non_finite_clients']} not finite)")
        validation = None if has_diverged(state) else clients.validate(state.global_model_weights)
        if validation is None:
            raise _stop(number, "the model diverged")

        examples, loss_sum = counts.pop("examples"), counts.pop("loss_sum")
        figures = {"train_loss": loss_sum / examples if examples else None, **counts}
        if "step" in metrics["aggregator"]:
            figures["q_step"] = float(metrics["aggregator"]["step"])
        end = time.perf_counter()
        seconds = {"train_seconds": round(train_seconds, 5), "seconds": round(end - previous_end, 5)}
        row = {"round": number, "examples": examples, **seconds, "bytes": exchanged, **figures, **validation}
        previous_end = end

        clients.account()
        history.append(row, clients.devices())
        kept_before, kept = kept, kept_round([*history.rows[kept - 1 : kept], row], early_stopping)
        checkpoints.save(number, state, spare={kept_before, kept})
    return kept


def kept_round(rows: list[Row], early_stopping: bool) -> int:
    """The round whose model counts: the last, or with early stopping the best on the validation subjects."""
    losses: list[Any] = [row.get("validation_subject_loss") for row in rows]
    return rows[np.argmin(losses) if early_stopping and None not in losses else -1]["round"] if rows else 0


def resumable(rows: list[Row], checkpoints: Checkpoints, early_stopping: bool) -> tuple[list[Row], Any]:
    """The longest start of the history whose last and kept rounds have whole checkpoints, and the state after it."""
    for number in checkpoints.numbers():
        if number <= len(rows) and (state := checkpoints.load(number)):
            kept = kept_round(rows[:number], early_stopping)
            if kept == number or checkpoints.load(kept):
                return rows[:number], state
    return [], checkpoints.load(0)


def has_diverged(arrays: Any) -> bool:
    # A sum of squares also finds weights that are finite but absurd, which a softmax would hide.
    return not all(np.isfinite(np.vdot(leaf, leaf)) for leaf in tree.flatten(arrays))


def _stop(number: int, cause: str) -> TrainingError:
    kept = f"The checkpoint of round {number - 1} is kept." if number > 1 else "Nothing was saved."
    return TrainingError(f"Round {number} failed: {cause}. {kept} Try a lower learning rate, with another --out.")
