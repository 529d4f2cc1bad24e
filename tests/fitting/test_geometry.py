import math

import pytest
import torch

from pyro_swag.core.gaussian import LowRankGaussian
from pyro_swag.fitting.convergence import mixing_of, spread_ess
from pyro_swag.fitting.geometry import best_centring, fitted_axes, widest_spread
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
    centring = best_centring(elements, torch.ones_like(precision), curvature * x)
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
