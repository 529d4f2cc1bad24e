"""Making good the marginal variances, where the rank is too low to hold every correlation."""

import torch
from torch import Generator, Tensor

from ..core.gaussian import LowRankGaussian, noise_like
from ..models.target import Target
from .cloud import Cloud
from .subspace import PAIRS, hessian_times

#: Rounds of probes for the marginal variances, and each one's conjugate-gradient steps and
#: tolerance. Together they give an sd to about 4%.
MARGINAL_ROUNDS, SOLVER_STEPS, SOLVER_TOLERANCE = 8, 40, 1e-3


def with_full_marginals(
    target: Target, gaussian: LowRankGaussian, params: Tensor, generator: Generator
) -> LowRankGaussian:
    """`gaussian`, with its diagonal widened until its variances are the inverse Hessian's.

    Correlations beyond the rank would otherwise leave error bars too narrow. The diagonal of the
    inverse Hessian is probed with random signs (Bekas, Kokiopoulou and Saad, 2007).
    """
    axes, missing = gaussian.axes, torch.zeros_like(gaussian.loc)
    for _ in range(MARGINAL_ROUNDS):
        noise = noise_like(missing, PAIRS + 1, target.size, generator=generator)
        cloud, probes = Cloud.at(target, gaussian, params, noise[:1]), noise[1:].sign()
        gap = _solve(target, cloud, probes) - axes.stretched(probes, 2)
        missing += (probes * gap).mean(0) / MARGINAL_ROUNDS
    cov_diag = gaussian.cov_diag * (1 + missing.nan_to_num(0, 0, 0).clamp_min(0))
    return LowRankGaussian(gaussian.loc, gaussian.rows, cov_diag)


def _solve(target: Target, cloud: Cloud, rows: Tensor) -> Tensor:
    """The inverse Hessian times each row, by preconditioned conjugate gradients."""
    axes = cloud.gaussian.axes
    solution, residual = torch.zeros_like(rows), rows
    direction = axes.stretched(residual, 2)
    first = size = (residual * direction).sum(1, keepdim=True)
    for _ in range(SOLVER_STEPS):
        image = hessian_times(target, cloud, direction)
        curvature = (direction * image).sum(1, keepdim=True)
        if not (curvature > 0).all():
            break
        solution += size / curvature * direction
        residual = residual - size / curvature * image
        preconditioned = axes.stretched(residual, 2)
        previous, size = size, (residual * preconditioned).sum(1, keepdim=True)
        if (size < SOLVER_TOLERANCE * first).all():
            break
        direction = preconditioned + size / previous * direction
    return solution
