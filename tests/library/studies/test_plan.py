import pytest

from tff_ad.errors import UserError
from tff_ad.studies.plan import read_plan, shipped_studies

TASK = 'settings = { task = "mri" }\n'
FORTY = list(range(1, 41))


def plan(tmp_path, text, **overrides):
    (tmp_path / "study.toml").write_text(text)
    return read_plan(str(tmp_path / "study.toml"), **overrides)


@pytest.mark.parametrize("name", shipped_studies())
def test_shipped_study_is_valid_and_compares_something(name):
    shipped = read_plan(name)
    assert any(shipped.reference(row) for row in shipped.rows)
    assert set(shipped.paper) in (set(), {row.name for row in shipped.rows})


def test_row_is_compared_with_the_reference_that_agrees_on_the_grid(tmp_path):
    arms = 'arms = [{ name = "a" }, { name = "b", grid = { q = [2] } }]'
    found = plan(tmp_path, f"{TASK}seeds = [4, 5]\ngrid = {{ clients = [2, 3] }}\n{arms}", rounds=7, seeds=1)
    assert [(row.name, getattr(found.reference(row), "name", None)) for row in found.rows] == [
        ("a, clients=2", None),
        ("a, clients=3", None),
        ("b, clients=2, q=2", "a, clients=2"),
        ("b, clients=3, q=2", "a, clients=3"),
    ]
    assert {(row.given["rounds"], row.seeds) for row in found.rows} == {(7, (4,))}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a task"),
        ("title = ", "study.toml: Invalid value"),
        (f"{TASK}rounds = 3", r"belongs under \[settings\]"),
        (f"{TASK}seeds = 3", "seeds = 3 is not of the kind"),
        (f"{TASK}grid = {{ q = 3 }}", "q must be a list"),
        (f"{TASK}grid = {{ q = [] }}", "must not be empty"),
        (f"{TASK}grid = {{ round = [3] }}", "--round does not apply"),
        (f'{TASK}grid = {{ rounds = ["3"] }}', "must be of type int"),
        (f'{TASK}grid = {{ labels = ["binary"] }}', "labels cannot be set there"),
        (f'{TASK}metrics = ["auc"]', "no metric auc"),
        (f'{TASK}choose_on = "subject.auc"', "choose_on must be"),
        (f"{TASK}choose = [1, 2]", "a list of tables"),
        (
            f"{TASK}grid = {{ clients = {FORTY}, rounds = {FORTY} }}\nchoose = {{ q = {FORTY}, side = {FORTY} }}",
            "2,560,000",
        ),
        (f"{TASK}folds = 100\nseeds = {FORTY}\ngrid = {{ rounds = {FORTY} }}", "160,000 runs"),
        (f"{TASK}arms = [{{}}, {{ q = 2 }}]", "a name of its own"),
    ],
)
def test_mistake_is_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        plan(tmp_path, text)
