"""The job of `tff-ad train` in Flower: from raw files, through validated rounds, to a tested and saved model.

It is handed tff-ad's split.csv, so it is spared finding the subjects. usage: TASK DATA PLAN_CSV ROUNDS OUT
"""

import concurrent.futures
import csv
import os
import sys
from typing import Any

import numpy as np
import torch
from flower_job import simulate
from raw_files import recording_features, slice_features
from torch_models import INPUTS, build


def main(task: str, data: str, plan: str, rounds: str, out: str) -> None:
    with open(plan, newline="") as stream:
        files = list(csv.DictReader(stream))
    with concurrent.futures.ProcessPoolExecutor() as pool:
        jobs = [f"{data}/{file['path']}" for file in files], [file["split"] == "train" for file in files]
        extract = slice_features if task == "mri" else recording_features
        prepared = list(pool.map(extract, *jobs, chunksize=len(files) // 64 + 1))
    arrays = {name: np.concatenate([features[name] for features in prepared]) for name in INPUTS[task]}
    counts = [len(features[INPUTS[task][0]]) for features in prepared]
    split, client, labels = (np.repeat([file[n] for file in files], counts) for n in ("split", "client", "target"))
    arrays |= {"client": client.astype(int), "labels": labels.astype(int)}
    np.savez(f"{out}/train.npz", **{name: array[split == "train"] for name, array in arrays.items()})
    model = build(task).eval()

    def after_round(number: int, weights: Any) -> None:
        model.load_state_dict(weights.to_torch_state_dict())
        torch.set_num_threads(os.cpu_count())
        rows = torch.from_numpy(np.flatnonzero(split == ("test" if number == int(rounds) else "validation")))
        with torch.inference_mode():
            outputs = [model(*(torch.from_numpy(arrays[n])[batch] for n in INPUTS[task])) for batch in rows.split(64)]
        np.save(f"{out}/outputs.npy", torch.cat(outputs).numpy())
        torch.save(model.state_dict(), f"{out}/model.pt")

    config = {"task": task, "arrays": f"{out}/train.npz", "epochs": 1, "precision": "float32"}
    simulate(config, len(set(client[split == "train"])), int(rounds), after_round)
    print((split == "train").sum())


if __name__ == "__main__":
    main(*sys.argv[1:])
