"""Calibration: climbing the ELBO from one Gaussian, by regressing gradients on its own draws.

By Stein's lemma the slope of that regression is the Hessian averaged over the Gaussian, and the
best Gaussian has that as its precision, with a mean gradient of zero. For a Gaussian posterior one
step is exact, whatever learning rate shaped the first cloud.

Passes first approach that fixed point in large steps, none of which may lower the ELBO. Further
passes are then averaged, for as long as their noise matters. If the Gaussian still drifts while
they are, the approach goes on.

A small model gets its whole covariance matrix. A large one gets a scale for each coordinate and K
directions, in O(PK) memory.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Generator, Tensor

from ..core.gaussian import Axes, LowRankGaussian
from ..core.linalg import precise
from ..core.randomness import noise_like
from ..models.target import Target
from .curvature import DENSE_LIMIT, RETREAT, WIDEST, equilibrate, minimise
from .importance import elbo_of
from .monitor import Monitor
from .options import FitOptions

#: Antithetic pairs in a cloud. A dense cloud also needs half as many again as there are latents.
PAIRS = 16
#: Pairs in a dense cloud once passes are averaged, where fewer and larger passes are cheaper.
AVERAGED_PAIRS = 128
#: Below this `Cloud.nonlinearity`, curvature means the same all over the cloud.
NEARLY_GAUSSIAN = 0.1


@dataclass(frozen=True)
class Cloud:
    """The target at the Gaussian's mean plus and minus each row of coloured `noise`."""

    gaussian: LowRankGaussian
    params: Tensor
    noise: Tensor
    losses: Tensor
    gradients: Tensor

    @classmethod
    def at(
        cls, target: Target, gaussian: LowRankGaussian, params: Tensor, noise: Tensor
    ) -> "Cloud":
        points = gaussian.colour(torch.cat([noise, -noise]))
        return cls(gaussian, params, noise, *target.value_and_grad(points, params))

    @cached_property
    def elbo(self) -> float:
        """Up to a constant. Minus infinity if the cloud reaches where the model fails."""
        total = self.gaussian.log_volume - self.losses.mean()
        is_sound = (total + self.gradients.square().sum()).isfinite()
        return total.item() if is_sound else -torch.inf

    @cached_property
    def slopes(self) -> Tensor:
        """Half the difference of each pair's gradients: the Hessian times its offset."""
        plus, minus = self._pairs()
        return (plus - minus) / 2

    @cached_property
    def nonlinearity(self) -> float:
        """The variance, per whitened coordinate, of the part of the gradient that is even.

        A Gaussian posterior has a linear gradient, for which this is zero.
        """
        plus, minus = self._pairs()
        return self.gaussian.whiten_gradient((plus + minus) / 2).var(0).mean().item()

    def _pairs(self) -> tuple[Tensor, ...]:
        return self.gradients[:, : self.noise.shape[1]].chunk(2)


class DenseWidths:
    """Regresses the whitened gradients on the whitened draws."""

    def __init__(self, generator: Generator) -> None:
        self.generator = generator

    def noise(self, like: Tensor, is_averaged: bool) -> Tensor:
        """Standard normal rows, adjusted to have exactly the identity as second moment."""
        fewest = AVERAGED_PAIRS if is_averaged else PAIRS
        count = max(math.ceil(1.5 * len(like)), fewest)
        draws = noise_like(like, count, len(like), generator=self.generator)
        return count**0.5 * torch.linalg.qr(draws).Q

    def measure(self, cloud: Cloud) -> tuple[Tensor, float]:
        """Precisions, each of which is one where the width is right, and their standard error."""
        slopes, (count, size) = cloud.gaussian.whiten_gradient(cloud.slopes), cloud.noise.shape
        hessian = cloud.noise.T @ slopes / count
        residual = (slopes - cloud.noise @ hessian).square().mean().item() / (count - size)
        precisions, self._directions = torch.linalg.eigh((hessian + hessian.T) / 2)
        self._gaussian = cloud.gaussian
        return precisions, math.sqrt(residual + cloud.nonlinearity / count)

    def rescaled(self, precisions: Tensor) -> LowRankGaussian:
        """The Gaussian that was last measured, with its precisions multiplied by these."""
        root = self._gaussian.root @ self._directions * precisions.rsqrt()
        if root.abs().max() > WIDEST:
            return self._gaussian
        return LowRankGaussian.from_root(self._gaussian.loc, root)


