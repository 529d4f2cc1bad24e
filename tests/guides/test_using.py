"""What people do with a fitted guide: summaries, new groups, conversions and Gaussian processes."""

import copy

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.contrib import gp
from pyro.infer import Predictive
from pyro.nn import PyroSample

from pyro_swag import AutoMultiSWAG, AutoSWAG, FastPredictive, ModelError, StateError, SWAGError
from tests.scenarios import QUICK, conjugate, fitted, regression


def test_sample_and_summary_agree_with_the_exact_posterior():
    data, table = conjugate(), fitted().summary()
    assert list(table.index) == ["w[0]", "w[1]", "w[2]"] and not table["suspect"].any()
    draws = fitted().sample(4000)["w"]
    for mean, sd in [(table["mean"], table["sd"]), (draws.mean(0), draws.std(0))]:
        assert ((torch.tensor(mean.tolist()) - data.mean).abs() / data.sd).max() < 0.06
        assert (torch.tensor(sd.tolist()) / data.sd - 1).abs().max() < 0.05
    with pytest.raises(SWAGError, match="no site 'v'"):
        fitted().summary("v")


def schools(y, new=0):
    mu = pyro.sample("mu", dist.Normal(0.0, 100.0))
    with pyro.plate("schools", len(y)):
        pyro.sample("y", dist.Normal(pyro.sample("theta", dist.Normal(mu, 2.0)), 1.0), obs=y)
    if new:
        with pyro.plate("new schools", new):
            pyro.sample("new theta", dist.Normal(mu, 2.0))


def test_new_groups_follow_the_fitted_hyperparameters_and_a_grown_plate_shows_the_way(tmp_path):
    y = torch.tensor([3.0, 5, 7, 9, 11])
    guide = AutoSWAG(schools, **QUICK).fit(y)
    guide.save(tmp_path / "guide")
    for each in (guide, AutoSWAG(schools).load(tmp_path / "guide")):
        draws = FastPredictive(schools, guide=each, num_samples=4000)(y, new=2)["new theta"]
        assert draws.mean().item() == pytest.approx(7, abs=0.15)
        assert draws.std().item() == pytest.approx((4 + 5 / 5) ** 0.5, rel=0.05)
    for predictive in (Predictive, FastPredictive):
        with pytest.raises(ModelError, match="'schools' has changed from 5 to 6.*second site"):
            predictive(schools, guide=guide, num_samples=2)(torch.zeros(6))
    with pytest.raises(StateError, match="second site"):
        AutoSWAG(schools).load(tmp_path / "guide")(torch.zeros(6))


def test_conversions_reach_the_posterior_and_the_draws():
    data = conjugate()
    guide = copy.deepcopy(fitted())
    guide(data.x, data.y)  # This makes the parameters that SVI would refine.
    for each in (guide, guide.variant("swag"), AutoMultiSWAG(regression, [copy.deepcopy(guide)])):
        assert each.double() is each
        assert each.get_posterior().mean.dtype == each(data.x.double())["w"].dtype == torch.float64
        assert each.float().sample(2)["w"].dtype == torch.float32
    data.check(guide.get_posterior())


def test_a_gaussian_process_predicts_with_the_fitted_hyperparameters():
    x, new = torch.linspace(0, 5, 25), torch.tensor([0.3, 2.2, 6.0])
    y = torch.sin(2 * x) + 0.1 * torch.randn(25)
    process = gp.models.GPRegression(x, y, gp.kernels.RBF(1), noise=torch.tensor(0.1))
    process.kernel.lengthscale = PyroSample(dist.LogNormal(0.0, 1.0))
    guide = AutoSWAG(process.model, **QUICK).fit()
    draw = {name: values[0] for name, values in guide.sample(1).items()}
    mean, _ = pyro.condition(process, draw)(new)

    def kernel(a, b):
        gaps = (a[:, None] - b) / draw["kernel.lengthscale"]
        return process.kernel.variance * torch.exp(-gaps.square() / 2)

    expected = kernel(new, x) @ torch.linalg.solve(kernel(x, x) + process.noise * torch.eye(25), y)
    assert torch.allclose(mean, expected, atol=0.01) and process.noise < 0.03
    assert 0.5 < guide.median()["kernel.lengthscale"] < 1.5
