"""Each of Pyro's reparameterisers, on a model whose answer it must leave unchanged."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO, reparam

from pyro_swag import AutoSWAG, FastPredictive, SWAGWarning
from tests.scenarios import QUICK

Y = torch.tensor([1.0, -2.0, 0.5, 3.0])
WIDE = dist.Normal(torch.zeros(4), 2.0)
SHIFTED = dist.TransformedDistribution(WIDE.to_event(1), dist.transforms.AffineTransform(0.0, 1.0))
#: Each gives z the prior N(0, 2²).
GAUSSIAN = {
    "loc-scale": (WIDE.to_event(1), reparam.LocScaleReparam(0.0)),
    "learnt loc-scale": (WIDE.to_event(1), reparam.LocScaleReparam()),
    "transform": (SHIFTED, reparam.TransformReparam()),
    "haar": (WIDE.to_event(1), reparam.HaarReparam()),
    "cosine": (WIDE.to_event(1), reparam.DiscreteCosineReparam()),
    "split": (WIDE.to_event(1), reparam.SplitReparam([1, 3], -1)),
}
#: These are fitted to a likelihood so sharp that the prior hardly matters.
OTHERS = {
    "student": (dist.StudentT(8.0, torch.zeros(4), 3.0).to_event(1), reparam.StudentTReparam(), Y),
    "stable": (dist.Stable(1.9, 0.0, 3.0), reparam.StableReparam(), Y[0]),
    "symmetric stable": (dist.Stable(1.9, 0.0, 3.0), reparam.SymmetricStableReparam(), Y[0]),
    "latent stable": (dist.Stable(1.9, 0.0, 3.0), reparam.LatentStableReparam(), Y[0]),
    "direction": (
        dist.ProjectedNormal(Y),
        reparam.ProjectedNormalReparam(),
        Y / Y.norm(),
    ),
    "softmax": (
        dist.RelaxedOneHotCategorical(torch.tensor(1.0), logits=torch.zeros(3)),
        reparam.GumbelSoftmaxReparam(),
        torch.tensor([0.2, 0.3, 0.5]),
    ),
}


def observed(prior, strategy, y, noise):
    def model():
        z = pyro.sample("z", prior)
        pyro.sample("y", dist.Normal(z, noise).to_event(y.dim()), obs=y)

    return poutine.reparam(model, {"z": strategy})


def draws_of(model, guide):
    return FastPredictive(model, guide=guide, num_samples=3000, return_sites=["z"])()["z"]


@pytest.mark.parametrize("name", GAUSSIAN)
def test_a_gaussian_posterior_is_exact(name):
    model = observed(*GAUSSIAN[name], Y, 1.0)
    draws = draws_of(model, AutoSWAG(model, **QUICK).fit())
    assert torch.allclose(draws.mean(0), 0.8 * Y, atol=0.07)
    assert torch.allclose(draws.std(0), torch.tensor(0.8**0.5), rtol=0.06)


@pytest.mark.filterwarnings(
    "ignore::pyro_swag.SWAGWarning"
)  # The auxiliary sites are not Gaussian.
@pytest.mark.filterwarnings("ignore:.*does not commute with initialization")
@pytest.mark.parametrize("name", OTHERS)
def test_other_auxiliary_sites_are_fitted_and_trained(name, tmp_path):
    prior, strategy, y = OTHERS[name]
    model = observed(prior, strategy, y, 0.1)
    guide = AutoSWAG(model, calibrate=False, lr=0.02, progress=False, num_snapshots=20)
    guide.fit().save(tmp_path / "guide")
    draws = draws_of(model, AutoSWAG(model).load(tmp_path / "guide"))
    assert torch.allclose(draws.median(0).values, y, atol=0.06)
    svi = SVI(model, AutoSWAG(model), pyro.optim.Adam({"lr": 0.05}), Trace_ELBO())
    assert min(svi.step() for _ in range(30)) < float("inf")


def test_a_conjugate_proposal():
    def model():
        wins = pyro.sample("wins", dist.LogNormal(3.0, 0.3))
        chance = pyro.sample("chance", dist.Beta(wins, 20.0))
        pyro.sample("y", dist.Binomial(100, chance), obs=torch.tensor(30.0))

    updated = poutine.reparam(model, {"chance": reparam.ConjugateReparam(dist.Beta(31.0, 71.0))})
    grid = torch.linspace(1.5, 4.5, 600)
    marginal = dist.BetaBinomial(grid.exp(), 20.0, 100).log_prob(torch.tensor(30.0))
    weights = (marginal + dist.Normal(3.0, 0.3).log_prob(grid)).softmax(0)
    mean = weights @ grid
    with pytest.warns(SWAGWarning, match="random"):  # The model draws `chance` by itself.
        posterior = AutoSWAG(updated, **QUICK).fit().get_posterior()
    assert posterior.mean.item() == pytest.approx(mean.item(), abs=0.02)
    sd = (weights @ (grid - mean) ** 2).sqrt().item()
    assert posterior.stddev.item() == pytest.approx(sd, rel=0.05)
