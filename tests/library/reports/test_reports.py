import copy
import functools
import json
import operator
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt

from tff_ad.metrics.classification import find_constant_prediction
from tff_ad.metrics.groups import group_figures
from tff_ad.metrics.held_out import held_out_figures
from tff_ad.reports.card import model_card
from tff_ad.reports.caveats import data_caveats, result_caveats
from tff_ad.reports.findings import run_findings
from tff_ad.reports.pages import write_report
from tff_ad.reports.terminal import print_result, print_study
from tff_ad.settings import RunSettings
from tff_ad.storage.run_folder import read_summary

STORED_DIRECTORY = Path(__file__).parents[1] / "runs/stored/format-2"
SETTINGS = RunSettings(task="speech", partition="subject")
MARKUP_TEXT = "<b>x</b> [a](http://b.example) ![c][d] www.e.example *f* `g` | # \x1b[2J\u202e\udce9 \\input{h} $i$ ^^5c"


@pytest.fixture
def run_directory(tmp_path):
    return shutil.copytree(STORED_DIRECTORY / "run", tmp_path / "run")


def create_summary(predictions, classes=("control", "disease")):
    """A run's summary for 40 test subjects whose true classes alternate."""
    indices = np.arange(40)
    files = pd.DataFrame({"file": indices, "subject": indices, "target": indices % len(classes)})
    files = files.assign(sex=np.where(indices < 20, "female", "male"), site="", age_band="")
    probabilities = 0.7 * np.eye(len(classes))[np.resize(predictions, 40)] + 0.3 / len(classes)
    summary = read_summary(STORED_DIRECTORY / "run")
    summary["test"] = held_out_figures(classes, files, probabilities) | {"shared_subjects": 0}
    summary["groups"] = group_figures(files, files, probabilities)
    summary["data"]["classes"] = {name: {"subjects": 50, "files": 50, "examples": 50} for name in classes}
    summary["clients"] = {"0": [30] * len(classes)}
    return summary


def render_run(summary, run_directory, capsys, settings=SETTINGS):
    """The terminal's output, the page and the card, each with whitespace collapsed."""
    print_result("run", summary)
    write_report(run_directory, summary)
    page = (run_directory / "report.html").read_text()
    return [" ".join(text.split()) for text in (capsys.readouterr().out, page, model_card(summary, settings).decode())]


