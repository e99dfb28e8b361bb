"""Both papers' models in PyTorch, on its fastest CPU paths: channels-last and the fused LSTM."""

import itertools

import numpy as np
import torch
from torch import nn

LEARNING_RATES = {"mri": 0.01, "speech": 0.001}
INPUTS = {"mri": ("image",), "speech": ("mfcc", "frames", "pauses")}
BATCH_SIZE, MOMENTUM = 32, 0.9


class Cnn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        stages: list[nn.Module] = []
        for inputs, width in ((3, 32), (32, 64)):
            stages += [nn.Conv2d(inputs, width, 3), nn.ReLU(True), nn.Conv2d(width, width, 3), nn.ReLU(True)]
            stages.append(nn.MaxPool2d(2))
        self.stages = nn.Sequential(*stages, nn.Flatten(), nn.Linear(1600, 128), nn.ReLU(True), nn.Linear(128, 4))
        self.to(memory_format=torch.channels_last)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.stages(image.expand(-1, -1, -1, 3).contiguous().permute(0, 3, 1, 2))

    def loss(self, image: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self(image), labels.long())


class Joint(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(13, 64, 2, batch_first=True)
        self.acoustic = nn.Sequential(*_dense(64, 64, 32), nn.Dropout(0.2))
        self.fluency = nn.Sequential(nn.Flatten(), *_dense(160, 16, 32, 32), nn.BatchNorm1d(32), nn.Dropout(0.2))
        self.output = nn.Linear(64, 1)

    def forward(self, mfcc: torch.Tensor, frames: torch.Tensor, pauses: torch.Tensor) -> torch.Tensor:
        last = self.lstm(mfcc)[0][torch.arange(len(frames)), frames.long() - 1]
        return self.output(torch.cat([self.acoustic(last), self.fluency(pauses)], 1))[:, 0]

    def loss(self, *batch: torch.Tensor) -> torch.Tensor:
        return nn.functional.binary_cross_entropy_with_logits(self(*batch[:-1]), batch[-1].float())


def _dense(*widths: int) -> list[nn.Module]:
    return [part for a, b in itertools.pairwise(widths) for part in (nn.Linear(a, b), nn.ReLU(True))]


def build(task: str) -> Cnn | Joint:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    return Cnn() if task == "mri" else Joint()


def load_clients(task: str, path: str) -> dict[int, list[torch.Tensor]]:
    """Each client's inputs and labels, in memory."""
    arrays = dict(np.load(path))
    return {
        int(client): [torch.from_numpy(arrays[name][arrays["client"] == client]) for name in (*INPUTS[task], "labels")]
        for client in np.unique(arrays["client"])
    }
