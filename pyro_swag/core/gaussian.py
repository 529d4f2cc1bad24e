"""The low-rank plus diagonal Gaussian behind every guide and collector."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from pyro.distributions import LowRankMultivariateNormal
from torch import Tensor
from torch.distributions import Distribution, Transform, constraints
from torch.distributions.utils import lazy_property

from .errors import StateError
from .linalg import add_mixed_rows_, column_blocks, converted, precise
from .memory import check_memory, large_empty
from .randomness import standard_normal_

_STREAM_BYTES = 7 << 20


class Axes(NamedTuple):
    """The square root R = diag(scale) (I + Vᵀ diag(stretch − 1) V) of a covariance RRᵀ.

    The rows V of `directions` are orthonormal, and each stretch is at least one.
    """

    scale: Tensor
    directions: Tensor
    stretch: Tensor

    def stretched(self, rows: Tensor, power: float = 1.0) -> Tensor:
        """Each row times that power of the bracket above."""
        directions = self.directions.to(rows)
        return rows + (rows @ directions.T * (self.stretch**power - 1).to(rows)) @ directions


class LowRankGaussian(LowRankMultivariateNormal):
    """N(loc, diag(cov_diag) + row_scale² rowsᵀ rows), which is free to build.

    Unlike its base class it factorises only when a density is asked for, and then in float64;
    it samples in place; and `rows`, of shape (K, P), may be in half precision or on another
    device, and is not copied. It also maps between its own coordinates and whitened ones, in
    which it is a standard normal; those methods work in the precision of their argument.
    """

    def __init__(self, loc: Tensor, rows: Tensor, cov_diag: Tensor, row_scale: float = 1.0) -> None:
        self.loc = loc
        self.rows = rows
        self.row_scale = row_scale
        self.cov_diag = self._unbroadcasted_cov_diag = cov_diag
        Distribution.__init__(self, loc.shape[:-1], loc.shape[-1:], validate_args=False)

    @classmethod
    def from_axes(
        cls, loc: Tensor, scale: Tensor, directions: Tensor, stretch: Tensor
    ) -> "LowRankGaussian":
        """The Gaussian with these `Axes`."""
        rows = directions * (stretch.square() - 1).clamp_min(0).sqrt()[:, None] * scale
        gaussian = cls(loc, rows, scale.square())
        gaussian.__dict__["axes"] = Axes(*map(precise, (scale, directions, stretch)))
        return gaussian

    @classmethod
    def diagonal(cls, loc: Tensor, scale: Tensor) -> "LowRankGaussian":
        return cls.from_axes(loc, scale, scale.new_zeros(0, len(scale)), scale.new_zeros(0))

    @classmethod
    def from_root(cls, loc: Tensor, matrix: Tensor) -> "LowRankGaussian":
        """N(loc, matrix matrixᵀ), split exactly into a diagonal and a full-rank factor."""
        conditional = torch.linalg.inv(matrix).norm(dim=0).reciprocal()
        vectors, widths, _ = torch.linalg.svd(matrix / conditional[:, None])
        unit = widths[-1] / math.sqrt(2)  # The two parts share the narrowest direction equally.
        return cls.from_axes(loc, conditional * unit, vectors.T, widths / unit)

    @lazy_property
    def axes(self) -> Axes:
        scale = precise(self._unbroadcasted_cov_diag).sqrt()
        whitened = precise(self.rows).to(scale) * (self.row_scale / scale)
        _, singular, directions = torch.linalg.svd(whitened, full_matrices=False)
        return Axes(scale, directions, (1 + singular.square()).sqrt())

    def offsets(self, whitened: Tensor) -> Tensor:
        """R u for each row u: how far from the mean it lies."""
        return self.axes.stretched(whitened) * self.axes.scale.to(whitened)

    def colour(self, whitened: Tensor) -> Tensor:
        return converted(self.loc, whitened) + self.offsets(whitened)

    def whiten(self, points: Tensor) -> Tensor:
        offsets = points - converted(self.loc, points)
        return self.axes.stretched(offsets / self.axes.scale.to(points), -1)

    def whiten_gradient(self, gradients: Tensor) -> Tensor:
        """Rᵀ g for each row g: the gradient with respect to the whitened coordinates."""
        return self.axes.stretched(gradients * self.axes.scale.to(gradients))

    @property
    def root(self) -> Tensor:
        """R as a dense matrix."""
        return self.offsets(torch.diag(torch.ones_like(self.axes.scale))).T

    @property
    def log_volume(self) -> Tensor:
        """log det R."""
        return self.axes.scale.log().sum() + self.axes.stretch.log().sum()

    @property
    def curvature(self) -> Tensor:
        """The diagonal of the precision matrix."""
        scale, directions, stretch = self.axes
        return (1 + (stretch**-2 - 1) @ directions.square()) / scale.square()

    def centred_at(self, loc: Tensor) -> "LowRankGaussian":
        return LowRankGaussian.from_axes(loc, *self.axes)

    @lazy_property
    def cov_factor(self) -> Tensor:
        return self._unbroadcasted_cov_factor.expand(*self.loc.shape, -1)

    @lazy_property
    def _unbroadcasted_cov_factor(self) -> Tensor:
        if not len(self.rows):
            return self.loc.new_zeros(*self.event_shape, 1)
        return self.rows.to(self.loc).T * self.row_scale

    @lazy_property
    def _capacitance_tril(self) -> Tensor:
        if not len(self.rows):
            return self.loc.new_ones(1, 1)
        return self._capacitance_root.T.to(self.loc)

    @lazy_property
    def _capacitance_root(self) -> Tensor:
        """Upper-triangular R with RᵀR = I + WWᵀ, for the whitened rows W.

        QR of the stack [I; Wᵀ] stays accurate where forming WWᵀ would round the identity away.
        """
        root = precise(torch.eye(len(self.rows), device=self.loc.device))
        for _, whitened in self._whitened_blocks():
            root = torch.linalg.qr(torch.cat([root, whitened.T])).R
        return root * root.diagonal().sign()[:, None]

    @lazy_property
    def variance(self) -> Tensor:
        squares = [self.rows[:, b].to(self.loc).square().sum(0) for b in column_blocks(self.rows)]
        total = self._unbroadcasted_cov_diag + self.row_scale**2 * torch.cat(squares)
        return total.expand(self.loc.shape)

    @lazy_property
    def covariance_matrix(self) -> Tensor:
        return self._dense("covariance_matrix")

    @lazy_property
    def precision_matrix(self) -> Tensor:
        return self._dense("precision_matrix")

    @lazy_property
    def scale_tril(self) -> Tensor:
        return self._dense("scale_tril")

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "LowRankGaussian":
        loc = self.loc.expand(*batch_shape, *self.event_shape)
        expanded = LowRankGaussian(loc, self.rows, self._unbroadcasted_cov_diag, self.row_scale)
        expanded.cov_diag = self._unbroadcasted_cov_diag.expand(loc.shape)
        if "_capacitance_root" in self.__dict__:
            expanded.__dict__["_capacitance_root"] = self._capacitance_root
        return expanded

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self._extended_shape(torch.Size(sample_shape))
        return self.draw(shape[:-1].numel()).reshape(shape)

    def draw(
        self, count: int, generator: torch.Generator | None = None, out: Tensor | None = None
    ) -> Tensor:
        """`count` draws as a (count, P) tensor, written to `out` if that is given."""
        size = self.event_shape[0]
        loc = self.loc[(0,) * len(self.batch_shape)]
        if out is None:
            what = f"Holding {count:,} draws of {size:,} values"
            alternative = "Draw fewer at a time, or use predict(), which streams over draws."
            check_memory(count * size * loc.element_size(), loc.device, what, alternative)
            out = large_empty(loc, count, size)
        return self._coloured_(*self._noise(out, generator))

    def _coloured_(self, mixing: Tensor, noise: Tensor) -> Tensor:
        """Draws from standard normal noise, which is overwritten unless a gradient is needed."""
        loc, out = self.loc[(0,) * len(self.batch_shape)], noise
        mixing, cov_diag = mixing * self.row_scale, self._unbroadcasted_cov_diag
        with torch.autocast(loc.device.type, enabled=False):
            if torch.is_grad_enabled() and any(t.requires_grad for t in (loc, cov_diag, self.rows)):
                return loc + cov_diag.sqrt() * noise + mixing @ self.rows.to(loc)
            # In blocks, the square roots stay in a CPU's cache.
            for block in column_blocks(self.rows) if out.is_cpu else [slice(None)]:
                part = out[:, block]
                torch.addcmul(loc[block], part, cov_diag[block].sqrt(), out=part)
            add_mixed_rows_(out, mixing, self.rows)
        return out

    def stream(
        self, count: int, generator: torch.Generator | None = None, antithetic: bool = False
    ) -> Iterator[Tensor]:
        """`count` draws, one at a time, which later ones overwrite.

        With `antithetic`, every second draw mirrors the one before it through the mean.
        """
        fresh = (count + 1) // 2 if antithetic else count
        # Short draws are coloured in groups, which read the rows once. The noise is draw(1)'s.
        size = max(1, min(fresh, _STREAM_BYTES // max(1, self.loc.nbytes)))
        out = self.loc.new_empty(size, *self.event_shape)
        for start in range(0, fresh, size):
            group = out[: fresh - start]
            mixing = torch.cat([self._noise(row, generator)[0] for row in group.split(1)])
            for number, draw in enumerate(self._coloured_(mixing, group), start):
                yield draw
                if antithetic and 2 * number + 1 < count:
                    yield draw.neg_().add_(self.loc, alpha=2)

    def log_prob(self, value: Tensor) -> Tensor:
        if value.shape[-1:] != self.event_shape:
            raise ValueError(
                f"Expected a value whose last dimension is {self.event_shape[0]}, "
                f"not one of shape {tuple(value.shape)}."
            )
        scale = precise(self._unbroadcasted_cov_diag).sqrt()
        residual = (precise(value) - precise(self.loc)) / scale
        # The Mahalanobis distance is min over z of |x − Wᵀz|² + |z|²: a sum of squares, where
        # Woodbury's form is a difference that cancels. The second round refines z.
        mixing = residual.new_zeros(*residual.shape[:-1], len(self.rows))
        for _ in range(2 if len(self.rows) else 0):
            pull = sum((residual[..., b] @ w.T for b, w in self._whitened_blocks()), -mixing)
            columns, root = pull.reshape(-1, len(self.rows)).T, self._capacitance_root
            step = torch.cholesky_solve(columns, root, upper=True).T.reshape(pull.shape)
            mixing = mixing + step
            residual = residual - torch.cat([step @ w for _, w in self._whitened_blocks()], -1)
        distance = residual.square().sum(-1) + mixing.square().sum(-1)
        return converted(self._log_peak() - 0.5 * distance, self.loc)

    def entropy(self) -> Tensor:
        entropy = 0.5 * self.event_shape[0] - self._log_peak()
        return converted(entropy, self.loc).expand(self.batch_shape)

    def state(self) -> dict[str, Any]:
        return {"loc": self.loc, "rows": self.cov_factor.T, "cov_diag": self.cov_diag}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "LowRankGaussian":
        loc, rows, cov_diag = parts = [state[key].clone() for key in ("loc", "rows", "cov_diag")]
        if loc.dim() != 1 or not loc.shape == rows.shape[1:] == cov_diag.shape:
            raise StateError("The saved state is damaged: its Gaussian's parts differ in size.")
        if not (all(part.isfinite().all() for part in parts) and (cov_diag > 0).all()):
            raise StateError("The saved state is damaged: it holds NaN or impossible values.")
        return cls(loc, rows, cov_diag)

    def to(self, like: Tensor) -> "LowRankGaussian":
        """The same distribution with the dtype and device of `like`."""
        parts = (self.loc, self.rows, self._unbroadcasted_cov_diag)
        loc, rows, cov_diag = (converted(part, like) for part in parts)
        return LowRankGaussian(loc, rows, cov_diag, self.row_scale)

    def _noise(self, out: Tensor, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        """Standard normal noise for the rows, as (count, K), and `out` filled with more."""
        mixing = standard_normal_(out.new_empty(len(out), len(self.rows)), generator)
        return mixing, standard_normal_(out, generator)

    def _dense(self, name: str) -> Tensor:
        size = self.event_shape[0]
        cure = "Use variance, cov_factor and cov_diag, which describe it in full."
        check_memory(16 * size**2, self.loc.device, f"A dense {size:,} × {size:,} {name}", cure)
        twin = self.to(precise(self.loc[..., :0]))  # In float32, the Cholesky factor can fail.
        return converted(getattr(super(LowRankGaussian, twin), name), self.loc)

    def _log_peak(self) -> Tensor:
        log_diag = precise(self._unbroadcasted_cov_diag).log().sum()
        half_log_det = 0.5 * log_diag + self._capacitance_root.diagonal().log().sum()
        return -half_log_det - 0.5 * self.event_shape[0] * math.log(2 * math.pi)

    def _whitened_blocks(self) -> Iterator[tuple[slice, Tensor]]:
        for block in column_blocks(self.rows):
            scale = precise(self._unbroadcasted_cov_diag[block]).rsqrt() * self.row_scale
            yield block, converted(self.rows[:, block], scale) * scale


class Colouring(Transform):
    """A Gaussian's `colour` as a bijection, for `NeuTraReparam`."""

    domain = codomain = constraints.real_vector
    bijective = True

    def __init__(self, gaussian: LowRankGaussian) -> None:
        super().__init__()
        self.gaussian = gaussian

    def _call(self, x: Tensor) -> Tensor:
        return converted(self.gaussian.colour(precise(x)), x)

    def _inverse(self, y: Tensor) -> Tensor:
        return converted(self.gaussian.whiten(precise(y)), y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self.gaussian.log_volume.to(x).expand(x.shape[:-1])
