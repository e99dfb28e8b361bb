"""How often the intervals and verdicts that come from the sites' sums are wrong, on synthetic predictions."""

import functools
import tempfile
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tff_ad.metrics.classification import per_subject, scores_of
from tff_ad.runs.client_datasets import Weighting
from tff_ad.settings import RunSettings
from tff_ad.sites import census
from tff_ad.sites.collective import Collective
from tff_ad.sites.disclosure import DisclosureControl
from tff_ad.sites.estimates import estimate_metrics
from tff_ad.sites.procedures import ProcedureContext, ReleasePlan, SessionContext, SiteData
from tff_ad.sites.registry import SubjectRegistry


class PlaintextConsortium:
    """Sites without a network or masks, at which each of the `files` is one test example with these `probabilities`.

    Args:
      files: Has the columns `site`, `subject`, `target`, `sex`, `age` and `age_band`.
      probabilities: A row for each file.
      classes: As for `--classes`.
      traits: Arrays with a row for each file.
      min_sites: The number of sites that a released set must come from.
    """

    def __init__(
        self,
        files: pd.DataFrame,
        probabilities: np.ndarray,
        classes: str,
        traits: Mapping[str, Any] | None = None,
        min_sites: int = 3,
    ) -> None:
        self._directory = tempfile.TemporaryDirectory()
        task: Any = types.SimpleNamespace(possible_symptoms=())
        session = SessionContext(RunSettings(classes=classes), task, sorted(set(files["site"])))
        traits = traits or {}
        self._contexts = []
        for name, rows in files.groupby("site").indices.items():
            site_files = files.iloc[rows].reset_index(drop=True)
            cohort: Any = types.SimpleNamespace(files=site_files, traits={k: v[rows] for k, v in traits.items()})
            predictions = {"test": (site_files.reset_index(names="file"), probabilities[rows])}
            data = SiteData(cohort, pd.Series("test", site_files.index), predictions.__getitem__)
            Path(self._directory.name, name).mkdir()
            registry = SubjectRegistry(Path(self._directory.name, name), data.subjects)
            registry.register_cohort()
            disclosure = DisclosureControl(registry, [], min_sites)
            plan = ReleasePlan(("test",), Weighting())
            self._contexts.append(ProcedureContext(session, data, disclosure, census.get_trait_widths(traits), plan))

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Runs `function(context, *arguments)` at all sites in lockstep, and returns the first site's result."""
        collectives = [Collective(functools.partial(function, context, *arguments)) for context in self._contexts]
        while not collectives[0].is_finished:
            total = np.sum([collective.value for collective in collectives], axis=0)
            for collective in collectives:
                collective.resume(total)
        return collectives[0].value


def generate_cohort(targets: np.ndarray, seed: int = 0, example_count: int = 4) -> tuple[pd.DataFrame, np.ndarray]:
    """Returns the files of subjects with these `targets` at three sites, and a model's probabilities for them."""
    generator = np.random.default_rng(seed)
    class_count = max(targets) + 1
    count = len(targets)
    subjects = pd.DataFrame({"target": targets, "subject": np.arange(count).astype(str), "age": "", "age_band": ""})
    subjects = subjects.assign(
        site=generator.choice(list("abc"), count), sex=generator.choice(["female", "male"], count)
    )
    logits = (np.eye(class_count)[targets] + generator.normal(size=(count, class_count))).repeat(example_count, 0)
    odds = np.exp(logits + 0.5 * generator.normal(size=logits.shape))
    files = subjects.loc[subjects.index.repeat(example_count)].reset_index(drop=True)
    return files, odds / odds.sum(1, keepdims=True)


def _compute_intervals(context: ProcedureContext, by_subject: bool) -> dict[str, Any]:
    predictions = context.data.predict("test")
    return estimate_metrics(*(per_subject(*predictions) if by_subject else predictions)).compute_intervals()


def summed_error_rates(folder: Path, repeats: int) -> pd.DataFrame:
    """Percent of 100 trials a repeat, on 40 subjects: intervals that hold, and any false alarm among the confounds."""
    population = generate_cohort(np.arange(100_000) % 2, seed=10**6)
    true_values = {True: scores_of(*per_subject(*population)).point(), False: scores_of(*population).point()}
    trials = []
    for seed in range(100 * repeats):
        files, probabilities = generate_cohort(np.arange(40) % 2, seed)
        noise = np.random.default_rng(seed + 10**7).normal(size=(40, 14)).repeat(4, 0)
        consortium = PlaintextConsortium(files, probabilities, "CN,AD", {"one": noise[:, 0], "many": noise[:, 1:]})
        trial = {}
        for by_subject, values in true_values.items():
            intervals = consortium.call(_compute_intervals, by_subject)
            level = "subject" if by_subject else "example"
            trial |= {f"{level} {name} covered": low <= values[name] <= high for name, (low, high) in intervals.items()}
        checks = consortium.call(census.check_confounds).values()
        trials.append(trial | {"false alarm": any(check.get("predicts") for check in checks)})
    return 100 * pd.DataFrame(trials).mean().to_frame("percent")
