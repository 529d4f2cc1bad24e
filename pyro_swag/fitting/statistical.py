"""The recipe for statistical models."""

import time
from dataclasses import replace
from typing import NamedTuple

from torch import Generator, Tensor

from ..core.gaussian import LowRankGaussian
from ..models.target import Target
from .assess import assess
from .calibrate import calibrate
from .check import check
from .collect import collect
from .mode import find_mode
from .monitor import Monitor
from .optimise import optimise
from .options import FitOptions
from .report import FitReport
from .result import Result
from .state import FitState


def staged(stages, start=None):
    def recipe(target, options, generator, monitor, resume):
        began, info = time.perf_counter(), {}
        state = start or FitState(target.start, target.params)
        if resume is not None:
            state = FitState.from_state(resume)
            point, params = state.point.to(target.start), state.params.to(target.start)
            state = replace(state, point=point, params=params)
        monitor.keep(state)
        for stage in stages:
            before = state
            state, more = stage(target, state, generator, options, monitor)
            info |= more
            if has_collected := state.moments is not before.moments:
                info["collection_seconds"] = time.perf_counter() - began
            monitor.keep(state, is_due=has_collected)
        fields = {"converged": bool(state.reached_mode), "reached_mode": state.reached_mode}
        report = FitReport(**fields | info, steps=state.step)
        return Result(state.moments, state.gaussian, report, serving=state.serving), state.params

    return recipe


def fit_statistical(target, options, generator, monitor, resume):
    last = (calibrate, assess, check) if options.calibrate else (assess,)
    stages = (optimise, find_mode, collect, *last)
    return staged(stages)(target, options, generator, monitor, resume)


def calibration_from(state):
    return staged((calibrate, assess, check), state)


class Mode(NamedTuple):
    point: Tensor
    params: Tensor
    is_reached: bool


def highest_mode(
    target: Target,
    generator: Generator,
    monitor: Monitor,
    steps: int | None = None,
    lr: float | None = None,
) -> Mode:
    """The highest mode that the trajectories reach. Down a funnel, none is reached."""
    state, options = FitState(target.start, target.params), FitOptions(warmup_steps=steps, lr=lr)
    for stage in (optimise, find_mode):
        state, _ = stage(target, state, generator, options, monitor)
    return Mode(state.point, state.params, bool(state.reached_mode))


def main_gaussian(
    target: Target, generator: Generator, monitor: Monitor, rank: int
) -> tuple[LowRankGaussian, Tensor, bool]:
    """The Gaussian of highest ELBO, the model's parameters, and whether the climb converged."""
    recipe = staged((optimise, find_mode, collect, calibrate))
    result, params = recipe(target, FitOptions(rank=rank), generator, monitor, None)
    return result.gaussian, params, result.report.converged
