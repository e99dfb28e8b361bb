"""Ten times the real MRI set, without subject names."""

from pathlib import Path

import numpy as np
import pandas as pd
import scipy.ndimage
from PIL import Image

from tff_ad.execution.threads import map_in_threads

from .commands import TFF_AD, measure
from .contenders import train
from .whole_commands import clear_cache, real_data


def large(folder: Path, repeats: int) -> pd.DataFrame:
    """64,000 slices from an empty cache. Each copy of the set is warped in its own way, to make other brains."""
    data, table = folder / "slices", {}
    list(map_in_threads(lambda copy: _write_warped(data, copy), range(10), None))
    commands = {"inspect": ["inspect"], "train, one round": ["train", "--rounds=1", f"--out={folder / 'run'}"]}
    for name, arguments in commands.items():
        clear_cache()
        done = measure([TFF_AD, *arguments, "--task=mri", f"--data={data}"])
        table[name] = {"seconds": done.seconds, "peak MB": max(done.megabytes)}
    table["train, one round"]["subjects"] = pd.read_csv(folder / "run/split.csv")["subject"].nunique()
    return pd.DataFrame(table).T


def growth(folder: Path, repeats: int) -> pd.DataFrame:
    """The default model and a warm cache, on one and on ten warped copies of the set, with named subjects."""
    data, table = folder / "slices", {}
    list(map_in_threads(lambda copy: _write_warped(data, copy), range(10), None))
    known = pd.read_csv(real_data("mri").parent.parent / "reference/mri-subjects.csv")
    label, _, name = known["path"].str.partition("/").T.to_numpy()
    for copies in (1, 10):
        rows = (
            pd.DataFrame({"path": label + f"/{copy}-" + name, "label": label, "subject": f"{copy}-" + known["subject"]})
            for copy in range(copies)
        )
        pd.concat(rows).to_csv(manifest := data / f"{copies}.csv", index=False)
        measure([TFF_AD, "inspect", "--task=mri", f"--data={manifest}"])
        done, rounds = train(task="mri", data=manifest, rounds=30 // copies)
        table[copies * len(known)] = {
            "MB in the rounds": done.megabytes[len(done.megabytes) * 3 // 5],
            "peak MB": max(done.megabytes),
            "examples a second": (rounds["examples"] / rounds["train_seconds"])[1:].median(),
        }
    return pd.DataFrame(table).T


def _write_warped(data: Path, copy: int) -> None:
    shifts = scipy.ndimage.gaussian_filter(np.random.default_rng(copy).normal(size=(2, 128, 128)), (0, 8, 8))
    rows, columns = np.clip(np.mgrid[:128, :128] + np.round(2.5 * shifts / shifts.std()).astype(int), 0, 127)
    for path in real_data("mri").glob("*/*.jpg"):
        (data / path.parent.name).mkdir(parents=True, exist_ok=True)
        with Image.open(path) as image:
            Image.fromarray(np.asarray(image)[rows, columns]).save(data / path.parent.name / f"{copy}-{path.name}")
