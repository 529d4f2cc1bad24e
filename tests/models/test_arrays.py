"""NumPy arrays and pandas objects as a model's arguments."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_swag import SWAGError
from pyro_swag.core.tables import as_tensor
from tests.models.potentials import (
    POINTS,
    assert_close,
    linear,
    linear_losses,
    losses,
    rows,
    target_of,
    weights,
)

X, Y = rows()
GROUPS = (X[:, 0] > 0).long()
DUMMIES = torch.eye(2)[GROUPS]
FRAME = pd.DataFrame(
    {
        "a": X[:, 0].double().numpy(),
        "group": pd.Categorical(np.array(["low", "more"])[GROUPS]),
        "y": Y.double().numpy(),
    }
)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint64", "Int8"])
def test_codes_of_any_width_are_indices(dtype):
    def model(group, y):
        w = weights()
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(w[group], 1.0), obs=y)

    codes = FRAME.group.cat.codes.astype(dtype)
    for group in (codes, codes.to_numpy(dtype.lower()), FRAME.group):
        assert_close(losses(target_of(model, group, FRAME.y)), linear_losses(DUMMIES, Y))


@pytest.mark.parametrize("dtype", [bool, "uint8", int, float])
def test_dummies_are_features(dtype):
    target = target_of(linear, pd.get_dummies(FRAME.group, dtype=dtype), FRAME.y)
    assert_close(losses(target), linear_losses(DUMMIES, Y))


def test_a_table_of_mixed_types_in_batches():
    table = pd.get_dummies(FRAME[["a", "group"]], drop_first=True).astype({"a": "Float64"})
    batches = [(table[start : start + 25], FRAME.y[start : start + 25]) for start in (0, 25, 50)]
    expected = linear_losses(torch.stack([X[:, 0], GROUPS], 1), Y)
    assert_close(losses(target_of(linear, batches)), expected)


def test_a_model_that_reads_columns_keeps_its_table():
    def model(table, y):
        linear(torch.tensor(np.stack([table[0], table[1]], 1)), y)

    target = target_of(model, pd.DataFrame(X.numpy()), FRAME.y)
    assert_close(losses(target), linear_losses(X, Y))


@pytest.mark.parametrize("dtype", [bool, int])
def test_labels_may_be_integers_or_booleans(dtype):
    def model(x, y):
        w = weights()
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Bernoulli(logits=x @ w), obs=y)

    likelihood = dist.Bernoulli(logits=POINTS @ X.T).log_prob((Y > 0).float()).sum(1)
    target = target_of(model, pd.DataFrame(X.numpy()), (FRAME.y > 0).astype(dtype))
    assert_close(losses(target), linear_losses(X, Y, 0.0) - likelihood)


def test_masked_arrays_are_refused_only_if_something_is_masked():
    assert_close(losses(target_of(linear, X, np.ma.array(Y.numpy()))), linear_losses(X, Y))
    gappy = np.ma.masked_less(Y.numpy(), 0)
    for model in (linear, lambda x, y: linear(x, torch.from_numpy(y))):
        with pytest.raises(SWAGError, match="masked entries.*poutine.mask"):
            target_of(model, X, gappy)


def test_dummies_beside_whole_numbers_make_a_table_of_floats():
    table = as_tensor(pd.get_dummies(pd.DataFrame({"age": [30, 41], "town": ["a", "b"]})))
    assert table.is_floating_point() and table.tolist() == [[30, 1, 0], [41, 0, 1]]


def test_text_and_missing_categories_are_refused_by_name():
    with pytest.raises(SWAGError, match="column 'town', and found 'Oslo'.*get_dummies"):
        target_of(linear, FRAME[["a"]].assign(town="Oslo"), FRAME.y)
    with pytest.raises(SWAGError, match="categories are missing"):
        as_tensor(pd.Series(["a", None], dtype="category"))
