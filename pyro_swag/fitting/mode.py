"""The search for a mode, which copes with unstandardised data."""

from dataclasses import replace

import torch
from torch import Generator, Tensor

from ..core.linalg import precise
from ..models.target import Target
from .curvature import local_gaussian
from .lbfgs import minimise
from .monitor import Monitor
from .options import FitOptions
from .state import FitState, Info

#: L-BFGS evaluations in all, and the number of the first round. A well-posed model needs under 100.
MODE_EVALUATIONS, FIRST_ROUND = 200, 15
#: The search has arrived when a whole round gains fewer nats than this.
MODE_GAIN = 0.02
#: At a kink, such as a lasso's, the whitened gradient stays of order one. Above this mean square,
#: a round that gains nothing has stalled instead.
MODE_GRADIENT = 4.0
#: A width of fewer floating-point steps than this is taken for the neck of a funnel, and not
#: for a mode.
ROUNDING_STEPS = 8


@torch.no_grad()
def find_mode(
    target: Target, state: FitState, generator: Generator, options: FitOptions, monitor: Monitor
) -> tuple[FitState, Info]:
    """Rounds of L-BFGS on all the data, each in coordinates whitened where it begins.

    If they reach no mode the state keeps its point, since a funnel only narrows further down.
    """
    if not options.find_mode or state.reached_mode is not None:
        return state, {}
    monitor.begin("finding the mode", MODE_EVALUATIONS)
    size, evaluations = target.size, 0

    def evaluate(points: Tensor) -> tuple[Tensor, Tensor]:
        return target.value_and_grad(points[:, :size], points[:, size:])

    def gradients(points: Tensor) -> Tensor:
        return evaluate(points)[1]

    def objective(whitened: Tensor) -> tuple[float, Tensor]:
        nonlocal evaluations
        evaluations += 1
        monitor.advance()
        loss, gradient = evaluate(local.colour(whitened)[None])
        return loss.item(), local.whiten_gradient(gradient[0])

    local = local_gaussian(gradients, precise(torch.cat([state.point, state.params])), generator)
    origin = torch.zeros_like(local.loc)
    is_reached = False
    while (left := MODE_EVALUATIONS - evaluations) > 0 and not is_reached:
        known = objective(origin)
        length = min(max(FIRST_ROUND, evaluations), left)
        step, gain = minimise(objective, origin, length, MODE_GAIN**2, known)
        local = local.centred_at(local.colour(step))
        is_flat = known[1].square().mean().item() < MODE_GRADIENT
        is_reached = gain < MODE_GAIN and is_flat
        if not is_reached:
            local = local_gaussian(gradients, local.loc, generator, local)
    # Down a funnel, the density rises for ever, and only rounding stops the descent.
    resolution = ROUNDING_STEPS * torch.finfo(state.point.dtype).eps * local.loc.abs()
    is_reached = is_reached and bool((local.curvature.rsqrt() > resolution).all())
    if is_reached:
        point, params = local.loc.to(state.point).split([size, target.params_size])
        state = replace(state, point=point, params=params)
    return replace(state, reached_mode=is_reached), {}
