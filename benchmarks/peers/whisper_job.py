"""Encodes recordings with transformers' Whisper in windows of 30 s, on all cores, and prints the seconds.

The first recording's first window of states is saved, to compare with.
"""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import soundfile
import torch
from transformers import WhisperFeatureExtractor, WhisperModel

checkpoint, states, *paths = sys.argv[1:]
# A recording on each core is quicker than both cores on each product.
torch.set_num_threads(1)
encoder = WhisperModel.from_pretrained(checkpoint).encoder.eval()
extractor = WhisperFeatureExtractor(feature_size=encoder.config.num_mel_bins)


@torch.inference_mode()
def encode(samples: np.ndarray) -> np.ndarray:
    features = extractor(samples, sampling_rate=16_000, return_tensors="pt").input_features
    return encoder(features).last_hidden_state[0].numpy()


def embed(path: str) -> list[np.ndarray]:
    return [encode(block).mean(0) for block in soundfile.blocks(path, 480_000, dtype="float32")]


np.save(states, encode(soundfile.read(paths[0], 480_000, dtype="float32")[0]))
start = time.perf_counter()
with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
    list(pool.map(embed, paths))
print(time.perf_counter() - start)
