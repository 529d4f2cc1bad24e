"""Marginal quantiles of each site."""

from typing import Any

import torch
from torch import Tensor

from ..core.errors import SWAGError
from ..core.gaussian import LowRankGaussian
from ..models.contexts import seeded
from ..models.sites import Latents
from ..models.supports import is_elementwise

_DRAWS = 4000
_DRAWN_ELEMENTS = 1 << 26


def site_quantiles(posterior: Any, latents: Latents, quantiles: Any) -> dict[str, Tensor]:
    """Exact where a Gaussian passes through an elementwise transform, and else from draws."""
    mean = posterior.mean
    levels = torch.as_tensor(quantiles).to(mean).reshape(-1)
    if not ((levels > 0) & (levels < 1)).all():
        raise SWAGError(f"quantiles must lie strictly between 0 and 1, not {quantiles}.")
    result = {}
    if isinstance(posterior, LowRankGaussian):
        spread = torch.special.ndtri(levels)[:, None] * posterior.stddev
        above, below = latents.constrain(mean + spread), latents.constrain(mean - spread)
        for name, site in latents.sites.items():
            if is_elementwise(site.support):
                # An upper bound's transform is decreasing, which swaps the two sides.
                is_upper = (levels > 0.5).reshape(-1, *[1] * site.value.dim())
                pair = above[name], below[name]
                result[name] = torch.where(is_upper, torch.maximum(*pair), torch.minimum(*pair))
    if len(result) < len(latents.sites):
        for name, values in latents.constrain(repeatable_draws(posterior)).items():
            if name not in result:
                ranks = (levels * (len(values) - 1)).round().long()
                result[name] = values.sort(0).values[ranks]
    return {name: result[name] for name in latents.sites}


def repeatable_draws(posterior: Any) -> Tensor:
    """The same draws at every call, from a stream of their own."""
    count = max(100, min(_DRAWS, _DRAWN_ELEMENTS // posterior.event_shape[0]))
    with seeded(0, posterior.mean.device):
        return posterior.sample((count,))
