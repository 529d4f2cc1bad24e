"""The Gaussian that a loop's noisy gradients at past draws imply, in memory that does not grow.

As in calibration, the slope of gradient on draw is the posterior's precision. Here the gradients
come from minibatches and cannot be asked for again, so the slope is believed only as far as it
stands out from its own noise.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.files import checked
from ..core.gaussian import LowRankGaussian
from ..core.linalg import precise

#: Blocks are dropped once they began in this first share of a run. The optimiser was then far
#: away, where the gradient has another slope.
_EARLIEST = 0.24


@dataclass(frozen=True)
class Moments:
    """The mean of `count` rows, and sums of products of their deviations from it."""

    count: int
    mean: Tensor
    scatter: Tensor


class History:
    """Moments of consecutive rows, in blocks that grow in length.

    Args:
        rows_of: Turns a list of what was added into a matrix of rows.
        scatter: Sums the wanted products of entries over the rows of a matrix.
        growth: Each block ends this many times as late as the one before.
        gathered: How many rows to gather, so that a few operations can add them all.

    Attributes:
        blocks: The moments of each block, by the number of rows before it.
    """

    def __init__(self, rows_of: Callable, scatter: Callable, growth: float, gathered: int) -> None:
        self.rows_of, self.scatter, self.growth, self.gathered = rows_of, scatter, growth, gathered
        self.clear()

    def clear(self) -> None:
        self.blocks: dict[int, Moments] = {}
        self._waiting: list[Any] = []

    def add(self, item: Any, count: int = 1) -> list[Any]:
        """Add an item of `count` rows. Returns the gathered items, if it completes them."""
        (gathered := self._waiting).append(item)
        if len(gathered) * count < self.gathered:
            return []
        self.blocks, self._waiting = self._all_blocks(), []
        return gathered

    def windows(self) -> list[Moments]:
        """The moments of the last block, of the last two, and so on."""
        return [*accumulate(reversed(self._all_blocks().values()), self._joined)]

    def state(self) -> list[list[Any]]:
        return [[start, dict(vars(block))] for start, block in self._all_blocks().items()]

    def load(self, state: list[list[Any]], row: Tensor) -> None:
        """Take over a state whose rows are such as `row`."""
        self.clear()
        for start, saved in state:
            count, scatter = int(saved["count"]), checked(saved["scatter"], self.scatter(row[None]))
            self.blocks[int(start)] = Moments(count, checked(saved["mean"], row), scatter)

    def _joined(self, first: Moments, second: Moments) -> Moments:
        count = first.count + second.count
        gap, share = second.mean - first.mean, second.count / count
        between = self.scatter(gap[None] * (first.count * share) ** 0.5)
        scatter = between.add_(first.scatter).add_(second.scatter)
        return Moments(count, first.mean.add(gap, alpha=share), scatter)

    def _all_blocks(self) -> dict[int, Moments]:
        """With the waiting rows, less any from a step that overflowed or had no weight."""
        rows = self.rows_of(self._waiting) if self._waiting else None
        if rows is None or not len(rows := rows[rows.square().sum(1).isfinite()]):
            return self.blocks
        blocks, last = dict(self.blocks), max(self.blocks, default=0)
        seen = last + blocks[last].count if blocks else 0
        with torch.autocast(rows.device.type, enabled=False):
            new = Moments(len(rows), mean := rows.mean(0), self.scatter(rows - mean))
            if seen >= self.growth * last:
                blocks[seen] = new
            else:
                blocks[last] = self._joined(blocks[last], new)
        earliest = min(_EARLIEST * (seen + len(rows)), last)
        return {start: block for start, block in blocks.items() if start >= earliest}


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
