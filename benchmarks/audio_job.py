"""Prepares and augments a folder of recordings, and prints the seconds without and with augmentation."""

import json
import sys
import time

import numpy as np

from tff_ad.cohorts.augmentation import TrainingExamples
from tff_ad.cohorts.cohort import load_cohort
from tff_ad.cohorts.sources import list_files
from tff_ad.launchers.process import tune_process
from tff_ad.settings import DataSettings
from tff_ad.task import load_task


def main(data: str) -> None:
    tune_process()
    settings = DataSettings(task="speech", data=data)
    task = load_task(settings)
    listing = list_files(task, data)
    task.augment(task.load(listing.root / listing.files["path"][0]))
    start = time.perf_counter()
    cohort = load_cohort(task, settings)
    plain = time.perf_counter() - start
    TrainingExamples(task, cohort, np.arange(len(cohort.examples)), None)
    print(json.dumps({"plain": plain, "augment": time.perf_counter() - start}))


if __name__ == "__main__":
    main(sys.argv[1])
