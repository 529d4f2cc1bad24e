"""The Gaussian that a loop's noisy gradients at past draws imply.

As in calibration, the slope of gradient on draw is the posterior's precision. Here the gradients
come from minibatches and cannot be asked for again, so the slope is believed only as far as it
stands out from its own noise.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.gaussian import LowRankGaussian
from ..core.linalg import precise
from .history import Moments

#: A regression is trusted when noise could change no precision by more than this share, which is
#: about a fifth of an sd in the worst direction and far less in any one latent.
_TRUSTED_BLUR = 0.5
#: Each round works in the coordinates that the last one whitened, unless noise was already below
#: this share of the least precision.
_ROUNDS, _CLEAR = 3, 0.05


class Regression(NamedTuple):
    """The Gaussian whose gradient best fits those seen, and whether their noise leaves it sure.

    Attributes:
        reach: How many sds from the draws the fit holds. A gradient that bends by r over one sd is
            off by one sd at a distance of 1 / √r.
    """

    gaussian: LowRankGaussian
    is_trusted: bool
    reach: float


def regress(moments: Moments, guess: LowRankGaussian) -> Regression | None:
    """Correct `guess` by the moments of rows that are each a draw followed by its gradient.

    None until spare draws can tell how good the result is.
    """
    size = len(guess.loc)
    if moments.count < 1.5 * size + 16:
        return None
    root, covariance = guess.root, precise(moments.scatter) / moments.count
    for _ in range(_ROUNDS):
        root, hessian, residual, blur = _slope(covariance, moments.count - size, root)
        precisions, vectors = torch.linalg.eigh(hessian)
        gaps = precisions - 1
        belief = (1 - blur**2 / gaps.square().clamp_min(_TRUSTED_BLUR**2)).clamp_min(0)
        root = root @ vectors * (1 + belief * gaps).abs().clamp_min(min(blur, 0.25)).rsqrt()
        if blur < _CLEAR * precisions[0]:
            break
    draw, gradient = precise(moments.mean).chunk(2)
    gaussian = LowRankGaussian.from_root(draw - root @ (gradient @ root), root)
    return Regression(gaussian, blur < _TRUSTED_BLUR, max(1.0, residual**-0.25))


def _slope(covariance: Tensor, spare: int, root: Tensor) -> tuple[Tensor, Tensor, float, float]:
    """A rotation of `root`, and the symmetric slope in the coordinates that it whitens.

    Also the variance of a coordinate that the slope leaves unexplained, and the blur: the share by
    which that noise alone could change the precision of some direction.
    """
    size, tiny = len(root), torch.finfo(torch.float32).eps  # The moments were summed in float32.
    (draws, both), (_, gradients) = (half.chunk(2, 1) for half in covariance.chunk(2))
    whitening = torch.linalg.inv(root)
    spreads, basis = torch.linalg.eigh(whitening @ draws @ whitening.T)
    root, whitening = root @ basis, basis.T @ whitening
    cross = whitening @ both @ root
    # The symmetric H of least squares solves SH + HS = C + Cᵀ, which this basis makes diagonal.
    sums = (spreads + spreads[:, None]).clamp_min(tiny**2)
    hessian = (cross + cross.T) / sums
    unexplained = (gradients @ root * root).sum() - (hessian * cross).sum()
    residual = max(unexplained.item() / size, tiny)
    # The eigenvalues of a symmetric matrix of noise reach twice the norm of a row (Wigner).
    blur = 2 * math.sqrt(residual / spare * sums.reciprocal().sum().item() / size)
    return root, hessian, residual, blur
