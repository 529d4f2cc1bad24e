import pickle

import pyro
import pytest
import torch
from pyro.infer import autoguide
from torch import nn
from torch.distributions import MultivariateNormal, Normal
from torch.utils.data import DataLoader, TensorDataset

from pyro_swag import SWAGError, baselines, compare, fit_swag, lift
from pyro_swag.baselines.network_guides import diagonal_laplace
from pyro_swag.baselines.variational import OffsetSVI
from pyro_swag.fitting.monitor import Monitor
from pyro_swag.likelihoods import Gaussian
from pyro_swag.models.sites import init_near_prior
from pyro_swag.models.target import Target
from tests.network_models import Regression, curve, mlp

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
    x_new, y_new = curve(2000, noise=0.5)
    scores = compare([guide], x_new, y_new, num_samples=20).iloc[0]
    truth = Normal(torch.sin(2 * x_new[:, 0]) + 0.5 * x_new[:, 1], 0.5).log_prob(y_new).mean()
    assert scores["log_density"] > truth - 0.14  # The best line is 0.5 short.
    assert scores["coverage"] == pytest.approx(0.95, abs=0.025)
    with torch.no_grad():
        first, second = (guide(x, y)["net.0.weight"] for _ in range(2))
    assert torch.equal(first, second) == (kind is autoguide.AutoDelta)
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
        (baselines.fit_laplace, {"recipe_options": {"correct": False}}, "correct"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(fit, options, name):
    with pytest.raises(SWAGError, match=name):
        fit(Regression(), *curve(), **options)


def test_the_training_options_are_honoured():
    rates = []

    def optim(parameters):
        optimiser = torch.optim.SGD(parameters, 1.0)
        optimiser.register_step_pre_hook(lambda own, *_: rates.append(own.param_groups[0]["lr"]))
        return optimiser

    options = {"epochs": 2, "batch_size": 24, "lr": 1e-5, "optim": optim}
    baselines.fit_map(Regression(), *curve(), recipe_options=options, progress=False)
    assert 0 < len(rates) <= 20 and max(rates) == pytest.approx(1e-5)


def test_laplaces_curvature_is_the_diagonal_of_the_precision():
    x = torch.randn(2000, 2) @ torch.tensor([[1.0, 0.8], [0.0, 0.6]])
    y, precision = x[:, 0] + 0.5 * torch.randn(2000), x.T @ x / 0.25 + torch.eye(2)
    loader = DataLoader(TensorDataset(x, y), 20, shuffle=True)
    model = Regression(nn.Linear(2, 1, bias=False), noise=0.5)
    target = Target.of(model, init_near_prior, (loader,), {})
    mean = torch.linalg.solve(precision, x.T @ y / 0.25)
    found = diagonal_laplace(torch.Generator(), Monitor(), target, mean, torch.ones(2)).at(1.0, 1.0)
    assert torch.allclose(found.variance, 1 / precision.diagonal(), rtol=0.3)


@pytest.mark.parametrize("rank", [0, 1])
def test_svi_reaches_the_best_gaussian_of_its_family_and_leaves_the_store_alone(rank):
    exact = MultivariateNormal(torch.ones(2), 1e-4 * torch.tensor([[1.0, 0.8], [0.8, 1.0]]))
    svi = OffsetSVI(exact.mean + 0.01, torch.full([2], 0.01), 2, rank, 0.3, 0.03, 0.03)
    found = []
    for _ in range(900):
        svi.step(lambda point: -exact.log_prob(point))
        found.append(svi.result()[0])
    variance = torch.stack([each.variance for each in found[300:]]).mean(0)
    assert torch.allclose(variance, torch.tensor(1e-4 if rank else 0.36e-4), rtol=0.25, atol=0)
    assert (torch.stack([each.loc for each in found[300:]]).mean(0) - 1).abs().max() < 0.002
    assert not list(pyro.get_param_store())
