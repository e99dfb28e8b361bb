"""Decodes a recording to one channel at 16 kHz."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from tff_ad.errors import UserError
from tff_ad.execution.graphs import ALIGNMENT

from . import containers

RATE = 16_000
SUFFIXES = frozenset({".wav", ".flac", ".mp3", ".ogg", ".m4a"})
MAX_SECONDS = 2 * 3600
MAX_SAMPLE_RATE = 384_000
MAX_CHANNEL_COUNT = 32
# FFmpeg also reads playlists, which could send it to other files or to the network.
_CONTAINERS = {"format_whitelist": "wav,flac,mp3,ogg,mov,matroska"}
# Opening a container decodes the first frame of each stream, which includes cover art of any size.
_DECODER_OPTIONS = {"max_pixels": "1"}
_TRUNCATION_CHECKS = {
    "ogg": containers.is_truncated_ogg,
    "mov": containers.is_truncated_mp4,
    "matroska": containers.is_truncated_matroska,
}
# Encoder delay and padding, and WAV headers that count their own bytes, stay below this.
_MAX_MISSING_SECONDS = 0.2
_INVERTED_BELOW, _SILENT_BELOW = -0.2, 1e-3
_MOST_JUNK = 0.05


class Recording(NamedTuple):
    waveform: np.ndarray
    original_rate: int


def read_recording(path: Path) -> Recording:
    """The mean of the channels. One that is inverted is turned back, and one that is silent is left out."""
    expected_seconds = _validate_container(path)
    recording, products = _mixed(path, {})
    _validate_completeness(expected_seconds - len(recording.waveform) / RATE)
    weights = {channels: _channel_weights(product) for channels, product in products.items()}
    if all(np.ptp(own) == 0 for own in weights.values()):
        return recording
    del recording
    return _mixed(path, weights)[0]


def ends_early(path: Path) -> bool:
    """True for a WAV file with less audio than its header states."""
    return path.suffix.lower() == ".wav" and _read_wav_sizes(path).missing_seconds > 0


def stated_seconds(path: Path) -> float:
    with _opened(path) as container:
        return (container.duration or 0) / av.time_base


def _validate_container(path: Path) -> float:
    """Applies the limits and the truncation checks to `path` without decoding it. Returns its duration in seconds."""
    with _opened(path) as container, path.open("rb") as file:
        if (track_count := len(container.streams.audio)) > 1:
            raise UserError(
                f"it has {track_count} audio tracks. Extract the participant's, as with "
                f"`ffmpeg -i FILE -map 0:a:N participant.wav` for N from 0 to {track_count - 1}"
            )
        stream = container.streams.audio[0]
        format_name = container.format.name.partition(",")[0]
        stated = _get_stated_seconds(container)
        _refuse_long(stated)
        _validate_format(stream.rate, stream.channels)
        _validate_completeness(containers.read_wav_sizes(file).missing_seconds)
        if format_name in _TRUNCATION_CHECKS and _TRUNCATION_CHECKS[format_name](file):
            raise UserError("the recording is cut short: its container is incomplete")
        # A header may omit or understate the duration, so the packets are counted.
        packets = _scan_packets(container)
        if format_name == "mp3":
            if packets.is_last_short:
                raise UserError("the recording is cut short: its last MP3 frame is incomplete")
            # Without a frame count, FFmpeg's duration is an estimate from the first frames' bit rate.
            return containers.read_mp3_frame_count(file, packets.first_offset) * packets.first_seconds
        return 0.0 if format_name == "wav" else stated


class _PacketScan(NamedTuple):
    """`is_last_short` is true if the last packet is smaller than the others that start with the same MP3 header."""

    first_offset: int = 0
    first_seconds: float = 0.0
    is_last_short: bool = False


def _scan_packets(container: av.container.InputContainer) -> _PacketScan:
    """Demuxes the audio of `container`, and raises `UserError` once it exceeds `MAX_SECONDS`."""
    scan = _PacketScan()
    total_seconds = 0.0
    is_mp3 = container.format.name == "mp3"
    # The first three bytes of an MP3 frame determine its size.
    min_sizes: dict[bytes, int] = {}
    for packet in container.demux(container.streams.audio[0]):
        if not packet.size:
            continue
        seconds = float((packet.duration or 0) * (packet.time_base or 0))
        if not total_seconds:
            scan = _PacketScan(packet.pos or 0, seconds)
        total_seconds += seconds
        _refuse_long(total_seconds - 1)
        if is_mp3:
            header = bytes(packet)[:3]
            min_size = min_sizes.get(header, packet.size)
            scan = scan._replace(is_last_short=packet.size < min_size)
            min_sizes[header] = min(min_size, packet.size)
    return scan


def _get_stated_seconds(container: av.container.InputContainer) -> float:
    """The audio's duration according to the header of `container`, or 0. A video stream may last longer."""
    stream = container.streams.audio[0]
    if len(container.streams) == 1:
        return (container.duration or 0) / av.time_base
    return float((stream.duration or 0) * (stream.time_base or 0))


