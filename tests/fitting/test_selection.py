import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_swag import AutoSWAG, SWAGWarning, compare


def network(x, y=None):
    first = pyro.sample("first", dist.Normal(torch.zeros(5, 8), 3.0).to_event(2))
    second = pyro.sample("second", dist.Normal(torch.zeros(8), 3.0).to_event(1))
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(torch.tanh(x @ first) @ second, noise), obs=y)


def test_held_out_rows_decide_a_networks_calibration():
    x = torch.randn(400, 5)
    y = torch.sin(x[:, 0]) + 0.3 * torch.randn(400)
    with pytest.warns(SWAGWarning, match="far from Gaussian"):
        guide = AutoSWAG(network, progress=False, num_snapshots=50).fit(x[:60], y[:60])
    assert set(guide.report.held_out) == {"temperature 1", "temperature 0.1", "iterates"}
    table = compare({"default": guide, "published": guide.variant("swag")}, x[60:], y[60:])
    assert table.loc["default", "log_density"] > table.loc["published", "log_density"]
    assert table.loc["default", "coverage"] > 0.85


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
