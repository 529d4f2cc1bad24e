import pyro
import pytest
import torch
from torch import nn

from pyro_swag import SWAGError, predict
from pyro_swag.baselines.network_svi import NetworkSVI
from pyro_swag.networks.likelihoods import Gaussian


def regression():
    x = torch.randn(200, 3) * torch.tensor([0.5, 1.0, 2.0])
    return x, x @ torch.tensor([0.5, -0.3, 0.2]) + 0.5 * torch.randn(200)


def test_minibatches_reach_the_mean_field_solution_of_a_conjugate_model():
    x, y = regression()
    precision = x.T @ x / 0.25 + torch.eye(3) / 0.1**2
    batches = list(zip(x.split(100), y.split(100), strict=True))
    net = nn.Linear(3, 1, bias=False)
    svi = NetworkSVI(net, batches, Gaussian(0.5), epochs=150, lr=0.015, prior_scale=0.1)
    posterior = svi.posterior()
    mean = torch.linalg.solve(precision, x.T @ y / 0.25)
    torch.testing.assert_close(posterior.mean, mean, atol=0.02, rtol=0)
    torch.testing.assert_close(posterior.stddev, precision.diag().rsqrt(), atol=0, rtol=0.25)


def test_unknown_noise_is_learned():
    x, y = regression()
    svi = NetworkSVI(nn.Linear(3, 1), (x, y), "gaussian", epochs=120, lr=0.04)
    assert predict(svi, x, "gaussian").aleatoric.sqrt().mean() == pytest.approx(0.5, rel=0.15)


def test_it_starts_from_the_trained_weights_and_changes_nothing_of_the_users():
    net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    before = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    pyro.param("mine", torch.ones(()))
    batch = torch.randn(20, 3), torch.randint(2, (20,))
    svi = NetworkSVI(net, batch, epochs=2, params="2.weight")
    torch.testing.assert_close(svi.posterior().mean, before["2.weight"].ravel(), atol=3e-3, rtol=0)
    torch.testing.assert_close(dict(net.state_dict()), before, atol=0, rtol=0)
    assert list(pyro.get_param_store()) == ["mine"] and net[2].weight.grad is None
    variance = svi.posterior().variance
    scale = svi.tune(batch, num_samples=2).diagonal_scale
    torch.testing.assert_close(svi.posterior().variance, scale * variance)


@pytest.mark.filterwarnings("ignore:Encountered NaN")
def test_bad_batches_are_named():
    with pytest.raises(SWAGError, match="empty"):
        NetworkSVI(nn.Linear(2, 2), [])
    with pytest.raises(SWAGError, match="NaN"):
        NetworkSVI(nn.Linear(2, 2), (torch.full((2, 2), torch.nan), torch.tensor([0, 1])))
