"""The SGD run of a fit: warm-up, the search for the mode, then collection at a constant rate."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..core.errors import DivergenceError
from ..core.interrupts import uninterrupted
from ..core.layout import FlatLayout
from ..core.linalg import precise
from ..core.moments import RunningMoments
from ..models.potential import Potential
from .mode import Mode, equilibrate, find_mode, local_root
from .options import FitOptions
from .steppers import Adam, ConstantRate, Stepper, UserOptimizer, WithNoise, automatic_stepper

_WARMUP_RATE = 0.05
_STEPS_PER_CHECK = 50
_RETRIES = 5


@dataclass
class Progress:
    """How far a run has come: all that is needed to continue it.

    Attributes:
        point: The latents, then the model's parameters.
        step: SGD steps taken.
        reached_mode: None until the search for the mode has run, and if it is turned off.
        rule: The automatic update rule's tensors, so that a resumed run keeps its rates.
        moments: The snapshots of all the latents.
    """

    point: Tensor
    fingerprint: list[float]
    moments: RunningMoments
    step: int = 0
    is_warm: bool = False
    reached_mode: bool | None = None
    rule: list[Tensor] | None = None

    def state(self) -> dict[str, Any]:
        return {**vars(self), "moments": self.moments.state()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Progress":
        moments = RunningMoments.from_state(state["moments"])
        return cls(**{**state, "point": state["point"].clone(), "moments": moments})


class Trajectory:
    """Runs SGD on a potential, from the start or from saved `Progress`.

    Attributes:
        mode: The mode and the curvature there, once the warm-up has ended.
    """

    def __init__(
        self,
        potential: Potential,
        options: FitOptions,
        progress: Progress | None = None,
        on_checkpoint: Callable[[], None] | None = None,
    ) -> None:
        self.potential, self.options, self.on_checkpoint = potential, options, on_checkpoint
        start = torch.cat([potential.start, potential.get_params()])
        self.progress = progress or Progress(
            start, potential.data.fingerprint(), self._no_moments()
        )
        self.progress.point = self.progress.point.to(start)
        self.stream = potential.data.stream()
        self.mode: Mode | None = None
        self._checkpointed = self.progress.step

    @torch.no_grad()
    def run(self, bar: tqdm) -> None:
        potential, progress, size = self.potential, self.progress, self.potential.size
        potential.set_params(progress.point[size:])
        if not progress.is_warm:
            self.warm_up(bar)
        if self.mode is None or potential.params_size:
            centre = precise(progress.point[:size])
            root = local_root(self._latent_gradients, centre)
            self.mode = Mode(centre, root, bool(progress.reached_mode))
        self._collect(bar, self.mode)

    @torch.no_grad()
    def warm_up(self, bar: tqdm) -> None:
        """Bring `progress.point` to the mode, or as far as SGD gets if there is none."""
        options, progress = self.options, self.progress
        bar.reset(options.warmup_steps)
        bar.set_description("warm-up")
        bar.update(progress.step)
        if (stepper := self._chosen_stepper(progress.point)) is not None:
            self._descend(stepper, options.schedule or (lambda step: 1.0), bar)
        else:
            self._descend_automatically(bar)
        self.potential.set_params(progress.point[self.potential.size :])
        if options.find_mode:
            bar.set_description("finding the mode")
            budget = min(max(20_000 // len(self.potential.data.epoch), 20), 400)
            mode = find_mode(self.potential, progress.point, budget)
            progress.reached_mode = mode.is_reached
            # Without a mode to find, a network only overfits, and a funnel only narrows.
            if mode.is_reached:
                self.mode, progress.point = mode, mode.point.to(progress.point)
            self.potential.set_params(progress.point[self.potential.size :])
        progress.is_warm = True

    def _descend(self, stepper: Stepper, schedule: Callable[[int], float], bar: tqdm) -> None:
        while (remaining := self.options.warmup_steps - self.progress.step) > 0:
            count = min(_STEPS_PER_CHECK, remaining)
            self._advance(stepper, self.progress.point, count, schedule, bar)
            self._checkpoint_if_due()

    def _descend_automatically(self, bar: tqdm) -> None:
        """Adam, whose rate falls to zero over the second half."""
        progress, size, total = self.progress, self.potential.size, self.options.warmup_steps
        schedule = self.options.schedule or (lambda step: min(1.0, 2 - 2 * step / total))
        start, first_step = progress.point.clone(), progress.step
        try:
            self._descend(Adam(start, _WARMUP_RATE), schedule, bar)
        except DivergenceError:
            # A step of fixed size overflows where a predictor is huge, so follow the curvature.
            progress.point, progress.step = start, first_step
            self.potential.set_params(start[size:])
            units = torch.full_like(start, 0.1)
            units[:size] = equilibrate(self._latent_gradients, precise(start[:size])).clamp_max(1)
            self._descend(Adam(start, _WARMUP_RATE, units), schedule, bar)

    def _latent_gradients(self, points: Tensor) -> Tensor:
        return self.potential.full(points)[1][:, : self.potential.size]

    def _collect(self, bar: tqdm, mode: Mode) -> None:
        options, progress, data = self.options, self.progress, self.potential.data
        point = progress.point[: self.potential.size]
        stepper = self._chosen_stepper(point)
        if stepper is not None:
            noisy = stepper if data.is_minibatch else WithNoise(stepper, mode.root, point)
            self._snapshots(noisy, point, options.every or 5, bar)
            return
        if progress.rule is None:
            rule = automatic_stepper(
                self.potential, self.stream, point, mode.root, options.precondition
            )
            progress.rule = [rule.root, rule.rates, rule.noise]
        for retries_left in reversed(range(_RETRIES + 1)):
            root, rates, noise = (tensor.to(point) for tensor in progress.rule)
            # One snapshot for each time that SGD takes to forget where it was.
            is_slow = options.precondition and data.is_minibatch
            every = options.every or (
                min(max(round(1 / rates.median().item()), 5), 25) if is_slow else 5
            )
            try:
                self._snapshots(ConstantRate(root, rates, noise), point, every, bar)
                return
            except DivergenceError:
                if not retries_left:
                    raise
            progress.rule = [root, rates / 4, noise]
            progress.moments, progress.step = self._no_moments(), options.warmup_steps
            point.copy_(mode.point)

    def _snapshots(self, stepper: Stepper, point: Tensor, every: int, bar: tqdm) -> None:
        options, moments = self.options, self.progress.moments
        schedule = options.schedule or (lambda step: 1.0)
        # The first steps only spread the iterates out from the mode.
        settling = 0 if moments.count else every * max(1, options.num_snapshots // 10)
        bar.reset(settling + every * max(options.num_snapshots - moments.count, 0))
        bar.set_description("collecting")
        if settling:
            self._advance(stepper, point, settling, schedule, bar)
        while moments.count < options.num_snapshots:
            self._advance(stepper, point, every, schedule, bar)
            with uninterrupted():
                moments.update(list(moments.layout.unflatten(point).values()))
            self._checkpoint_if_due()

    def _advance(
        self,
        stepper: Stepper,
        point: Tensor,
        count: int,
        schedule: Callable[[int], float],
        bar: tqdm,
    ) -> None:
        potential, progress, size = self.potential, self.progress, self.potential.size
        moves_params, latents = len(point) > size, point[:size]
        is_partial = len(point) < size + potential.params_size
        for step in range(progress.step, progress.step + count):
            if moves_params:
                potential.set_params(point[size:])
            gradient = potential.gradient(latents, next(self.stream))
            stepper.step(point, gradient[:size] if is_partial else gradient, schedule(step))
        # A NaN is passed on from step to step, so one look after several is enough.
        if not math.isfinite(point.sum().item()):
            raise self._diverged(point)
        progress.step += count
        bar.update(count)

    def _checkpoint_if_due(self) -> None:
        due = self.progress.step - self._checkpointed >= self.options.checkpoint_every
        if due and self.on_checkpoint is not None:
            self.on_checkpoint()
            self._checkpointed = self.progress.step

    def _chosen_stepper(self, point: Tensor) -> Stepper | None:
        if self.options.optim is not None:
            return UserOptimizer(self.options.optim, point, self.options.lr)
        return None if self.options.lr is None else Adam(point, self.options.lr)

    def _no_moments(self) -> RunningMoments:
        layout: FlatLayout = self.potential.latents.layout
        moments = RunningMoments(layout, self.options.rank, sketch=self.options.sketch)
        moments.check_memory(self.potential.start)
        return moments

    def _diverged(self, point: Tensor) -> DivergenceError:
        bad = (~point[: self.potential.size].isfinite()).nonzero()
        what = (
            f"'{self.potential.latents.layout.name_at(int(bad[0]))}'"
            if len(bad)
            else "a parameter of the model"
        )
        return DivergenceError(
            f"The fit diverged after step {self.progress.step}: {what} became NaN or infinite. "
            "The guide is unchanged. Lower the learning rate (lr=), standardise the data, or "
            "start elsewhere with init_loc_fn."
        )
