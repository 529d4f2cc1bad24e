"""Calibration's width updates for large models, in O(PK) memory.

Each coordinate has a scale. The K directions start as the iterates' and, if the target is close
to Gaussian, turn toward those of least curvature by LOBPCG steps (Knyazev, 2001): those are where
a diagonal is most too narrow.
"""

import math

import torch
from torch import Generator, Tensor

from ..core.gaussian import Axes, LowRankGaussian, noise_like
from ..models.target import Target
from .cloud import Cloud
from .curvature import WIDEST

#: Antithetic pairs in a cloud. A dense cloud also needs more pairs than latents, by this factor.
PAIRS, PAIRS_PER_LATENT = 16, 1.5
#: A scale whose gradients scatter this many times too much or too little is set from that scatter,
#: because the regression is then swamped by its neighbours' errors.
FAR_SCATTER = 4.0
#: Below this `Cloud.nonlinearity`, curvature means the same all over the cloud.
NEARLY_GAUSSIAN = 0.1


class SubspaceWidths:
    """Measures a precision for each scale, and then for each direction. See `ascent.Widths`."""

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
        is_far = scatter.log().abs() > math.log(FAR_SCATTER)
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
        images = hessian_times(self.target, cloud, basis).nan_to_num(0, 0, 0)
        projected = basis @ images.T
        values, vectors = torch.linalg.eigh((projected + projected.T) / 2)
        values, mixing = values[: self.rank], vectors[:, : self.rank].T
        directions = mixing @ basis
        self._search = torch.cat([mixing @ images - values[:, None] * directions, old])
        stretch = axes.stretched(directions, -1).norm(dim=1).reciprocal()
        return directions, stretch, values.abs() * stretch.square()


def hessian_times(target: Target, cloud: Cloud, rows: Tensor) -> Tensor:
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
