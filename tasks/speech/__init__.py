"""Alzheimer's disease from spontaneous speech."""

import dataclasses

from tff_ad.settings import Checked, setting
from tff_ad.task import TaskSpec


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpeechOptions(Checked):
    augment: bool = setting(True, "Add a noisy, a pitch-shifted and a rolled copy of each training segment.")
    noise_snr: float = setting(20.0, "The noisy copy's signal-to-noise ratio, in dB.", minimum=-20, maximum=100)
    pause_seconds: float = setting(
        6.0, "Length of the window around a segment that its pause matrix covers.", minimum=0.15, maximum=120
    )
    detector: str = setting(
        "spectrum",
        "Finds speech above each band's noise, or by loudness alone, which takes noisy speech for pauses.",
        choices=("spectrum", "level"),
    )
    min_bandwidth: float | None = setting(
        None,
        "Refuses recordings with less bandwidth, in Hz. Default: 6000 with --dp_epsilon, or else the training range.",
        minimum=0,
        maximum=8000,
    )
    min_snr: float | None = setting(
        None,
        "Refuses recordings with a lower signal-to-noise ratio, in dB. Default: 18 with --dp_epsilon, or else the "
        "training range.",
        minimum=0,
        maximum=45,
    )
    encoder: str = setting("tiny", "Whisper's tiny, base or small, another name on the hub, or a folder.")
    encoder_layer: int | None = setting(None, "The layer whose states are embedded. Default: the last.", minimum=0)
    adress_audio: str = setting(
        "full", "ADReSS 2020's whole recordings or their chunks, if both are there.", choices=("full", "chunks")
    )
    adress_subset: str = setting(
        "all",
        "paper keeps ADReSS 2020's training set without its four shortest recordings.",
        choices=("all", "paper"),
    )


_BY_PERSON = {"early_stopping": True, "calibrate": True, "subject_weights": True}
SPEC = TaskSpec(
    implementation=f"{__name__}.task:SpeechTask",
    models={
        "default": _BY_PERSON,
        "paper": {"learning_rate": 0.001},
        "whisper": _BY_PERSON | {"learning_rate": 0.003, "augment": False},
    },
    options=SpeechOptions,
    downloads={"whisper": "encoder"},
)
