"""Square roots R of a covariance RRᵀ: maps from whitened coordinates to the latents'."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.estimators import floored_
from ..core.gaussian import LowRankGaussian
from ..core.linalg import precise


@dataclass(frozen=True)
class DenseRoot:
    matrix: Tensor

    def apply(self, whitened: Tensor) -> Tensor:
        """R u, for each row u."""
        return whitened @ self.matrix.T.to(whitened)

    def whiten_gradient(self, gradients: Tensor) -> Tensor:
        """Rᵀ g, for each row g."""
        return gradients @ self.matrix.to(gradients)

    def stddev(self) -> Tensor:
        return self.matrix.norm(dim=1)

    def curvature(self) -> Tensor:
        """The diagonal of the precision."""
        return self.matrix.inverse().square().sum(0)

    def log_volume(self) -> float:
        return torch.linalg.slogdet(self.matrix)[1].item()

    def gaussian(self, mean: Tensor, like: Tensor) -> LowRankGaussian:
        """N(mean, RRᵀ), split exactly into a diagonal and a full-rank factor."""
        inverse = torch.linalg.inv(self.matrix)
        conditional = inverse.square().sum(0).reciprocal()
        whitened = (inverse * conditional) @ inverse.T
        share = 0.5 / torch.linalg.eigvalsh(whitened)[-1]
        rest = torch.linalg.cholesky(torch.eye(len(mean)).to(mean) - share * whitened)
        return _gaussian(mean, (self.matrix @ rest).T, share * conditional, like)


@dataclass(frozen=True)
class LowRankRoot:
    """diag(scale) (I + Vᵀ diag(stretch − 1) V), for orthonormal rows V and stretches ≥ 1."""

    scale: Tensor
    directions: Tensor
    stretch: Tensor

    @classmethod
    def diagonal(cls, scale: Tensor) -> "LowRankRoot":
        return cls(scale, scale.new_zeros(0, len(scale)), scale.new_zeros(0))

    @classmethod
    def of(cls, gaussian: LowRankGaussian) -> "LowRankRoot":
        scale = precise(gaussian.cov_diag).sqrt()
        whitened = gaussian.rows.to(scale) * (gaussian.row_scale / scale)
        _, singular, directions = torch.linalg.svd(whitened, full_matrices=False)
        return cls(scale, directions, (1 + singular.square()).sqrt())

    def stretched(self, rows: Tensor, power: float = 1.0) -> Tensor:
        if not len(self.stretch):
            return rows
        directions = self.directions.to(rows)
        return rows + (rows @ directions.T * (self.stretch**power - 1).to(rows)) @ directions

    def apply(self, whitened: Tensor) -> Tensor:
        return self.stretched(whitened) * self.scale.to(whitened)

    def whiten_gradient(self, gradients: Tensor) -> Tensor:
        return self.stretched(gradients * self.scale.to(gradients))

    def stddev(self) -> Tensor:
        return self.scale * (1 + (self.stretch**2 - 1) @ self.directions.square()).sqrt()

    def curvature(self) -> Tensor:
        return (1 + (self.stretch**-2 - 1) @ self.directions.square()) / self.scale.square()

    def log_volume(self) -> float:
        return (self.scale.log().sum() + self.stretch.log().sum()).item()

    def dense(self) -> DenseRoot:
        return DenseRoot(self.apply(torch.eye(len(self.scale)).to(self.scale)).T)

    def gaussian(self, mean: Tensor, like: Tensor) -> LowRankGaussian:
        rows = self.directions * (self.stretch.square() - 1).clamp_min(0).sqrt()[:, None]
        return _gaussian(mean, rows * self.scale, self.scale.square(), like)


Root = DenseRoot | LowRankRoot


def _gaussian(mean: Tensor, rows: Tensor, cov_diag: Tensor, like: Tensor) -> LowRankGaussian:
    loc = mean.to(like, copy=True)
    return LowRankGaussian(loc, rows.to(like).contiguous(), floored_(cov_diag.to(like), loc))
