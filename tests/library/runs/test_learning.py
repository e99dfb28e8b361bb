import pytest

from tff_ad.algorithms.registry import installed_algorithms
from tff_ad.studies.study import run_study


@pytest.mark.long
def test_every_algorithm_learns_with_its_defaults(tmp_path):
    metrics = ["example.accuracy", "example.auc"]
    settings = "settings.task = 'mri'\nsettings.model = 'small'\nsettings.labels = 'binary'"
    text = f"metrics = {metrics}\n{settings}\ngrid.algorithm = {list(installed_algorithms())}"
    (tmp_path / "all.toml").write_text(text)
    summary = run_study(str(tmp_path / "all.toml"), tmp_path / "out")
    figures = {row["name"]: [row["metrics"][metric]["mean"] for metric in metrics] for row in summary["rows"]}
    assert len(figures) == len(installed_algorithms())
    assert all(accuracy > 0.5 + 0.15 and auc > 0.85 for accuracy, auc in figures.values()), figures
