import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_swag import AutoSWAG, SWAGWarning
from pyro_swag.core.gaussian import LowRankGaussian
from pyro_swag.fitting.calibrate import calibrate
from tests.fitting.stages import run_stage, target_of
from tests.scenarios import conjugate, regression


@pytest.mark.parametrize("scale", [1e-7, 1.0, 1e4])
def test_any_first_width_ends_at_the_exact_posterior(scale):
    data = conjugate()
    start = LowRankGaussian.diagonal(torch.ones(3), torch.full((3,), scale))
    state, info = run_stage(calibrate, target_of(regression, data.x, data.y), {"gaussian": start})
    data.check(state.gaussian)
    assert info["converged"] and list(info["candidates"]) == ["iterates", "from the iterates"]


def pairs(y):
    """Each pair's sum is observed, which correlates its two latents by -0.8."""
    with pyro.plate("pairs", len(y)):
        z = pyro.sample("z", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(z.sum(-1), 0.5), obs=y)


def test_a_few_hundred_latents_get_all_their_correlations_where_that_helps():
    posterior = AutoSWAG(pairs, progress=False).fit(torch.randn(140)).get_posterior()
    exact = torch.block_diag(*[torch.tensor([[5.0, -4.0], [-4.0, 5.0]]) / 9] * 140)
    torch.testing.assert_close(posterior.covariance_matrix, exact, atol=0.01, rtol=0)


def test_correlations_beyond_the_rank_keep_their_marginals_and_are_reported():
    with pytest.warns(SWAGWarning, match="more correlated than rank 20.*rank=800"):
        posterior = AutoSWAG(pairs, progress=False).fit(torch.randn(400)).get_posterior()
    assert posterior.cov_factor.shape == (800, 20)
    assert posterior.stddev.median().item() == pytest.approx((5 / 9) ** 0.5, rel=0.05)
