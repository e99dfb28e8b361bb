"""tff-ad's preprocessing as a peer's user would write it, with Pillow, NumPy and a plain librosa loop.

usage: raw_files.py plain|augment RECORDING...   prints the seconds that the loop takes
"""

import sys
import time

import librosa
import numpy as np
import scipy.ndimage
from PIL import Image

RATE, HOP = 16_000, 160


def slice_features(path: str, augment: bool) -> dict[str, np.ndarray]:
    image = np.float32(Image.open(path).convert("F").resize((32, 32), Image.Resampling.BOX))
    return {"image": ((image - image.mean()) / image.std())[None, :, :, None]}


def recording_features(path: str, augment: bool) -> dict[str, np.ndarray]:
    waveform, generator = librosa.load(path, sr=RATE)[0], np.random.default_rng(0)
    power = scipy.ndimage.uniform_filter1d(waveform[: len(waveform) // HOP * HOP].reshape(-1, HOP).var(1), 3)
    decibels = 10 * np.log10(np.abs(power) + 1e-12)
    floor, peak = np.percentile(decibels, [5, 99])
    loud = decibels > max(floor + 0.4 * (peak - floor), peak - 35)
    speech = scipy.ndimage.grey_opening(scipy.ndimage.grey_closing(loud, 15), 15)
    waveform /= np.sqrt(power[speech].mean())
    rows = []
    for (run,) in scipy.ndimage.find_objects(scipy.ndimage.label(speech)[0]):
        for frames in np.array_split(np.arange(run.start, run.stop), -((run.start - run.stop) // 100)):
            firsts = np.minimum(max(frames[len(frames) // 2] - 300, 0) + 15 * np.arange(40), len(speech) - 15)
            pauses = np.eye(4, dtype=np.float32)[2 * speech[firsts] + speech[firsts + 14]]
            copies = [segment := waveform[frames[0] * HOP : (frames[-1] + 1) * HOP]]
            if augment:
                shifted = librosa.effects.pitch_shift(segment, sr=RATE, n_steps=generator.choice([-2, 2]), n_fft=512)
                noise = np.float32(generator.normal(0, segment.std() / 10, len(segment)))
                copies += [segment + noise, shifted, np.roll(segment, RATE // 10)]
            for copy in copies:
                mfcc = librosa.feature.mfcc(
                    y=copy, sr=RATE, n_mfcc=13, n_mels=26, n_fft=512, win_length=400, hop_length=HOP
                )
                rows.append((librosa.util.fix_length(mfcc / 30, size=100).T, len(frames), pauses))
    return dict(zip(("mfcc", "frames", "pauses"), map(np.stack, zip(*rows, strict=True)), strict=True))


if __name__ == "__main__":
    recording_features(sys.argv[2], True)
    start = time.perf_counter()
    for recording in sys.argv[2:]:
        recording_features(recording, sys.argv[1] == "augment")
    print(time.perf_counter() - start)
