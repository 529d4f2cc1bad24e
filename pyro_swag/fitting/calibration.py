"""Calibration: climbing the ELBO from one Gaussian, by regressing gradients on its own draws.

By Stein's lemma the slope of that regression is the Hessian averaged over the Gaussian, and the
best Gaussian has that as its precision, with a mean gradient of zero. For a Gaussian posterior one
step is exact, whatever learning rate shaped the first cloud.

Passes first approach that fixed point in large steps, none of which may lower the ELBO. Further
passes are then averaged, for as long as their noise matters. If the Gaussian still drifts while
they are, the approach goes on.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Generator, Tensor

from ..core.gaussian import LowRankGaussian
from ..core.linalg import precise
from ..models.target import Target
from .curvature import DENSE_LIMIT, RETREAT, equilibrate, minimise
from .importance import elbo_of
from .monitor import Monitor
from .options import FitOptions
from .widths import NEARLY_GAUSSIAN, Cloud, DenseWidths, SubspaceWidths, with_full_marginals

#: The approach has converged when a pass changes no mean or width by more than this many sds,
#: beyond its own noise, provided that noise has a standard error under the second figure.
SETTLED_CHANGE, CLEAR_ERROR = 0.03, 0.05
#: Otherwise it pauses when this many passes in a row fail to raise the best ELBO by these nats.
PATIENCE, LEAST_GAIN = 3, 0.05
#: It has then converged if the second half of the averaged passes moves no mean or log width by
#: this much. A direction that the posterior does not bound widens by twice as much in that time.
SETTLED_DRIFT = 0.3
#: Passes are averaged until their error is this small, but no more passes than this are.
AVERAGED_ERROR, MOST_AVERAGED = 0.01, 14
#: The pairs of a cloud that follow a move of its mean. The others only correct their gradient.
MOVING_PAIRS = 32
#: Up to this many latents, a nearly Gaussian posterior gets all its correlations if they gain a
#: nat. A dense pass takes a second or so at this size.
FULL_RANK_LIMIT = 768


@dataclass(frozen=True, eq=False)
class Summit:
    """Where a climb ended, in float64. `nonlinearity` is that of its last cloud."""

    gaussian: LowRankGaussian
    params: Tensor
    is_dense: bool
    is_converged: bool = False
    nonlinearity: float = math.inf
    elbo: float = -math.inf


@torch.no_grad()
def calibrate(
    target: Target,
    start: LowRankGaussian,
    params: Tensor,
    options: FitOptions,
    generator: Generator,
    monitor: Monitor,
) -> Summit:
    """The best Gaussian near `start`. The model's own parameters move with its mean."""

    def climb(start: LowRankGaussian, params: Tensor, rank: int) -> Summit:
        is_dense = target.size <= max(DENSE_LIMIT, rank)
        widths = DenseWidths(generator) if is_dense else SubspaceWidths(target, rank, generator)
        summit = Summit(start.centred_at(precise(start.loc)), precise(params), is_dense)
        scale = params_scale(target, summit.gaussian.loc, summit.params, generator)
        climber, max_passes = _Climber(target, widths, scale, monitor), options.calibration_passes
        monitor.begin("calibrating")
        while climber.passes < max_passes and not summit.is_converged:
            summit = climber.average(*climber.approach(summit, max_passes))
        return replace(summit, elbo=elbo_of(target, summit.gaussian, summit.params))

    best = climb(start, params, options.rank)
    if best.is_dense or best.nonlinearity >= NEARLY_GAUSSIAN:
        return best
    if target.size <= FULL_RANK_LIMIT:
        dense = climb(best.gaussian, best.params, target.size)
        if dense.elbo > best.elbo + 1:
            return dense
    if best.is_converged:
        widened = with_full_marginals(target, best.gaussian, best.params, generator)
        return replace(best, gaussian=widened)
    return best


