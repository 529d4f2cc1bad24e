"""A loader's batches must add up to all the data, or the user must hear why they do not."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Trace_ELBO
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from pyro_swag import AutoSWAG, SWAGError, SWAGInference, baselines
from tests.scenarios import QUICK, conjugate, regression

Y = 2 + torch.randn(100, generator=torch.Generator().manual_seed(0))
BATCHES = [(part,) for part in Y.split(20)]


def with_side_information(y):
    w = pyro.sample("w", dist.Normal(0.0, 1000.0))
    pyro.sample("side", dist.Normal(w, 0.1), obs=torch.tensor(0.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(w, 1.0), obs=y)
    return w


def with_summed_factor(y):
    pyro.factor("more", dist.Normal(with_side_information(y), 1.0).log_prob(y).sum())


def with_local_latent(y):
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)


def test_batches_in_step_with_the_snapshots_and_a_site_that_counts_once():
    guide = AutoSWAG(with_side_information, every=len(BATCHES), **QUICK).fit(BATCHES)
    posterior = guide.get_posterior()
    assert posterior.mean.item() == pytest.approx(Y.sum().item() / 200, abs=1e-3)
    assert posterior.stddev.item() == pytest.approx(200**-0.5, rel=0.01)
    assert guide.variant("diagonal").get_posterior().stddev.item() > 1e-3


@pytest.mark.parametrize(
    ("model", "message"),
    [(with_summed_factor, "'more' depends on the batch"), (with_local_latent, "'z' is a local")],
)
def test_models_whose_batches_do_not_add_up_are_refused(model, message):
    with pytest.raises(SWAGError, match=message):
        AutoSWAG(model, **QUICK).fit(BATCHES)


def test_calibrating_on_only_some_scaled_batches_is_refused():
    def model(y):
        w = pyro.sample("w", dist.Normal(0.0, 1000.0))
        with pyro.plate("rows", len(Y), subsample=y):
            pyro.sample("y", dist.Normal(w, 1.0), obs=y)

    guide = AutoSWAG(model, progress=False)
    svi = SWAGInference(model, guide, pyro.optim.Adam({"lr": 0.1}), Trace_ELBO(), start=20, every=1)
    for batch in 8 * BATCHES:
        svi.step(*batch)
    with pytest.raises(SWAGError, match="20.0% of the rows"):
        svi.calibrate(*batch)
    with pytest.raises(SWAGError, match="40.0% of the rows"):
        svi.calibrate(BATCHES[:2])
    svi.calibrate(BATCHES)
    assert guide.median()["w"].item() == pytest.approx(Y.mean().item(), abs=1e-3)


@pytest.mark.parametrize(
    "fit",
    [
        lambda data: AutoSWAG(regression, **QUICK).fit(data),
        lambda data: AutoSWAG(regression, calibrate=False, **QUICK).fit(data),
        lambda data: baselines.fit_normal(regression, data, steps=5, progress=False),
        lambda data: baselines.fit_laplace(regression, data, progress=False),
    ],
)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 40, "drop_last": True}, "last 20 rows.*drop_last=False"),
        ({"batch_size": 70, "drop_last": True}, "last 30 rows.*drop_last=False"),
        ({"batch_size": 50, "sampler": WeightedRandomSampler(Y.abs(), 100)}, "repeats rows"),
    ],
)
def test_a_loader_that_misstates_the_data_is_refused(fit, options, message):
    data = conjugate()
    with pytest.raises(SWAGError, match=message):
        fit(DataLoader(TensorDataset(data.x, data.y), **options))
