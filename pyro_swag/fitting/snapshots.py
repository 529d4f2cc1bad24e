"""SWAG's own part of a statistical fit: SGD at a constant rate, and snapshots of its iterates."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Generator, Tensor

from ..core.errors import DivergenceError
from ..core.gaussian import LowRankGaussian
from ..core.linalg import precise
from ..core.moments import RunningMoments
from ..core.randomness import noise_like
from ..models.target import Target
from ..networks.optimisers import BRISK, Adam, Stepper
from .curvature import RETREAT
from .monitor import Monitor
from .options import FitOptions, UserOptimizer

#: Adam at this rate travels about 20 units in these steps, enough for standardised data. On other
#: data, the search for the mode goes the rest of the way.
WARMUP_STEPS, WARMUP_RATE = 500, 0.05
#: Two hundred snapshots give each variance of the published estimator to about a tenth.
SNAPSHOTS = 200
#: The fewest and most steps between snapshots, around the time that SGD takes to forget its place.
FEWEST_STEPS, MOST_STEPS = 5, 25
#: Made-up gradient noise is that of minibatches this many times smaller than the data.
NOISE_RATIO = 10.0


@dataclass(frozen=True)
class Walk:
    """Where the trajectories that give snapshots stand. It is the recipe's `Progress`.

    Attributes:
        points: The flat unconstrained latents, a row for each trajectory.
        reached_mode: Whether the search for a mode found one. None if there was no search.
    """

    points: Tensor
    params: Tensor
    step: int = 0
    moments: RunningMoments | None = None
    reached_mode: bool | None = None

    def state(self) -> dict[str, Any]:
        moments, rest = self.moments and self.moments.state(), dict(vars(self))
        return {"point": rest.pop("points"), **rest, "moments": moments}

    @classmethod
    def from_state(cls, state: dict[str, Any], like: Tensor) -> "Walk":
        """Formats 1 and 2 hold a single point, without a dimension for trajectories."""
        moments = state["moments"] and RunningMoments.from_state(state["moments"])
        points, params = torch.atleast_2d(state["point"]).to(like), state["params"].to(like)
        return cls(points, params, state["step"], moments, state["reached_mode"])


class Descent:
    """SGD on a target's minibatches, by the user's optimiser and schedule if there are any."""

    def __init__(
        self, target: Target, options: FitOptions, generator: Generator, monitor: Monitor
    ) -> None:
        self.target, self.options, self.generator = target, options, generator
        self.monitor, self._batches = monitor, target.data.stream(generator)
        # One optimiser serves both phases, so that its state and its scheduler run on.
        self._chosen: Stepper | None = None
        if options.optim is not None:
            row = torch.cat([target.start, target.params])[None]
            self._chosen = UserOptimizer(options.optim, row, options.lr)
        elif options.lr is not None:
            self._chosen = Adam(options.lr, *BRISK)

    def warm_up(self, walk: Walk) -> Walk:
        """Move one trajectory, and the model's parameters, from the start to the posterior."""
        options, first = self.options, walk
        total = WARMUP_STEPS if options.warmup_steps is None else options.warmup_steps
        stepper = self._chosen or Adam(WARMUP_RATE, *BRISK)
        falling = None if self._chosen else lambda step: min(1.0, 2 - 2 * step / total)
        self.monitor.begin("warm-up", max(total - walk.step, 0))
        try:
            while walk.step < total:
                count = min(50, total - walk.step)
                walk = self._advance(walk, count, stepper, options.schedule or falling, True)
                self.monitor.keep(walk)
        except DivergenceError:
            if self._chosen or not options.find_mode:
                raise
            # Steps of a fixed size overflow where a predictor is huge. The search for the mode
            # scales its steps and rejects those that fail, so it takes over from the start.
            return replace(first, step=total)
        return walk

    def collect(self, walk: Walk, local: LowRankGaussian) -> Walk:
        """Record SGD with the user's optimiser, or else at rates that suit the `local` widths."""
        target, options, generator = self.target, self.options, self.generator
        total, every = options.num_snapshots or SNAPSHOTS, FEWEST_STEPS
        assert walk.moments is not None
        if walk.moments.count >= total:
            return walk
        if (stepper := self._chosen) is None:
            rule = automatic_rule(target, local, walk.params, options.precondition, generator)
            root, rates, noise = (part.to(walk.points) for part in rule)
            stepper = ConstantRate(root, rates, noise, generator)
            if options.precondition and target.data.is_minibatch:
                every = min(max(round(1 / rates.median().item()), FEWEST_STEPS), MOST_STEPS)
        elif not target.data.is_minibatch:
            stepper = _WithNoise(stepper, local, generator)
        every, layout = options.every or every, target.latents.layout
        moments = copy.deepcopy(walk.moments)  # The guide may hold those of an unfinished fit.
        # The first steps only spread the iterates out from the mode.
        settling = 0 if moments.count else every * max(total // len(walk.points) // 10, 4)
        rounds = math.ceil((total - moments.count) / len(walk.points))
        self.monitor.begin("collecting", settling + every * rounds)
        walk = self._advance(replace(walk, moments=moments), settling, stepper, options.schedule)
        for _ in range(rounds):
            walk = self._advance(walk, every, stepper, options.schedule)
            for point in walk.points[: total - moments.count]:
                moments.update(list(layout.unflatten(point).values()))
            self.monitor.keep(walk, is_due=moments.count == total)
        return walk

    def _advance(
        self, walk: Walk, count: int, stepper: Stepper, schedule: Any, moves_params: bool = False
    ) -> Walk:
        target, size = self.target, self.target.size
        rows = torch.cat([walk.points, walk.params.expand(len(walk.points), -1)], 1)
        points, params = rows[:, :size], rows[0, size:] if moves_params else walk.params
        for step in range(walk.step, walk.step + count):
            batch = next(self._batches)
            if len(rows) == 1:
                gradients = target.gradient(points[0], params, batch)[None]
            else:
                gradients = target.value_and_grad(points, params, batch)[1].to(rows)
            if isinstance(stepper, Adam):  # Their squares must fit in float32.
                gradients = gradients.clamp(-1e18, 1e18)
            stepper.step(rows, gradients, schedule(step) if schedule else 1.0)
        if len(bad := (~torch.cat([points.sum(0), params]).isfinite()).nonzero()):
            index, layout = int(bad[0]), target.latents.layout
            what = f"'{layout.name_at(index)}'" if index < size else "a parameter of the model"
            raise DivergenceError(
                f"The fit diverged after step {walk.step}: {what} became NaN or infinite. The "
                "guide is unchanged. Lower the learning rate (lr=), standardise the data, or start "
                "elsewhere with init_loc_fn."
            )
        self.monitor.advance(count)
        return replace(walk, points=points, params=params, step=walk.step + count)


class _WithNoise:
    """Gives another rule the gradient noise that a full-batch model lacks.

    Like a minibatch's, its covariance is proportional to the precision of `local`.
    """

    def __init__(self, stepper: Stepper, local: LowRankGaussian, generator: Generator) -> None:
        self.stepper, self.axes, self.generator = stepper, local.axes, generator

    def step(self, point: Tensor, gradient: Tensor, factor: float) -> None:
        draw = noise_like(self.axes.scale, len(self.axes.scale), generator=self.generator)
        noise = (NOISE_RATIO**0.5 * self.axes.stretched(draw, -1) / self.axes.scale).to(point)
        padding = (0, point.shape[1] - len(noise))
        self.stepper.step(point, gradient + torch.nn.functional.pad(noise, padding), factor)


class ConstantRate:
    """SGD at a constant rate for each whitened coordinate of `root`, a matrix or a diagonal.

    It moves the latents in each row. `noise` is the standard deviation of made-up gradient noise in
    those coordinates. The rates suit the curvature at one point only. A step that leads to a far
    steeper place, or to one where the model fails, is taken back, and that row's rates are halved.
    """

    def __init__(self, root: Tensor, rates: Tensor, noise: Tensor, generator: Generator) -> None:
        self.root, self.noise, self.generator = root, noise, generator
        self._descent, self._shares = root * rates, rates.new_ones(1, 1)
        # Ten sds of the noise that the rates were chosen for never come by chance.
        self._largest = 10 * (2 / rates).sqrt()
        self._previous: Tensor | None = None
        self._has_arrived = False

    def step(self, point: Tensor, gradient: Tensor, factor: float) -> None:
        points, gradients = point[:, : len(self.root)], gradient[:, : len(self.root)]
        is_dense = self.root.dim() == 2
        whitened = gradients @ self.root if is_dense else gradients * self.root
        is_calm = (whitened.abs() < self._largest).all(1, keepdim=True)
        # Until SGD has arrived from a distant start, large gradients are only clipped.
        self._has_arrived = self._has_arrived or bool(is_calm.all())
        moves = is_calm if self._has_arrived else whitened.isfinite().all(1, keepdim=True)
        self._previous = points.where(moves, points if self._previous is None else self._previous)
        self._shares = self._shares.where(moves, self._shares / 2)
        noise = self.noise * noise_like(points, *points.shape, generator=self.generator)
        whitened = (whitened.clamp(-self._largest, self._largest) + noise).where(moves, 0.0)
        steps = whitened @ self._descent.T if is_dense else whitened * self._descent
        points.copy_(self._previous.addcmul(steps, self._shares, value=-factor))


def mandt_rates(variances: Tensor, precondition: bool) -> Tensor:
    """The rates whose stationary distribution is nearest the posterior.

    Mandt, Hoffman and Blei (JMLR 2017) give 2B/(N Cₖₖ) for each coordinate, or 2BD/(N tr C) for
    all, on the mean loss. On the summed loss, whose minibatch gradient has variance
    Vₖ = N² Cₖₖ / B, these are 2/Vₖ and 2/mean(V).
    """
    return 2 / (variances if precondition else variances.mean().expand_as(variances))


def automatic_rule(
    target: Target, local: LowRankGaussian, params: Tensor, precondition: bool, generator: Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """The root, rates and noise of a `ConstantRate`: Mandt's rates, lowered if they are unstable.

    Where the data give too little gradient noise, or none, it is topped up to that of smaller
    minibatches. At the mode, that noise is proportional to the curvature.
    """
    ones = torch.ones_like(local.loc)
    basis = local if precondition else LowRankGaussian.diagonal(local.loc, ones)
    floor, variances = NOISE_RATIO * (ones if precondition else local.curvature), 0 * ones
    if target.data.is_minibatch:
        point, batches = basis.loc.to(target.start), target.data.stream(generator)
        gradients = [target.gradient(point, params, next(batches)) for _ in range(100)]
        variances = basis.whiten_gradient(precise(torch.stack(gradients))[:, : target.size]).var(0)
    rates = mandt_rates(variances.maximum(floor), precondition)
    rates = rates / max(1.0, _top_curvature(target, basis, params, rates.sqrt(), generator))
    root = basis.root if len(basis.rows) else basis.axes.scale
    return root, rates, (floor - variances).clamp_min(0).sqrt()


def _top_curvature(
    target: Target, basis: LowRankGaussian, params: Tensor, scale: Tensor, generator: Generator
) -> float:
    """The largest eigenvalue of rate × Hessian, by power iteration. SGD diverges from 2."""
    direction, top = noise_like(scale, len(scale), generator=generator), 1.0
    for _ in range(10):
        length = max(top, 0.01) ** -0.5  # About one sd along that direction.
        step = scale * direction * (length / direction.norm())
        gradients = target.value_and_grad(basis.colour(torch.stack([step, -step])), params)[1]
        slope = (gradients[0] - gradients[1])[: target.size] / (2 * length)
        image = scale * basis.whiten_gradient(slope)
        if not math.isfinite(norm := image.norm().item()):
            top *= RETREAT**2
        elif norm:
            direction, top = image, norm
    return top
