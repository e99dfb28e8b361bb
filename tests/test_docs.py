import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from commands import COMMAND, ROOT, blocks


@pytest.mark.long
def test_python_api_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in blocks("docs/python-api.md", "python"):
        exec(block, names)
    points = names["points"][0]
    assert ((names["model"].keras(points).numpy()[:, 0] > 0.5) == (points[:, 0] > 0)).mean() > 0.85
    assert names["metrics"]["client_work"]["usable_clients"] == 3


@pytest.mark.long
def test_tutorial_leads_from_a_folder_to_a_table_and_predictions(phantoms, tmp_path):
    shutil.copytree(phantoms, tmp_path / "scans", ignore=shutil.ignore_patterns("manifest.csv"))
    (tmp_path / "rules.toml").write_text(*blocks("docs/tutorial.md", "toml"))
    script = "".join([f"PATH={Path(COMMAND).parent}:$PATH\n", *blocks("docs/tutorial.md", "sh")])
    subprocess.run(["bash", "-ec", script], cwd=tmp_path, check=True)
    assert "algorithm=fedmedian" in (tmp_path / "runs/rules/table.tex").read_text()
    assert all(row["difference"] for row in json.loads((tmp_path / "runs/rules/summary.json").read_text())["rows"][1:])
    table = pd.read_csv(tmp_path / "predictions.csv")
    assert (table["predicted"].eq("disease") != table["path"].str.contains("Non_Demented")).mean() > 0.7


@pytest.mark.parametrize("page", sorted([*ROOT.glob("*.md"), *ROOT.glob("d*/*.md")]), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_api_reference_is_current_and_every_argument_is_explained():
    maker = runpy.run_path(str(ROOT / "docs/make_api.py"))
    unexplained = [
        f"{name}: {parameter.name}"
        for package in maker["PACKAGES"]
        for name, found in maker["public_names"](package)
        for parameter in maker["parameters"](found)
        if not re.search(rf"`{parameter.name}`|^ +\**{parameter.name}:", found.__doc__, re.MULTILINE)
    ]
    assert unexplained == []
    assert (ROOT / "docs/api.md").read_text() == maker["page"](), "Run python docs/make_api.py"


def test_help_imports_nothing_heavy():
    script = "import sys, tff_ad.launchers.main as m; m.run(['train', '--help']); print(sorted(sys.modules))"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "--lipschitz" in printed
    assert not re.search("'(numpy|tensorflow|pandas)'", printed)
