"""Models with known posteriors, shared by the tests of guides, baselines and analysis."""

import copy
from dataclasses import dataclass
from functools import cache

import pyro
import pyro.distributions as dist
import torch

from pyro_swag import AutoSWAG
from pyro_swag.core.randomness import seeded

NOISE, PRIOR = 0.5, 3.0
QUICK = {"progress": False, "warmup_steps": 100, "num_snapshots": 40}


def regression(x, y=None, batch_size=None):
    w = pyro.sample("w", dist.Normal(x.new_zeros(x.shape[1]), PRIOR).to_event(1))
    with pyro.plate("rows", len(x), subsample_size=batch_size, dim=-1) as rows:
        product = w @ x[rows].T
        mean = pyro.deterministic(
            "mean", product.squeeze(-2) if w.dim() > 2 else product, event_dim=0
        )
        return pyro.sample("y", dist.Normal(mean, NOISE), obs=None if y is None else y[rows])


@dataclass(frozen=True)
class Conjugate:
    """Data for `regression`, with the exact posterior in float64."""

    x: torch.Tensor
    y: torch.Tensor
    mean: torch.Tensor
    covariance: torch.Tensor

    @classmethod
    def of(cls, x, y):
        precision = x.double().T @ x.double() / NOISE**2 + torch.eye(x.shape[1]) / PRIOR**2
        covariance = precision.inverse()
        return cls(x, y, covariance @ x.double().T @ y.double() / NOISE**2, covariance)

    @property
    def sd(self):
        return self.covariance.diagonal().sqrt()

    def predictive(self, x):
        variance = ((x.double() @ self.covariance) * x).sum(1) + NOISE**2
        return dist.Normal(x.double() @ self.mean, variance.sqrt())

    def check(self, posterior, tolerance=0.02):
        assert ((posterior.mean - self.mean).abs() / self.sd).max() < tolerance
        gap = (posterior.covariance_matrix - self.covariance) / torch.outer(self.sd, self.sd)
        assert gap.abs().max() < tolerance


def conjugate(rows=100, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 3, generator=generator)
    x[:, 1] += 2 * x[:, 0]
    y = x @ torch.tensor([1.0, -2.0, 0.5]) + NOISE * torch.randn(rows, generator=generator)
    return Conjugate.of(x, y)


def fitted():
    """A guide for `conjugate()`. Each caller gets its own copy of one fit."""
    return copy.deepcopy(_fitted_once())


@cache
def _fitted_once():
    data = conjugate()
    with seeded(0, data.x.device):  # The first caller's random stream is left as the others' is.
        return AutoSWAG(regression, **QUICK).fit(data.x, data.y)


def gaussian_target(mean, covariance):
    """A model whose posterior is exactly N(mean, covariance)."""
    target = dist.MultivariateNormal(mean, covariance)

    def model():
        z = pyro.sample("z", dist.Normal(torch.zeros_like(mean), 1.0).to_event(1).mask(False))
        pyro.factor("target", target.log_prob(z))

    return model
