"""Predicting with a network's guide: BatchNorm, dropout, predict() and Predictor."""

import copy
import pickle
from functools import partial

import pandas as pd
import pyro
import pytest
import torch
from pyro import distributions as dist
from pyro import poutine
from pyro.infer import Predictive
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from pyro_swag import (
    SWAG,
    AutoSWAG,
    FastPredictive,
    NotFittedError,
    Predictor,
    SWAGError,
    compare,
    lift,
    predict,
    to_arviz,
)
from pyro_swag.core.gaussian import LowRankGaussian
from pyro_swag.core.mixture import Empirical
from pyro_swag.guides.flat_guide import FixedGuide
from pyro_swag.likelihoods import Gaussian
from tests.core.scenarios import rng
from tests.network_models import SHORT, Regression, curve, mlp, with_priors

SITES = ["_RETURN", "net.0.weight", "net.0.bias", "net.4.weight", "net.4.bias"]


def make_model():
    return Regression(mlp(nn.BatchNorm1d(24), nn.Dropout(0.1)))


def shifted_curve(rows):
    x, y = curve(rows)
    return x + 3, y


@pytest.fixture(scope="module")
def shared_fit():
    pyro.set_rng_seed(0)
    with pyro.get_param_store().scope():
        model, (x, y) = make_model(), shifted_curve(256)
        return model, AutoSWAG(model, **SHORT).fit(x, y), x


@pytest.fixture
def fitted(shared_fit):
    shared_fit[1].fitted_params.restore()
    return shared_fit


def by_hand(model, draws, test, train=None):
    """Each draw's outputs without dropout, under the model's statistics or its own on `train`."""
    norm, outputs = model.net[1], []
    for weight, bias, last, offset in zip(*(draws[name] for name in SITES[1:]), strict=True):
        statistics = norm.running_mean, norm.running_var
        if train is not None:
            seen = train @ weight.reshape(24, 3).T + bias.reshape(24)
            statistics = seen.mean(0), seen.var(0)
        hidden = test @ weight.reshape(24, 3).T + bias.reshape(24)
        hidden = functional.batch_norm(hidden, *statistics, norm.weight, norm.bias)
        outputs.append(hidden.tanh() @ last.reshape(24) + offset.reshape(()))
    return torch.stack(outputs).detach()


def test_every_predictive_uses_the_same_statistics_and_leaves_the_model_alone(fitted):
    model, guide, train = fitted
    test, before = train[:7] + 1, copy.deepcopy(model.state_dict())
    options = {"guide": guide, "num_samples": 5, "return_sites": SITES}
    fast = FastPredictive(model, **options)
    for predictive in (fast, Predictive(guide.model, **options), Predictive(model, **options)):
        draws = predictive(test)
        assert_close(draws["_RETURN"], by_hand(model, draws, test), atol=1e-4, rtol=0)
    assert fast.fallback is None and all(module.training for module in model.modules())
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


def test_the_model_still_trains_on_batch_statistics(fitted):
    twin = copy.deepcopy(fitted[0])
    before = twin.net[1].running_mean.clone()
    twin(fitted[2] + 5)
    assert not torch.equal(twin.net[1].running_mean, before)


def test_the_statistics_are_the_centres_and_a_file_holds_no_row(fitted, tmp_path):
    model, guide, train = fitted
    guide.save(tmp_path / "guide")
    blobs = [(tmp_path / "guide").read_bytes(), *map(pickle.dumps, (guide, guide.state_dict()))]
    assert not any(row.numpy().tobytes() in blob for row in train for blob in blobs)
    centre = guide.latents.constrain(guide.get_posterior().mean)
    hidden = train @ centre["net.0.weight"].T + centre["net.0.bias"]
    pyro.clear_param_store()
    loaded = AutoSWAG(fresh := make_model()).load(tmp_path / "guide")
    draws = Predictive(fresh, guide=loaded, num_samples=3, return_sites=SITES)(train[:7])
    assert_close(draws["_RETURN"], by_hand(model, draws, train[:7]), atol=1e-4, rtol=0)
    for norm in (model.net[1], fresh.net[1]):
        assert_close(norm.running_mean, hidden.mean(0), atol=1e-4, rtol=0)
        assert_close(norm.running_var, hidden.var(0), atol=1e-4, rtol=0)


def test_fixed_statistics_predict_as_well_as_a_refresh_for_each_draw(fitted):
    model, guide, train = fitted
    (x, y), draws = shifted_curve(500), guide.sample(100)

    def nll(means):
        densities = dist.Normal(means, draws["noise"][:, None]).log_prob(y)
        return -(densities.logsumexp(0) - torch.tensor(100.0).log()).mean().item()

    fixed = nll(by_hand(model, draws, x))
    assert fixed < nll(by_hand(model, draws, x, train)) + 0.05
    assert predict(guide, (x, y), num_samples=100).nll == pytest.approx(fixed, abs=0.05)
    assert compare([guide], x, y, num_samples=20)["rmse"].item() < 0.45
    exported = to_arviz(guide, x, y, num_samples=50)["posterior_predictive"]["y"].values
    assert (torch.as_tensor(exported)[0].mean(0) - y).square().mean().sqrt() < 0.5


