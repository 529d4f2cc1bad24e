"""The Gaussian that a loop's noisy gradients at past draws imply.

As in calibration, the slope of gradient on draw is the posterior's precision. Here the gradients
come from minibatches and cannot be asked for again, so the slope is believed only as far as it
stands out from its own noise.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..core.errors import StateError
from ..core.gaussian import LowRankGaussian
from ..core.linalg import converted, precise

#: The most latents for which gradients are kept. Their moments then take about 100 MiB.
MOST_LATENTS = 1200
#: Draws are gathered so that one matrix product can add them to the moments.
_GATHERED = 64
#: Moments are kept in blocks whose ends lie this factor apart, and from this share of a run on.
#: Before that the optimiser was far away, where the gradient has another slope.
_GROWTH, _EARLIEST = 1.4, 0.24
#: A regression is trusted when noise could change no precision by more than this share, which is
#: about a fifth of an sd in the worst direction and far less in any one latent.
_TRUSTED_BLUR = 0.5
#: Each round works in the coordinates that the last one whitened, and widens by at most 1/√this.
_ROUNDS, _LEAST_PRECISION = 3, 0.01


@dataclass(frozen=True)
class Moments:
    """The joint mean and covariance of `count` rows, each a draw followed by its gradient."""

    count: int
    mean: Tensor
    covariance: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> "Moments":
        gaps = rows - (mean := rows.mean(0))
        return cls(len(rows), mean, gaps.T @ (gaps / len(rows)))

    def __add__(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        share, gap = other.count / count, other.mean - self.mean
        covariance = self.covariance.lerp(other.covariance, share)
        covariance.addr_(gap, gap, alpha=share * (1 - share))
        return Moments(count, self.mean.add(gap, alpha=share), covariance)


def checked(saved: Tensor, like: Tensor, *shape: int) -> Tensor:
    """A copy of a saved tensor of a loop, with the device and dtype of `like`."""
    if saved.shape != shape or not saved.isfinite().all():
        raise StateError("The saved state is damaged: its loop holds NaN, or sizes that differ.")
    return converted(saved, like).clone()


class GradientLog:
    """The moments of the draws and gradients in the later part of a loop.

    Attributes:
        blocks: The moments of consecutive stretches, by the number of draws before each.
    """

    def __init__(self, blocks: dict[int, Moments] | None = None) -> None:
        self.blocks = blocks or {}
        self._gathered: list[Tensor] = []

    def add(self, draws: Tensor, gradients: Tensor) -> None:
        self._gathered.append(torch.cat([draws, gradients], -1).reshape(-1, 2 * draws.shape[-1]))
        if len(self._gathered) * len(self._gathered[-1]) >= _GATHERED:
            self.blocks, self._gathered = self._all_blocks(), []

    def moments(self) -> Moments | None:
        blocks = [
            Moments(block.count, precise(block.mean), precise(block.covariance))
            for block in self._all_blocks().values()
        ]
        return sum(blocks[1:], blocks[0]) if blocks else None

    def state(self) -> list[list[Any]]:
        return [[start, dict(vars(block))] for start, block in self._all_blocks().items()]

    @classmethod
    def from_state(cls, state: list[list[Any]], like: Tensor) -> "GradientLog":
        size = 2 * len(like)
        return cls(
            {
                int(start): Moments(
                    int(saved["count"]),
                    checked(saved["mean"], like, size),
                    checked(saved["covariance"], like, size, size),
                )
                for start, saved in state
            }
        )

    def _all_blocks(self) -> dict[int, Moments]:
        """With the gathered rows, less any from a step that overflowed or had no weight."""
        if not self._gathered:
            return self.blocks
        rows = torch.cat(self._gathered)
        if not len(rows := rows[rows.square().sum(1).isfinite()]):
            return self.blocks
        blocks, last = dict(self.blocks), max(self.blocks, default=0)
        seen = last + blocks[last].count if blocks else 0
        with torch.autocast(rows.device.type, enabled=False):
            new = Moments.of(rows)
            blocks.update({seen: new} if seen >= _GROWTH * last else {last: blocks[last] + new})
        earliest = min(_EARLIEST * (seen + len(rows)), last)
        return {start: block for start, block in blocks.items() if start >= earliest}


@dataclass(frozen=True)
class Regression:
    """The Gaussian whose gradient best fits those seen.

    Attributes:
        residual: The variance, per whitened coordinate, that the slope leaves unexplained.
        blur: The share by which noise alone could change the precision of some direction.
    """

    gaussian: LowRankGaussian
    residual: float
    blur: float

    @property
    def is_trusted(self) -> bool:
        return self.blur < _TRUSTED_BLUR

    @property
    def reach(self) -> float:
        """How many sds from the draws the fit holds.

        A gradient that bends by √residual over one sd is off by one sd at this distance.
        """
        return max(1.0, self.residual**-0.25)


def regress(moments: Moments, guess: LowRankGaussian) -> Regression | None:
    """Correct the width of `guess`. None until spare draws can tell how good the result is."""
    if moments.count < 1.5 * len(guess.loc) + 16:
        return None
    root = guess.root
    for _ in range(_ROUNDS):
        root, residual, blur = _corrected(moments, root)
    draw, gradient = moments.mean.chunk(2)
    mean = draw - root @ (gradient @ root)
    return Regression(LowRankGaussian.from_root(mean, root), residual, blur)


def _corrected(moments: Moments, root: Tensor) -> tuple[Tensor, float, float]:
    size, tiny = len(root), torch.finfo(root.dtype).eps
    (draws, both), (_, gradients) = (half.chunk(2, 1) for half in moments.covariance.chunk(2))
    whitening = torch.linalg.inv(root)
    spreads, basis = torch.linalg.eigh(whitening @ draws @ whitening.T)
    root, whitening = root @ basis, basis.T @ whitening
    cross = whitening @ both @ root
    # The symmetric H of least squares solves SH + HS = C + Cᵀ, which this basis makes diagonal.
    sums = (spreads + spreads[:, None]).clamp_min(tiny)
    hessian = (cross + cross.T) / sums
    unexplained = (gradients @ root * root).sum() - (hessian * cross).sum()
    residual = max(unexplained.item() / size, tiny)
    # The eigenvalues of a symmetric matrix of noise reach twice the norm of a row (Wigner).
    blur = 2 * math.sqrt(residual / (moments.count - size) * sums.reciprocal().sum().item() / size)
    precisions, vectors = torch.linalg.eigh(hessian)
    gaps = precisions - 1
    belief = (1 - blur**2 / gaps.square().clamp_min(_TRUSTED_BLUR**2)).clamp_min(0)
    precisions = (1 + belief * gaps).abs().clamp_min(min(max(blur, _LEAST_PRECISION), 0.25))
    return root @ vectors * precisions.rsqrt(), residual, blur


LEAST_PRECISION, HALVINGS = 0.01, 4
AVERAGED_CHANGE = (0.5, 4.0)
