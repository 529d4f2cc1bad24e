"""Training through every window, and choosing the one that predicts held-out rows best."""

from dataclasses import replace
from typing import Any

import torch

from ...core.estimators import PUBLISHED_SCALES, scaled_gaussian
from ...core.moments import RunningMoments
from ...models.target import Target
from ..monitor import Monitor
from ..options import FitOptions
from ..state import FitState, Info
from .descent import Descent
from .plan import Plan


def train(
    target: Target,
    state: FitState,
    generator: torch.Generator,
    options: FitOptions,
    monitor: Monitor,
) -> tuple[FitState, Info]:
    """End with the chosen window's snapshots. The memo's ``"best"`` says where that began."""
    plan: Plan = state.plan
    if state.memo.get("is_trained"):
        return state, {}
    layout = target.latents.layout
    RunningMoments(layout, options.rank, sketch=options.sketch).check_memory(state.point)
    descent = Descent(plan.trial, plan, generator, options, monitor)
    monitor.begin("training", plan.windows[-1].stop)
    monitor.advance(state.step)
    for number in range(state.memo.get("windows_done", 0), len(plan.windows)):
        window = plan.windows[number]
        if state.step == window.start:
            origin = {"window": number, "point": state.point, "params": state.params}
            state = replace(state, memo={**state.memo, "origin": origin})
        state = descent.run(state, window, state.step - window.start)
        memo = {**state.memo, "windows_done": number + 1}
        if window.count:
            candidate = _scored(state, options)
            if "best" not in memo or candidate["score"] > memo["best"]["score"]:
                memo["best"] = candidate
        state = replace(state, memo=memo)
    best = dict(state.memo["best"])
    moments = RunningMoments.from_state(best.pop("moments"))
    memo = {**state.memo, "best": best, "mean_params": best["mean_params"], "is_trained": True}
    return replace(state, moments=moments, memo=memo), {}


def _scored(state: FitState, options: FitOptions) -> dict[str, Any]:
    """The window that has just ended, with its held-out log density at the published width."""
    assert state.moments is not None
    held_out, params, score = state.plan.held_out, state.memo["mean_params"], 0.0
    if held_out is not None:
        draws = held_out.draws(scaled_gaussian(state.moments, *PUBLISHED_SCALES["swag"]))
        if options.calibrate:
            score = held_out.with_best_noise(draws, params)[0].mean().item()
        else:
            score = held_out.log_densities(draws, params, {}).mean().item()
    found = {"score": score, "moments": state.moments.state(), "mean_params": params}
    return {**state.memo["origin"], **found}
