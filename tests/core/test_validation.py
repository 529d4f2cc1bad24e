"""Our checks outlive `torch.compile`, which turns off torch's validation but not Pyro's."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn
from torch.distributions import Distribution

from pyro_swag import (
    AutoSWAG,
    FastPredictive,
    SWAGError,
    SWAGInference,
    baselines,
    compare,
    predict,
    to_arviz,
)
from tests.networks.scenarios import collected, mlp, rows
from tests.scenarios import QUICK

GOOD, BAD = torch.tensor([0.0, 1, 0, 1]), torch.tensor([1.0, 2, 1, 2])


def coin(y):
    logit = pyro.sample("logit", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Bernoulli(logits=logit), obs=y)


def fitted(y=GOOD):
    return AutoSWAG(coin, **QUICK).fit(y)


def step(y):
    return SWAGInference(coin, AutoSWAG(coin), pyro.optim.SGD({"lr": 0.01})).step(y)


@pytest.fixture(autouse=True)
def as_after_compiling(fresh_pyro):
    Distribution.set_default_validate_args(False)


@pytest.mark.parametrize(
    "use",
    [
        lambda: fitted(BAD),
        lambda: fitted().calibrate(BAD),
        lambda: step(BAD),
        lambda: baselines.fit_map(coin, BAD, progress=False),
        lambda: to_arviz(fitted(), BAD),
        lambda: compare([fitted()], BAD),
    ],
    ids=["fit", "calibrate", "step", "baseline", "to_arviz", "compare"],
)
def test_impossible_observations_are_refused(use):
    with pytest.raises(ValueError, match="within the support"):
        use()
    assert not Distribution._validate_args


def test_impossible_arguments_are_refused():
    def negative_scale(y):
        logit = pyro.sample("logit", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(logit, -1.0))

    with pytest.raises(ValueError, match="parameter scale"):
        FastPredictive(negative_scale, guide=fitted(), num_samples=3)(GOOD)
    with pytest.raises(ValueError, match="parameter probs"):
        predict(collected(mlp()), rows(20, 4), lambda logits: dist.Bernoulli(probs=logits))


def test_a_fit_that_leaves_the_support_is_refused():
    def shifted():
        shift = pyro.sample("shift", dist.Normal(0.0, 5.0))
        pyro.sample("y", dist.Exponential(1.0), obs=3 - shift)

    with pytest.raises(SWAGError, match="not defined"):
        AutoSWAG(shifted, **QUICK).fit()


def test_pyros_switch_still_allows_soft_labels():
    with pyro.validation_enabled(False):
        guide = fitted(torch.full((4,), 0.5))
    assert guide.median()["logit"].item() == pytest.approx(0, abs=0.05)  # By symmetry.


def test_fitting_leaves_the_switches_as_they_were():
    fitted()
    baselines.NetworkSVI(nn.Linear(4, 2), (rows(4, 4), GOOD.long()), epochs=1)
    assert dist.is_validation_enabled() and not Distribution._validate_args
