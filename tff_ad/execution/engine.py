"""What the training loop needs from an engine."""

import abc
from collections.abc import Sequence
from typing import Any, Self

import tensorflow as tf
import tensorflow_federated as tff


class Engine(abc.ABC):
    """Runs a learning `process`. Use it in a `with` block. A state is a nest of NumPy arrays."""

    def __init__(self, process: tff.learning.templates.LearningProcess) -> None:
        # TFF's own processes take each dataset as it is.
        self._client_data = getattr(process, "client_data", lambda position, dataset: dataset)

    @abc.abstractmethod
    def initialize(self) -> Any:
        """The state before the first round."""

    @abc.abstractmethod
    def next(self, state: Any, datasets: Sequence[tf.data.Dataset]) -> tuple[Any, Any]:
        """The `state` after a round on these clients' `datasets`, each iterated afresh, and the round's metrics."""

    def devices(self) -> set[str]:
        """What has trained the clients, in words."""
        return {"CPU"}

    @abc.abstractmethod
    def close(self) -> None:
        """Frees its workers, as the end of a `with` block does."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
