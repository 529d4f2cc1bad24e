"""Training through every window, and choosing the one that predicts held-out rows best."""

from dataclasses import replace
from typing import Any

import torch

from ...core.estimators import scaled_gaussian
from ...core.moments import RunningMoments
from ...models.target import Target
from ..monitor import Monitor
from ..options import FitOptions
from ..state import FitState, Info
from .descent import Descent
from .held_out import is_better
from .plan import Plan
from .windows import Window, first_scales

#: A window's start, snapshots and scores, in a form that a checkpoint can hold.
Candidate = dict[str, Any]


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
        if window.snapshots:
            memo["best"] = _better(memo.get("best"), _scored(state, options), window, plan)
        state = replace(state, memo=memo)
    best = dict(state.memo["best"])
    moments = RunningMoments.from_state(best.pop("moments"))
    memo = {**state.memo, "best": best, "mean_params": best["mean_params"], "is_trained": True}
    return replace(state, moments=moments, memo=memo), {}


def _better(best: Candidate | None, new: Candidate, window: Window, plan: Plan) -> Candidate:
    """The last window is the default, so an earlier one must beat it by more than a few rows."""
    if best is None:
        return new
    stays = best["densities"].mean() > new["densities"].mean()
    if window == plan.windows[-1]:
        stays = stays and is_better(best["densities"], new["densities"])
    return best if stays else new


def _scored(state: FitState, options: FitOptions) -> Candidate:
    """The window that has just ended, with each held-out observation's log density."""
    assert state.moments is not None
    plan, origin, params = state.plan, state.memo["origin"], state.memo["mean_params"]
    found = {**origin, "moments": state.moments.state(), "mean_params": params}
    if sum(window.snapshots > 0 for window in plan.windows) == 1:
        return found
    scales = first_scales(plan.windows[origin["window"]], options)
    draws = plan.held_out.draws(scaled_gaussian(state.moments, *scales))
    if options.calibrate:
        return {**found, "densities": plan.held_out.with_best_noise(draws, params)}
    return {**found, "densities": plan.held_out.log_densities(draws, params, {})}
