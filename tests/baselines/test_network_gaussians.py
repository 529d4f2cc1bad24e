import copy
import pickle
from functools import partial

import pyro
import pytest
import torch
from torch import nn
from torch.distributions import MultivariateNormal
from torch.utils.data import DataLoader, TensorDataset

from pyro_swag import Predictor, SWAGError, SWAGWarning, compare, predict
from pyro_swag.baselines import NetworkLaplace, NetworkSVI
from pyro_swag.likelihoods import Gaussian

pytest.importorskip("laplace")


def seeded():
    return torch.Generator().manual_seed(0)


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


@pytest.mark.parametrize("structure", ["kron", "diag"])
def test_linearised_regression_has_laplace_torchs_mean_and_variance(structure):
    from laplace import Laplace

    net = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1)).double()
    x, grid = torch.randn(30, 2).double(), 3 * torch.randn(5, 2).double()
    y = net(x).detach()
    theirs = Laplace(net, "regression", "all", structure, sigma_noise=0.5, prior_precision=2.0)
    theirs.fit(DataLoader(TensorDataset(x, y), 30))
    mean, variance = theirs(grid, pred_type="glm")
    ours = NetworkLaplace(
        net, (x, y), Gaussian(0.5), structure=structure, prior_precision=2.0, linearised=True
    )
    prediction = predict(ours, grid, Gaussian(0.5), 2, antithetic=True)
    torch.testing.assert_close(prediction.mean, mean)
    prediction = predict(ours, grid, Gaussian(0.5), 600)
    torch.testing.assert_close(prediction.epistemic, variance[:, 0], rtol=0.2, atol=0)


class Tagger(nn.Module):
    """Keyword inputs, a dict of outputs, and a layer that has a fused kernel."""

    def __init__(self, layer):
        super().__init__()
        self.first, self.layer, self.last = nn.Linear(3, 4), layer, nn.Linear(4, 2)

    def forward(self, features, gain=1.0):
        hidden = self.layer(self.first(features))
        hidden = hidden[0] if isinstance(hidden, tuple) else hidden
        return {"logits": gain * self.last(hidden[:, -1]), "steps": features.shape[1]}


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(4, 4, 2, dropout=0.5, batch_first=True),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
        lambda: nn.BatchNorm1d(5),
    ],
)
def test_a_linearised_draw_is_the_first_order_expansion(layer):
    net, x = Tagger(layer()).eval(), torch.randn(6, 5, 3)
    batch = {"features": x, "labels": torch.randint(2, (6,))}
    laplace = NetworkLaplace(
        net, [batch], params=["first", "last"], prior_precision=1.0, linearised=True
    )
    draw = next(laplace.draws(1, seeded()))
    names = laplace.weights.layout.unflatten
    centre = laplace.posterior().mean

    def logits(flat):
        return torch.func.functional_call(net, names(flat), x)["logits"]

    jacobian = torch.autograd.functional.jacobian(logits, centre)
    expected = (logits(centre) + jacobian @ (draw.flat - centre)).softmax(-1)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            found = predict(laplace, [batch], num_samples=1, generator=seeded()).mean
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    served = Predictor(copy.deepcopy(laplace), num_samples=1, generator=seeded())([batch])
    torch.testing.assert_close(served.mean, expected, atol=1e-5, rtol=1e-4)
    assert torch.backends.mkldnn.enabled and torch.backends.mha.get_fastpath_enabled()


def test_linearising_rescues_a_wide_posterior_and_can_be_tuned_and_compared():
    net = nn.Sequential(nn.Linear(2, 30), nn.Tanh(), nn.Linear(30, 1))
    x = torch.randn(300, 2)
    y = net(x).detach() + 0.1 * torch.randn(300, 1)
    train, validation = (x[:200], y[:200]), (x[200:], y[200:])
    options = {"likelihood": Gaussian(0.1), "prior_precision": 1.0}
    methods = {name: NetworkLaplace(net, train, linearised=name, **options) for name in (0, 1)}
    errors = compare(methods, validation, likelihood=Gaussian(0.1), antithetic=True).rmse
    assert errors[1] < 0.13 and errors[0] > 2 * errors[1]
    noise = methods[1].tune(validation, "gaussian", num_samples=4, antithetic=True).noise
    assert noise == pytest.approx(0.1, rel=0.3)


def test_stochastic_curvature_is_close_to_the_exact_one():
    net, x = nn.Linear(3, 4), torch.randn(4000, 3)
    exact, drawn = (
        NetworkLaplace(net, (x, torch.zeros(4000).long()), prior_precision=300.0, stochastic=flag)
        .posterior()
        .variance
        for flag in (False, True)
    )
    assert not torch.equal(drawn, exact)
    torch.testing.assert_close(drawn, exact, rtol=0.1, atol=0)


@pytest.mark.parametrize("fit", [NetworkLaplace, partial(NetworkSVI, epochs=1)])
def test_recurrent_layers_are_differentiated_in_the_mode_that_cudnn_needs(fit):
    net, modes = Tagger(nn.GRU(4, 4, 2, dropout=0.5, batch_first=True)), set()

    def note(layer, inputs, outputs):
        if outputs[0].requires_grad:
            modes.add((layer.training, layer.dropout))

    net.layer.register_forward_hook(note)
    fitted = fit(net, (torch.randn(6, 5, 3), torch.randint(2, (6,))))
    assert modes == {(True, 0.0)}
    assert net.layer.dropout == fitted.weights.network.layer.dropout == 0.5


@pytest.mark.parametrize("fit", [NetworkLaplace, partial(NetworkSVI, epochs=1)])
def test_the_fitted_likelihood_is_the_default_and_dropped_rows_are_noticed(fit):
    rows = TensorDataset(torch.randn(10, 2), torch.randn(10, 3))
    with pytest.warns(SWAGWarning, match="drops its last 2 rows"):
        fitted = fit(nn.Linear(2, 3), DataLoader(rows, 4, drop_last=True), Gaussian(0.5))
    torch.testing.assert_close(
        predict(fitted, torch.zeros(1, 2)).aleatoric, torch.full((1, 3), 0.25)
    )


def test_a_linearised_predictor_is_not_saved_as_a_plain_one(tmp_path):
    batch = torch.randn(4, 2), torch.zeros(4).long()
    laplace = NetworkLaplace(nn.Linear(2, 2), batch, prior_precision=1.0, linearised=True)
    with pytest.raises(SWAGError):
        Predictor(laplace, num_samples=2).save(tmp_path / "predictor.safetensors")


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


@pytest.mark.parametrize(
    "fit",
    [
        partial(NetworkLaplace, linearised=True),
        partial(NetworkLaplace, structure="diag"),
        partial(NetworkSVI, epochs=1),
    ],
)
def test_a_pickle_predicts_alike_and_holds_no_row(fit):
    net = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    x, y = torch.randn(40, 5), torch.randint(2, (40,))
    fitted = fit(net, in_batches(x, y))
    fitted.tune((x, y), num_samples=2, bn_data=x)
    content = pickle.dumps(fitted)
    assert not any(row.numpy().tobytes() in content for row in x)
    first, second = (predict(f, x, generator=seeded()) for f in (fitted, pickle.loads(content)))
    assert torch.equal(first.mean, second.mean)


@pytest.mark.parametrize("fit", [NetworkLaplace, NetworkSVI])
def test_a_regression_is_not_taken_for_a_classifier(fit):
    with pytest.raises(SWAGError, match="likelihood is unknown"):
        fit(nn.Linear(2, 3), (torch.randn(9, 2), torch.rand(9, 3)))