def list_numeric_paths(value, path=()):
    """The path of every number in a JSON value, and of every list, which may be withheld as a whole."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from list_numeric_paths(item, (*path, key))
    elif type(value) in (int, float) or (isinstance(value, list) and value and not isinstance(value[0], str)):
        yield path


def withhold(summary, paths):
    summary = copy.deepcopy(summary)
    for *parents, key in paths:
        functools.reduce(operator.getitem, parents, summary)[key] = None
    return summary


def list_markdown_token_types(text):
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text)
    return [child.type for token in tokens for child in token.children or [token] if child.type != "text"]


@pytest.mark.parametrize(
    ("confusion", "expected"),
    [
        ([[0, 7], [0, 9]], 1),
        ([[3, 0, 0], [2, 0, 0], [1, 0, 0]], 0),
        ([[0, 7], [0, 0]], 1),
        ([[7, 0], [0, 0]], None),
        ([[0, 1], [0, 0]], None),
        ([[1, 6], [0, 9]], None),
    ],
)
def test_find_constant_prediction(confusion, expected):
    assert find_constant_prediction(confusion) == expected


@pytest.mark.parametrize(("predictions", "expected_count"), [([1], 3), ([0, 1], 0)])
def test_constant_model_is_reported_in_terminal_page_and_card(predictions, expected_count, run_directory, capsys):
    outputs = render_run(create_summary(predictions), run_directory, capsys)
    message = "ONE CLASS FOR EVERYONE: the model predicts disease for all 40 test subjects"
    assert sum(message in output for output in outputs) == expected_count


def test_model_that_never_predicts_health_is_reported():
    assert result_caveats(create_summary([1, 2], ("CN", "MCI", "AD")))[0].startswith("DISEASE FOR EVERYONE")


@pytest.mark.parametrize(
    ("predictions", "expected"),
    [([0, 1], "better than chance: the interval lies above"), ([1, 0], "worse than chance"), ([1], "includes 0.5")],
)
def test_comparison_with_chance_agrees_with_interval(predictions, expected):
    assert expected in run_findings(create_summary(predictions))[1]


@pytest.mark.parametrize("key", ["same_family_as_training", "trained_on_unknown_subjects"])
def test_subjects_are_not_called_unseen_when_overlap_is_unknown(key):
    summary = create_summary([0, 1])
    assert "never seen" in run_findings(summary)[0]
    assert "never seen" not in run_findings(summary | {key: True})[0]


def test_uneven_loss_of_files_is_printed_with_its_p_value():
    files = {"control": {"lost": 1, "listed": 50}, "disease": {"lost": 20, "listed": 50}}
    losses = {"class": {"files": files, "uneven": True, "p_value": 0.02499, "significance_level": 0.025}}
    data = create_summary([0, 1])["data"] | {"losses": losses}
    assert "Kruskal-Wallis test: p = 0.02499 < 0.025" in " ".join(data_caveats(data))


def test_any_withheld_count_or_metric_is_rendered(run_directory, capsys):
    summary = create_summary([0, 1, 1]) | {"people": [], "clients": {}, "fairness": None}
    summary["sites"] = {"names": ["A", "B", "C"], "masked": True}
    keys = ("data", "test", "groups", "validation_subjects", "clients_left_out")
    paths = list(list_numeric_paths({key: summary[key] for key in keys}))
    paths += [("test", "subject", name) for name in ("intervals", "calibration", "roc", "auc_by_disease")]
    assert len(paths) > 80
    for path in paths:
        outputs = render_run(withhold(summary, [path]), run_directory, capsys)
        assert not any(re.search(r"\bNone\b", output) for output in outputs), path


@pytest.mark.plots
def test_plots_of_withheld_values_are_omitted(run_directory, capsys):
    summary = create_summary([0, 1, 1]) | {"people": [], "clients": {}, "fairness": None, "attention": {}}
    render_run(withhold(summary, list_numeric_paths(summary["test"], ("test",))), run_directory, capsys)
    assert [path.name for path in run_directory.glob("plots/*.svg")] == ["learning.svg"]


@pytest.mark.plots
def test_user_text_stays_text_in_run_outputs(run_directory, capsys):
    summary = create_summary([1], ("control", MARKUP_TEXT)) | {"attention": {}, "fairness": None}
    summary["clients"] = {"a\x00\x1b": [30, 30]}
    settings = RunSettings(task="speech", partition=f"{MARKUP_TEXT}\n\n# heading")
    terminal, page, card = render_run(summary, run_directory, capsys, settings)
    assert not re.search("[\x1b\u202e\udce9]", terminal + page + card)
    assert "<b>" not in page
    plain_card = model_card(create_summary([1]), SETTINGS).decode()
    assert list_markdown_token_types(model_card(summary, settings).decode()) == list_markdown_token_types(plain_card)
    assert ElementTree.parse(run_directory / "plots/label-mix.svg").getroot().tag.endswith("svg")


def test_user_text_stays_text_in_study_outputs(tmp_path, capsys):
    stored_text = json.dumps(read_summary(STORED_DIRECTORY / "study") | {"title": "learning_rate=0.02"})
    tables = []
    for text in ("plain", MARKUP_TEXT):
        summary = json.loads(stored_text.replace("learning_rate=0.02", json.dumps(text)[1:-1]))
        write_report(tmp_path, summary)
        print_study("study", summary)
        tables.append((tmp_path / "table.md").read_text())
    latex = (tmp_path / "table.tex").read_text()
    assert list_markdown_token_types(tables[0]) == list_markdown_token_types(tables[1])
    assert not re.search(r"\\input|\^\^|(?<!\\)[$#]|\x1b", latex)
    assert "\x1b" not in capsys.readouterr().out
