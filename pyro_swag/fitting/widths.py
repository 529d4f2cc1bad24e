"""Calibration's measurements: gradients at a cloud of draws, and the widths that they imply.

A small model gets its whole covariance matrix. A large one gets a scale for each coordinate and K
directions, in O(PK) memory.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Generator, Tensor

from ..core.gaussian import Axes, LowRankGaussian, noise_like
from ..models.target import Target
from .curvature import WIDEST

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
        return LowRankGaussian.from_axes(
            self._loc, scale, directions, (stretch * of_stretch).clamp_min(1)
        )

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
