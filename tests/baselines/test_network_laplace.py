import pytest
import torch
from torch import nn
from torch.distributions import MultivariateNormal

from pyro_swag import SWAGError, predict
from pyro_swag.baselines.network_laplace import NetworkLaplace
from pyro_swag.networks.likelihoods import Gaussian

pytest.importorskip("laplace")


def in_batches(x, y):
    return list(zip(x.split(30), y.split(30), strict=True))


def test_kronecker_is_exact_for_linear_regression():
    x = torch.randn(50, 3).double() @ torch.randn(3, 3).double()
    net = nn.Linear(3, 2, bias=False).double()
    laplace = NetworkLaplace(net, in_batches(x, x[:, :2]), Gaussian(0.5), prior_precision=3.0)
    block = x.T @ x / 0.25 + 3 * torch.eye(3)
    exact = MultivariateNormal(net.weight.detach().ravel(), None, torch.block_diag(block, block))
    posterior = laplace.posterior()
    draws = posterior.sample([20_000])
    torch.testing.assert_close(posterior.log_prob(draws[:5]), exact.log_prob(draws[:5]))
    torch.testing.assert_close(posterior.variance, exact.variance)
    whitened = torch.linalg.solve_triangular(exact.scale_tril, (draws - exact.mean).T, upper=False)
    torch.testing.assert_close(whitened.cov(), torch.eye(6).double(), atol=0.04, rtol=0)
    mirrored = [draw.flat for draw in laplace.draws(2, antithetic=True)]
    torch.testing.assert_close(sum(mirrored) / 2, exact.mean)


@pytest.mark.parametrize(
    ("likelihood", "outputs"), [("categorical", 3), ("bernoulli", 1), ("multilabel", 3)]
)
@pytest.mark.parametrize("structure", ["diag", "kron"])
def test_curvature_is_the_hessian_of_a_linear_classifier(structure, likelihood, outputs):
    net, x = nn.Linear(4, outputs, bias=False).double(), torch.randn(50, 4).double()
    if structure == "kron":  # The factors are exact when every row has the same probabilities.
        nn.init.zeros_(net.weight)
    is_categorical = likelihood == "categorical"
    y = torch.randint(3, (50,)) if is_categorical else torch.randint(2, (50, outputs)).double()
    loss = nn.CrossEntropyLoss if is_categorical else nn.BCEWithLogitsLoss
    hessian = torch.autograd.functional.hessian(
        lambda flat: loss(reduction="sum")(x @ flat.view(outputs, 4).T, y), net.weight.ravel()
    )
    precision = 3 * (hessian if structure == "kron" else hessian.diag().diag())
    precision += 2 * torch.eye(len(hessian))
    laplace = NetworkLaplace(
        net, in_batches(x, y), likelihood, structure=structure, prior_precision=2.0, num_rows=150
    )
    torch.testing.assert_close(laplace.posterior().variance, precision.inverse().diag())


def test_unknown_noise_is_each_outputs_residual_scale():
    net, x, noise = nn.Linear(1, 2, bias=False), torch.randn(40, 1), torch.tensor([0.3, 3.0])
    y = net(x).detach() + noise * torch.randn(40, 2).sign()
    laplace = NetworkLaplace(net, (x, y), "gaussian", structure="diag")
    assert laplace.tuning.noise == pytest.approx((0.3, 3.0), rel=1e-4)
    precision = x.square().sum() / noise**2 + laplace.prior_precision
    torch.testing.assert_close(laplace.posterior().variance, 1 / precision)


def test_tuning_narrows_a_wide_prior_and_the_network_is_untouched():
    layers = nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(12, 3)
    net, x = nn.Sequential(*layers).to(memory_format=torch.channels_last), torch.randn(99, 2, 3, 3)
    y = net.eval()(x).argmax(-1)
    before = {name: tensor.clone() for name, tensor in net.train().state_dict().items()}
    laplace = NetworkLaplace(net, (x[:9], y[:9]), prior_precision=1.0)
    assert list(laplace.weights.layout.shapes) == ["0.weight", "0.bias", "3.weight", "3.bias"]
    wide = predict(laplace, (x, y)).nll
    laplace.tune((x, y), num_samples=4)
    assert laplace.prior_precision > 50 and predict(laplace, (x, y)).nll < wide / 2
    torch.testing.assert_close(dict(net.state_dict()), before, atol=0, rtol=0)
    assert net.training and all(p.grad is None and p.requires_grad for p in net.parameters())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"params": "weight"}, "no Kronecker factors"),
        ({"likelihood": Gaussian("scale")}, "constant noise"),
        ({"structure": "full"}, "structure"),
        ({"num_rows": 2}, "num_rows"),
    ],
)
def test_what_it_cannot_do_is_refused(options, message):
    with pytest.raises(SWAGError, match=message):
        NetworkLaplace(nn.Linear(2, 2), (torch.randn(4, 2), torch.zeros(4).long()), **options)
