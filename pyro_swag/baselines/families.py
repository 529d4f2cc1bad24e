"""The covariances that the variational baselines search among."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..core.gaussian import LowRankGaussian


@dataclass(frozen=True)
class Covariance:
    """diag(scale²) + rowsᵀ rows. A mean-field one has no rows, and a dense one has no `scale`.

    Whitened coordinates are those in which it is the identity.
    """

    scale: Tensor
    rows: Tensor

    @property
    def is_dense(self) -> bool:
        return not len(self.scale)

    @property
    def noise_sizes(self) -> list[int]:
        return [len(self.scale), len(self.rows)]

    @cached_property
    def _gaussian(self) -> LowRankGaussian:
        origin = torch.zeros_like(self.scale)
        if not len(self.rows):
            return LowRankGaussian.diagonal(origin, self.scale)
        return LowRankGaussian(origin, self.rows, self.scale.square())

    @property
    def log_volume(self) -> Tensor:
        return self.rows.slogdet()[1] if self.is_dense else self._gaussian.log_volume

    def offsets(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Draws about the mean, and the same in whitened coordinates."""
        if self.is_dense:
            return noise @ self.rows, noise
        own, shared = noise.split(self.noise_sizes, dim=1)
        offsets = own * self.scale + shared @ self.rows
        return offsets, self._gaussian.whiten(offsets)

    def colour(self, whitened: Tensor) -> Tensor:
        return whitened @ self.rows if self.is_dense else self._gaussian.offsets(whitened)

    def whiten_gradient(self, gradients: Tensor) -> Tensor:
        if self.is_dense:
            return gradients @ self.rows.T
        return self._gaussian.whiten_gradient(gradients)

    def scale_gradient(self, noise: Tensor, whitened_gradients: Tensor) -> Tensor:
        """The mean gradient for the log of `scale`, from the gradients at these draws."""
        if self.is_dense:
            return self.scale
        scaled = self._gaussian.axes.stretched(whitened_gradients, -1)
        return (scaled * noise[:, : len(self.scale)]).mean(0)
