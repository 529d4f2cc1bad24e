"""Bad models and arguments get clear errors, and change nothing."""

import itertools

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from pyro_swag import AutoSWAG, SWAGError
from tests.scenarios import QUICK, conjugate, regression

Y = torch.zeros(10)
calls = itertools.count()


def discrete():
    pyro.sample("y", dist.Normal(pyro.sample("k", dist.Bernoulli(0.5)), 1.0), obs=Y[0])


def local():
    with pyro.plate("rows", 10, subsample_size=2) as rows:
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=Y[rows])


def changing():
    pyro.sample(
        "y", dist.Normal(pyro.sample(f"z{next(calls)}", dist.Normal(0.0, 1.0)), 1), obs=Y[0]
    )


def branching():
    z = pyro.sample("z", dist.Normal(0.0, 1.0))
    if z > 3:
        pyro.sample("extra", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(z, 0.1), obs=torch.tensor(5.0))


def no_latents():
    pyro.sample("y", dist.Normal(0.0, 1.0), obs=Y[0])


def dependent_support():
    z = pyro.sample("z", dist.Uniform(0.0, pyro.sample("top", dist.LogNormal(0.0, 1.0))))
    pyro.sample("y", dist.Normal(z, 1.0), obs=Y[0])


def broadcasting():
    mean = pyro.sample("z", dist.Normal(0.0, 1.0)) * torch.ones(10, 1)
    with pyro.plate("rows", 10):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=Y)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (discrete, "'k' is a discrete latent"),
        (local, "local latent inside the subsampled plate 'rows'"),
        (changing, "structure changes"),
        (branching, "structure changes.*'extra'"),
        (no_latents, "no continuous latent"),
        (dependent_support, "support of 'z' depends"),
        (broadcasting, r"broadcast .* \(10, 10\)"),
    ],
)
def test_unsupported_models(model, message):
    with pytest.raises(SWAGError, match=message):
        AutoSWAG(model, **QUICK).fit()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 0}, "rank"),
        ({"rank": 2.5}, "rank"),
        ({"num_snapshots": 1}, "num_snapshots"),
        ({"scale": -1}, "scale"),
        ({"lr": float("nan")}, "lr"),
        ({"variant": "full"}, "variant"),
        ({"variant": "diagonal", "calibrate": True}, "calibrate=False"),
        ({"optim": "adam"}, "optim must be"),
    ],
)
def test_options_out_of_range(options, message):
    with pytest.raises(SWAGError, match=message):
        AutoSWAG(regression, **options)


def test_bad_data_and_divergence_keep_the_earlier_fit():
    data = conjugate()
    empty = DataLoader(TensorDataset(data.x[:0], data.y[:0]))
    guide = AutoSWAG(regression, optim=pyro.optim.SGD({"lr": 1e-4}), **QUICK).fit(data.x, data.y)
    for arguments, message in [
        ((1e3 * data.x, data.y), "diverged.*'w'"),
        ((data.x, data.y * torch.inf), "NaN or infinite"),
        ((empty,), "empty"),
        ((iter([(data.x, data.y)]),), "one-shot"),
    ]:
        with pytest.raises(SWAGError, match=message):
            guide.fit(*arguments)
        data.check(guide.get_posterior())
    assert pyro.distributions.is_validation_enabled() and torch.is_grad_enabled()


def test_an_impossible_rank_is_refused_at_once():
    data = conjugate()
    with pytest.raises(MemoryError, match="TiB.*Lower the rank"):
        AutoSWAG(regression, rank=10**13).fit(data.x, data.y)
