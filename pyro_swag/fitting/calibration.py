"""Calibration: setting a Gaussian's mean and width from gradients at its own draws.

For a Gaussian target with precision H, a cloud with covariance S has gradients with covariance
G = HSH, so the posterior covariance is the C that solves CGC = S. In coordinates whitened by the
current estimate S = I, and the new precision is G^½. The learning rate that shaped the first
cloud drops out.

Passes over one fixed cloud repeat that step until it changes nothing. Passes over fresh clouds
then average the regression of gradients on draws, whose fixed point is the ELBO's optimum.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..core.gaussian import LowRankGaussian
from ..models.potential import Potential
from .cloud import NEARLY_GAUSSIAN, Cloud, Target
from .dense import DenseWidths
from .lbfgs import minimise
from .mode import DENSE_LIMIT
from .roots import Root
from .subspace import SubspaceWidths

_SETTLED, _SMALLEST_STEP = 0.03, 0.25
_JITTER, _JITTER_PASSES = 0.15, 6


@dataclass(frozen=True)
class Calibrated:
    """A calibration's result.

    Attributes:
        gaussian: The best Gaussian by the ELBO.
        finished: Gives that Gaussian with its marginal variances made good, where the rank is
            too low to hold every correlation. That lowers the ELBO, so it comes after judging.
        params: The model's own parameters, which are fitted along with the mean.
        nonlinearity: The mean square, per whitened coordinate, of the part of the gradient that
            is even about the mean. It is zero for a Gaussian target.
    """

    gaussian: LowRankGaussian
    finished: Callable[[], LowRankGaussian]
    params: Tensor
    is_converged: bool
    nonlinearity: float
    is_dense: bool


def calibrate(
    potential: Potential,
    mean: Tensor,
    root: Root,
    *,
    rank: int,
    max_passes: int,
    temperature: float = 1.0,
    patience: int | None = None,
    on_pass: Callable[[], object] = lambda: None,
) -> Calibrated:
    """Fit a Gaussian to exp(−U / temperature), starting from N(mean, root rootᵀ).

    After `patience` passes, it gives up on a target that still looks far from Gaussian.
    """
    target = Target(potential, temperature)
    is_dense = potential.size <= max(DENSE_LIMIT, rank)
    widths = DenseWidths(root) if is_dense else SubspaceWidths(root, rank, target)
    noise = widths.noise(precise=False)
    step, last_change, is_converged, nonlinearity = 1.0, math.inf, False, math.inf
    overshoots = 0
    jittering: deque[Tensor] = deque(maxlen=_JITTER_PASSES)

    def result() -> Calibrated:
        gaussian = widths.root.gaussian(mean, potential.start)
        is_gaussian = is_converged and nonlinearity < NEARLY_GAUSSIAN
        finished = partial(widths.widened, gaussian) if is_gaussian else lambda: gaussian
        params = potential.get_params()
        return Calibrated(gaussian, finished, params, is_converged, nonlinearity, is_dense)

    for number in range(max_passes):
        if patience is not None and number >= patience and nonlinearity > NEARLY_GAUSSIAN:
            return result()
        on_pass()
        cloud = Cloud.at(target, mean, widths.root, noise)
        if cloud is None:
            widths.shrink()
            continue
        # A narrow cloud sees a flat target, and grows into a steep wall, which shrinks it again.
        if nonlinearity < NEARLY_GAUSSIAN and cloud.nonlinearity > 1:
            overshoots += 1
        step = min(step, max(2.0 ** (1 - overshoots), _SMALLEST_STEP))
        nonlinearity = cloud.nonlinearity
        change = widths.match_scatter(cloud, step, nonlinearity < NEARLY_GAUSSIAN)
        # Far from the right width, the cloud says little about where the mean should be.
        if change < 1:
            mean, shift = _move_mean(
                target, mean, cloud, 1.0, 6 if nonlinearity < NEARLY_GAUSSIAN else 3
            )
            change = max(change, shift)
        if change < _JITTER:
            jittering.append(torch.cat([mean, potential.get_params().to(mean)]))
        else:
            jittering.clear()
        if change < _SETTLED or _goes_nowhere(jittering, widths.root, target.params_scale(mean)):
            is_converged = True
            break
        step = max(step / 2, _SMALLEST_STEP) if last_change < change < 1 else min(step * 1.25, 1.0)
        last_change = change

    for share in _averaging_shares(nonlinearity):
        on_pass()
        noise = widths.noise(precise=nonlinearity > 0.02)
        cloud = Cloud.at(target, mean, widths.root, noise)
        if cloud is not None:
            mean, _ = _move_mean(target, mean, cloud, share, 2)
            widths.regress(cloud, share)
    return result()


def _goes_nowhere(points: deque[Tensor], root: Root, params_scale: Tensor) -> bool:
    """Whether small steps only circle, as they do when a fixed cloud's draws straddle a kink."""
    if len(points) < _JITTER_PASSES:
        return False
    moved = (points[-1] - points[0]).abs() / torch.cat([root.stddev(), params_scale])
    return bool((moved < _JITTER).all())


def _averaging_shares(nonlinearity: float) -> list[float]:
    """Step sizes: a few large ones to reach the new fixed point, then a running mean."""
    large, averaged = (1, 4) if nonlinearity < 0.02 else (4, 10)
    return [0.5] * large + [1 / count for count in range(2, 2 + averaged)]


def _move_mean(
    target: Target, mean: Tensor, cloud: Cloud, share: float, max_evaluations: int
) -> tuple[Tensor, float]:
    """Go `share` of the way to where the cloud's average loss is least.

    For a Gaussian target the first step, minus the covariance times the mean gradient, is exact.
    Returns the new mean, and the largest move in standard deviations.
    """
    potential, root, size = target.potential, cloud.root, len(mean)
    offsets = root.apply(torch.cat([cloud.noise, -cloud.noise]))
    params = potential.get_params().to(mean)
    params_scale = target.params_scale(mean)

    def summary(losses: Tensor, gradients: Tensor) -> tuple[float, Tensor]:
        gradient = gradients.mean(0)
        parts = [root.whiten_gradient(gradient[:size]), gradient[size:] * params_scale]
        return losses.mean().item(), torch.cat(parts)

    def objective(move: Tensor) -> tuple[float, Tensor]:
        potential.set_params(params + params_scale * move[size:])
        return summary(*target(mean + root.apply(move[:size]) + offsets))

    known = summary(cloud.losses, cloud.gradients)
    origin = mean.new_zeros(size + len(params))
    move, _ = minimise(objective, origin, max_evaluations, 0.005 * math.sqrt(size), known)
    potential.set_params(params + share * params_scale * move[size:])
    return mean + share * root.apply(move[:size]), move.abs().max().item()
