"""Collection: snapshots of SGD at a constant rate."""

import copy
from dataclasses import replace

import torch
from torch import Generator, Tensor

from ..core.gaussian import LowRankGaussian
from ..core.linalg import precise
from ..core.moments import RunningMoments
from ..models.target import Target
from .curvature import local_gaussian
from .monitor import Monitor
from .options import FitOptions
from .rates import automatic_rule
from .sgd import Descent
from .state import FitState, Info
from .steppers import ConstantRate, Stepper, WithNoise, chosen_stepper

#: Two hundred snapshots give each variance of the published estimator to about a tenth.
SNAPSHOTS = 200
#: The fewest and most steps between snapshots, around the time that SGD takes to forget its place.
SNAPSHOT_SPACING = (5, 25)
#: The first steps only spread the iterates out from the mode, so this share is not recorded.
SETTLING_SHARE = 0.1


@torch.no_grad()
def collect(
    target: Target, state: FitState, generator: Generator, options: FitOptions, monitor: Monitor
) -> tuple[FitState, Info]:
    """Record SGD with the user's optimiser, or else at rates that suit the local curvature."""
    total = options.num_snapshots or SNAPSHOTS
    if state.moments is not None and state.moments.count >= total:
        return state, {}
    fewest_steps, most_steps = SNAPSHOT_SPACING

    def gradients(points: Tensor) -> Tensor:
        return target.value_and_grad(points, state.params)[1][:, : target.size]

    def local() -> LowRankGaussian:
        return local_gaussian(gradients, precise(state.point), generator)

    def record(stepper: Stepper, start: FitState, every: int) -> FitState:
        descent = Descent(target, stepper, options.schedule, generator, monitor)
        moments = copy.deepcopy(start.moments) or RunningMoments(
            target.latents.layout, options.rank, sketch=options.sketch
        )
        moments.check_memory(start.point)
        return _snapshots(descent, replace(start, moments=moments), moments, total, every)

    if (stepper := chosen_stepper(options, state.point)) is not None:
        if not target.data.is_minibatch:
            stepper = WithNoise(stepper, local(), generator)
        return record(stepper, state, options.every or fewest_steps), {}

    rule = state.memo.get("rule") or automatic_rule(
        target, local(), state.params, options.precondition, generator
    )
    root, rates, noise = (tensor.to(state.point) for tensor in rule)
    # One snapshot for each time that SGD takes to forget where it was.
    memory = round(1 / rates.median().item()) * options.precondition * target.data.is_minibatch
    every = options.every or min(max(memory, fewest_steps), most_steps)
    state = replace(state, memo={**state.memo, "rule": [root, rates, noise]})
    return record(ConstantRate(root, rates, noise, generator), state, every), {}


def _snapshots(
    descent: Descent, state: FitState, moments: RunningMoments, total: int, every: int
) -> FitState:
    settling = 0 if moments.count else every * max(1, int(total * SETTLING_SHARE))
    descent.monitor.begin("collecting", settling + every * (total - moments.count))
    state = descent.advance(state, settling)
    while moments.count < total:
        state = descent.advance(state, every)
        moments.update(list(moments.layout.unflatten(state.point).values()))
        descent.monitor.keep(state)
    return state