def test_a_guides_predictor_has_conformal_intervals_and_is_saved(fitted, tmp_path):
    predictor = Predictor(fitted[1], num_samples=6)
    (x, y), rule = shifted_curve(1000), predictor(shifted_curve(1000)).conformal(0.8)
    expected = predictor([x[:600], x[600:]], targets=y)
    lower, upper = rule.interval(expected)
    assert ((lower <= y) & (y <= upper)).float().mean().item() == pytest.approx(0.8, abs=0.06)
    predictor.save(tmp_path / "predictor")
    pyro.clear_param_store()
    found = Predictor.load(tmp_path / "predictor", make_model())({"x": x, "y": y}, batch_size=300)
    for name in ("mean", "variance", "log_density"):
        assert_close(getattr(found, name), getattr(expected, name))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_guides_predictor_exports_with_any_batch_size(fitted):
    predictor, x = Predictor(fitted[1], num_samples=2), fitted[2]
    module, shapes = predictor.to_module(), ({0: torch.export.Dim("rows")},)
    program = torch.export.export(module, (x[:4].clone(),), dynamic_shapes=shapes, strict=False)
    for count in (1, 7):
        expected = predictor(x[:count])
        for each in (module, program.module()):
            assert_close(each(x[:count]), (expected.mean, expected.variance))


def linear_guide(model, x=None, y=None):
    """A guide that puts N(1, 0.5²) on each of the model's weights."""
    latents = AutoSWAG(model).prepare(
        torch.ones(4, 2) if x is None else x, torch.zeros(4) if y is None else y
    )
    size = latents.layout.size
    return FixedGuide(
        model,
        latents,
        LowRankGaussian(torch.ones(size), torch.zeros(0, size), torch.full([size], 0.25)),
    )


def linear(x, y=None, mask=True, size=None, extra=False):
    w = pyro.sample("w", dist.Normal(torch.zeros(2), 1.0).to_event(1))
    if extra:
        pyro.sample("z", dist.Normal(w.sum(), 1.0), obs=x[0, 0])
    with pyro.plate("rows", len(x), subsample_size=size) as rows, poutine.mask(mask=mask):
        mean = pyro.deterministic("mean", x[rows] @ w, event_dim=0)
        pyro.sample("y", dist.Normal(mean, 0.3), obs=None if y is None else y[rows])


def test_a_linear_guide_has_the_closed_form_predictive_and_masked_rows_do_not_count():
    guide, x = linear_guide(linear), torch.randn(5, 2)
    y, mask = x.sum(1).index_fill(0, torch.tensor(1), torch.nan), torch.arange(5) != 1
    found = predict(guide, (x, y, mask), num_samples=400, generator=rng())
    exact = dist.Normal(x.sum(1), (0.25 * x.square().sum(1) + 0.09).sqrt())
    assert ((found.mean - exact.mean) / exact.stddev).abs().max() < 0.2
    assert_close(found.variance, exact.variance, rtol=0.25, atol=0)
    assert found.nll == pytest.approx(-exact.log_prob(exact.mean)[mask].mean().item(), abs=0.15)
    assert torch.equal(found.scored, mask)


def test_a_guides_columns_are_matched_by_name():
    table = pd.DataFrame({"age": [1.0, 2, 3, 4], "dose": [0.0, 5, 0, 1]})
    predictor = Predictor(linear_guide(linear, table), num_samples=3)
    assert_close(predictor(table[["dose", "age"]]).mean, predictor(table.to_numpy()).mean)


def test_a_guide_that_classifies_has_entropy_and_sets():
    def classes(x, y=None):
        w = pyro.sample("w", dist.Normal(torch.zeros(2, 3), 1.0).to_event(2))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Categorical(logits=x @ w), obs=y)

    guide, x, y = linear_guide(classes), 3 * torch.randn(20, 2), torch.arange(20) % 3
    found = predict(guide, (x, y), num_samples=8, keep_draws=True)
    assert_close(found.entropy, dist.Categorical(found.draws.mean(0)).entropy())
    assert_close(found.log_density, found.mean[range(20), y].log())
    assert found.conformal(0.8).sets(found)[range(20), y].sum() == 17  # The rank, ⌈21 × 0.8⌉.


