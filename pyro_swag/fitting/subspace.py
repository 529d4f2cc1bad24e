"""Calibration's width updates for large models, in O(PK) memory.

Each coordinate's scale matches its gradient's scatter. The K directions start as the iterates'
and, if the target is close to Gaussian, turn toward those of least curvature by LOBPCG steps
(Knyazev, 2001): those are where a diagonal is most too narrow.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ..core.gaussian import LowRankGaussian
from .cloud import NEARLY_GAUSSIAN, Cloud, Target
from .roots import LowRankRoot, Root

_PAIRS = 16
_MAX_SCALE = 1e12
_MARGINAL_ROUNDS, _MAX_SOLVER_STEPS = 4, 40


class SubspaceWidths:
    def __init__(self, root: Root, rank: int, target: Target) -> None:
        assert isinstance(root, LowRankRoot)
        self.target, self.rank = target, min(rank, len(root.scale) // 3)
        self.root = replace(
            root, directions=root.directions[: self.rank], stretch=root.stretch[: self.rank]
        )
        self._search = torch.randn(self.rank, len(root.scale)).to(root.scale)
        self._cloud: Cloud | None = None

    def noise(self, precise: bool) -> Tensor:
        draws = torch.randn(_PAIRS, len(self.root.scale)).to(self.root.scale)
        return draws / draws.square().mean(0).sqrt()

    def shrink(self) -> None:
        self.root = replace(self.root, scale=self.root.scale / 4)

    def match_scatter(self, cloud: Cloud, step: float, is_gaussian: bool) -> float:
        """Step toward unit gradient scatter. Returns the typical log ratio of new to old width."""
        root, self._cloud = self.root, cloud
        slopes = cloud.slopes * root.scale
        log_ratios = slopes.square().mean(0).log() / -4
        change = (log_ratios.square().mean().sqrt() + log_ratios.abs().max() / 10).item()
        ratios = log_ratios.exp().clamp(1 / 30, 10 if is_gaussian else 2) ** step
        self.root = replace(root, scale=(root.scale * ratios).clamp_max(_MAX_SCALE))
        if is_gaussian and change < 0.5:
            return max(change, self._turn(cloud))
        along = (slopes @ root.directions.T * root.stretch).square().mean(0).pow(-0.25)
        self.root = replace(
            self.root, stretch=(root.stretch * along.clamp(0.1, 2) ** step).clamp_min(1)
        )
        return change

    def regress(self, cloud: Cloud, share: float) -> None:
        """Average in the mean Hessian's diagonal, which Stein's lemma gives without bias."""
        root, self._cloud = self.root, cloud
        diagonal = (cloud.slopes * root.scale * root.stretched(cloud.noise, -1)).mean(0)
        ratios = (1 + share * (diagonal - 1)).clamp(0.6, 3).rsqrt()
        self.root = replace(root, scale=(root.scale * ratios).clamp_max(_MAX_SCALE))
        if cloud.nonlinearity < NEARLY_GAUSSIAN:
            self._turn(cloud)

    def widened(self, gaussian: LowRankGaussian) -> LowRankGaussian:
        assert self._cloud is not None
        missing = self._missing_variance(self._cloud) * self.root.scale.square()
        return LowRankGaussian(
            gaussian.loc, gaussian.rows, gaussian.cov_diag + missing.to(gaussian.loc)
        )

    def _curvature(self, cloud: Cloud, rows: Tensor) -> Tensor:
        """The Hessian, in units of the scales, times each row.

        It is averaged over an antithetic pair: in a hierarchical model, the Hessian at the mean is
        far from the posterior's average one.
        """
        lengths = self.root.stretched(rows, -1).norm(dim=1, keepdim=True).clamp_min(1e-30)
        steps = rows / lengths * self.root.scale
        offsets = cloud.root.apply(cloud.noise[:1])
        total = torch.zeros_like(rows)
        for centre in cloud.mean + torch.cat([offsets, -offsets]):
            plus, minus = self.target(centre + torch.cat([steps, -steps]))[1].chunk(2)
            total += (plus - minus)[:, : rows.shape[1]]
        return total * self.root.scale * lengths / 4

    def _turn(self, cloud: Cloud) -> float:
        """One LOBPCG step. Returns the relative change in the directions' total width."""
        root = self.root
        basis = torch.linalg.qr(torch.cat([root.directions, self._search]).T).Q.T
        images = self._curvature(cloud, basis)
        projected = basis @ images.T
        if not projected.isfinite().all():
            return 0.0
        values, vectors = torch.linalg.eigh((projected + projected.T) / 2)
        values, mixing = values[: self.rank], vectors[:, : self.rank].T
        directions = mixing @ basis
        residuals = mixing @ images - values[:, None] * directions
        self._search = torch.cat([residuals, root.directions])
        widest = 4 * max(root.stretch.tolist(), default=1.0)
        stretch = values.abs().rsqrt().clamp(1, widest)
        self.root = replace(root, directions=directions, stretch=stretch)
        return abs(stretch.log().sum() - root.stretch.log().sum()).item() / self.rank**0.5

    def _missing_variance(self, cloud: Cloud) -> Tensor:
        """By how much the marginal variances exceed those of the scales and directions.

        Correlations beyond the rank would otherwise leave error bars too narrow. The diagonal of
        the inverse Hessian is probed with random signs (Bekas, Kokiopoulou and Saad, 2007).
        """
        missing = torch.zeros_like(self.root.scale)
        for _ in range(_MARGINAL_ROUNDS):
            probes = self.noise(False).sign()
            gap = self._solve(cloud, probes) - self.root.stretched(probes, 2)
            missing += (probes * gap).mean(0) / _MARGINAL_ROUNDS
        return missing.nan_to_num(0, 0, 0).clamp_min(0)

    def _solve(self, cloud: Cloud, rows: Tensor) -> Tensor:
        """The inverse Hessian times each row, by preconditioned conjugate gradients."""
        solution, residual = torch.zeros_like(rows), rows.clone()
        direction = self.root.stretched(residual, 2)
        first = size = (residual * direction).sum(1, keepdim=True)
        for _ in range(_MAX_SOLVER_STEPS):
            image = self._curvature(cloud, direction)
            curvature = (direction * image).sum(1, keepdim=True)
            if not (curvature > 0).all():
                break
            solution += size / curvature * direction
            residual = residual - size / curvature * image
            preconditioned = self.root.stretched(residual, 2)
            previous, size = size, (residual * preconditioned).sum(1, keepdim=True)
            if (size < 1e-3 * first).all():
                break
            direction = preconditioned + size / previous * direction
        return solution
