"""Pyro models on a second device, against the exact posterior of a linear regression."""

import copy

import arviz as az
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.nn import PyroModule, PyroSample
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from pyro_swag import AutoSWAG, FastPredictive, baselines, compare, lift, to_arviz
from pyro_swag.likelihoods import Gaussian
from tests.devices.plugin import DEVICE, MODE
from tests.networks.scenarios import collected, rows

NOISE = 0.5
ON_CPU = rows(50, 2), rows(50, 2) @ torch.tensor([1.0, -2.0]) + NOISE * rows(50, seed=1)
COVARIANCE = torch.linalg.inv(ON_CPU[0].T @ ON_CPU[0] / NOISE**2 + torch.eye(2))
MEAN, SD = COVARIANCE @ ON_CPU[0].T @ ON_CPU[1] / NOISE**2, COVARIANCE.diag().sqrt()
X, Y = (tensor.to(DEVICE) for tensor in ON_CPU)


def regression(x, y=None, size=None):
    w = pyro.sample("w", dist.Normal(x.new_zeros(2), 1.0).to_event(1))
    with pyro.plate("rows", len(x), subsample_size=size, device=x.device) as chosen:
        pyro.sample("y", dist.Normal(x[chosen] @ w, NOISE), obs=None if y is None else y[chosen])


def assert_exact(draws, tolerance=0.25, device=DEVICE):
    assert draws.device == device
    draws = draws.reshape(-1, 2).float().cpu()
    assert ((draws.mean(0) - MEAN).abs() < tolerance * SD).all()
    assert_close(draws.std(0), SD, rtol=tolerance, atol=0)


def fitted(*data, model=regression, **options):
    """With a small budget, because every operator on this device goes through Python."""
    budget = {"warmup_steps": 50, "num_snapshots": 20, "every": 2}
    return AutoSWAG(model, progress=False, **(options or budget)).fit(*data)


@pytest.fixture(scope="module")
def shared():
    return {}


@pytest.fixture
def guide(shared):
    """Fitted once, and under the default device that the first test has."""
    if not shared:
        shared["guide"] = fitted(X, Y)
    return shared["guide"]


def test_fit(guide):
    assert guide.report.converged and not guide.report.suspect_sites
    assert_exact(guide.sample(1000)["w"])
    assert guide.median()["w"].device == guide.quantiles([0.1, 0.9])["w"].device == DEVICE
    assert_close(
        torch.tensor(guide.summary()["sd"].values, device="cpu").float(), SD, rtol=0.2, atol=0
    )


def test_a_subsampled_plate_that_does_not_divide_the_rows():
    assert_exact(fitted(X, Y, 16).sample(1000)["w"])


def test_a_loader():
    def model(x, y):
        w = pyro.sample("w", dist.Normal(x.new_zeros(2), 1.0).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(x @ w, NOISE), obs=y)

    assert_exact(fitted(DataLoader(TensorDataset(X, Y), 16), model=model).sample(1000)["w"])


