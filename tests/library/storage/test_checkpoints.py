from typing import NamedTuple

import numpy as np
import pytest
import tree

from tff_ad.errors import TrainingError
from tff_ad.storage.checkpoints import Checkpoints
from tff_ad.storage.files import read_arrays

# Larger than zipfile's read buffer, so that a damaged shape can end the read before the checksum.
WEIGHT_COUNT = 3000


class State(NamedTuple):
    global_model_weights: list[np.ndarray]
    round: np.ndarray


def create_state(weight_count=WEIGHT_COUNT):
    return State([np.arange(weight_count, dtype=np.float32), np.ones(3, np.float32)], np.array(7))


def list_contents(arrays):
    return [(leaf.dtype, leaf.shape, leaf.tobytes()) for leaf in tree.flatten(arrays)]


def generate_corruptions(content):
    """Yields `content` with each bit of its headers flipped, and truncated or zeroed at each byte of them."""
    data_start = content.index(np.arange(8, dtype=np.float32).tobytes())
    for index in (*range(data_start + 4), *range(data_start + 4 * WEIGHT_COUNT, len(content))):
        yield content[:index]
        yield content[:index] + bytes(8) + content[index + 8 :]
        for bit in range(8):
            yield content[:index] + bytes([content[index] ^ 1 << bit]) + content[index + 1 :]


def test_damaged_checkpoint_loads_exactly_or_not_at_all(tmp_path, caplog):
    caplog.set_level("ERROR", "tff_ad.storage.checkpoints")
    state = create_state()
    checkpoints = Checkpoints(tmp_path, state)
    checkpoints.save(1, state, spare=())
    path = tmp_path / "checkpoints/round-000001.npz"
    expected_arrays = list_contents(read_arrays(path))
    rejected_count = 0
    for corrupted in generate_corruptions(path.read_bytes()):
        path.write_bytes(corrupted)
        assert list_contents(read_arrays(path)) in ([], expected_arrays)
        loaded = checkpoints.load(1)
        assert loaded is None or list_contents(loaded) == list_contents(state)
        rejected_count += loaded is None
    assert rejected_count > 1000


def test_load_rejects_checkpoint_of_another_model(tmp_path):
    Checkpoints(tmp_path, None).save(1, create_state(weight_count=5), spare=())
    checkpoints = Checkpoints(tmp_path, create_state())
    assert checkpoints.load(1) is None
    with pytest.raises(TrainingError, match=r"round-000001\.npz"):
        checkpoints.load_weights(1)


def test_save_keeps_files_that_it_did_not_write(tmp_path):
    state = create_state()
    checkpoints = Checkpoints(tmp_path, state)
    checkpoints.save(1, state, spare=())
    foreign_names = {"round-best-1.npz", "round-7.npz", "round-000001 copy 2.npz", "round-0000001.npz"}
    for name in foreign_names:
        (tmp_path / "checkpoints" / name).touch()
    checkpoints.save(5, state, spare=())
    assert {path.name for path in (tmp_path / "checkpoints").iterdir()} == foreign_names | {"round-000005.npz"}
    assert checkpoints.numbers() == [5]
