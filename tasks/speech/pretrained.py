"""Finds a Whisper checkpoint in a folder or on the Hugging Face hub, and reads its encoder's weights."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import safetensors

from tff_ad.errors import UserError

_SIZES = ("tiny", "base", "small")
_CONFIG, _WEIGHTS = "config.json", "model.safetensors"
_INDEX = f"{_WEIGHTS}.index.json"
_ENCODER_WEIGHT = re.compile(r"(?:model\.)?encoder\.((?:layers\.(\d+)\.)?.+)")
# The weights of the two convolutions, the positions and the last norm, and those of a layer.
_OUTER_WEIGHTS, _WEIGHTS_A_LAYER = 7, 15


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """`name` is the hub's or the folder's own, and `sha256` is that of the `files` with the encoder's weights."""

    name: str
    files: tuple[Path, ...]
    sha256: str
    layers: int
    heads: int
    width: int
    mel_bins: int

    def weights(self, layers: int) -> dict[str, np.ndarray]:
        """By their names inside the encoder, up to so many `layers`."""
        found: dict[str, np.ndarray] = {}
        for file in self.files:
            try:
                with safetensors.safe_open(file, "np") as stored:
                    for name in filter(None, map(_ENCODER_WEIGHT.fullmatch, stored.keys())):
                        if int(name[2] or -1) < layers:
                            found[name[1]] = stored.get_tensor(name[0]).astype(np.float32)
            except (safetensors.SafetensorError, TypeError):
                raise UserError(f"--encoder: {file} is damaged, or is not in float32 or float16.") from None
        if len(found) != _OUTER_WEIGHTS + layers * _WEIGHTS_A_LAYER or len(found.get("conv1.bias", ())) != self.width:
            directory = self.files[0].parent
            raise UserError(f"--encoder: {directory} does not hold the Whisper encoder that its {_CONFIG} describes.")
        return found


def find_checkpoint(encoder: str) -> Checkpoint:
    """The value of `--encoder`. What the hub's cache has is used without asking the network."""
    folder = Path(encoder).expanduser()
    if encoder in _SIZES or (re.fullmatch(r"\w[\w.-]*/[\w.-]+", encoder) and not folder.parent.is_dir()):
        name = f"openai/whisper-{encoder}" if encoder in _SIZES else encoder
        find_file = functools.partial(_find_hub_file, name)
    else:
        name = folder.resolve().name
        find_file = functools.partial(_find_local_file, folder)
    config = find_file([_CONFIG])
    weights = config and find_file([_WEIGHTS, _INDEX])
    if not (config and weights):
        raise UserError(
            f"--encoder={encoder} has no {_WEIGHTS if config else _CONFIG}. Give {', '.join(_SIZES)}, a name on the "
            f"hub, or a folder with {_CONFIG} and {_WEIGHTS}, whole or sharded. Pickled weights are not read."
        )
    try:
        stated = json.loads(config.read_bytes())
        shape = [int(stated[key]) for key in ("encoder_layers", "encoder_attention_heads", "d_model", "num_mel_bins")]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"--encoder={encoder}: its {_CONFIG} is not that of a Whisper model.") from None
    files = _find_encoder_shards(weights, find_file) if weights.name == _INDEX else (weights,)
    digests = [_sha256(file, file.stat().st_mtime_ns) for file in files]
    sha256 = digests[0] if len(files) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()
    return Checkpoint(name, files, sha256, *shape)


def _find_encoder_shards(index: Path, find_file: Callable[[Sequence[str]], Path | None]) -> tuple[Path, ...]:
    """The shards in which `index` lists a weight of the encoder. Those of the decoder alone are not needed."""
    try:
        weight_map = json.loads(index.read_bytes())["weight_map"]
        names = sorted({str(shard) for weight, shard in weight_map.items() if _ENCODER_WEIGHT.fullmatch(weight)})
    except (ValueError, KeyError, TypeError, AttributeError):
        names = []
    if not names or any(Path(name).name != name for name in names):
        raise UserError(f"--encoder: {index} does not list the shards of a Whisper encoder in its own directory.")
    shards = []
    for name in names:
        if not (shard := find_file([name])):
            raise UserError(f"--encoder: the shard {name}, which {index} lists, is missing.")
        shards.append(shard)
    return tuple(shards)


@functools.cache
def _sha256(file: Path, modified: int) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _find_local_file(directory: Path, file_names: Sequence[str]) -> Path | None:
    """The first of the alternative `file_names` that `directory` has."""
    return next((directory / name for name in file_names if (directory / name).is_file()), None)


def _find_hub_file(repository: str, file_names: Sequence[str]) -> Path | None:
    """The first of the alternative `file_names` that the hub's cache has, or else that `repository` has."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import huggingface_hub
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        for name in file_names:
            if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, name), str):
                return Path(cached)
        for name in file_names:
            logging.getLogger("tff_ad").info("Downloading %s of %s, once. No data is sent.", name, repository)
            with contextlib.suppress(RemoteEntryNotFoundError):
                return Path(huggingface_hub.hf_hub_download(repository, name))
    except Exception as error:  # The client raises its own kinds and its HTTP library's.
        raise UserError(
            f"--encoder: {name} of {repository} could not be downloaded ({type(error).__name__}). Without a network, "
            f"copy its {_CONFIG} and .safetensors files from huggingface.co into a folder, and give that as --encoder."
        ) from None
    return None