class SubspaceWidths:
    """As `DenseWidths`, with a precision for each scale and then for each direction.

    If the target is close to Gaussian, the directions turn toward those of least curvature by
    LOBPCG steps (Knyazev, 2001): those are where a diagonal is most too narrow.
    """

    def __init__(self, target: Target, rank: int, generator: Generator) -> None:
        self.target, self.generator = target, generator
        self.rank = min(rank, target.size // 3)  # LOBPCG searches three times as many directions.
        self._search: Tensor | None = None

    def noise(self, like: Tensor, is_averaged: bool) -> Tensor:
        draws = noise_like(like, PAIRS, len(like), generator=self.generator)
        return draws / draws.square().mean(0).sqrt()

    def measure(self, cloud: Cloud) -> tuple[Tensor, float]:
        axes = cloud.gaussian.axes
        slopes = cloud.slopes * axes.scale
        whitened = axes.stretched(cloud.noise, -1)
        diagonal, scatter = (slopes * whitened).mean(0), slopes.square().mean(0).sqrt()
        # A scale that is far off is set from its scatter, since its neighbours swamp its slope.
        is_far = scatter.log().abs() > math.log(4)
        residual = (slopes - diagonal * whitened) / scatter.clamp_min(1)
        error = math.sqrt((residual.square().mean().item() + cloud.nonlinearity) / len(slopes))
        if cloud.nonlinearity < NEARLY_GAUSSIAN and not is_far.any():
            directions, stretch, along = self._turned(cloud)
        else:
            directions, stretch = axes.directions[: self.rank], axes.stretch[: self.rank]
            along = ((slopes @ directions.T * stretch) * (cloud.noise @ directions.T)).mean(0)
            along = along / (cloud.noise @ directions.T).square().mean(0)
        self._loc, self._axes = cloud.gaussian.loc, Axes(axes.scale, directions, stretch)
        # No direction is narrower than the scales alone make it.
        along = along.minimum(stretch.square())
        return torch.cat([scatter.where(is_far, diagonal), along]), error

    def rescaled(self, precisions: Tensor) -> LowRankGaussian:
        scale, directions, stretch = self._axes
        of_scale, of_stretch = precisions.rsqrt().split([len(scale), len(stretch)])
        scale = (scale * of_scale).clamp_max(WIDEST)
        stretch = (stretch * of_stretch).clamp_min(1)
        return LowRankGaussian.from_axes(self._loc, scale, directions, stretch)

    def _turned(self, cloud: Cloud) -> tuple[Tensor, Tensor, Tensor]:
        """One LOBPCG step: new directions, their present stretch, and their whitened precision."""
        axes = cloud.gaussian.axes
        old = axes.directions[: self.rank]
        if self._search is None:
            self._search = noise_like(old, self.rank, old.shape[1], generator=self.generator)
        basis = torch.linalg.qr(torch.cat([old, self._search]).T).Q.T
        images = _hessian_times(self.target, cloud, basis).nan_to_num(0, 0, 0)
        projected = basis @ images.T
        values, vectors = torch.linalg.eigh((projected + projected.T) / 2)
        values, mixing = values[: self.rank], vectors[:, : self.rank].T
        directions = mixing @ basis
        self._search = torch.cat([mixing @ images - values[:, None] * directions, old])
        stretch = axes.stretched(directions, -1).norm(dim=1).reciprocal()
        return directions, stretch, values.abs() * stretch.square()


def _hessian_times(target: Target, cloud: Cloud, rows: Tensor) -> Tensor:
    """The Hessian, in units of the Gaussian's scales, times each row.

    It is averaged over an antithetic pair: in a hierarchical model, the Hessian at the mean is far
    from the posterior's average one.
    """
    axes = cloud.gaussian.axes
    lengths = axes.stretched(rows, -1).norm(dim=1, keepdim=True)
    lengths = lengths.clamp_min(torch.finfo(rows.dtype).tiny)
    steps = rows / lengths * axes.scale
    total = torch.zeros_like(rows)
    for centre in cloud.gaussian.colour(torch.cat([cloud.noise[:1], -cloud.noise[:1]])):
        gradients = target.value_and_grad(centre + torch.cat([steps, -steps]), cloud.params)[1]
        plus, minus = gradients[:, : target.size].chunk(2)
        total += plus - minus
    return total * axes.scale * lengths / 4


def with_full_marginals(
    target: Target, gaussian: LowRankGaussian, params: Tensor, generator: Generator
) -> LowRankGaussian:
    """`gaussian`, with its diagonal widened until its variances are the inverse Hessian's.

    Correlations beyond the rank would otherwise leave error bars too narrow. The diagonal of the
    inverse Hessian is probed with random signs (Bekas, Kokiopoulou and Saad, 2007).
    """
    axes, missing = gaussian.axes, torch.zeros_like(gaussian.loc)
    rounds = 8  # They give an sd to about 4%.
    for _ in range(rounds):
        noise = noise_like(missing, PAIRS + 1, target.size, generator=generator)
        cloud, probes = Cloud.at(target, gaussian, params, noise[:1]), noise[1:].sign()
        gap = _solve(target, cloud, probes) - axes.stretched(probes, 2)
        missing += (probes * gap).mean(0) / rounds
    cov_diag = gaussian.cov_diag * (1 + missing.nan_to_num(0, 0, 0).clamp_min(0))
    return LowRankGaussian(gaussian.loc, gaussian.rows, cov_diag)


def _solve(target: Target, cloud: Cloud, rows: Tensor) -> Tensor:
    """The inverse Hessian times each row, by preconditioned conjugate gradients."""
    axes = cloud.gaussian.axes
    solution, residual = torch.zeros_like(rows), rows
    direction = axes.stretched(residual, 2)
    first = size = (residual * direction).sum(1, keepdim=True)
    for _ in range(40):
        image = _hessian_times(target, cloud, direction)
        curvature = (direction * image).sum(1, keepdim=True)
        if not (curvature > 0).all():
            break
        solution += size / curvature * direction
        residual = residual - size / curvature * image
        preconditioned = axes.stretched(residual, 2)
        previous, size = size, (residual * preconditioned).sum(1, keepdim=True)
        if (size < 1e-3 * first).all():
            break
        direction = preconditioned + size / previous * direction
    return solution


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
        drifts = (end.loc - halfway.loc) / end.stddev, (end.stddev / halfway.stddev).log()
        is_still = bool(errors) and bool(torch.cat(drifts).abs().max() < SETTLED_DRIFT)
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
