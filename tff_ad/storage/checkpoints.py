"""The server's state after a round, as named arrays in a checksummed .npz file."""

import hashlib
import logging
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import tree

from tff_ad.errors import TrainingError, UserError
from tff_ad.storage.files import read_arrays, write_arrays

_FILE_NAME = re.compile(r"round-([0-9]{6}|[1-9][0-9]{6,})\.npz")
_WEIGHTS_PREFIX = "global_model_weights."


class Checkpoints:
    def __init__(self, run: Path, initial_state: Any) -> None:
        self._folder, self._initial_state = run / "checkpoints", initial_state

    def save(self, round_number: int, state: Any, spare: Collection[int]) -> None:
        """Removes all others but those to `spare` and the one before, which is the fallback if this is damaged."""
        self._folder.mkdir(exist_ok=True)
        write_arrays(self._path(round_number), _named(state))
        for number in set(self.numbers()) - {round_number, round_number - 1, *spare}:
            self._path(number).unlink(missing_ok=True)

    def load(self, round_number: int) -> Any:
        """The state after that round, or None if its checkpoint is missing or damaged."""
        if round_number == 0:
            return self._initial_state
        arrays, names = read_arrays(self._path(round_number)), _named(self._initial_state)
        # The settings give these, and format 1 did not store them.
        arrays |= {name: value for name, value in names.items() if ".hyperparameters." in name}
        if all(name in arrays and _is_compatible(name, arrays[name], leaf) for name, leaf in names.items()):
            return tree.unflatten_as(self._initial_state, [arrays[name] for name in names])
        logging.getLogger(__name__).warning("%s is damaged or missing, and is not used.", self._path(round_number))
        return None

    def load_weights(self, round_number: int) -> Any:
        """Returns the model's weights after `round_number`, whose checkpoint this command has saved or loaded."""
        state = self.load(round_number)
        if state is None:
            raise TrainingError(f"{self._path(round_number)} was damaged or deleted. The same command trains it again.")
        return state.global_model_weights

    def numbers(self) -> list[int]:
        """Latest first."""
        matches = (_FILE_NAME.fullmatch(path.name) for path in self._folder.glob("round-*"))
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def _path(self, round_number: int) -> Path:
        return self._folder / f"round-{round_number:06d}.npz"


def weights_digest(weights: Iterable[np.ndarray]) -> str:
    return hashlib.sha256(b"".join(vector.tobytes() for vector in weights)).hexdigest()


def read_weights(run: Path, round_number: int, digest: str) -> list[np.ndarray]:
    """The model's, after a round, if they have this `digest`."""
    path = Checkpoints(run, None)._path(round_number)
    arrays = read_arrays(path)
    weights = [arrays[name] for name in arrays if name.startswith(_WEIGHTS_PREFIX)]
    if weights_digest(weights) != digest:
        raise UserError(f"{path} is missing or damaged. Repeat the run's train command.")
    return weights


def _is_compatible(name: str, stored: np.ndarray, initial: Any) -> bool:
    """Only the weights have a fixed shape: the clients' states, for one, gain a row for each new client."""
    return not name.startswith(_WEIGHTS_PREFIX) or (stored.shape, stored.dtype) == (initial.shape, initial.dtype)


def _named(state: Any) -> dict[str, Any]:
    return {".".join(map(str, path)): leaf for path, leaf in tree.flatten_with_path(state)}
