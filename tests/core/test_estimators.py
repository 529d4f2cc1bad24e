import gc

import pytest
import torch
from pyro.distributions import LowRankMultivariateNormal
from torch.testing import assert_close

from pyro_swag.core.errors import NotFittedError, SWAGError
from pyro_swag.core.estimators import estimate
from tests.core.scenarios import accumulate, assert_gaussian, dense_parts, rng, trajectory


@pytest.mark.parametrize("count", [2, 3, 12])
@pytest.mark.parametrize(
    ("variant", "weights"), [("swag", (0.5, 0.5)), ("diagonal", (1, 0)), ("low_rank", (0, 1))]
)
def test_each_gaussian_is_the_published_one(variant, weights, count):
    snapshots = trajectory(count, 6)
    mean, diagonal, low_rank = dense_parts(snapshots, 5)
    posterior = estimate(accumulate(snapshots, 5), variant, scale=3)
    assert isinstance(posterior, LowRankMultivariateNormal)
    assert_close(posterior.mean, mean)
    covariance = 3 * (weights[0] * diagonal + weights[1] * low_rank)
    assert_close(posterior.covariance_matrix, covariance)
    assert_gaussian(posterior.sample([5000]), mean, covariance)


def test_snapshots_zero_and_four():
    posterior = estimate(accumulate(torch.tensor([[0.0], [4.0]]), 20), "diagonal")
    assert (posterior.mean.item(), posterior.stddev.item()) == (2, 2)
    assert posterior.log_prob(torch.tensor([2.0])).item() == pytest.approx(-1.612, abs=1e-3)


def test_mean_one_and_a_tiny_spread_in_float32():
    snapshots = 1 + 1e-4 * torch.randn(30, 8, generator=rng())
    mean, diagonal, low_rank = dense_parts(snapshots, 10)
    posterior = estimate(accumulate(snapshots, 10), "swag")
    dense = torch.distributions.MultivariateNormal(mean, (diagonal + low_rank) / 2)
    draws = posterior.sample([20])
    assert_close(posterior.log_prob(draws).double(), dense.log_prob(draws), atol=0.03, rtol=0)


@pytest.mark.parametrize("variant", ["swag", "diagonal", "low_rank"])
def test_draws_and_density_agree_where_some_weights_never_move(variant):
    snapshots = trajectory(6, 40, dtype=torch.float32)
    snapshots[:, :2] = torch.tensor([0.0, 3.0])
    posterior = estimate(accumulate(snapshots, 3), variant)
    draws = posterior.sample([2000])
    assert_close(draws[:, :2], snapshots[:1, :2].expand(2000, 2))
    assert -posterior.log_prob(draws).mean() == pytest.approx(posterior.entropy().item(), abs=0.6)


def test_swa_is_the_mean_and_empirical_sgd_the_stored_snapshots():
    snapshots = trajectory(7, 3)
    moments = accumulate(snapshots, 4)
    assert_close(estimate(moments, "swa").sample(), snapshots.mean(0))
    empirical = estimate(moments, "empirical")
    assert_close(empirical.variance, snapshots[-4:].var(0, correction=0))
    matches = (empirical.sample([4000])[:, None] - snapshots[-4:]).abs().amax(-1) < 1e-9
    assert matches.any(1).all()
    assert_close(matches.float().mean(0), torch.full((4,), 0.25), atol=0.03, rtol=0)


@pytest.mark.parametrize("derive", [lambda p: p, lambda p: p.expand([2]), lambda p: p.to(p.loc)])
def test_later_snapshots_leave_a_posterior_unchanged(derive):
    snapshots = trajectory(8, 3)
    moments = accumulate(snapshots[:4], 3)
    posterior = derive(estimate(moments, "swag"))
    gc.collect(0)
    for snapshot in snapshots[4:]:
        moments.update([snapshot])
    mean, diagonal, low_rank = dense_parts(snapshots[:4], 3)
    assert_close(posterior.mean.reshape(-1, 3)[0], mean)
    assert_close(posterior.covariance_matrix.reshape(-1, 3, 3)[0], (diagonal + low_rank) / 2)


@pytest.mark.parametrize(
    ("snapshots", "message"),
    [(torch.ones(0, 2), "has 0"), (torch.ones(1, 2), "has 1"), (torch.ones(5, 2) / 3, "identical")],
)
def test_snapshots_without_spread(snapshots, message):
    with pytest.raises(NotFittedError, match=message):
        estimate(accumulate(snapshots, 3), "swag")


@pytest.mark.parametrize("scale", [0, -1, torch.nan, torch.inf, "wide"])
def test_scale_out_of_range(scale):
    with pytest.raises(SWAGError, match="scale must be"):
        estimate(accumulate(trajectory(3, 2), 2), "swag", scale)
