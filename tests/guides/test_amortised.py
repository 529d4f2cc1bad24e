"""Global latents in an `AutoSWAG`, beside an amortised guide for the local ones."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO

from pyro_swag import AutoSWAG, SWAGError, SWAGInference

ROWS = 60
Y = 1.5 + 2**0.5 * torch.randn(ROWS, generator=torch.Generator().manual_seed(0))
#: With z summed out, each y is N(centre, 2).
PRECISION = ROWS / 2 + 1 / 25
MEAN, SD = Y.sum().item() / 2 / PRECISION, PRECISION**-0.5


def model(y):
    centre = pyro.sample("centre", dist.Normal(0.0, 5.0))
    with pyro.plate("rows", ROWS, subsample_size=20) as rows:
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(centre, 1.0)), 1.0), obs=y[rows])


def guide_with(part):
    def guide(y):
        centre = part(y)["centre"]
        with pyro.plate("rows", ROWS, subsample_size=20) as rows:
            # The exact conditional, so that the best global guide is the exact marginal.
            pyro.sample("z", dist.Normal((centre + y[rows]) / 2, 0.5**0.5))

    return guide


def global_part():
    return AutoSWAG(poutine.block(model, expose=["centre"]), progress=False)


def test_swag_inference_calibrates_through_the_local_guide():
    part = global_part()
    svi = SWAGInference(model, guide_with(part), pyro.optim.Adam({"lr": 0.1}), start=30, every=2)
    for _ in range(60):
        svi.step(Y)
    with pytest.raises(SWAGError, match="SWAGInference, whose calibrate"):
        part.calibrate(Y)
    svi.calibrate(Y)
    assert part.loc.item() == pytest.approx(MEAN, abs=0.02 * SD)
    assert part.get_posterior().stddev.item() == pytest.approx(SD, rel=0.02)


def test_stock_svi_needs_no_calibration():
    part = global_part()
    svi = SVI(model, guide_with(part), pyro.optim.Adam({"lr": 0.05}), Trace_ELBO())
    for _ in range(600):
        svi.step(Y)
    assert part.loc.item() == pytest.approx(MEAN, abs=0.2 * SD)
    assert part.get_posterior().stddev.item() == pytest.approx(SD, rel=0.1)


def test_a_function_that_calls_no_swag_guide_is_refused():
    with pytest.raises(SWAGError, match="needs an AutoSWAG"):
        SWAGInference(model, lambda y: None, pyro.optim.Adam({})).step(Y)
