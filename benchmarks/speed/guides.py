"""The Pyro guide's rows, on a 13-50-1 `PyroModule` network and 64 rows."""

from collections.abc import Iterator

import pyro
import torch
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoLowRankMultivariateNormal, AutoNormal

from benchmarks.speed.rows import Row
from benchmarks.speed.timing import fastest, now
from examples.bayesian_network import BayesianNetwork
from pyro_swag import AutoSWAG, FastPredictive


def fit_step_seconds(model, x, y, **options):
    """The mean time from one step of a real fit to the next, snapshots and checks included."""
    clock = []

    def schedule(step):
        if step % 500 == 0:
            clock.append(now())
        return 1.0

    guide = AutoSWAG(
        model,
        recipe="statistical",
        calibrate=False,
        find_mode=False,
        num_snapshots=600,
        schedule=schedule,
        progress=False,
        **options,
    ).fit(x, y)
    laps = [(later - earlier) / 500 for earlier, later in zip(clock[1:], clock[2:], strict=False)]
    return min(laps), guide


def measure() -> Iterator[Row]:
    pyro.set_rng_seed(0)
    model, x = BayesianNetwork(13, 50), torch.randn(64, 13)
    y = x[:, 0].sin() + 0.3 * torch.randn(64)

    svi = SVI(model, AutoNormal(model), pyro.optim.Adam({"lr": 0.01}), Trace_ELBO())
    with pyro.validation_enabled(False):  # As in a step of fit.
        svi_step = fastest(lambda: [svi.step(x, y) for _ in range(100)], repeats=3)[0] / 100
    step, guide = fit_step_seconds(model, x, y)
    against = "`SVI.step` with `AutoNormal`, both without validation"
    yield Row("One `AutoSWAG.fit` step, 13-50-1 network", step, svi_step, against, speedup=4)
    step, compiled = fit_step_seconds(model, x, y, compile=True)
    note = f"after {compiled.report.compile_seconds:.0f} s of compiling"
    yield Row("The same with `compile=True`", step, svi_step, against, speedup=20, note=note)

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
