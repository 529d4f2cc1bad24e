"""Maximising the ELBO of a Gaussian, on the target's vectorised gradient.

Steps are measured in the Gaussian's own standard deviations, so the units of the data do not
matter. The entropy counts from the first step, so the search never descends a funnel.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Generator, Tensor

from ..core.gaussian import noise_like
from ..core.linalg import precise
from ..fitting.curvature import equilibrate
from ..fitting.lbfgs import minimise
from ..fitting.monitor import Monitor
from ..models.calls import Call
from ..models.target import Target
from .convergence import STANDARD_ERRORS
from .families import Covariance

#: The first width, in the latents' own units, as in Pyro's autoguides.
INITIAL_SCALE = 0.1
#: Antithetic pairs of draws in a step. On a small model, sixteen points cost little more than one.
PAIRS = 8
#: Evaluations in a round, after which the coordinates are whitened afresh, and the most rounds.
ROUND_EVALUATIONS, MOST_ROUNDS = 40, 25
#: The approach ends when a round gains fewer nats than this. Stochastic steps do the rest.
ROUND_GAIN = 0.05
#: A round ends early when a step promises less than this. A narrow valley's steps promise little.
STEP_GAIN = 1e-4
#: Draws that reach where the model fails are made this many times narrower.
RETREAT = 4.0
#: Minibatch gradients are corrected by an exact one, which is renewed after this many steps.
STEPS_PER_ANCHOR = 50
#: A dense covariance takes a pair of draws for this many latents, or its noise limits the rate.
LATENTS_PER_PAIR = 8
#: Adam's memories of the gradient and its square. The second is short, since widths change fast.
MOMENTUM, SQUARE_MEMORY = 0.9, 0.95
#: The most that one step may change a covariance's factor, relative to the covariance.
LARGEST_CHANGE = 0.5
#: The factor of a low-rank guide starts at this share of the widths. At zero it has no gradient.
INITIAL_FACTOR = 0.1
#: The gain is measured on this many groups of `PAIRS` pairs.
CHECK_GROUPS = 16


@dataclass(frozen=True)
class Variational:
    """A Gaussian and the model's own parameters, with a natural step for each, in float64."""

    loc: Tensor
    covariance: Covariance
    params: Tensor
    params_scale: Tensor

    def moved(self, step: Tensor, rows_step: Tensor | float = 0.0) -> "Variational":
        """After a step of the whitened mean, the parameters and the log scales, in that order."""
        scale, rows = self.covariance.scale, self.covariance.rows
        of_loc, of_params, of_scale = step.split([len(self.loc), len(self.params), len(scale)])
        return Variational(
            self.loc + self.covariance.colour(of_loc),
            Covariance(scale * of_scale.exp(), rows + rows_step),
            self.params + self.params_scale * of_params,
            self.params_scale,
        )

    def narrowed(self) -> "Variational":
        scale, rows = self.covariance.scale, self.covariance.rows
        return replace(self, covariance=Covariance(scale / RETREAT, rows / RETREAT))


@torch.no_grad()
def approach(target: Target, generator: Generator, monitor: Monitor) -> Variational:
    """A rough mean-field fit, by L-BFGS on fixed draws, which crosses any distance quickly."""
    size, point = target.size, precise(torch.cat([target.start, target.params]))

    def gradients(points: Tensor) -> Tensor:
        return target.value_and_grad(points[:, :size], points[:, size:])[1]

    def objective(step: Tensor) -> tuple[float, Tensor]:
        monitor.advance()
        trial = fit.moved(step)
        offsets = noise * trial.covariance.scale
        losses, slopes = target.value_and_grad(trial.loc + offsets, trial.params)
        units = torch.cat([fit.covariance.scale, fit.params_scale])
        of_scale = (slopes[:, :size] * offsets).mean(0) - 1
        loss = losses.mean() - trial.covariance.scale.log().sum()
        return loss.item(), torch.cat([slopes.mean(0) * units, of_scale])

    monitor.begin("approaching")
    scale = equilibrate(gradients, point, generator).clamp_max(INITIAL_SCALE)
    covariance = Covariance(scale[:size], point.new_zeros(0, size))
    fit = Variational(point[:size], covariance, point[size:], scale[size:])
    noise = noise_like(point, PAIRS, size, generator=generator)
    noise = torch.cat([noise, -noise]) / noise.square().mean(0).sqrt()
    origin = point.new_zeros(len(point) + size)
    for _ in range(MOST_ROUNDS):
        known = objective(origin)
        if not math.isfinite(known[0]):
            fit = fit.narrowed()
            continue
        step, gain = minimise(objective, origin, ROUND_EVALUATIONS, STEP_GAIN, known)
        fit = _with_params_scale(target, fit.moved(step), generator)
        if gain < ROUND_GAIN:
            break
    return fit


