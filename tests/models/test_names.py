"""Columns and categories keep the meaning that they had in the fit, or the call is refused."""

import io

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive

from pyro_swag import AutoSWAG, FastPredictive, SWAGError, compare
from pyro_swag.core.tables import Schema, as_tensor
from tests.models.potentials import assert_close, linear, linear_losses, losses, target_of
from tests.scenarios import QUICK

CSV = "dose,smoker,ward\n" + "".join(
    f"{row % 7 / 2},{row % 2 == 0},{['east', 'north', 'west'][row % 3]}\n" for row in range(42)
)
TABLE = pd.read_csv(io.StringIO(CSV), dtype={"ward": "category"})
TRUTH = 2 * TABLE.dose - 3 * TABLE.smoker + 5 * TABLE.ward.cat.codes
FEATURES = ["dose", "smoker"]


def model(x, ward, y=None):
    w = pyro.sample("w", dist.Normal(torch.zeros(2), 10.0).to_event(1))
    level = pyro.sample("level", dist.Normal(torch.zeros(3), 10.0).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x @ w + level[ward], 0.1), obs=y)


@pytest.fixture(scope="module", params=["fitted", "loaded"])
def guide(request, fitted, tmp_path_factory):
    if request.param == "fitted":
        return fitted
    fitted.save(path := tmp_path_factory.mktemp("names") / "guide")
    return AutoSWAG(model).load(path)


@pytest.fixture(scope="module")
def fitted():
    pyro.set_rng_seed(0)
    return AutoSWAG(model, **QUICK).fit(TABLE[FEATURES], TABLE.ward, TRUTH)


WEST = TABLE[TABLE.ward == "west"]
NEW = {
    "reordered columns": (WEST[FEATURES[::-1]], WEST.ward),
    "missing categories": (WEST[FEATURES], WEST.ward.cat.remove_unused_categories()),
    "reordered categories": (WEST[FEATURES], WEST.ward.cat.set_categories(["west", "east"])),
    "plain text": (WEST[FEATURES].convert_dtypes(), WEST.ward.astype(str)),
    "arrays": (WEST[FEATURES].to_numpy(), WEST.ward.cat.codes.to_numpy()),
}


@pytest.mark.parametrize("case", NEW)
def test_new_rows_are_matched_by_name(guide, case):
    x, ward = NEW[case]
    draws = FastPredictive(model, guide=guide, num_samples=50)(ward=ward, x=x)["y"]
    np.testing.assert_allclose(draws.mean(0), TRUTH[WEST.index], atol=0.1)
    assert compare({"guide": guide}, x, ward, TRUTH[WEST.index], num_samples=50).rmse.item() < 0.1


@pytest.mark.parametrize(
    ("x", "ward", "message"),
    [
        (WEST[["dose"]], WEST.ward, r"lacks \['smoker'\]"),
        (WEST[FEATURES].assign(id=1), WEST.ward, r"no use for \['id'\]"),
        (WEST[FEATURES].rename(columns=str.upper), WEST.ward, r"lacks \['dose', 'smoker'\]"),
        (WEST[FEATURES], WEST.ward.str.title(), r"no categories \['West'\].*'west'"),
        (WEST[FEATURES], WEST.dose.astype("category"), "no categories"),
        (WEST[FEATURES], WEST.ward[::-1], "different indexes"),
        (WEST[FEATURES].assign(dose=np.nan), WEST.ward, "empty cells in the column 'dose'"),
    ],
)
def test_new_rows_that_cannot_be_matched_are_refused(fitted, x, ward, message):
    with pytest.raises(SWAGError, match=message):
        compare({"guide": fitted}, x, ward, TRUTH[WEST.index], num_samples=2)


def test_stock_predictive_refuses_what_it_cannot_reorder(guide):
    with pytest.raises(SWAGError, match="not in the order.*FastPredictive"):
        Predictive(model, guide=guide, num_samples=2)(*NEW["reordered columns"])


@pytest.mark.parametrize("fit_type", ["category", int])
@pytest.mark.parametrize("new_type", ["category", int, str])
def test_numbered_groups_mean_the_same_however_they_were_read(fit_type, new_type):
    """Asked for categories, `read_csv` makes text of numbers, and sorts "10" before "2"."""
    first = pd.read_csv(io.StringIO("g\n1\n2\n10\n"), dtype=fit_type).g.astype("category")
    new = pd.read_csv(io.StringIO("g\n2\n10\n"), dtype=new_type).g
    matched = Schema.of({"g": first}).matched({"g": new})["g"]
    assert as_tensor(matched).equal(as_tensor(first)[1:])


def test_one_row_of_a_table_is_matched_by_its_index():
    row = TABLE[FEATURES[::-1]].iloc[4]
    matched = Schema.of({"x": TABLE[FEATURES]}).matched({"x": row})["x"]
    assert as_tensor(matched).tolist() == [2, 1]


def test_columns_in_a_dict_are_known_by_their_keys():
    first = {"a": pd.Categorical(["no", "yes"]), "b": pd.Categorical(["yes"], ["yes", "no"])}
    new = {key: pd.Categorical(["yes"]) for key in "ba"}
    matched = Schema.of({"data": first}).matched({"data": new})["data"]
    assert {key: as_tensor(value).item() for key, value in matched.items()} == {"a": 1, "b": 0}


def test_booleans_survive_an_empty_row():
    table = pd.read_csv(io.StringIO(CSV + ",,\n")).dropna()
    expected = linear_losses(torch.tensor(TABLE[FEATURES].to_numpy("float32")), torch.zeros(42))
    assert_close(losses(target_of(linear, table[FEATURES], np.zeros(42))), expected)


@pytest.mark.parametrize("cell", ["1,5", "#DIV/0!", "3 mg"])
def test_a_cell_that_is_no_number_is_quoted(cell):
    table = pd.read_csv(io.StringIO(CSV + f'"{cell}",True,east\n'))
    with pytest.raises(SWAGError, match=f"column 'dose', and found '{cell}'.*decimal="):
        target_of(linear, table[FEATURES], np.zeros(43))


def test_the_code_of_a_missing_category_is_no_index_but_may_be_a_number():
    codes = TABLE.ward.where(TABLE.dose > 0).cat.codes
    with pytest.raises(SWAGError, match="-1.*missing category"):
        target_of(model, TABLE[FEATURES], codes, TRUTH)
    x = torch.tensor(codes.to_numpy("float32"))[:, None].expand(-1, 2)
    target = target_of(lambda sign: linear(sign[:, None] * torch.ones(2), torch.zeros(42)), codes)
    assert_close(losses(target), linear_losses(x, torch.zeros(42)))
