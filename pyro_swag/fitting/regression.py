"""The Gaussian that noisy gradients at past draws imply.

As in calibration, the slope of gradient on draw is the posterior's precision. Here the gradients
come from minibatches and cannot be asked for again, so the slope is believed only as far as it
stands out from its own noise.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.gaussian import LowRankGaussian
from .history import Block

#: A regression needs this many draws for each latent before its residuals can say how good it is.
DRAWS_PER_LATENT = 3
#: A regression is trusted when noise could change no precision by more than this share, which is
#: about a fifth of an sd in the worst direction and far less in any one latent.
TRUSTED_BLUR = 0.5
#: Rounds of the regression, each in the coordinates that the last one whitened.
REGRESSION_ROUNDS = 4
#: The loop has arrived if its mean gradient points to a mean under this many sds away.
ARRIVED = 1.0
#: One pass may widen a direction tenfold. If the ELBO then falls, the step is halved, so often.
LEAST_PRECISION, HALVINGS = 0.01, 4
#: While averaging, one cloud may multiply a precision by no more than these, since far from a
#: Gaussian its gradients have heavy tails.
AVERAGED_CHANGE = (0.5, 4.0)


@dataclass(frozen=True)
class Regression:
    """A Gaussian around the draws' mean, and how well the gradients fix its width.

    Attributes:
        residual: The variance, per whitened coordinate, that the slope leaves unexplained.
        blur: The share by which noise alone could change the precision of some direction.
    """

    gaussian: LowRankGaussian
    residual: float = math.inf
    blur: float = math.inf

    @property
    def is_trusted(self) -> bool:
        return self.blur < TRUSTED_BLUR


def regress(stretch: Block, guess: LowRankGaussian) -> Regression:
    """Correct the width of `guess` by a stretch whose covariance is dense."""
    result = Regression(guess)
    if stretch.count >= DRAWS_PER_LATENT * (len(guess.loc) + 1):
        for _ in range(REGRESSION_ROUNDS):
            result = _corrected(stretch, result.gaussian)
    return result


def centred(stretch: Block, regression: Regression) -> LowRankGaussian | None:
    """The Gaussian, moved to where the fitted gradient is zero. None if that is only a guess."""
    gaussian = regression.gaussian
    step = -gaussian.whiten_gradient(stretch.gradient)
    # A gradient that bends by √residual over one sd is off by one sd at this distance.
    reach = max(ARRIVED, regression.residual**-0.25)
    if not (regression.is_trusted and step.abs().max() < reach):
        return None
    return gaussian.centred_at(gaussian.colour(step))


def wide_rows(gaussian: LowRankGaussian) -> Tensor:
    """A factor for the directions in which `gaussian` is wider than its conditional sds."""
    conditional = gaussian.curvature.rsqrt()
    vectors, widths, _ = torch.linalg.svd(gaussian.root / conditional[:, None])
    rows = vectors.T * (widths.square() - 1).sqrt()[:, None] * conditional
    return rows[widths > 1]


def _corrected(stretch: Block, gaussian: LowRankGaussian) -> Regression:
    root, size = gaussian.root, len(gaussian.loc)
    whitening = torch.block_diag(torch.linalg.inv(root), root.T)
    joint = whitening @ stretch.covariance @ whitening.T
    spreads, basis = torch.linalg.eigh(joint[:size, :size])
    cross = basis.T @ joint[:size, size:] @ basis
    # The symmetric H of least squares solves SH + HS = C + Cᵀ, which this basis makes diagonal.
    sums = (spreads + spreads[:, None]).clamp_min(torch.finfo(spreads.dtype).eps)
    hessian = (cross + cross.T) / sums
    unexplained = joint[size:, size:].trace() - (hessian * cross).sum()
    residual = max(unexplained.item() / size, torch.finfo(spreads.dtype).eps)
    # The eigenvalues of a symmetric matrix of noise reach twice the norm of a row (Wigner).
    blur = 2 * math.sqrt(residual / (stretch.count - size) * sums.reciprocal().sum().item() / size)
    precisions, vectors = torch.linalg.eigh(hessian)
    gaps = precisions - 1
    belief = (1 - blur**2 / gaps.square().clamp_min(TRUSTED_BLUR**2)).clamp_min(0)
    least = min(max(blur, LEAST_PRECISION), AVERAGED_CHANGE[0])
    precisions = (1 + belief * gaps).abs().clamp_min(least)
    corrected = LowRankGaussian.from_root(gaussian.loc, root @ basis @ vectors * precisions.rsqrt())
    return Regression(corrected, residual, blur)
