import copy
import pickle

import pyro
import pytest
import torch
from pyro import distributions as dist
from pyro.infer import Predictive
from torch import nn
from torch.nn import functional

from pyro_swag import SWAG, AutoSWAG, FastPredictive, compare, diagnose, lift, to_arviz
from pyro_swag.likelihoods import Gaussian
from tests.network_models import SHORT, Regression, curve, mlp, with_priors

pytestmark = pytest.mark.filterwarnings("error::pyro_swag.SWAGWarning")
SITES = ["_RETURN", "net.0.weight", "net.0.bias", "net.4.weight", "net.4.bias"]


def make_model():
    return Regression(mlp(nn.BatchNorm1d(24), nn.Dropout(0.1)))


@pytest.fixture
def fitted():
    x, y = curve(256)
    model = make_model()
    return model, AutoSWAG(model, **SHORT).fit(x + 3, y), x + 3


def by_hand(model, draws, train, test):
    """Each draw's outputs without dropout, normalised by that draw's statistics on `train`."""
    norm, outputs = model.net[1], []
    for weight, bias, last, offset in zip(*(draws[name] for name in SITES[1:]), strict=True):
        seen, new = (x @ weight.reshape(24, 3).T + bias.reshape(24) for x in (train, test))
        hidden = functional.batch_norm(new, seen.mean(0), seen.var(0), norm.weight, norm.bias)
        outputs.append(hidden.tanh() @ last.reshape(24) + offset.reshape(()))
    return torch.stack(outputs).detach()


def test_each_draw_gets_its_own_statistics_and_the_model_is_left_alone(fitted):
    model, guide, train = fitted
    test, before = train[:7] + 1, copy.deepcopy(model.state_dict())
    fast = FastPredictive(model, guide=guide, num_samples=5, return_sites=SITES)
    stock = Predictive(guide.model, guide=guide, num_samples=5, return_sites=SITES)
    for draws in (fast(test), stock(test)):
        assert torch.allclose(draws["_RETURN"], by_hand(model, draws, train, test), atol=1e-4)
    assert fast.vectorized and all(module.training for module in model.modules())
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


def test_the_bare_model_holds_the_mean_weights_statistics_also_after_a_load(fitted, tmp_path):
    model, guide, train = fitted
    guide.save(tmp_path / "guide.safetensors")
    pyro.clear_param_store()
    fresh = make_model()
    loaded = AutoSWAG(fresh).load(tmp_path / "guide.safetensors")
    draws = FastPredictive(fresh, guide=loaded, num_samples=3, return_sites=SITES)(train[:7])
    assert torch.allclose(draws["_RETURN"], by_hand(model, draws, train, train[:7]), atol=1e-4)
    mean = guide.median()
    hidden = train @ mean["net.0.weight"].T + mean["net.0.bias"]
    for norm in (model.net[1], fresh.net[1]):
        assert torch.allclose(norm.running_mean, hidden.mean(0), atol=1e-4)
        assert torch.allclose(norm.running_var, hidden.var(0), atol=1e-4)
    assert len(pickle.loads(pickle.dumps(guide)).serving.calls) == 1


def test_every_way_to_predict_finds_the_curve(fitted):
    model, guide, _ = fitted
    x, y = curve(300)
    x = x + 3
    assert compare([guide], x, y, num_samples=20)["rmse"].item() < 0.45
    exported = to_arviz(guide, x, y, num_samples=50)["posterior_predictive"]["y"].values
    means = [torch.as_tensor(exported)[0].mean(0)]
    for mode in (False, True):
        means.append(Predictive(model.train(mode), guide=guide, num_samples=30)(x)["y"].mean(0))
    assert all((mean - y).square().mean().sqrt() < 0.5 for mean in means)
    assert diagnose(guide).num_snapshots == guide.num_snapshots > 0


def test_a_layer_that_the_user_froze_keeps_its_statistics():
    model = make_model()
    model.net[1].eval().running_mean.fill_(0.25)
    guide = AutoSWAG(model, **SHORT).fit(*curve())
    assert not guide.serving.calls and (model.net[1].running_mean == 0.25).all()
    assert not model.net[1].training and model.net[2].training


def test_a_function_that_subsamples_keeps_few_rows_and_serves_its_hidden_modules():
    net = with_priors(mlp(nn.BatchNorm1d(24), nn.Dropout(0.1)))

    def model(x, y=None, size=None):
        plate = pyro.plate("rows", len(x), subsample_size=size)
        mean = net(x[rows := plate.indices]).squeeze(-1)
        with plate:
            pyro.sample("y", dist.Normal(mean, 0.2), obs=None if y is None else y[rows])
        return mean

    guide = AutoSWAG(model, epochs=6, progress=False).fit(*curve(4000), size=64)
    assert sum(len(call.args[0]) for call in guide.serving.calls) == 512
    x, y = curve(100)
    draws = FastPredictive(model, guide=guide, num_samples=8, return_sites=["_RETURN"])(x)
    assert (draws["_RETURN"].mean(0) - y).square().mean().sqrt() < 0.45


def test_a_lifted_network_with_batchnorm_trains():
    x, y = curve()
    swag = SWAG(net := mlp(nn.BatchNorm1d(24)))
    for _ in range(2):
        nn.init.normal_(net[0].weight, std=0.5)
        swag.collect()
    model, lifted = lift(swag, Gaussian(0.2), bn_data=x)
    guide = AutoSWAG(model, epochs=100, progress=False).fit(x, y)
    table = compare([guide, lifted], *curve(), num_samples=10)
    assert table["rmse"].iloc[0] < 0.5 and table["estimator"].iloc[1] == "SWAG"
