"""Real heads: how well and how fast they register, and what a model of the Kaggle set makes of them."""

import json
import time
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.stats
import SimpleITK as sitk

from tff_ad import ServedModel, run_settings, train
from tff_ad.errors import UserError
from tff_ad.execution.threads import map_in_threads
from tff_ad.tasks.mri.volumes.planes import frame, template_slices
from tff_ad.tasks.mri.volumes.reading import read_volume
from tff_ad.tasks.mri.volumes.registration import register
from tff_ad.tasks.mri.volumes.template import as_image, template

from .commands import measure
from .contenders import PEERS, peers_home
from .head_forms import forms
from .whole_commands import real_data

_FLUID, _HIPPOCAMPI = 1, (47, 48)


def registration(folder: Path, repeats: int) -> pd.DataFrame:
    """Every head against its reference segmentation, and ANTsPy's N4 and affine registration on the first five."""
    grid, paths = template(2), sorted(real_data("heads").glob("t1/*"))

    def figures(path: Path) -> dict[str, float]:
        start = time.thread_time()
        registered = register(read_volume(path))
        template_slices(registered)
        found = {"CPU seconds": time.thread_time() - start, "fit": registered.fit, "refused": bool(registered.fault)}
        regions = as_image(*read_volume(_regions_of(path))[:2])
        labels, slab = (
            sitk.GetArrayFromImage(sitk.Resample(regions, place, registered.transform, sitk.sitkNearestNeighbor))
            for place in (grid.image, frame("coronal"))
        )
        mask = registered.on(grid.image)[1] > 0
        for name, reference in (("with fluid", labels > 0), ("tissue", labels > _FLUID)):
            found[f"% kept, {name}"] = 100 * mask[reference].mean()
            found[f"Dice x 100, {name}"] = 200 * mask[reference].sum() / (mask.sum() + reference.sum())
        both = np.all([(slab == label).any((1, 2)) for label in _HIPPOCAMPI], 0)
        return found | {"coronal slices with both hippocampi": both.sum()}

    table = pd.DataFrame(map_in_threads(figures, paths, None), dtype=float)
    sitk.WriteImage(template(1).image, fixed := folder / "template.nii")
    done = measure([peers_home("ants") / "bin/python", PEERS / "ants_job.py", fixed, *paths[:5]])
    table["ANTsPy's CPU seconds"] = pd.Series(json.loads(done.output.splitlines()[-1]))
    return table.quantile([0, 0.05, 0.5, 1]).T.set_axis(["least", "5%", "median", "most"], axis=1)


def invariance(folder: Path, repeats: int) -> pd.DataFrame:
    """The probability of disease, by the default model of the Kaggle set, for each form of several heads."""
    model, heads, table = _kaggle_model(folder), real_data("heads"), {}
    pairs = [(heads / "freesurfer/orig.mgz", heads / "freesurfer/brainmask.mgz")]
    # Most others get a probability near 0, which hardly any change would move.
    oldest = pd.read_csv(heads / "manifest.csv").nlargest(repeats, "years")["path"]
    pairs += [(heads / path, _regions_of(heads / path)) for path in oldest]
    for path, mask in pairs:
        writers = forms(read_volume(path), read_volume(mask).voxels > 0)
        answers = model.predict([write(folder / path.name) for write in writers.values()])
        table[path.name[:6]] = dict(zip(writers, map(_disease, answers), strict=True))
    found = 100 * pd.DataFrame(table)
    return pd.concat([found, (found - found.loc["raw"]).abs().max(skipna=False).to_frame("most from raw").T])


def transfer(folder: Path, repeats: int) -> pd.DataFrame:
    """The default model of the Kaggle set on healthy people's raw heads, and on OASIS's slices in each plane."""
    model, people = _kaggle_model(folder), pd.read_csv(real_data("heads") / "manifest.csv")
    answers = model.predict([real_data("heads") / path for path in people["path"]])
    scores = pd.Series(map(_disease, answers)).dropna()
    figures = {
        "heads answered, %": 100 * len(scores) / len(people),
        "rank correlation with age": scipy.stats.spearmanr(scores, people["years"][scores.index])[0],
        "least probability": scores.min(),
        "greatest probability": scores.max(),
        "called ill": sum(answers[row].mean(0).argmax() > 0 for row in scores.index),
    }
    for plane in ("axial", "coronal", "sagittal"):
        answers = model.predict(sorted(real_data("oasis-slices").glob(f"{plane}/*")))
        figures[f"{plane} refused, %"] = 100 * np.mean([isinstance(answer, UserError) for answer in answers])
        figures[f"{plane} named as such, %"] = 100 * np.mean([f"{plane} slice" in str(answer) for answer in answers])
    return pd.Series(figures).to_frame("")


def _kaggle_model(folder: Path) -> ServedModel:
    train(run_settings("mri", data=str(real_data("mri"))), folder / "run")
    return ServedModel(folder / "run")


def _regions_of(head: Path) -> Path:
    return head.parent.parent / "regions" / head.name.replace("_T1", "")


def _disease(answer: np.ndarray | UserError) -> float:
    return np.nan if isinstance(answer, UserError) else float(1 - answer[:, 0].mean())
