"""Running SGD through a window, and collecting its snapshots."""

import math
from dataclasses import replace

import torch
from pyro.optim import PyroLRScheduler
from torch import Tensor

from ...core.errors import DivergenceError
from ...core.moments import RunningMoments
from ...core.threads import uninterrupted
from ...models.target import Target
from ..monitor import Monitor
from ..options import FitOptions
from ..state import FitState
from ..steppers import UserOptimizer
from .plan import Plan
from .windows import RATES, Window

#: A weight's typical size is at least this share of its distance from its start. Steps then grow
#: from window to window, and the last layer reaches targets in the thousands.
TRAVEL_SHARE = 0.1
#: Adam's second moment forgets this share a step (Kingma and Ba, 2015). With a short memory, the
#: prior would erase a weight between the rare batches that use it.
FORGETTING = 0.001
#: Adam's momentum, from the same paper.
MOMENTUM = 0.9
#: A new optimiser's rate rises over this many steps, while it learns the size of the gradients.
RAMP_STEPS = 10
#: Steps between looks for divergence, and between states that Ctrl-C can leave.
STEPS_PER_CHECK = 25


class ScaledAdam:
    """Adam whose rate for each coordinate is a multiple of `units`.

    Its steps do not depend on the scale of the loss, which a noise scale changes as it is learned.
    """

    def __init__(self, units: Tensor) -> None:
        self.units, self.count = units, 0
        self.first, self.second, self._work = (torch.zeros_like(units) for _ in range(3))

    def step(self, point: Tensor, gradient: Tensor, factor: float) -> None:
        self.count += 1
        # Weights of 1/count at first do the work of bias correction.
        self.first.lerp_(gradient, max(1 - MOMENTUM, 1 / self.count))
        weight = max(FORGETTING, 1 / self.count)
        self.second.mul_(1 - weight).addcmul_(gradient, gradient, value=weight)
        root = torch.sqrt(self.second, out=self._work).add_(1e-12)
        rate = factor * min(1.0, self.count / RAMP_STEPS)
        point.addcmul_(torch.div(self.first, root, out=root), self.units, value=-rate)


class Descent:
    """SGD on the loss of one row, with the optimiser that the options ask for.

    A prior's own scale stays where it starts. Trained with the weights, it would follow them to
    zero, where their joint density is unbounded.
    """

    def __init__(
        self,
        target: Target,
        plan: Plan,
        generator: torch.Generator,
        options: FitOptions,
        monitor: Monitor,
    ) -> None:
        self.target, self.plan, self.options, self.monitor = target, plan, options, monitor
        self._stream = target.data.stream(generator)
        self._stepper: ScaledAdam | UserOptimizer | None = None

    @torch.no_grad()
    def run(self, state: FitState, window: Window, done: int) -> FitState:
        """The state at the end of `window`, of which `state` has taken `done` steps.

        The parameters have no snapshots, so the memo holds their mean, as ``"mean_params"``.
        """
        size, point = self.target.size, torch.cat([state.point, state.params])
        restarts = self._stepper is None or window.rate == RATES[0]
        if self.options.optim is None and restarts:
            # Gradients can fall a thousandfold while a noise scale grows to suit the data, and an
            # Adam that remembered the first ones would hardly move again.
            self._stepper = ScaledAdam(self._units(point - state.memo["first"]))
        while done < window.length:
            taken = max(0, done - window.settling) // window.every
            due = window.settling + (taken + 1) * window.every
            stop = min(due, window.length, done + STEPS_PER_CHECK)
            for step in range(window.start + done, window.start + stop):
                self._step(point, step, window.rate)
            # A NaN is passed on from step to step, so one look after several is enough.
            if not math.isfinite(point.sum().item()):
                raise self._diverged(point, state.step)
            with uninterrupted():
                latents, params = point.clone().split([size, len(point) - size])
                state = replace(state, point=latents, params=params, step=state.step + stop - done)
                if stop == due:
                    state = self._with_snapshot(state, taken)
                self.monitor.keep(state)
            self.monitor.advance(stop - done)
            done = stop
        return state

    def _step(self, point: Tensor, step: int, rate: float) -> None:
        options, size = self.options, self.target.size
        gradient = self.target.gradient(point[:size], point[size:], next(self._stream))
        gradient = gradient / self.target.data.num_rows
        for place in self.plan.architecture.of_priors.values():
            gradient[place] = 0
        factor = options.schedule(step) if options.schedule else 1.0
        if options.optim is None:
            factor *= options.lr or (RATES[1] if options.schedule else rate)
        is_first = self._stepper is None
        stepper = self._stepper = self._stepper or UserOptimizer(options.optim, point, options.lr)
        stepper.step(point, gradient, factor)
        if is_first and isinstance(options.optim, PyroLRScheduler):
            assert isinstance(stepper, UserOptimizer)
            for _ in range(step):  # A new scheduler must catch up.
                options.optim.optim_objs[stepper.parameter].step()

    def _units(self, travel: Tensor) -> Tensor:
        """A weight that has come a long way is larger than its layer suggested."""
        if self.options.lr:
            return torch.ones_like(travel)
        return self.plan.units.maximum(TRAVEL_SHARE * travel.abs())

    def _with_snapshot(self, state: FitState, taken: int) -> FitState:
        layout, options, moments = self.target.latents.layout, self.options, state.moments
        if not taken or moments is None:
            moments = RunningMoments(layout, options.rank, sketch=options.sketch)
        moments.update([*layout.unflatten(state.point).values()])
        mean = state.memo.get("mean_params", state.params).lerp(state.params, 1 / (taken + 1))
        return replace(state, moments=moments, memo={**state.memo, "mean_params": mean})

    def _diverged(self, point: Tensor, step: int) -> DivergenceError:
        bad = (~point[: self.target.size].isfinite()).nonzero()
        layout = self.target.latents.layout
        what = f"'{layout.name_at(int(bad[0]))}'" if len(bad) else "a parameter of the model"
        return DivergenceError(
            f"The fit diverged after step {step}: {what} became NaN or infinite. The guide is "
            "unchanged. Check the data for NaN, standardise them, or lower the learning rate (lr=)."
        )
