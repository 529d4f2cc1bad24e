"""Climbing the ELBO from one Gaussian, by regressing gradients on its own draws.

By Stein's lemma the slope of that regression is the Hessian averaged over the Gaussian, and the
best Gaussian has that as its precision, with a mean gradient of zero. For a Gaussian posterior one
step is exact, whatever learning rate shaped the first cloud.

Passes first approach that fixed point in large steps, none of which may lower the ELBO. Further
passes are then averaged, for as long as their noise matters. If the Gaussian still drifts while
they are, the approach goes on.
"""

import math
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Generator, Tensor

from ..core.gaussian import LowRankGaussian
from ..core.linalg import precise
from ..models.target import Target
from .cloud import Cloud
from .curvature import DENSE_LIMIT, RETREAT, equilibrate
from .dense import DenseWidths
from .lbfgs import minimise
from .monitor import Monitor
from .regression import AVERAGED_CHANGE, HALVINGS, LEAST_PRECISION
from .subspace import SubspaceWidths

#: The approach has converged when a pass changes no mean or width by more than this, beyond its
#: own noise, provided that noise has a standard error under the second figure.
SETTLED_CHANGE, CLEAR_ERROR = 0.03, 0.05
#: Otherwise it pauses when this many passes in a row fail to raise the best ELBO by these nats.
PATIENCE, LEAST_GAIN = 3, 0.05
#: It has then converged if the second half of the averaged passes moves no mean or log width by
#: this much. A direction that the posterior does not bound widens by twice as much in that time.
SETTLED_DRIFT = 0.3
#: However noisy a cloud is, the approach takes this share of its step.
LEAST_SHARE = 0.25
#: L-BFGS evaluations for the mean in one pass. For a Gaussian posterior its first step is exact.
MEAN_EVALUATIONS = 6
#: Passes are averaged until their error is this small, but no more passes than this are.
AVERAGED_ERROR, MOST_AVERAGED = 0.01, 14


class Widths(Protocol):
    """The form of the covariance."""

    def noise(self, like: Tensor, is_averaged: bool) -> Tensor:
        """Whitened rows for one cloud."""

    def measure(self, cloud: Cloud) -> tuple[Tensor, float]:
        """Precisions, each of which is one where the width is right, and their standard error."""

    def rescaled(self, precisions: Tensor) -> LowRankGaussian:
        """The Gaussian that was last measured, with its precisions multiplied by these."""


@dataclass(frozen=True)
class Summit:
    """Where an ascent ended, in float64. `nonlinearity` is that of its last cloud."""

    gaussian: LowRankGaussian
    params: Tensor
    is_dense: bool
    is_converged: bool = False
    nonlinearity: float = math.inf


@torch.no_grad()
def ascend(
    target: Target,
    start: LowRankGaussian,
    params: Tensor,
    generator: Generator,
    *,
    rank: int,
    max_passes: int,
    monitor: Monitor,
) -> Summit:
    """The best Gaussian near `start`. The model's own parameters move with its mean."""
    is_dense = target.size <= max(DENSE_LIMIT, rank)
    widths: Widths = DenseWidths(generator) if is_dense else SubspaceWidths(target, rank, generator)
    summit = Summit(start.centred_at(precise(start.loc)), precise(params), is_dense)
    climber = _Climber(target, widths, _params_scale(target, summit, generator), monitor)
    monitor.begin("calibrating")
    while climber.passes < max_passes and not summit.is_converged:
        summit, error = climber.approach(summit, max_passes)
        summit = climber.average(summit, error)
    return summit


class _Climber:
    def __init__(
        self, target: Target, widths: Widths, params_scale: Tensor, monitor: Monitor
    ) -> None:
        self.target, self.widths, self.params_scale = target, widths, params_scale
        self.monitor, self.passes = monitor, 0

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
        noise = self.widths.noise(summit.gaussian.loc, is_averaged)
        return Cloud.at(self.target, summit.gaussian, summit.params, noise)

    def _large_step(self, summit: Summit, cloud: Cloud) -> tuple[Summit, float, float]:
        """A step of the width and then of the mean, the largest change, and the cloud's error."""
        precisions, error = self.widths.measure(cloud)
        summit = replace(summit, nonlinearity=cloud.nonlinearity)
        # The errors of a matrix's entries add up in its eigenvalues.
        blur = error * math.sqrt(self.target.size if summit.is_dense else 1)
        share = max(1 / (1 + blur**2), LEAST_SHARE)
        least = min(max(blur, LEAST_PRECISION), AVERAGED_CHANGE[0])
        step = (1 + share * (precisions - 1)).abs().clamp_min(least)
        change = step.log().abs().max().item() / (2 * share)
        for _ in range(HALVINGS + 1):
            trial = Cloud.at(self.target, self.widths.rescaled(step), cloud.params, cloud.noise)
            if trial.elbo > cloud.elbo - LEAST_GAIN:
                cloud = trial
                break
            step = step.sqrt()
        move = self._best_move(cloud, MEAN_EVALUATIONS)
        summit = self._moved(summit, cloud, cloud.gaussian, move)
        return summit, max(change, move.abs().max().item()), error

    def _small_step(self, summit: Summit, cloud: Cloud, share: float) -> tuple[Summit, float]:
        """`share` of a step, and the cloud's error."""
        precisions, error = self.widths.measure(cloud)
        step = (1 + share * (precisions - 1)).clamp(*AVERAGED_CHANGE)
        move = share * self._best_move(cloud, 2)
        summit = replace(summit, nonlinearity=cloud.nonlinearity)
        return self._moved(summit, cloud, self.widths.rescaled(step), move), error

    def _best_move(self, cloud: Cloud, max_evaluations: int) -> Tensor:
        """The whitened move of the mean and the parameters that most lowers the cloud's loss."""
        gaussian, size = cloud.gaussian, self.target.size
        points = gaussian.colour(torch.cat([cloud.noise, -cloud.noise]))

        def summary(losses: Tensor, gradients: Tensor) -> tuple[float, Tensor]:
            gradient = gradients.mean(0)
            parts = [gaussian.whiten_gradient(gradient[:size]), gradient[size:] * self.params_scale]
            return losses.mean().item(), torch.cat(parts)

        def objective(move: Tensor) -> tuple[float, Tensor]:
            params = cloud.params + self.params_scale * move[size:]
            moved = points + gaussian.offsets(move[:size])
            return summary(*self.target.value_and_grad(moved, params))

        origin = points.new_zeros(size + len(cloud.params))
        tolerance = AVERAGED_ERROR / 2 * math.sqrt(size)
        known = summary(cloud.losses, cloud.gradients)
        return minimise(objective, origin, max_evaluations, tolerance, known)[0]

    def _moved(self, summit: Summit, cloud: Cloud, width: LowRankGaussian, move: Tensor) -> Summit:
        of_mean, of_params = move.split([self.target.size, len(cloud.params)])
        gaussian = width.centred_at(cloud.gaussian.colour(of_mean))
        params = cloud.params + self.params_scale * of_params
        return replace(summit, gaussian=gaussian, params=params)


def _params_scale(target: Target, summit: Summit, generator: Generator) -> Tensor:
    """A natural step for each of the model's own parameters."""
    params, mean = summit.params, summit.gaussian.loc
    if not len(params):
        return params

    def gradients(rows: Tensor) -> Tensor:
        return target.value_and_grad(mean.expand(len(rows), -1), rows)[1][:, target.size :]

    return equilibrate(gradients, params, generator).clamp_max(params.abs().clamp_min(1))