def _with_params_scale(target: Target, fit: Variational, generator: Generator) -> Variational:
    def gradients(rows: Tensor) -> Tensor:
        return target.value_and_grad(fit.loc.expand(len(rows), -1), rows)[1][:, target.size :]

    if not target.params_size:
        return fit
    scale = equilibrate(gradients, fit.params, generator, fit.params_scale)
    return replace(fit, params_scale=scale.clamp_max(fit.params.abs().clamp_min(1)))


def with_rank(fit: Variational, rank: int | None, generator: Generator) -> Variational:
    """A mean-field fit as a member of a wider family. A rank of None is the dense one."""
    scale = fit.covariance.scale
    if rank is None:
        return replace(fit, covariance=Covariance(scale[:0], scale.diag()))
    rows = noise_like(scale, rank, len(scale), generator=generator) * scale
    rows = rows * INITIAL_FACTOR / math.sqrt(max(rank, len(scale)))
    return replace(fit, covariance=Covariance(scale, rows))


@dataclass(frozen=True)
class _Slopes:
    """The gradient of minus the ELBO, in whitened coordinates, from one set of draws.

    Attributes:
        vector: For the step of `Variational.moved`.
        shared, residuals: That for the rows is ``shared.T @ residuals``.
        log_weights: log p − log q, averaged over each antithetic pair, up to a constant.
    """

    vector: Tensor
    shared: Tensor
    residuals: Tensor
    log_weights: Tensor


def _slopes(
    target: Target, fit: Variational, noise: Tensor, anchor: "_Anchor | None" = None
) -> _Slopes | None:
    """Pairs at which the model fails are left out. None if that leaves none."""
    size, covariance = target.size, fit.covariance
    offsets, whitened = covariance.offsets(noise)
    points = fit.loc + torch.cat([offsets, -offsets])
    losses, gradients = (anchor or target).value_and_grad(points, fit.params)
    loss, (plus, minus) = losses.view(2, -1).mean(0), gradients.chunk(2)
    even, odd = (plus + minus) / 2, (plus - minus)[:, :size] / 2
    log_weights = whitened.square().sum(1) / 2 - loss
    if not (is_sound := (loss + even.sum(1)).isfinite()).all():
        if not is_sound.any():
            return None
        even, odd, noise, whitened = (part[is_sound] for part in (even, odd, noise, whitened))
    # Less the guide's own score, a gradient loses its noise as the guide nears a Gaussian
    # posterior (Roeder, Wu and Duvenaud, 2017).
    residuals = covariance.whiten_gradient(odd) - whitened
    of_loc, of_params = even.mean(0).split([size, target.params_size])
    parts = [covariance.whiten_gradient(of_loc), of_params * fit.params_scale]
    vector = torch.cat([*parts, covariance.scale_gradient(noise, residuals)])
    return _Slopes(vector, noise[:, len(covariance.scale) :] / len(noise), residuals, log_weights)


