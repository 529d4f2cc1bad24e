import pytest
import torch
from torch.distributions import MultivariateNormal, kl_divergence
from torch.testing import assert_close

from pyro_swag.core.errors import TooLargeError
from pyro_swag.core.gaussian import LowRankGaussian
from pyro_swag.core.mixture import Mixture
from tests.core.scenarios import assert_gaussian, rng


def parts(rank, size=5, seed=0):
    values = torch.randn(rank + 2, size, generator=rng(seed), dtype=torch.float64)
    return values[0], values[2:], values[1].square() + 0.1


def dense(loc, rows, cov_diag, row_scale=1.0):
    return MultivariateNormal(loc, cov_diag.diag() + row_scale**2 * rows.T @ rows)


@pytest.mark.parametrize("rank", [0, 1, 3, 9])
def test_agrees_with_the_dense_gaussian(rank):
    gaussian, expected = LowRankGaussian(*parts(rank), 0.7), dense(*parts(rank), 0.7)
    values = expected.sample([4, 2])
    assert_close(gaussian.log_prob(values), expected.log_prob(values))
    assert_close(gaussian.entropy(), expected.entropy())
    for name in ("variance", "covariance_matrix", "precision_matrix", "scale_tril"):
        assert_close(getattr(gaussian, name), getattr(expected, name))
    other = kl_divergence(LowRankGaussian(*parts(2, seed=1)), gaussian)
    assert_close(other, kl_divergence(dense(*parts(2, seed=1)), expected))
    assert_gaussian(gaussian.draw(10_000, rng()), expected.mean, expected.covariance_matrix)
    restored = LowRankGaussian.from_state(gaussian.state())
    assert_close(restored.log_prob(values), expected.log_prob(values))


def test_an_expanded_gaussian_draws_independently():
    gaussian, expected = LowRankGaussian(*parts(2)).expand([3000, 2]), dense(*parts(2))
    draws = gaussian.to(torch.zeros(1).double()).sample()
    assert_gaussian(draws.reshape(-1, 5), expected.mean, expected.covariance_matrix)
    assert_close(gaussian.log_prob(draws), expected.log_prob(draws))


def test_gradients_of_density_and_draws():
    leaves = [part.clone().requires_grad_() for part in parts(2)]
    value = torch.ones(5, dtype=torch.float64)
    found = torch.autograd.grad(LowRankGaussian(*leaves).log_prob(value), leaves)
    assert_close(found, torch.autograd.grad(dense(*leaves).log_prob(value), leaves))
    second_moment = LowRankGaussian(*leaves).rsample([20_000]).square().mean(0).sum()
    exact = (2 * leaves[0], 2 * leaves[1], torch.ones_like(leaves[2]))
    assert_close(torch.autograd.grad(second_moment, leaves), exact, atol=0.25, rtol=0)


