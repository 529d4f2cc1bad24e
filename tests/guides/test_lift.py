import copy
import pickle

import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive
from torch import nn

from pyro_swag import (
    SWAG,
    AutoSWAG,
    FastPredictive,
    Predictor,
    SWAGError,
    Tuning,
    baselines,
    compare,
    lift,
    predict,
)
from pyro_swag.likelihoods import Categorical, Gaussian
from tests.scenarios import NOISE, PRIOR, QUICK, conjugate


def collected(net, spread=0.1, **options):
    swag = SWAG(net, **options)
    for _ in range(6):
        with torch.no_grad():
            for parameter in net.parameters():
                parameter.add_(spread * torch.randn_like(parameter))
        swag.collect()
    return swag


def test_a_lifted_classifier_predicts_as_its_collector_does():
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    net[2].weight = net[0].weight
    swag, x, y = collected(net, 0.5), torch.randn(20, 3), torch.randint(3, (20,), dtype=torch.int32)
    before = copy.deepcopy(net.state_dict())
    model, guide = lift(swag, "categorical")
    assert torch.allclose(guide.median()["0.weight"].reshape(-1), swag.posterior().mean[:9])
    assert Predictive(model, guide=guide, num_samples=3)(x)["y"].shape == (3, 20)
    fast = FastPredictive(model, guide=guide, num_samples=4000, return_sites=["_RETURN"])
    expected = predict(swag, x, num_samples=1000, targets=y)
    assert torch.allclose(fast(x)["_RETURN"].softmax(-1).mean(0), expected.mean, atol=0.04)
    assert fast.fallback is None
    table = compare({"guide": guide}, x, y, num_samples=4000)
    assert table.loc["guide", "nll"] == pytest.approx(expected.nll, abs=0.03)
    assert all(torch.equal(value, before[key]) for key, value in net.state_dict().items())


def test_pyro_methods_on_a_lifted_linear_layer_give_the_conjugate_posterior():
    data = conjugate()
    model, _ = lift(collected(nn.Linear(3, 1, bias=False)), Gaussian(NOISE), prior_scale=PRIOR)
    guide = AutoSWAG(model, **QUICK).fit(data.x, data.y)
    data.check(guide.get_posterior())
    assert guide.report.fallback is None
    data.check(
        baselines.fit_laplace(model, data.x, data.y[:, None], progress=False).get_posterior()
    )


def test_other_methods_start_at_the_trained_weights():
    swag, x = collected(nn.Linear(3, 2), params="weight"), torch.randn(4, 3)
    model, _ = lift(swag, "categorical")
    latents = AutoSWAG(model).prepare(x, torch.zeros(4).long())
    assert torch.equal(latents.initial(), swag.posterior().mean)


def test_unknown_noise_is_refused():
    with pytest.raises(SWAGError, match="noise is unknown"):
        lift(collected(nn.Linear(3, 1)), "gaussian")


@pytest.mark.parametrize(
    ("name", "link"), [("categorical", nn.Softmax(-1)), ("multilabel", nn.Sigmoid())]
)
def test_the_model_returns_its_outputs_at_the_tuned_temperature(name, link):
    mean, x = collected(nn.Linear(3, 4)).variant("swa"), torch.randn(5, 3)
    mean.tuning = Tuning(temperature=0.4)
    model, guide = pickle.loads(pickle.dumps(lift(mean, name)))
    returned = Predictive(model, guide=guide, num_samples=1, return_sites=["_RETURN"])(x)["_RETURN"]
    torch.testing.assert_close(link(returned[0]), predict(mean, x, name).mean)


@pytest.mark.parametrize("validates", [False, True])
def test_a_lifted_language_model_scores_the_next_token(validates):
    mean = collected(nn.Sequential(nn.Embedding(7, 3), nn.Linear(3, 7))).variant("swa")
    tokens, likelihood = torch.randint(7, (4, 6)), Categorical(shift=True)
    model, guide = lift(mean, likelihood)
    with pyro.validation_enabled(validates):
        trace = poutine.trace(poutine.condition(model, guide.median())).get_trace(tokens, tokens)
    expected = predict(mean, (tokens, tokens), likelihood).log_density.sum()
    torch.testing.assert_close(trace.log_prob_sum(lambda name, _: name == "y"), expected)


def test_a_lifted_predictor_has_the_same_draws_and_statistics():
    net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    x = torch.randn(30, 3)
    predictor = Predictor(collected(net), Gaussian(0.1), 4, bn_data=x + 2)
    model, guide = lift(predictor)
    draws = FastPredictive(model, guide=guide, num_samples=4, return_sites=["_RETURN"])(x)
    expected = predictor(x, keep_draws=True).draws[..., 0]
    torch.testing.assert_close(draws["_RETURN"].sort(0).values, expected.sort(0).values)
