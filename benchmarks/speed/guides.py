"""The Pyro guide's rows, on a 13-50-1 `PyroModule` network and 64 rows."""

from collections.abc import Iterator

import pyro
import torch
from pyro.infer import Predictive
from pyro.infer.autoguide import AutoLowRankMultivariateNormal

from benchmarks.speed.rows import Row
from benchmarks.speed.timing import fastest
from examples.bayesian_network import BayesianNetwork
from pyro_swag import AutoSWAG, FastPredictive


def measure() -> Iterator[Row]:
    pyro.set_rng_seed(0)
    model, x = BayesianNetwork(13, 50), torch.randn(64, 13)
    y = x[:, 0].sin() + 0.3 * torch.randn(64)
    guide = AutoSWAG(model, epochs=50, progress=False).fit(x, y)
    low_rank = AutoLowRankMultivariateNormal(model, rank=20)
    low_rank(x, y)
    with pyro.validation_enabled(False):  # As in FastPredictive.
        fast, stock, stock_low_rank = fastest(
            lambda: FastPredictive(model, guide=guide, num_samples=1000)(x),
            lambda: Predictive(model, guide=guide, num_samples=1000)(x),
            lambda: Predictive(model, guide=low_rank, num_samples=1000)(x),
            repeats=2,
        )
    against = "`Predictive`, both without validation"
    yield Row("`FastPredictive`, 1,000 draws, 64 rows", fast, stock, against, speedup=30)
    against = "on `AutoLowRankMultivariateNormal`"
    yield Row("`Predictive` on `AutoSWAG`, 1,000 draws", stock, stock_low_rank, against, at_most=1)
