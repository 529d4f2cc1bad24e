"""Calibration's width updates for small models: the whole covariance matrix."""

import torch
from torch import Tensor

from ..core.gaussian import LowRankGaussian
from .cloud import Cloud
from .roots import DenseRoot, Root

_MAX_GROWTH, _MAX_SHRINKAGE = 10.0, 30.0
_MAX_SCALE = 1e12


class DenseWidths:
    def __init__(self, root: Root) -> None:
        self.root = root if isinstance(root, DenseRoot) else root.dense()

    def noise(self, precise: bool) -> Tensor:
        """Standard normal rows, adjusted to have exactly the identity as second moment."""
        size = len(self.root.matrix)
        count = max(size + size // 2, 128 if precise else 32)
        draws = torch.randn(count, size).to(self.root.matrix)
        left, _, right = torch.linalg.svd(draws, full_matrices=False)
        return count**0.5 * left @ right

    def shrink(self) -> None:
        self.root = DenseRoot(self.root.matrix / 4)

    def match_scatter(self, cloud: Cloud, step: float, is_gaussian: bool) -> float:
        """Step toward precision G^½. Returns the largest log ratio of new to old width."""
        slopes = self.root.whiten_gradient(cloud.slopes) / len(cloud.noise) ** 0.5
        _, precisions, directions = torch.linalg.svd(slopes, full_matrices=False)
        growth = _MAX_GROWTH if is_gaussian else 2.0
        ratios = precisions.rsqrt().clamp(1 / _MAX_SHRINKAGE, growth)
        self._rescale(directions.T, ratios**step)
        return precisions.log().abs().max().item() / 2

    def regress(self, cloud: Cloud, share: float) -> None:
        """Average in the mean Hessian, which by Stein's lemma is the slope of gradient on draw."""
        hessian = cloud.noise.T @ self.root.whiten_gradient(cloud.slopes) / len(cloud.noise)
        values, vectors = torch.linalg.eigh((hessian + hessian.T) / 2)
        self._rescale(vectors, (1 + share * (values - 1)).clamp(0.5, 4).rsqrt())

    def widened(self, gaussian: LowRankGaussian) -> LowRankGaussian:
        """A dense covariance lacks no correlation, so its marginals are already right."""
        return gaussian

    def _rescale(self, vectors: Tensor, ratios: Tensor) -> None:
        # The symmetric update leaves a fixed cloud's draws where they were, as far as it can.
        matrix = self.root.matrix @ (vectors * ratios) @ vectors.T
        if matrix.abs().max() < _MAX_SCALE:
            self.root = DenseRoot(matrix)
