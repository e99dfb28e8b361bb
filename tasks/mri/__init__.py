"""Dementia stage from T1-weighted MRI volumes or slices."""

import dataclasses

from tff_ad.errors import UserError
from tff_ad.settings import Checked, setting
from tff_ad.task import TaskSpec


@dataclasses.dataclass(frozen=True, kw_only=True)
class MriOptions(Checked):
    """The defaults are the paper's. Each model changes some."""

    register: bool = setting(True, "Correct, register and strip volumes. Without it, they must be stripped brains.")
    plane: str = setting(
        "axial",
        "Where volumes are cut: through the ventricles, through the hippocampi, or both.",
        choices=("axial", "coronal", "both"),
    )
    t1_series: str = setting(
        "", "Descriptions of DICOM or ADNI series to take as the T1, before those recognised. Separate them by commas."
    )
    side: int = setting(
        32, "Pixels along each side of the model's input; 1 for the small model.", minimum=1, maximum=256
    )
    intensity: str = setting(
        "standard",
        "Standardised grey, or maps of six brightness levels, which all but the paper's model use.",
        choices=("standard", "tissue"),
    )
    jitter: bool = setting(False, "Mirror and shift training images at random. On for the default model.")
    group_norm: bool = setting(False, "Group normalisation in the default model.")
    ordinal: bool = setting(False, "Predict one severity, cut into the ordered stages.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.plane != "axial" and not self.register:
            raise UserError(f"--plane={self.plane} needs --register.")


SPEC = TaskSpec(
    implementation=f"{__name__}.task:MriTask",
    models={
        "default": {"intensity": "tissue", "jitter": True, "calibrate": True},
        "paper": {},
        "small": {"intensity": "tissue", "side": 1},
    },
    options=MriOptions,
)
