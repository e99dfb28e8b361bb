import dataclasses
import math

import pytest

from tff_ad.errors import UserError
from tff_ad.settings import Checked, RunSettings, kinds_of, setting

NUMERIC_SETTINGS = [name for name, types in kinds_of(RunSettings).items() if types[0] in (int, float)]


@pytest.mark.parametrize("name", NUMERIC_SETTINGS)
def test_every_numeric_setting_has_an_upper_limit(name):
    is_integer = kinds_of(RunSettings)[name][0] is int
    for value in (3_000_000_000, 10**400) if is_integer else (1e39, 10**400, math.inf, math.nan):
        with pytest.raises(UserError, match=f"--{name}=.*must be a number"):
            RunSettings(**{name: value})


@pytest.mark.parametrize(("name", "value"), [("step_count", 2**31), ("rate", -1e39), ("rate", math.nan)])
def test_setting_without_declared_bounds_must_fit_its_tensor(name, value):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Hyperparameters(Checked):
        step_count: int = setting(1, "Steps in a round.", is_input=True)
        rate: float = setting(0.1, "The rate.")

    with pytest.raises(UserError, match=f"--{name}=.*must be a number"):
        Hyperparameters(**{name: value})
