import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive
from pyro.infer.autoguide import AutoDelta, AutoLowRankMultivariateNormal, AutoNormal
from pyro.nn import PyroModule, PyroSample
from torch import nn

from pyro_swag import FastPredictive, SWAGError
from tests.scenarios import conjugate, fitted, regression


class Convolutional(PyroModule):
    def __init__(self):
        super().__init__()
        self.conv, self.head = PyroModule[nn.Conv2d](1, 2, 3), PyroModule[nn.Linear](8, 3)
        for layer in (self.conv, self.head):
            layer.weight = PyroSample(dist.Normal(0.0, 1.0).expand(layer.weight.shape).to_event())

    def forward(self, x):
        logits = pyro.deterministic("logits", self.head(self.conv(x).flatten(1)))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Categorical(logits=logits))
        return logits


def test_draws_follow_the_exact_predictive_in_any_chunk_size():
    x = conjugate(7, seed=3).x
    predictive = FastPredictive(regression, guide=fitted(), num_samples=20_000, max_bytes=1 << 20)
    draws, exact = predictive(x), conjugate().predictive(x)
    assert predictive.fallback is None and len(draws["y"][:, 0].unique()) > 19_000
    assert torch.allclose(draws["y"].mean(0).double(), exact.mean, atol=0.02)
    assert torch.allclose(draws["y"].std(0).double(), exact.stddev, rtol=0.02)
    assert torch.allclose(draws["mean"], draws["w"][:, 0] @ x.T, atol=1e-5)


@pytest.mark.parametrize("make", [AutoNormal, AutoLowRankMultivariateNormal, AutoDelta])
@pytest.mark.parametrize("return_sites", [(), ["logits", "_RETURN"]])
def test_layers_with_pyros_guides_give_predictives_shapes(make, return_sites):
    model, x = Convolutional(), torch.randn(5, 1, 4, 4)
    guide = make(pyro.poutine.block(model, hide=["y"]))
    fast = FastPredictive(model, guide=guide, num_samples=6, return_sites=return_sites)
    draws = fast(x)
    stock = Predictive(model, guide=guide, num_samples=6, return_sites=return_sites)(x)
    assert fast.fallback is None
    assert {k: (v.shape, v.dtype) for k, v in draws.items()} == {
        k: (v.shape, v.dtype) for k, v in stock.items()
    }
    assert len(draws["logits"].flatten(1)[:, 0].unique()) == (1 if make is AutoDelta else 6)


def test_given_samples_give_the_same_values_as_predictive():
    model, x = Convolutional(), torch.randn(5, 1, 4, 4)
    samples = Predictive(model, num_samples=4, return_sites=["conv.weight", "head.weight"])(x)
    fast = FastPredictive(model, samples)(x)
    stock = Predictive(model, {name: value[:, 0] for name, value in samples.items()})(x)
    assert fast.keys() == stock.keys()
    assert torch.allclose(fast["logits"], stock["logits"], atol=1e-4)


def test_dropout_masks_and_subsamples_differ_between_draws():
    def model():
        pyro.deterministic("mask", nn.functional.dropout(torch.ones(40)))
        with pyro.plate("rows", 1000, subsample_size=3) as rows:
            pyro.deterministic("chosen", rows.float())

    for values in FastPredictive(model, num_samples=8)().values():
        assert len(values.flatten(1).unique(dim=0)) == 8


LSTM = nn.LSTM(1, 1)


def branching():
    z = pyro.sample("z", dist.Normal(0.0, 1.0))
    pyro.deterministic("out", z if z > 0 else -z)


def recurrent():
    z = pyro.sample("z", dist.Normal(0.0, 1.0))
    pyro.deterministic("out", LSTM(z.reshape(1, 1, 1))[0].abs())


def outside_torch():
    pyro.deterministic("out", torch.tensor(np.random.default_rng().random()))


@pytest.mark.parametrize("model", [branching, recurrent, outside_torch])
def test_what_cannot_be_vectorised_runs_in_a_visible_loop(model):
    predictive = FastPredictive(model, num_samples=9)
    out = predictive()["out"]
    assert predictive.fallback
    assert len(out.unique()) == 9 and (out >= 0).all()


def test_bad_requests():
    x = conjugate().x
    with pytest.raises(SWAGError, match="num_samples"):
        FastPredictive(regression, guide=fitted(), num_samples=0)
    with pytest.raises(SWAGError, match="'typo'"):
        FastPredictive(regression, guide=fitted(), num_samples=2, return_sites=["typo"])(x)
    with pytest.raises(MemoryError, match="num_samples.*TiB"):
        FastPredictive(regression, guide=fitted(), num_samples=10**12)(x)
