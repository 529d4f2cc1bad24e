"""Constant rates at which the iterates of SGD spread about as the posterior does."""

import math

import torch
from torch import Generator, Tensor

from ..core.gaussian import LowRankGaussian, noise_like
from ..core.linalg import precise
from ..models.target import Target
from .curvature import RETREAT
from .regression import LEAST_PRECISION
from .steppers import NOISE_RATIO

#: Minibatches from which the gradient noise is measured, to about a seventh.
NOISE_BATCHES = 100
#: Steps of power iteration for the largest curvature, which limits the rate.
POWER_STEPS = 10


def mandt_rates(noise_variances: Tensor, precondition: bool) -> Tensor:
    """The rates whose stationary distribution is nearest the posterior.

    Mandt, Hoffman and Blei (JMLR 2017) give 2B/(N Cₖₖ) for each coordinate, or 2BD/(N tr C) for
    all, on the mean loss. On the summed loss, whose minibatch gradient has variance
    Vₖ = N² Cₖₖ / B, these are 2/Vₖ and 2/mean(V).
    """
    return 2 / (
        noise_variances if precondition else noise_variances.mean().expand_as(noise_variances)
    )


def automatic_rule(
    target: Target, local: LowRankGaussian, params: Tensor, precondition: bool, generator: Generator
) -> list[Tensor]:
    """The root, rates and noise of a `ConstantRate`: Mandt's rates, lowered if they are unstable.

    Where the data give too little gradient noise, or none, it is topped up to that of smaller
    minibatches. At the mode, that noise is proportional to the curvature.
    """
    ones = torch.ones_like(local.loc)
    basis = local if precondition else LowRankGaussian.diagonal(local.loc, ones)
    floor = NOISE_RATIO * (ones if precondition else local.curvature)
    variances = _noise_variances(target, basis, params, generator)
    rates = mandt_rates(variances.maximum(floor), precondition)
    rates = rates / max(1.0, _top_curvature(target, basis, params, rates.sqrt(), generator))
    root = basis.root if len(basis.rows) else basis.axes.scale
    return [root, rates, (floor - variances).clamp_min(0).sqrt()]


def _noise_variances(
    target: Target, basis: LowRankGaussian, params: Tensor, generator: Generator
) -> Tensor:
    if not target.data.is_minibatch:
        return torch.zeros_like(basis.loc)
    point, batches = basis.loc.to(target.start), target.data.stream(generator)
    gradients = [
        target.gradient(point, params, next(batches))[: target.size] for _ in range(NOISE_BATCHES)
    ]
    return basis.whiten_gradient(precise(torch.stack(gradients))).var(0)


def _top_curvature(
    target: Target, basis: LowRankGaussian, params: Tensor, scale: Tensor, generator: Generator
) -> float:
    """The largest eigenvalue of rate × Hessian, by power iteration. SGD diverges from 2."""
    direction, top = noise_like(scale, len(scale), generator=generator), 1.0
    for _ in range(POWER_STEPS):
        length = max(top, LEAST_PRECISION) ** -0.5  # About one sd along that direction.
        step = scale * direction * (length / direction.norm())
        gradients = target.value_and_grad(basis.colour(torch.stack([step, -step])), params)[1]
        slope = (gradients[0] - gradients[1])[: target.size] / (2 * length)
        image = scale * basis.whiten_gradient(slope)
        if not math.isfinite(norm := image.norm().item()):
            top *= RETREAT**2
        elif norm:
            direction, top = image, norm
    return top
