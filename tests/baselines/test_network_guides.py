from dataclasses import replace

import pytest
import torch
from pyro.infer import autoguide
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pyro_swag import baselines, compare, fit_swag, lift
from pyro_swag.baselines.network_guides import Variational, laplace
from pyro_swag.fitting.monitor import Monitor
from pyro_swag.fitting.network.initialise import initialise
from pyro_swag.fitting.options import FitOptions
from pyro_swag.fitting.state import FitState
from pyro_swag.likelihoods import Gaussian
from pyro_swag.models.data import Data
from pyro_swag.models.sites import init_near_prior
from pyro_swag.models.target import Target
from tests.network_models import Regression, best_log_density, curve, mlp

pytestmark = pytest.mark.filterwarnings("error::pyro_swag.SWAGWarning")
SHORT = {"recipe_options": {"epochs": 40}, "progress": False}


@pytest.mark.parametrize(
    ("fit", "options", "kind"),
    [
        (baselines.fit_normal, {"steps": 50}, autoguide.AutoNormal),
        (baselines.fit_low_rank, {"steps": 50, "rank": 3}, autoguide.AutoLowRankMultivariateNormal),
        (baselines.fit_laplace, {}, autoguide.AutoDiagonalNormal),
        (baselines.fit_map, {}, autoguide.AutoDelta),
    ],
)
def test_each_baseline_serves_a_network_with_dropout_and_batchnorm(fit, options, kind):
    model = Regression(mlp(nn.BatchNorm1d(24), nn.Dropout(0.05)))
    guide = fit(model, *curve(), **SHORT, **options)
    assert type(guide) is kind and model.training
    score = compare([guide], *curve(500), num_samples=20)["log_density"].item()
    assert score > best_log_density(0.2) - 0.7


@pytest.mark.parametrize("fit", [baselines.fit_normal, baselines.fit_laplace])
def test_a_lifted_network_is_not_trained_into_its_noise(fit):
    x = torch.randn(1300, 10)
    y = 0.7 * x[:, 0] + 0.7 * torch.randn(1300)
    net = nn.Sequential(nn.Linear(10, 50), nn.ReLU(), nn.Linear(50, 1))
    loader = DataLoader(TensorDataset(x[:300], y[:300]), 30, shuffle=True)
    model, lifted = lift(fit_swag(net, loader, nn.MSELoss(), 8, progress=False), Gaussian(0.7))
    guide = fit(model, x[:300], y[:300], **SHORT | {"recipe_options": {"epochs": 100}})
    rmse = compare([lifted, guide], x[300:], y[300:], num_samples=50)["rmse"]
    assert rmse.iloc[1] < rmse.iloc[0] + 0.03


@pytest.fixture
def linear():
    """A linear layer with correlated inputs, its plan, and its exact mean and precision."""
    x = torch.randn(2000, 2) @ torch.tensor([[1.0, 0.8], [0.0, 0.6]])
    y = x[:, 0] + 0.5 * torch.randn(2000)
    model = Regression(nn.Linear(2, 1, bias=False), noise=0.5)
    target = Target.of(model, init_near_prior, (x, y), {})
    state = FitState(target.start, target.params)
    plan = initialise(target, state, torch.Generator(), FitOptions(), Monitor())[0].plan
    precision = x.T @ x / 0.25 + torch.eye(2)
    return plan, torch.linalg.solve(precision, x.T @ y / 0.25), precision


def test_laplaces_curvature_is_the_diagonal_of_the_precision(linear):
    plan, mean, precision = linear
    found = laplace(plan.whole, plan, mean, torch.Generator(), Monitor()).at(1.0, 1.0)
    assert torch.allclose(found.variance, 1 / precision.diagonal(), rtol=0.3)


@pytest.mark.parametrize("rank", [0, 1])
def test_svi_reaches_the_best_gaussian_of_its_family(linear, rank):
    plan, mean, precision = linear
    # On all the rows at once, so that the noise of minibatches does not hide the correlation.
    target = plan.whole.on(Data(plan.whole.log_joint, plan.whole.data.arguments))
    plan = replace(plan, units=plan.units / 5)
    svi = Variational(target, plan, mean, rank, torch.Generator())
    found = [svi.run(stop, None, Monitor()).at(1.0).variance for stop in range(2000, 4000, 100)]
    expected = precision.inverse().diagonal() if rank else 1 / precision.diagonal()
    assert torch.allclose(torch.stack(found).mean(0), expected, rtol=0.3)
