import pickle

import pyro
import pytest
import torch
from pyro.infer import autoguide
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pyro_swag import SWAGError, baselines, compare, fit_swag, lift
from pyro_swag.baselines.network_guides import OffsetSVI, laplace
from pyro_swag.fitting.monitor import Monitor
from pyro_swag.likelihoods import Gaussian
from pyro_swag.models.sites import init_near_prior
from pyro_swag.models.target import Target
from tests.network_models import Regression, best_log_density, curve, mlp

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
    model, (x, y) = Regression(mlp(nn.BatchNorm1d(24), nn.Dropout(0.02))), curve(600, noise=0.5)
    guide = fit(model, x, y, **SHORT, **options)
    assert type(guide) is kind and model.training
    score = compare([guide], *curve(4000, noise=0.5), num_samples=20)["log_density"].item()
    assert score > best_log_density(0.5) - 0.15  # The best line is 0.5 short.
    content = pickle.dumps(guide)
    assert not any(row.numpy().tobytes() in content for row in x)


@pytest.mark.parametrize("fit", [baselines.fit_normal, baselines.fit_laplace])
def test_a_lifted_network_is_not_trained_into_its_noise(fit, monkeypatch):
    monkeypatch.setattr("pyro_swag.baselines.network_guides.SVI_STOPS", (20, 200))
    x = torch.randn(1300, 10)
    y = 0.7 * x[:, 0] + 0.7 * torch.randn(1300)
    net = nn.Sequential(nn.Linear(10, 50), nn.ReLU(), nn.Linear(50, 1))
    loader = DataLoader(TensorDataset(x[:300], y[:300]), 30, shuffle=True)
    swag = fit_swag(net, loader, nn.MSELoss(), 8, restarts=0, progress=False)
    model, lifted = lift(swag, Gaussian(0.7))
    options = {"epochs": 100, "validation": (x[300:400], y[300:400])}
    guide = fit(model, x[:300], y[:300], recipe_options=options, progress=False)
    rmse = compare([lifted, guide], x[400:], y[400:], num_samples=50)["rmse"]
    assert rmse.iloc[1] < rmse.iloc[0] + 0.03


@pytest.mark.parametrize(
    ("fit", "options", "name"),
    [
        (baselines.fit_map, {"steps": 10}, "steps"),
        (baselines.fit_normal, {"recipe_options": {"restarts": 2}}, "restarts"),
        (baselines.fit_laplace, {"recipe_options": {"checkpoint": "fit"}}, "checkpoint"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(fit, options, name):
    with pytest.raises(SWAGError, match=name):
        fit(Regression(), *curve(), **options)


@pytest.fixture
def linear():
    """A linear layer with correlated inputs, its rows, and its exact mean and precision."""
    x = torch.randn(2000, 2) @ torch.tensor([[1.0, 0.8], [0.0, 0.6]])
    y = x[:, 0] + 0.5 * torch.randn(2000)
    precision = x.T @ x / 0.25 + torch.eye(2)
    model = Regression(nn.Linear(2, 1, bias=False), noise=0.5)
    return model, (x, y), torch.linalg.solve(precision, x.T @ y / 0.25), precision


def test_laplaces_curvature_is_the_diagonal_of_the_precision(linear):
    model, rows, mean, precision = linear
    loader = DataLoader(TensorDataset(*rows), 20, shuffle=True)
    target = Target.of(model, init_near_prior, (loader,), {})
    found = laplace(torch.Generator(), Monitor(), target, mean, torch.ones(2)).at(1.0, 1.0)
    assert torch.allclose(found.variance, 1 / precision.diagonal(), rtol=0.3)


@pytest.mark.parametrize("rank", [0, 1])
@torch.no_grad()
def test_svi_reaches_the_best_gaussian_of_its_family_and_leaves_the_store_alone(linear, rank):
    model, rows, mean, precision = linear
    target = Target.of(model, init_near_prior, rows, {})
    svi = OffsetSVI(target, mean + 0.03, torch.full([2], 0.03), rank, 0.03, torch.Generator())
    found = [svi.run(stop, Monitor()).at(1.0) for stop in range(300, 700, 10)]
    expected = precision.inverse().diagonal() if rank else 1 / precision.diagonal()
    assert torch.allclose(torch.stack([g.variance for g in found]).mean(0), expected, rtol=0.3)
    assert torch.allclose(torch.stack([g.loc for g in found]).mean(0), mean, atol=0.005)
    assert not list(pyro.get_param_store())
