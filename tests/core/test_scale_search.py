import math

import pytest
import torch

from pyro_swag.core.scale_search import search_scales

PUBLISHED = (0.5, 0.5)


def normal_rows(count, *sds):
    noise = torch.randn(count, len(sds), generator=torch.Generator().manual_seed(0))
    return noise / noise.square().mean(0).sqrt() * torch.tensor(sds)


def normal_losses(rows, floor=0.0):
    def losses(scales):
        variance = torch.tensor(scales) + floor
        return (rows.square() / variance + variance.log()).sum(1) / 2

    return losses


@pytest.mark.parametrize("variances", [(8.0, 8.0), (1 / 32, 4.0), (1 / 128, 1 / 128)])
def test_the_variances_that_made_the_rows_are_found(variances):
    rows = normal_rows(2000, *map(math.sqrt, variances))
    choice = search_scales(normal_losses(rows), PUBLISHED)
    assert choice.scales == variances and not choice.wants_no_width
    assert choice.loss == pytest.approx(1 + math.log(math.prod(variances)) / 2)


@pytest.mark.parametrize(("count", "expected"), [(4, PUBLISHED), (4000, (0.25, 0.25))])
def test_the_same_gain_counts_only_on_enough_rows(count, expected):
    rows = normal_rows(count, 0.57, 0.57)
    choice = search_scales(normal_losses(rows), PUBLISHED)
    assert choice.tried[0.25, 0.25] < choice.tried[PUBLISHED]
    assert choice.scales == expected


def test_a_negligible_gain_is_not_taken_however_consistent():
    choice = search_scales(lambda scales: torch.full((100,), 1e-5 * sum(scales)), PUBLISHED)
    assert choice.scales == PUBLISHED and not choice.wants_no_width


def test_rows_that_want_no_width_are_reported():
    choice = search_scales(normal_losses(normal_rows(2000, 1.0, 1.0), floor=1.0), PUBLISHED)
    assert choice.wants_no_width
    assert 0.5 / 100 < min(choice.scales) <= max(choice.scales) < 0.5


def test_overflowing_scales_are_escaped_and_a_zero_scale_stays():
    def losses(scales):
        return torch.full((3,), math.nan if scales[0] > 0.01 else -math.log(scales[0]))

    assert search_scales(losses, (1.0, 0.0)).scales == (1 / 128, 0.0)
    assert search_scales(lambda _: torch.full((3,), math.nan), PUBLISHED).loss == math.inf
    assert search_scales(lambda _: torch.ones(3), (0.0, 0.0)).tried == {(0.0, 0.0): 1.0}


def test_one_scale_is_found_from_a_plateau():
    losses = normal_losses(normal_rows(2000, 1.0))
    assert search_scales(lambda s: losses(s if s[0] < 64 else (64.0,)), (1024.0,)).scales == (1.0,)
