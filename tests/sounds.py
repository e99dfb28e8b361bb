"""Sounds whose speech and pauses are known exactly."""

import av
import numpy as np
import soundfile

RATE = 16_000


def utterance(*seconds, rate=RATE, seed=0):
    """Pauses and buzzing vowels in turn, starting with a pause, over faint noise."""
    pitch = 110 + 7 * (seed % 13)
    sounding = np.concatenate([np.full(round(length * rate), index % 2) for index, length in enumerate(seconds)])
    time = np.arange(len(sounding)) / rate
    # The pitch varies by 2% at 5 Hz. A constant one would be refused as a tone.
    phase = 2 * np.pi * pitch * time + 0.004 * pitch * np.sin(2 * np.pi * 5 * time)
    vowel = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 30))
    return np.float32(0.2 * vowel * sounding + np.random.default_rng(seed).normal(0, 1e-3, len(time)))


def write(path, waveform, rate=RATE, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, waveform, rate, **options)
    return path


def encode(path, tracks, container_format, codec, rate=RATE, bit_rate=None, **container_options):
    """Writes each of `tracks`, sampled at `RATE`, as a mono stream of `codec` at `rate`."""
    with av.open(str(path), "w", format=container_format, options=container_options) as container:
        streams = [container.add_stream(codec, rate, layout="mono") for _ in tracks]
        for stream in streams if bit_rate else ():
            stream.bit_rate = bit_rate
        for stream, track in zip(streams, tracks, strict=True):
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(track, np.float32)[None], "fltp", "mono")
            frame.rate = RATE
            frame.pts = 0
            container.mux([*stream.encode(frame), *stream.encode(None)])
    return path
