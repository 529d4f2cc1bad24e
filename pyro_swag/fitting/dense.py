"""Calibration's width updates for small models: the whole covariance matrix."""

import math

import torch
from torch import Generator, Tensor

from ..core.gaussian import LowRankGaussian, noise_like
from .cloud import Cloud
from .curvature import WIDEST
from .subspace import PAIRS, PAIRS_PER_LATENT

#: Pairs in a dense cloud once passes are averaged, where fewer and larger passes are cheaper.
AVERAGED_PAIRS = 128


class DenseWidths:
    """Regresses the whitened gradients on the whitened draws. See `ascent.Widths`."""

    def __init__(self, generator: Generator) -> None:
        self.generator = generator

    def noise(self, like: Tensor, is_averaged: bool) -> Tensor:
        """Standard normal rows, adjusted to have exactly the identity as second moment."""
        fewest = AVERAGED_PAIRS if is_averaged else PAIRS
        count = max(math.ceil(PAIRS_PER_LATENT * len(like)), fewest)
        draws = noise_like(like, count, len(like), generator=self.generator)
        return count**0.5 * torch.linalg.qr(draws).Q

    def measure(self, cloud: Cloud) -> tuple[Tensor, float]:
        slopes, (count, size) = cloud.gaussian.whiten_gradient(cloud.slopes), cloud.noise.shape
        hessian = cloud.noise.T @ slopes / count
        residual = (slopes - cloud.noise @ hessian).square().mean().item() / (count - size)
        precisions, self._directions = torch.linalg.eigh((hessian + hessian.T) / 2)
        self._gaussian = cloud.gaussian
        return precisions, math.sqrt(residual + cloud.nonlinearity / count)

    def rescaled(self, precisions: Tensor) -> LowRankGaussian:
        root = self._gaussian.root @ self._directions * precisions.rsqrt()
        if root.abs().max() > WIDEST:
            return self._gaussian
        return LowRankGaussian.from_root(self._gaussian.loc, root)
