"""What travels between the coordinator and a site: JSON and arrays of numbers, never code or pickles."""

import dataclasses
import importlib.metadata
import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import safetensors.numpy

from tff_ad.errors import UserError

VERSION = importlib.metadata.version("tff-ad")
MAX_MESSAGE_BYTES = 512 << 20
_HEADER = "header"


class MessageTooLargeError(UserError):
    """An encoded message exceeds `MAX_MESSAGE_BYTES`."""


@dataclasses.dataclass(frozen=True)
class Message:
    """`parts` has lists of arrays by name."""

    header: Mapping[str, Any]
    parts: Mapping[str, Sequence[np.ndarray]] = dataclasses.field(default_factory=dict)

    def encode(self) -> bytes:
        described = {"version": VERSION, **self.header, "parts": {name: len(a) for name, a in self.parts.items()}}
        arrays = {
            f"{name}.{index}": np.asarray(array, order="C")
            for name, part in self.parts.items()
            for index, array in enumerate(part)
        }
        payload = safetensors.numpy.save(arrays | {_HEADER: np.frombuffer(json.dumps(described).encode(), np.uint8)})
        if len(payload) > MAX_MESSAGE_BYTES:
            raise MessageTooLargeError(
                f"A message of {len(payload):,} bytes exceeds the limit of {MAX_MESSAGE_BYTES:,}. Use a smaller model."
            )
        return payload

    @classmethod
    def decode(cls, payload: bytes) -> Self | None:
        """None if it is no message."""
        try:
            arrays = safetensors.numpy.load(payload)
            header = json.loads(arrays[_HEADER].tobytes())
            counts = header.pop("parts").items()
            return cls(header, {name: [arrays[f"{name}.{index}"] for index in range(n)] for name, n in counts})
        except (safetensors.SafetensorError, ValueError, KeyError, TypeError, AttributeError):
            return None


def layout_of(arrays: Sequence[np.ndarray]) -> list[Any]:
    """Each array's type and shape, as JSON has them."""
    return [[array.dtype.name, list(array.shape)] for array in arrays]


def printable(text: object) -> str:
    """Another party's words, fit for a terminal."""
    return ascii(str(text)[:40])[1:-1]
