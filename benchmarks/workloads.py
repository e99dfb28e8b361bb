"""The jobs that every contender trains, as files for `tff-ad train` and as arrays for the peers."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from tff_ad.cohorts.cohort import load_cohort
from tff_ad.runs.federation import Federation
from tff_ad.settings import with_split_defaults
from tff_ad.storage.files import write_csv
from tff_ad.task import load_task, run_settings

from .files import write_recordings, write_slices

# Multiplications and additions for one example's forward and backward pass, in its convolutions and matrices.
FLOPS = {
    "mri": 2 * (2 * 900 * 27 * 32 + 3 * (784 * 288 * 32 + 144 * 288 * 64 + 100 * 576 * 64 + 1600 * 128)),
    "speech": 2 * 3 * 100 * (77 + 128) * 256,
}


@dataclasses.dataclass(frozen=True)
class Workload:
    task: str
    clients: int
    examples: int

    @property
    def name(self) -> str:
        return f"{self.task}-{self.clients}x{self.examples}"

    def settings(self, folder: Path) -> dict[str, Any]:
        common = {"task": self.task, "data": str(folder / self.name), "model": "paper", "split": "example"}
        return {**common, "clients": self.clients, "local_epochs": 1} | (
            {} if self.task == "mri" else {"augment": False}
        )

    def arrays(self, folder: Path) -> Path:
        return folder / f"{self.name}.npz"

    def write_files(self, folder: Path) -> Path:
        """Synthetic ones, with a manifest. Returns their folder."""
        data = folder / self.name
        data.mkdir()
        rows = (write_slices if self.task == "mri" else write_recordings)(data, self.clients * self.examples)
        write_csv(data / "manifest.csv", list(rows[0]), rows)
        return data

    def write(self, folder: Path) -> None:
        """The files, and each client's examples exactly as tff-ad prepares and deals them."""
        self.write_files(folder)
        settings = with_split_defaults(run_settings(**self.settings(folder)))
        task = load_task(settings)
        cohort = load_cohort(task, settings)
        partition = Federation.divide(cohort, settings).partition
        assert set(map(len, partition.training_rows())) == {self.examples}
        arrays = {name: np.asarray(cohort.features[name]) for name in task.build_model(2).input}
        arrays |= {"client": partition.client, "labels": cohort.examples["target"].to_numpy()}
        np.savez(self.arrays(folder), **{name: array[partition.trained_on] for name, array in arrays.items()})


WORKLOADS = (Workload("mri", 2, 2560), Workload("mri", 90, 57), Workload("speech", 10, 320), Workload("speech", 90, 32))