def _validate_format(sample_rate: int, channel_count: int) -> None:
    if sample_rate > MAX_SAMPLE_RATE:
        raise UserError(f"its sample rate of {sample_rate:,} Hz is over the limit of {MAX_SAMPLE_RATE:,} Hz")
    if channel_count > MAX_CHANNEL_COUNT:
        raise UserError(f"its {channel_count} channels are over the limit of {MAX_CHANNEL_COUNT}")


def _validate_completeness(missing_seconds: float) -> None:
    if missing_seconds > _MAX_MISSING_SECONDS:
        raise UserError(f"the recording is cut short: {missing_seconds:.1f} s of the stated duration are missing")


def _mixed(path: Path, weights: dict[int, np.ndarray]) -> tuple[Recording, dict[int, np.ndarray]]:
    """Also returns the sums of products of the channels. Those and `weights` are by the number of channels."""
    # It grows in place, where joining blocks would need the memory twice.
    samples = bytearray()
    products: dict[int, np.ndarray] = {}
    with _opened(path) as container:
        rate = container.streams.audio[0].rate
        for block in _resampled(container):
            if not np.isfinite(block).all():
                raise UserError("some samples are not numbers")
            centred, channels = block - block.mean(1, keepdims=True), len(block)
            products[channels] = products.get(channels, 0) + (centred @ centred.T).astype(float)
            samples += (weights[channels] @ block if weights else block.mean(0)).tobytes()
            _refuse_long(len(samples) / 4 / RATE - 1)
    return Recording(_aligned(samples), rate), products


def _aligned(samples: bytearray) -> np.ndarray:
    """Moved in place to an address at which TensorFlow can use them without a copy."""
    size = len(samples)
    samples += bytes(ALIGNMENT)
    offset, memory = -np.frombuffer(samples, np.uint8).ctypes.data % ALIGNMENT, memoryview(samples)
    memory[offset : offset + size] = memory[:size]
    return np.frombuffer(samples, np.float32, size // 4, offset)


def _channel_weights(products: np.ndarray) -> np.ndarray:
    powers = products.diagonal()
    loudest = powers.argmax()
    inverted = products[loudest] < _INVERTED_BELOW * np.sqrt(powers * powers[loudest])
    signs = np.where(inverted, -1, 1) * (powers >= _SILENT_BELOW * powers[loudest])
    return (signs / np.abs(signs).sum()).astype(np.float32)


def _resampled(container: av.container.InputContainer) -> Iterator[np.ndarray]:
    """Blocks with a row a channel. Files that were joined can change their rate or channels midway."""
    for _, frames in itertools.groupby(_frames(container), lambda f: (f.rate, f.format.name, f.layout.name)):
        resampler = av.AudioResampler("fltp", rate=RATE, frame_size=10 * RATE)
        # None makes the resampler give up what it still holds.
        for frame in itertools.chain(frames, [None]):
            yield from (block.to_ndarray() for block in resampler.resample(frame))


def _frames(container: av.container.InputContainer) -> Iterator[av.AudioFrame]:
    """Passes over junk between an MP3's frames, and over a WAV's last sample if that is incomplete."""
    packets, junk = 0, 0
    for packet in container.demux(container.streams.audio[0]):
        packets += 1
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if container.format.name not in ("mp3", "wav"):
                raise
            junk += 1
    if junk > max(_MOST_JUNK * packets, 2):
        raise UserError(f"{junk} of its {packets} frames are damaged")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[av.container.InputContainer]:
    sizes = _read_wav_sizes(path)
    options = _CONTAINERS | ({"ignore_length": "1"} if sizes.present > sizes.stated else {})
    with path.open("rb") as file:
        try:
            with av.open(file, "r", options=_DECODER_OPTIONS, container_options=options) as container:
                if not container.streams.audio:
                    raise UserError("the file holds no sound")
                if container.streams.audio[0].codec_context is None:
                    raise UserError("its audio codec is not supported")
                yield container
        except UserError:
            raise
        except (av.FFmpegError, ValueError, OSError):
            raise UserError("not a whole WAV, FLAC, MP3, OGG, M4A or WebM recording") from None


def _read_wav_sizes(path: Path) -> containers.WavSizes:
    with path.open("rb") as file:
        return containers.read_wav_sizes(file)


def _refuse_long(seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise UserError(f"longer than {MAX_SECONDS // 3600} hours, the limit for one recording")