@pytest.mark.parametrize(
    ("family", "task"),
    [
        (lambda out: dist.OrderedLogistic(out[:, 0], torch.tensor([-1.0, 1.0])), "categorical"),
        (lambda out: dist.Categorical(logits=out.expand(2, -1, 3).transpose(0, 1)), "categorical"),
        (lambda out: dist.Bernoulli(logits=out).mask(True), "bernoulli"),
        (lambda out: dist.Normal(out, 2.0), "regression"),
    ],
)
def test_a_guide_with_several_targets_in_a_row_is_scored_and_sampled(family, task):
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(torch.zeros(2, 3), 1.0).to_event(2))
        each = family(x @ w)
        with pyro.plate("rows", len(x)):
            return pyro.sample("y", each.to_event(len(each.batch_shape) - 1), obs=y)

    y = model(x := torch.randn(4, 2))
    guide = linear_guide(model, x, y)
    w = torch.randn(2, 3)
    guide = FixedGuide(model, guide.latents, Empirical(w.reshape(1, 6)))
    found, exact = predict(guide, (x, y), num_samples=2), family(x @ w)
    assert found.task == task
    assert_close(found.log_density, exact.log_prob(y).reshape(4, -1).sum(1))
    means = (each.sample(size).float().mean(0) for each, size in ((found, 4000), (exact, [4000])))
    assert_close(*means, atol=0.2, rtol=0)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ({"size": 2}, {}, "draws a subsample"),
        ({"extra": True}, {}, r"one site .* \['z', 'y'\]"),
        ({}, {"likelihood": "gaussian"}, "own likelihood"),
        ({}, {"antithetic": True}, "antithetic"),
    ],
)
def test_what_predict_cannot_do_for_a_guide_is_refused(inputs, options, message):
    with pytest.raises(SWAGError, match=message):
        predict(linear_guide(linear), {"x": torch.randn(5, 2), **inputs}, **options)
    with pytest.raises(NotFittedError):
        predict(AutoSWAG(linear), torch.randn(5, 2))


def test_a_layer_that_the_user_froze_keeps_its_statistics():
    model = make_model()
    model.net[1].eval().running_mean.fill_(0.25)
    guide = AutoSWAG(model, epochs=2, restarts=0, progress=False).fit(*curve())
    assert not guide.serving.statistics and (model.net[1].running_mean == 0.25).all()
    assert not model.net[1].training and model.net[2].training


def test_a_function_that_subsamples_serves_its_hidden_modules():
    net = with_priors(mlp(nn.BatchNorm1d(24), nn.Dropout(0.1)))

    def model(x, y=None, size=None):
        plate = pyro.plate("rows", len(x), subsample_size=size)
        mean = net(x[rows := plate.indices]).squeeze(-1)
        with plate:
            pyro.sample("y", dist.Normal(mean, 0.2), obs=None if y is None else y[rows])
        return mean

    guide = AutoSWAG(model, epochs=10, progress=False).fit(*curve(2000), size=64)
    (x, y), before = curve(100), net[1].running_mean.clone()
    stock = Predictive(model, guide=guide, num_samples=8, return_sites=["_RETURN"])(x)["_RETURN"]
    for mean in (stock.mean(0), predict(guide, x, num_samples=8).mean):
        assert (mean - y).square().mean().sqrt() < 0.45
    assert torch.equal(net[1].running_mean, before) and net.training


class Dropping(nn.Module):
    def forward(self, x):
        return functional.dropout(x, 0.5, self.training)


@pytest.mark.parametrize("layer", [Dropping, partial(nn.BatchNorm1d, 24)])
def test_stock_predictive_serves_a_model_that_is_a_method(layer):
    owner, (x, y) = Regression(mlp(layer())), curve(64)
    guide = AutoSWAG(owner.forward, epochs=2, restarts=0, progress=False).fit(x, y)
    stock = Predictive(owner.forward, guide.sample(2), return_sites=["_RETURN"])
    assert_close(stock(x[:5])["_RETURN"], stock(x)["_RETURN"][:, :5])
    assert owner.net[1].training


def test_a_predictor_whose_model_holds_rows_is_not_pickled():
    x = torch.randn(5, 2)
    plain, holding = (
        Predictor(linear_guide(model), num_samples=2)
        for model in (linear, partial(linear, mask=torch.ones(4, dtype=torch.bool)))
    )
    assert_close(pickle.loads(pickle.dumps(plain))(x).mean, plain(x).mean)
    with pytest.raises(SWAGError, match="holds data"):
        pickle.dumps(holding)


def test_a_lifted_network_with_batchnorm_trains():
    x, y = curve()
    swag = SWAG(net := mlp(nn.BatchNorm1d(24)))
    for _ in range(2):
        nn.init.normal_(net[0].weight, std=0.5)
        swag.collect()
    model, lifted = lift(swag, Gaussian(0.2), bn_data=x)
    guide = AutoSWAG(model, epochs=100, restarts=0, validation=curve(60), progress=False).fit(x, y)
    table = compare([guide, lifted], *curve(), num_samples=10)
    assert table["rmse"].iloc[0] < 0.5 and table["estimator"].iloc[1] == "SWAG"
    assert not any(row.numpy().tobytes() in pickle.dumps(guide) for row in x[:5])
