"""Steps of SGD on a target's minibatches."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Generator, Tensor

from ..core.errors import DivergenceError
from ..models.target import Target
from .monitor import Monitor
from .state import FitState
from .steppers import Stepper


class Descent:
    """An update rule, its schedule, and a stream of minibatches."""

    def __init__(
        self,
        target: Target,
        stepper: Stepper,
        schedule: Callable[[int], float] | None,
        generator: Generator,
        monitor: Monitor,
    ) -> None:
        self.target, self.stepper, self.monitor = target, stepper, monitor
        self.schedule = schedule or (lambda step: 1.0)
        self.batches = target.data.stream(generator)

    def advance(self, state: FitState, count: int, moves_params: bool = False) -> FitState:
        """The state `count` steps later."""
        size = self.target.size
        both = torch.cat([state.point, state.params])
        point, params, moving = both[:size], both[size:], both if moves_params else both[:size]
        is_partial = len(moving) < len(both)
        for step in range(state.step, state.step + count):
            gradient = self.target.gradient(point, params, next(self.batches))
            self.stepper.step(
                moving, gradient[:size] if is_partial else gradient, self.schedule(step)
            )
        if not math.isfinite(both.sum().item()):
            raise self._diverged(point, state.step)
        self.monitor.advance(count)
        return replace(state, point=point, params=params, step=state.step + count)

    def _diverged(self, point: Tensor, step: int) -> DivergenceError:
        bad = (~point.isfinite()).nonzero()
        what = "a parameter of the model"
        if len(bad):
            what = f"'{self.target.latents.layout.name_at(int(bad[0]))}'"
        return DivergenceError(
            f"The fit diverged after step {step}: {what} became NaN or infinite. The guide is "
            "unchanged. Lower the learning rate (lr=), standardise the data, or start elsewhere "
            "with init_loc_fn."
        )
