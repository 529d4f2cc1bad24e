"""The warm-up: SGD from the start toward the posterior."""

from dataclasses import replace

import torch
from torch import Generator

from ..core.errors import DivergenceError
from ..models.target import Target
from .monitor import Monitor
from .options import FitOptions
from .sgd import Descent
from .state import FitState, Info
from .steppers import Adam, chosen_stepper

#: Adam at this rate travels about 20 units in these steps, enough for standardised data. On other
#: data, the search for the mode goes the rest of the way.
WARMUP_STEPS, WARMUP_RATE = 500, 0.05
#: A NaN is passed on from step to step, so SGD looks for one only this often.
STEPS_PER_CHECK = 50


def warmup_length(options: FitOptions) -> int:
    return WARMUP_STEPS if options.warmup_steps is None else options.warmup_steps


@torch.no_grad()
def optimise(
    target: Target, state: FitState, generator: Generator, options: FitOptions, monitor: Monitor
) -> tuple[FitState, Info]:
    """Move the latents and the model's parameters with the user's optimiser, or else Adam."""
    total, first = warmup_length(options), state
    if state.moments is not None or state.step >= total:
        return state, {}
    monitor.begin("warm-up", total - state.step)
    point = torch.cat([state.point, state.params])
    chosen = chosen_stepper(options, point)
    falling = None if chosen else lambda step: min(1.0, 2 - 2 * step / total)
    stepper = chosen or Adam(point, WARMUP_RATE)
    descent = Descent(target, stepper, options.schedule or falling, generator, monitor)
    try:
        while state.step < total:
            count = min(STEPS_PER_CHECK, total - state.step)
            state = descent.advance(state, count, moves_params=True)
            monitor.keep(state)
    except DivergenceError:
        if chosen or not options.find_mode:
            raise
        # Steps of a fixed size overflow where a predictor is huge. The search for the mode scales
        # its steps and rejects those that fail, so it takes over from the start.
        return replace(first, step=total), {}
    return state, {}
