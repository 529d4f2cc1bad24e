"""Fitting runs without validation, so it must notice an end outside the model's domain."""

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_swag import AutoSWAG, SWAGError, baselines, confidence_intervals
from tests.scenarios import QUICK

Y = 3 + torch.linspace(0.1, 2, 30)


def shifted(bounded=False):
    prior = dist.Uniform(0.0, Y.min()) if bounded else dist.Normal(0.0, 5.0)
    shift = pyro.sample("shift", prior)
    with pyro.plate("rows", len(Y)):
        pyro.sample("y", dist.Exponential(1.0), obs=Y - shift)


@pytest.mark.parametrize(
    "fit",
    [
        lambda: AutoSWAG(shifted, **QUICK).fit(),
        lambda: AutoSWAG(shifted, calibrate=False, **QUICK).fit(),
        lambda: baselines.fit_normal(shifted, steps=5, progress=False),
        lambda: baselines.fit_laplace(shifted, progress=False),
        lambda: confidence_intervals(shifted, progress=False),
    ],
)
def test_an_optimum_outside_the_support_is_refused(fit):
    with pytest.raises(SWAGError, match="not defined.*support.*priors"):
        fit()


def test_a_bounded_prior_cures_it():
    guide = AutoSWAG(shifted, check=False, **QUICK).fit(bounded=True)
    gap = Y.min() - guide.median()["shift"]  # Exactly, it is Exponential(30).
    assert gap.item() == pytest.approx(0.693 / 30, rel=0.2)


def test_draws_outside_the_support_are_refused():
    def model():
        shift = pyro.sample("shift", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Exponential(0.01), obs=0.2 - shift)

    with pytest.raises(SWAGError, match="not defined.*support.*priors"):
        AutoSWAG(model, **QUICK).fit()
