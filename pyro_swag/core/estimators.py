"""The published estimators, as functions of the running moments.

Maddox, Garipov, Izmailov, Vetrov and Wilson, "A Simple Baseline for Bayesian Uncertainty in
Deep Learning" (NeurIPS 2019). With mean m, variance v and the last K deviations D:

    swag       N(m, ½ diag(v) + ½ DDᵀ/(K−1))
    diagonal   N(m, diag(v))
    low_rank   N(m, DDᵀ/(K−1))
    swa        all mass on m
    empirical  equal mass on the last K snapshots
"""

import torch
from pyro import distributions as dist
from torch import Tensor

from .errors import NotFittedError, check_choice, check_positive
from .gaussian import LowRankGaussian
from .mixture import Mixture
from .moments import RunningMoments

#: The weights of diag(v) and of DDᵀ/(K−1) in each Gaussian variant.
PUBLISHED_SCALES = {"swag": (0.5, 0.5), "diagonal": (1.0, 0.0), "low_rank": (0.0, 1.0)}
LABELS = {
    "swag": "SWAG",
    "diagonal": "SWAG-Diagonal",
    "low_rank": "low-rank SWAG",
    "swa": "SWA",
    "empirical": "empirical SGD",
}
VARIANTS = tuple(LABELS)

_RELATIVE_FLOOR = 1e-8
_ABSOLUTE_FLOOR = 1e-24


def check_collected(moments: RunningMoments, variant: str) -> None:
    """Raise `NotFittedError` unless the snapshots are enough for `variant`."""
    needed = 2 if variant in PUBLISHED_SCALES else 1
    if moments.count < needed:
        raise NotFittedError(
            f"{LABELS[variant]} needs at least {needed} snapshot{'s' * (needed > 1)}, and has "
            f"{moments.count}. Train further, and collect more."
        )
    if needed == 2 and not moments.squares.max() > 0:
        raise NotFittedError(
            f"All {moments.count} snapshots are identical, so they have no spread. Take optimiser "
            "steps between snapshots, on minibatches and with a learning rate above zero."
        )


def floored_(cov_diag: Tensor, loc: Tensor) -> Tensor:
    """Raise `cov_diag` to the rounding error of `loc`, so that every draw has a sound density."""
    floor = loc.mul(torch.finfo(loc.dtype).eps).square_().clamp_min_(_ABSOLUTE_FLOOR)
    return cov_diag.clamp_min_(floor)


def scaled_gaussian(
    moments: RunningMoments, diagonal_scale: float, low_rank_scale: float, *, detach: bool = True
) -> LowRankGaussian:
    """N(m, diagonal_scale · diag(v) + low_rank_scale · DDᵀ/(K−1)).

    With `detach`, later snapshots leave the result unchanged. Without it, the result shares all
    it can with `moments`, and must be dropped before their next update.
    """
    weight = max(diagonal_scale, _RELATIVE_FLOOR * low_rank_scale) / moments.count
    if low_rank_scale:
        rows = moments.lend_rows() if detach else moments.rows
    else:
        rows = moments.mean.new_empty(0, moments.layout.size)
    mean = moments.mean.clone() if detach else moments.mean
    cov_diag = floored_(moments.squares * weight, moments.mean)
    return LowRankGaussian(mean, rows, cov_diag, (low_rank_scale * moments.row_weight) ** 0.5)


def estimate(moments: RunningMoments, variant: str, scale: float = 1.0) -> dist.Distribution:
    """The distribution that `variant` names. `scale` multiplies a Gaussian's covariance."""
    check_collected(moments, check_choice("variant", variant, VARIANTS))
    scale = check_positive("scale", scale)
    if variant == "swa":
        return dist.Delta(moments.mean.clone(), event_dim=1)
    if variant == "empirical":
        return Mixture([dist.Delta(point, event_dim=1) for point in moments.snapshots()])
    diagonal_scale, low_rank_scale = PUBLISHED_SCALES[variant]
    return scaled_gaussian(moments, scale * diagonal_scale, scale * low_rank_scale)
