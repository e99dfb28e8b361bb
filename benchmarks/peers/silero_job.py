"""Marks each 10 ms of the waveforms in one .npz file as speech or not, with Silero's defaults, and writes another."""

import sys

import numpy as np
import torch
from silero_vad import get_speech_timestamps, load_silero_vad

torch.set_num_threads(1)
model, marks = load_silero_vad(), {}
for name, waveform in np.load(sys.argv[1]).items():
    marks[name] = np.zeros(len(waveform) // 160, bool)
    for span in get_speech_timestamps(torch.from_numpy(waveform), model):
        marks[name][span["start"] // 160 : span["end"] // 160] = True
np.savez(sys.argv[2], **marks)
