"""Choosing the width of a network's Gaussian, and its noise scales, on held-out rows."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...core.errors import DivergenceError, warn
from ...core.estimators import PUBLISHED_SCALES, scaled_gaussian
from ...core.gaussian import LowRankGaussian
from ...core.scale_search import Scales, search_scales
from ...models.target import Target
from ..monitor import Monitor
from ..options import FitOptions
from ..state import FitState, Info
from .held_out import HeldOut


def tune(
    target: Target,
    state: FitState,
    generator: torch.Generator,
    options: FitOptions,
    monitor: Monitor,
) -> tuple[FitState, Info]:
    """Put the result of `choose_width` in the memo, as ``"tuning"``."""
    if "tuning" not in state.memo:
        assert state.moments is not None
        gaussian_at, params = partial(scaled_gaussian, state.moments), state.memo["mean_params"]
        published = PUBLISHED_SCALES["swag"]
        tuning = choose_width(state.plan.held_out, gaussian_at, published, params, monitor)
        state = replace(state, memo={**state.memo, "tuning": tuning})
    scales, scores = state.memo["tuning"]["scales"], state.memo["tuning"]["scores"]
    info = {"calibration": "held_out", "scales": list(scales), "held_out": scores}
    return state, info if scores else {}


def choose_width(
    held_out: HeldOut | None,
    gaussian_at: Callable[..., LowRankGaussian],
    start: Scales,
    params: Tensor,
    monitor: Monitor,
) -> dict[str, Any]:
    """The best ``"scales"`` for `gaussian_at`, the noise ``"shifts"``, and their ``"scores"``."""
    if held_out is None:
        warn(
            "No rows could be held out of these data, so the guide's width was not chosen, and may "
            "be far off. Pass validation=(x, y), or give the model its rows as tensor arguments."
        )
        return {"scales": start, "shifts": {}, "scores": {}}

    def losses(scales: Scales) -> Tensor:
        monitor.advance()
        return -held_out.log_densities(held_out.draws(gaussian_at(*scales)), params, shifts)

    monitor.begin("choosing the width")
    draws = held_out.draws(gaussian_at(*start))
    untuned = held_out.log_densities(draws, params, {})
    shifts = held_out.with_best_noise(draws, params)[1]
    choice = search_scales(losses, start)
    if not math.isfinite(choice.loss):
        raise DivergenceError(
            "The held-out log density is not finite at any width. Check the rows for NaN, and "
            "for values that the likelihood cannot produce."
        )
    densities, shifts = held_out.with_best_noise(
        held_out.draws(gaussian_at(*choice.scales)), params
    )
    scores = {"chosen": densities.mean().item(), "published": untuned.mean().item()}
    return {"scales": choice.scales, "shifts": shifts, "scores": scores}
