"""Measuring what some data mean to a model, without a fit."""

from itertools import islice

import pyro
import pyro.distributions as dist
import torch
from torch.utils.data import DataLoader, TensorDataset

from pyro_swag.models.sites import init_near_prior
from pyro_swag.models.target import Target

POINTS = torch.tensor([[0.3, -0.8], [-1.1, 0.4]])


def weights():
    return pyro.sample("w", dist.Normal(torch.zeros(2), 2.0).to_event(1))


def linear(x, y=None):
    w = weights()
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x @ w, 1.0), obs=y)


def declared(x, y):
    w = weights()
    with pyro.plate("rows", 60, subsample_size=len(x)):
        pyro.sample("y", dist.Normal(x @ w, 1.0), obs=y)


def rows(count=60, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 2, generator=generator)
    return x, x.sum(1) + torch.randn(count, generator=generator)


def loader(*tensors, size=16, **options):
    return DataLoader(TensorDataset(*tensors), batch_size=size, **options)


def target_of(model, *args, **kwargs):
    return Target.of(model, init_near_prior, args, kwargs)


def losses(target, calls=None):
    """The loss at `POINTS`: of the exact pass, or the mean over some minibatches."""
    if calls is None:
        weighted = [(call, call.weight) for call in target.data.epoch]
    else:
        weighted = [(call, 1 / len(calls)) for call in calls]
    return torch.stack([-sum(w * target.log_joint(z, c) for c, w in weighted) for z in POINTS])


def batches_of(target, count):
    return list(islice(target.data.stream(), count))


def linear_losses(x, y, row_weights=1.0):
    """The same for `linear`, worked out directly."""
    likelihood = dist.Normal(POINTS @ x.T, 1.0).log_prob(y) * row_weights
    return -(likelihood.sum(1) + dist.Normal(0.0, 2.0).log_prob(POINTS).sum(1)).double()


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-4, equal_nan=True)