class _Anchor:
    """Minibatch gradients, less each batch's own error at a point where the exact one is known."""

    def __init__(self, target: Target, fit: Variational, batches: Iterator[Call]) -> None:
        self.target, self.fit, self.batches = target, fit, batches
        self.exact = target.value_and_grad(fit.loc[None], fit.params)[1]

    def value_and_grad(self, points: Tensor, params: Tensor) -> tuple[Tensor, Tensor]:
        batch = next(self.batches)
        # The model must draw the same rows at all the points.
        batch = replace(batch, seed=int(torch.randint(2**31, (), device="cpu")))
        rows = torch.cat([params.expand(len(points), -1), self.fit.params[None]])
        points = torch.cat([points, self.fit.loc[None]])
        losses, gradients = self.target.value_and_grad(points, rows, batch)
        return losses[:-1], gradients[:-1] - gradients[-1] + self.exact


@torch.no_grad()
def cycle(
    target: Target, fit: Variational, steps: int, lr: float, generator: Generator, monitor: Monitor
) -> Variational:
    """Stochastic natural-gradient steps, at a rate that falls from `lr` to zero."""
    covariance, data = fit.covariance, target.data
    pairs = max(PAIRS, len(covariance.rows) // LATENTS_PER_PAIR)
    batches, anchor = data.stream(generator), None
    first = second = fit.loc.new_zeros(())
    for number in range(steps):
        monitor.advance()
        if data.is_minibatch and not number % STEPS_PER_ANCHOR:
            anchor = _Anchor(target, fit, batches)
        noise = noise_like(fit.loc, pairs, sum(covariance.noise_sizes), generator=generator)
        if (slopes := _slopes(target, fit, noise, anchor)) is None:
            fit = fit.narrowed()
            continue
        rate = lr * (1 - number / steps)
        first = first.lerp(slopes.vector, max(1 - MOMENTUM, 1 / (number + 1)))
        second = second.lerp(slopes.vector.square(), max(1 - SQUARE_MEMORY, 1 / (number + 1)))
        # Adam, but never a longer step than the natural gradient's, which is right near the end.
        fit = fit.moved(-rate * first / second.sqrt().clamp_min(1), _rows_step(fit, slopes, rate))
    return fit


def _rows_step(fit: Variational, slopes: _Slopes, rate: float) -> Tensor | float:
    shared, residuals = slopes.shared, slopes.residuals
    if not len(fit.covariance.rows):
        return 0.0
    norm = ((shared @ shared.T) * (residuals @ residuals.T)).sum().sqrt()
    length = (LARGEST_CHANGE / norm).clamp_max(rate)
    return -length * shared.T @ fit.covariance.colour(residuals)


@torch.no_grad()
def appraise(target: Target, fit: Variational, seed: int) -> tuple[Tensor, float]:
    """Log importance weights, and the nats that a full natural-gradient step would surely gain.

    Fits that are appraised with one seed share their noise.
    """
    generator, covariance = Generator("cpu").manual_seed(seed), fit.covariance
    shape = CHECK_GROUPS, PAIRS, sum(covariance.noise_sizes)
    found = [
        _slopes(target, fit, noise) for noise in noise_like(fit.loc, *shape, generator=generator)
    ]
    groups = [slopes for slopes in found if slopes is not None]
    if len(groups) < len(found):
        return fit.loc.new_full((shape[0] * shape[1],), -math.inf), math.inf
    # Products of gradients from different draws estimate the square without its noise.
    vectors = torch.stack([group.vector for group in groups])
    vectors[:, len(fit.loc) + len(fit.params) :] /= math.sqrt(2)  # A log scale's curvature is two.
    products = vectors @ vectors.T
    for i, a in enumerate(groups):
        for j, b in enumerate(groups):
            products[i, j] += ((a.shared @ b.shared.T) * (a.residuals @ b.residuals.T)).sum() / 2
    gains = products.fill_diagonal_(0).sum(1) / (2 * (len(groups) - 1))
    error = 2 * gains.std() / math.sqrt(len(groups))
    weights = torch.cat([group.log_weights for group in groups]) + covariance.log_volume
    return weights, (gains.mean() - STANDARD_ERRORS * error).item()
