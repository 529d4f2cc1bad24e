import math

import pytest
import torch

from pyro_swag.core.errors import import_arviz
from pyro_swag.core.gaussian import LowRankGaussian
from pyro_swag.fitting.geometry import best_centring, fitted_axes, fitted_taper, widest_spread
from pyro_swag.fitting.hmc import mixing_of, spread_ess
from pyro_swag.models.noncentring import Elements


def test_the_metric_is_a_gaussians_covariance_whatever_the_points():
    root = torch.randn(6, 6, dtype=torch.float64) * torch.logspace(-2, 2, 6)[:, None]
    covariance = root @ root.T
    points = 3 + torch.rand(200, 6, dtype=torch.float64) @ root.T
    axes = fitted_axes(points, points @ covariance.inverse())
    found = root.inverse() @ LowRankGaussian.from_axes(points[0], *axes).root
    assert torch.allclose(torch.linalg.svdvals(found), torch.ones(6).double(), atol=0.02)


def test_a_large_metric_finds_a_wide_and_a_narrow_direction():
    wide, narrow = torch.linalg.qr(torch.randn(400, 2, dtype=torch.float64)).Q.T
    root = torch.eye(400) + 9 * wide.outer(wide) - 0.9 * narrow.outer(narrow)
    noise = torch.randn(600, 400, dtype=torch.float64)
    axes = fitted_axes(noise @ root, noise @ root.inverse())
    widths = torch.linalg.svdvals(root.inverse() @ LowRankGaussian.from_axes(wide, *axes).root)
    assert widths.max() / widths.min() < 4  # It was 100.
    assert widest_spread(noise @ root) == pytest.approx(10, rel=0.15)


def test_each_element_is_centred_as_far_as_its_own_data_pin_it():
    precision = torch.tensor([0.0, 1.0, 1e3], dtype=torch.float64)
    log_scale = 0.3 * torch.randn(4000, 1, dtype=torch.float64).expand(-1, 3)
    curvature = precision + (-2 * log_scale).exp()
    x = torch.randn_like(curvature) / curvature.sqrt()
    elements = Elements(torch.zeros_like(x), log_scale, x / log_scale.exp())
    centring = best_centring(elements, torch.ones_like(precision), curvature * x, precision < 0)
    assert torch.allclose(centring, precision / (1 + precision), atol=0.11)


def test_mixing_is_that_of_an_autoregression_and_notices_unequal_chains():
    points = torch.randn(16, 400, 2)
    for number in range(1, 400):
        points[:, number, 1] = 0.5 * points[:, number - 1, 1] + 0.75**0.5 * points[:, number, 1]
    mixing = mixing_of(points)
    assert mixing.ess == pytest.approx(6400 / 3, rel=0.2) and mixing.reaches(400)
    points[:8, :, 0] *= 3  # The means still agree.
    assert not mixing_of(points).reaches(1) and mixing_of(points).slowest == 0
    assert not mixing_of(torch.ones(16, 400, 1)).reaches(1)
    assert mixing_of(points[:, :3]).r_hat == math.inf


def test_heavy_tails_leave_an_sd_less_sure():
    normal = torch.randn(400, 100)
    assert spread_ess(normal) == pytest.approx(40_000, rel=0.2)
    # A Laplace distribution's squares have two and a half times the relative variance.
    laplace = torch.distributions.Laplace(0.0, 1.0).sample((400, 100))
    both = torch.stack([normal, laplace, torch.ones_like(normal)], 2)
    assert spread_ess(both) == pytest.approx(16_000, rel=0.2)


def test_mixing_is_arvizs_where_only_one_tail_is_sticky():
    import xarray

    points = torch.randn(8, 301, 1)
    for number in range(1, 301):
        stays = (points[:, number - 1] < -1.8) & (torch.rand(8, 1) < 0.8)
        points[:, number] = (points[:, number - 1] - 1e-4).where(stays, points[:, number])
    arviz, draws = (
        import_arviz(),
        xarray.Dataset({"x": (("chain", "draw"), points[..., 0].numpy())}),
    )
    tail = float(arviz.ess(draws, method="tail", prob=(0.05, 0.95))["x"])
    assert tail < 0.8 * float(arviz.ess(draws, method="bulk")["x"])
    assert mixing_of(points).ess == pytest.approx(tail, rel=0.03)
    assert mixing_of(points).r_hat == pytest.approx(float(arviz.rhat(draws)["x"]), abs=1e-3)


def test_a_taper_recovers_a_conjugate_latents_mean_and_width():
    log_noise = torch.randn(1000, 1, dtype=torch.float64)

    def loss(points):
        """x ~ N(0, 1) is observed as 2, with this noise."""
        points = points.detach().requires_grad_()
        s, x = points.T
        losses = s + (x**2 + (x - 2) ** 2 * (-2 * s).exp()) / 2
        return losses.detach(), torch.autograd.grad(losses.sum(), points)[0]

    variance = (2 * log_noise).sigmoid()
    points = torch.cat([log_noise, 2 * (1 - variance) + variance.sqrt() * torch.randn(1000, 1)], 1)
    taper, _ = fitted_taper(points, loss(points)[1], torch.tensor([True, False]))
    found = [float(part.flatten()[1]) for part in taper[1:]]
    assert found == pytest.approx([1, 0, 2, -2], abs=0.15)
    z = taper.inverse(points[:5]).requires_grad_()
    torch.testing.assert_close(taper(z), points[:5])
    losses, gradients = taper.pulled_back(loss)(z.detach())
    for column, step in enumerate(1e-6 * torch.eye(2, dtype=torch.float64)):
        slopes = (taper.pulled_back(loss)(z.detach() + step)[0] - losses) / 1e-6
        torch.testing.assert_close(slopes, gradients[:, column], atol=1e-3, rtol=1e-3)


def test_a_taper_builds_no_wall_beyond_the_draws():
    """Each of 60 non-centred effects, with strong data, is (2 + noise) over a narrow scale."""
    log_scale, noise = 0.15 * torch.randn(300, 1).double(), torch.randn(300, 60).double()
    points = torch.cat([log_scale, (2 + 0.4 * noise) / log_scale.exp()], 1)
    gradients = torch.cat([log_scale / 0.15**2, noise / 0.4 * log_scale.exp()], 1)
    gradients *= (0.5 * torch.randn(300, 61)).exp()  # As the other latents would blur them.
    gradients[:, 1:] *= (3 * log_scale).exp()
    taper, _ = fitted_taper(points, gradients, torch.arange(61) == 0)
    far = torch.tensor([[-0.9], [0.9]]).double()  # Six sds out.
    ridge, near = torch.cat([far, 2 / far.exp().expand(2, 60)], 1), taper.inverse(points)
    assert ((taper.inverse(ridge) - near.mean(0)) / near.std(0))[:, 1:].abs().max() < 4
