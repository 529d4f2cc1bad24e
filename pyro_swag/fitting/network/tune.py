"""Choosing the width of a network's Gaussian, and its noise scales, on held-out rows."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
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
from .held_out import HeldOut, is_clearly_better
from .windows import first_scales


def tune(
    target: Target,
    state: FitState,
    generator: torch.Generator,
    options: FitOptions,
    monitor: Monitor,
) -> tuple[FitState, Info]:
    """Put the result of `choose_width` in the memo, as ``"tuning"``."""
    held_out, params = state.plan.held_out, state.memo["mean_params"]
    if "tuning" not in state.memo:
        assert state.moments is not None
        gaussian_at = partial(scaled_gaussian, state.moments)
        start = first_scales(state.plan.windows[state.memo["best"]["window"]], options)
        tuning = choose_width(held_out, gaussian_at, start, params, monitor)
        if held_out is not None:
            draws = held_out.draws(gaussian_at(*PUBLISHED_SCALES["swag"]))
            tuning["published"] = held_out.log_densities(draws, params, {}).mean().item()
        state = replace(state, memo={**state.memo, "tuning": tuning})
    if held_out is None:
        return state, {}
    tuning = state.memo["tuning"]
    scores = {"chosen": tuning["score"], "published": tuning["published"]}
    return state, {"calibration": "held_out", "scales": [*tuning["scales"]], "held_out": scores}


def choose_width(
    held_out: HeldOut | None,
    gaussian_at: Callable[..., LowRankGaussian],
    start: Scales,
    params: Tensor,
    monitor: Monitor,
) -> dict[str, Any]:
    """The best ``"scales"`` for `gaussian_at`, their ``"score"``, and the best ``"noise"``."""
    if held_out is None:
        warn(
            "No rows could be held out of these data, so the guide's width was not chosen, and may "
            "be far off. Pass validation=(x, y), or give the model its rows as tensor arguments."
        )
        return {"scales": start, "noise": {}}

    @cache
    def losses(scales: Scales) -> Tensor:
        monitor.advance()
        return -held_out.log_densities(held_out.draws(gaussian_at(*scales)), params, shifts)

    monitor.begin("choosing the width")
    # With too little noise, the search would widen the weights to stand in for it.
    shifts = held_out.best_shifts(held_out.draws(gaussian_at(*start)), params)
    choice = search_scales(losses, start)
    if not math.isfinite(choice.loss):
        raise DivergenceError(
            "The held-out log density is not finite at any width. Check the rows for NaN, and "
            "for values that the likelihood cannot produce."
        )
    scales = choice.scales if is_clearly_better(-losses(choice.scales), -losses(start)) else start
    noise = held_out.best_noise(gaussian_at(*scales), params)
    return {"scales": scales, "noise": noise, "score": -losses(scales).mean().item()}