def test_a_scalar_prior_on_the_cpu_beside_priors_on_the_device():
    def model(x, y):
        w = pyro.sample("w", dist.Normal(x.new_zeros(2), 1.0).to_event(1))
        sigma = pyro.sample("sigma", dist.HalfNormal(1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(x @ w, sigma), obs=y)

    residual = (ON_CPU[1] - ON_CPU[0] @ MEAN).std().item()
    assert fitted(X, Y, model=model).median()["sigma"].item() == pytest.approx(residual, rel=0.1)


def test_correct(guide):
    exact = guide.correct(X, Y)
    assert exact.report.converged
    assert_exact(exact.sample(1000)["w"])
    assert_close(
        to_arviz(exact, X, Y).posterior["w"].values.mean((0, 1)), MEAN.numpy(), atol=0.02, rtol=0
    )


def test_stock_svi():
    guide = AutoSWAG(regression)
    svi = SVI(regression, guide, pyro.optim.Adam({"lr": 0.1}), Trace_ELBO())
    for _ in range(200):
        svi.step(X, Y)
    assert_exact(guide.sample(2000)["w"], tolerance=0.1)


def test_predictive_and_fast_predictive(guide):
    stock = Predictive(regression, guide=guide, num_samples=200, return_sites=["w", "y"])(X)
    assert_exact(stock["w"])
    calls = []

    def counted(x):
        calls.append(x)
        regression(x)

    fast = FastPredictive(counted, guide=guide, num_samples=500, return_sites=["w", "y"])(X)
    assert_exact(fast["w"])
    assert fast["y"].device == DEVICE and len(calls) < 10  # It did not fall back to a loop.


def test_compare_and_export(guide):
    laplace = baselines.fit_laplace(regression, X, Y)
    normal = baselines.fit_normal(regression, X, Y, steps=100)
    assert_exact(laplace.get_posterior().sample((1000,)))
    table = compare({"SWAG": guide, "Laplace": laplace, "SVI": normal}, X, Y, num_samples=200)
    spread = ((ON_CPU[0] @ COVARIANCE * ON_CPU[0]).sum(1) + NOISE**2).sqrt()
    exact = -dist.Normal(ON_CPU[0] @ MEAN, spread).log_prob(ON_CPU[1]).mean().item()
    assert table["nll"].tolist() == pytest.approx([exact] * 3, abs=0.1)
    summary = az.summary(to_arviz(guide, X, Y), kind="stats")
    assert summary["mean"].tolist() == pytest.approx(MEAN.tolist(), abs=0.02)


def test_a_guide_moves_between_devices_and_dtypes(guide):
    moved = copy.deepcopy(guide).cpu()
    assert_exact(moved.sample(1000)["w"], device=MEAN.device)
    assert moved.double().sample(2)["w"].dtype == torch.float64
    assert_exact(moved.float().to(DEVICE).sample(1000)["w"])
    assert Predictive(regression, guide=moved, num_samples=2)(X)["y"].device == DEVICE
    if MODE != "no float64":
        assert moved.double()(X.double(), Y.double())["w"].dtype == torch.float64


def test_a_saved_guide_follows_the_data_that_it_is_called_with(guide, tmp_path):
    guide.save(tmp_path / "guide")
    loaded = AutoSWAG(regression).load(tmp_path / "guide")
    assert_exact(Predictive(regression, guide=loaded, num_samples=200, return_sites=["w"])(X)["w"])


class Network(PyroModule):
    def __init__(self):
        super().__init__()
        self.layers = PyroModule[nn.Sequential](
            PyroModule[nn.Linear](2, 32), nn.ReLU(), PyroModule[nn.Linear](32, 1)
        ).to(DEVICE)
        for layer in self.layers[::2]:
            for name, weight in list(layer.named_parameters()):
                prior = dist.Normal(torch.zeros_like(weight), 1.0).to_event(weight.dim())
                setattr(layer, name, PyroSample(prior))

    def forward(self, x, y=None):
        mean = self.layers(x).squeeze(-1)
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(mean, NOISE), obs=y)


def test_the_network_recipe():
    x = torch.randn(300, 2, device=DEVICE)
    model, y = Network(), x[:, 0] - 2 * x[:, 1] + NOISE * torch.randn(300, device=DEVICE)
    guide = fitted(x, y, model=model, recipe="network", epochs=30, batch_size=60)
    for predictive in (Predictive, FastPredictive):
        draws = predictive(model, guide=guide, num_samples=30)(X)["y"]
        assert draws.device == DEVICE and (draws.mean(0) - Y).square().mean().sqrt() < 1.5 * NOISE
    assert compare({"SWAG": guide}, X, Y, num_samples=30)["nll"].item() < 1.2


def test_a_lifted_collector():
    with torch.device("cpu"):
        swag = collected(nn.Linear(2, 1).to(DEVICE))
    model, guide = lift(swag, Gaussian(noise=NOISE))
    draws = FastPredictive(model, guide=guide, num_samples=1000, return_sites=["weight"])(X)
    expected = swag.posterior().mean[:2]
    assert_close(draws["weight"].reshape(-1, 2).mean(0).cpu(), expected.cpu(), atol=0.05, rtol=0)