@dataclass
class _Climber:
    target: Target
    widths: DenseWidths | SubspaceWidths
    params_scale: Tensor
    monitor: Monitor
    passes: int = 0

    def approach(self, summit: Summit, max_passes: int) -> tuple[Summit, float | None]:
        """Large steps, and the last cloud's error if they ended because nothing changed."""
        best, stale = -math.inf, 0
        while self.passes < max_passes and stale < PATIENCE:
            cloud = self._cloud(summit, is_averaged=False)
            if cloud.elbo == -math.inf:
                scale, *rest = summit.gaussian.axes
                loc, scale = summit.gaussian.loc, scale / RETREAT
                summit = replace(summit, gaussian=LowRankGaussian.from_axes(loc, scale, *rest))
                continue
            summit, change, error = self._large_step(summit, cloud)
            is_clear = error < CLEAR_ERROR
            if is_clear and change < SETTLED_CHANGE + 3 * error:
                return summit, error
            stale = 0 if cloud.elbo > best + LEAST_GAIN else stale + 1
            best = max(best, cloud.elbo)
        return summit, None

    def average(self, summit: Summit, error: float | None) -> Summit:
        """Small steps on fresh clouds. After an unclear approach, they also judge convergence."""
        errors: list[float] = []
        halfway = summit.gaussian
        for count in range(1, MOST_AVERAGED + 1):
            if error is not None:
                pooled = math.hypot(*errors) / len(errors) if errors else error
                if pooled < AVERAGED_ERROR:
                    break
            cloud = self._cloud(summit, is_averaged=True)
            if cloud.elbo > -math.inf:
                # Falling more slowly than 1 / count, the shares forget where the approach ended.
                summit, last_error = self._small_step(summit, cloud, 2 / (count + 2))
                errors.append(last_error)
            if count == MOST_AVERAGED // 2:
                halfway = summit.gaussian
        end = summit.gaussian
        drift = torch.cat(
            [(end.loc - halfway.loc) / end.stddev, (end.stddev / halfway.stddev).log()]
        )
        is_still = bool(errors) and bool(drift.abs().max() < SETTLED_DRIFT)
        return replace(summit, is_converged=error is not None or is_still)

    def _cloud(self, summit: Summit, is_averaged: bool) -> Cloud:
        self.passes += 1
        self.monitor.advance()
        # A random model's own noise would swamp what a larger cloud gains.
        is_large = is_averaged and not self.target.data.is_random
        noise = self.widths.noise(summit.gaussian.loc, is_large)
        return Cloud.at(self.target, summit.gaussian, summit.params, noise)

    def _large_step(self, summit: Summit, cloud: Cloud) -> tuple[Summit, float, float]:
        """A step of the width and then of the mean, the largest change, and the cloud's error."""
        precisions, error = self.widths.measure(cloud)
        summit = replace(summit, nonlinearity=cloud.nonlinearity)
        # The errors of a matrix's entries add up in its eigenvalues.
        blur = error * math.sqrt(self.target.size if summit.is_dense else 1)
        share = max(1 / (1 + blur**2), 0.25)
        least = min(max(blur, 0.01), 0.5)  # One pass widens a direction at most tenfold.
        step = (1 + share * (precisions - 1)).abs().clamp_min(least)
        change = step.log().abs().max().item() / (2 * share)
        for _ in range(5):
            trial = Cloud.at(self.target, self.widths.rescaled(step), cloud.params, cloud.noise)
            if trial.elbo > cloud.elbo - LEAST_GAIN:
                cloud = trial
                break
            step = step.sqrt()
        move = self._best_move(cloud, 6)
        summit = self._moved(summit, cloud, cloud.gaussian, move)
        return summit, max(change, move.abs().max().item()), error

    def _small_step(self, summit: Summit, cloud: Cloud, share: float) -> tuple[Summit, float]:
        """`share` of a step, and the cloud's error."""
        precisions, error = self.widths.measure(cloud)
        # Far from a Gaussian, gradients have heavy tails, so one cloud's say is bounded.
        step = (1 + share * (precisions - 1)).clamp(0.5, 4)
        move = share * self._best_move(cloud, 2)
        summit = replace(summit, nonlinearity=cloud.nonlinearity)
        return self._moved(summit, cloud, self.widths.rescaled(step), move), error

    def _best_move(self, cloud: Cloud, max_evaluations: int) -> Tensor:
        """The whitened move of the mean and the parameters that most lowers the cloud's loss."""
        gaussian, size = cloud.gaussian, self.target.size
        noise = cloud.noise[:MOVING_PAIRS]
        points = gaussian.colour(torch.cat([noise, -noise]))

        def whitened(gradients: Tensor) -> Tensor:
            mean = gradients.flatten(0, -2).mean(0)
            parts = [gaussian.whiten_gradient(mean[:size]), mean[size:] * self.params_scale]
            return torch.cat(parts)[None]

        def loss(move: Tensor) -> tuple[Tensor, Tensor]:
            params = cloud.params + self.params_scale * move[0, size:]
            moved = points + gaussian.offsets(move[0, :size])
            losses, gradients = self.target.value_and_grad(moved, params)
            return losses.mean() + (bias * move).sum(1), whitened(gradients) + bias

        gradient = whitened(cloud.gradients)
        bias = gradient - whitened(cloud.gradients.unflatten(0, (2, -1))[:, :MOVING_PAIRS])
        known = cloud.losses.view(2, -1)[:, :MOVING_PAIRS].mean()[None], gradient
        tolerance = AVERAGED_ERROR / 2 * math.sqrt(size)
        return minimise(loss, torch.zeros_like(gradient), max_evaluations, tolerance, known)[0][0]

    def _moved(self, summit: Summit, cloud: Cloud, width: LowRankGaussian, move: Tensor) -> Summit:
        of_mean, of_params = move.split([self.target.size, len(cloud.params)])
        gaussian = width.centred_at(cloud.gaussian.colour(of_mean))
        params = cloud.params + self.params_scale * of_params
        return replace(summit, gaussian=gaussian, params=params)


def params_scale(target: Target, mean: Tensor, params: Tensor, generator: Generator) -> Tensor:
    """A natural step for each of the model's own parameters."""
    if not len(params):
        return params

    def loss(rows: Tensor) -> tuple[Tensor, Tensor]:
        losses, gradients = target.value_and_grad(mean.expand(len(rows), -1), rows)
        return losses, gradients[:, target.size :]

    return equilibrate(loss, params, generator).clamp_max(params.abs().clamp_min(1))