def test_nearly_collinear_huge_deviations_over_a_tiny_diagonal():
    direction = torch.randn(50, generator=rng())
    rows = 1e4 * (direction + 1e-6 * torch.randn(8, 50, generator=rng(1)))
    gaussian = LowRankGaussian(torch.zeros(50), rows, torch.full((50,), 1e-6))
    draws = gaussian.sample([100])
    assert draws.isfinite().all() and gaussian.log_prob(draws).isfinite().all()
    variances = torch.full((50,), 1e-6, dtype=torch.float64)
    variances[:8] += torch.linalg.svdvals(rows.double()).square()
    peak = -0.5 * (2 * torch.pi * variances).log().sum()
    assert gaussian.log_prob(torch.zeros(50)).item() == pytest.approx(peak.item(), abs=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_mixing_vector_serves_every_block_of_a_wide_draw(dtype):
    size = 600_001
    rows = torch.ones(4, size, dtype=dtype)
    gaussian = LowRankGaussian(torch.full((size,), 5.0), rows, torch.full((size,), 0.01), 0.5)
    draws = gaussian.draw(2, rng())
    assert_close(
        draws.mean(1), 5 + 0.5 * torch.randn(2, 4, generator=rng()).sum(1), atol=1e-3, rtol=0
    )
    assert_close(draws.std(1), torch.full((2,), 0.1), atol=1e-3, rtol=0)
    assert_close(gaussian.variance, torch.full((size,), 1.01))


def test_antithetic_draws_mirror_through_the_mean():
    gaussian = LowRankGaussian(*parts(2))
    draws = torch.stack([draw.clone() for draw in gaussian.stream(4, rng(), antithetic=True)])
    assert_close(draws[0::2] + draws[1::2], 2 * gaussian.loc.expand(2, 5))
    assert not torch.allclose(draws[0], draws[2])


def test_a_generator_alone_decides_the_draws_even_under_autocast():
    gaussian = LowRankGaussian(*parts(2)).to(torch.zeros(1))
    before = torch.get_rng_state()
    with torch.autocast("cpu"):
        draws = gaussian.draw(3, rng())
    assert torch.equal(draws, gaussian.draw(3, rng()))
    assert torch.equal(before, torch.get_rng_state())


def test_requests_that_cannot_fit_are_refused():
    ones = torch.ones(1).expand(10**8)
    gaussian = LowRankGaussian(ones, ones[None], ones)
    with pytest.raises(TooLargeError, match="predict"):
        gaussian.draw(10**6)
    with pytest.raises(TooLargeError, match="cov_factor"):
        _ = gaussian.covariance_matrix


def test_a_value_that_would_broadcast_is_refused():
    with pytest.raises(ValueError, match="last dimension is 5"):
        LowRankGaussian(*parts(2)).log_prob(torch.zeros(3, 1))


def test_a_mixture_of_different_ranks():
    mixture = Mixture([LowRankGaussian(*parts(rank, seed=rank)) for rank in (1, 3)])
    one, other = (dense(*parts(rank, seed=rank)) for rank in (1, 3))
    draws = mixture.draw(20_000, rng())
    density = (one.log_prob(draws[:9]).exp() + other.log_prob(draws[:9]).exp()) / 2
    assert_close(mixture.log_prob(draws[:9]), density.log())
    assert_close(mixture.mean, (one.mean + other.mean) / 2)
    assert_close(draws.mean(0), mixture.mean, atol=0.07, rtol=0)
    assert_close(draws.var(0), mixture.variance, atol=0, rtol=0.06)
    assert mixture.expand([7]).sample([2]).unique().numel() == 2 * 7 * 5


@pytest.mark.parametrize("count", [1, 8])
def test_long_draws_are_the_mean_plus_their_mixed_rows(count):
    size = (1 << 20) + 77
    values = torch.randn(4, size, generator=rng())
    loc, rows = values[0], values[1:]
    draws = LowRankGaussian(loc, rows, torch.full((size,), 1e-14), 0.5).draw(count, rng(1))
    mixing = torch.randn(count, 3, generator=rng(1)).double()
    assert_close(draws, (loc + 0.5 * mixing @ rows.double()).float())


@pytest.mark.parametrize("rank", [0, 2, 7])
def test_colouring_and_whitening_follow_the_dense_covariance(rank):
    loc, rows, diagonal = torch.randn(5), torch.randn(rank, 5), torch.rand(5) + 0.1
    gaussian = LowRankGaussian(loc, rows, diagonal, 0.5)
    covariance = (diagonal.diag() + 0.25 * rows.T @ rows).double()
    root, noise = gaussian.root, torch.randn(3, 5).double()
    assert torch.allclose(root @ root.T, covariance, atol=1e-6)
    assert torch.allclose(gaussian.colour(noise), loc + noise @ root.T)
    assert torch.allclose(gaussian.whiten(gaussian.colour(noise)), noise)
    assert torch.allclose(gaussian.whiten_gradient(noise), noise @ root)
    assert torch.allclose(gaussian.log_volume, covariance.logdet() / 2, atol=1e-5)
    assert torch.allclose(gaussian.curvature, covariance.inverse().diagonal(), rtol=1e-5)


def test_a_badly_scaled_dense_root_is_held_exactly():
    root = torch.tensor([[1e4, 0, 0], [-1e-2, 1e-6, 0], [1, 1, 1]]).double()
    gaussian = LowRankGaussian.from_root(torch.zeros(3).double(), root)
    assert torch.allclose(
        gaussian.whiten(root.T) @ gaussian.whiten(root.T).T, torch.eye(3).double()
    )
    assert torch.allclose(gaussian.covariance_matrix, root @ root.T, rtol=1e-8)
