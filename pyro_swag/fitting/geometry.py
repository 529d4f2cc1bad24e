"""Coordinates in which chains move freely, fitted to their draws and gradients."""

import torch
from torch import Tensor

from ..core.gaussian import Axes
from ..models.noncentring import Elements

#: Up to this many latents the metric is dense. Beyond, it has `METRIC_RANK` wide directions and
#: as many narrow ones, since the draws are too few for more.
DENSE_METRIC, METRIC_RANK = 256, 16
#: Added to both scatter matrices, which stuck chains can leave singular. It is nutpie's value.
METRIC_RIDGE = 1e-5
#: The degrees of centring that each element chooses among, evenly spaced from 0 to 1.
CENTRINGS = 11


def best_centring(elements: Elements, centring: Tensor, gradients: Tensor) -> Tensor:
    """For each element, the c that minimises var(z) E[(∂U/∂z)²].

    That product is 1 for an independent Gaussian, and grows as the element's width comes to
    depend on other latents. The `gradients` were taken with the present `centring`.
    """
    slopes = gradients * (centring * elements.log_scale).exp()
    grid = torch.linspace(1, 0, CENTRINGS, device=slopes.device, dtype=slopes.dtype)
    costs = [
        elements.centred(c).var(0) * (slopes / (c * elements.log_scale).exp()).square().mean(0)
        for c in grid
    ]
    return grid[torch.stack(costs).nan_to_num(torch.inf).argmin(0)]


def fitted_axes(points: Tensor, gradients: Tensor) -> Axes:
    """The root of the covariance C that solves C G C = S, for the scatters of gradients and points.

    This is calibration's own identity, and is exact for a Gaussian whatever the points. Rows of
    one chain must lie together: a large model picks its directions on half of the chains and
    measures them on the rest, since noise in the first half would pass for a direction.
    """
    points, gradients = points - points.mean(0), gradients - gradients.mean(0)
    scale = (points.norm(dim=0) / gradients.norm(dim=0)).sqrt()
    # A coordinate without any gradient has only its spread to go by.
    scale = scale.where(scale.isfinite() & (scale > 0), points.std(0))
    scale = scale.where(scale > 0, 1.0)
    both = [points / scale, gradients * scale]
    basis = torch.diag(torch.ones_like(scale))
    if len(scale) > DENSE_METRIC:
        leading = [_leading(rows[: len(rows) // 2], METRIC_RANK) for rows in both]
        basis = torch.linalg.qr(torch.cat(leading).T).Q.T
        both = [rows[len(rows) // 2 :] @ basis.T for rows in both]
    ridge = METRIC_RIDGE * torch.diag(scale.new_ones(len(basis)))
    spread, pull = (rows.T @ rows / len(rows) + ridge for rows in both)
    root, inverse_root = _power(pull, 0.5), _power(pull, -0.5)
    variances, vectors = _eigh(inverse_root @ _power(root @ spread @ root, 0.5) @ inverse_root)
    return Axes(scale, vectors.T @ basis, variances.sqrt())


def widest_spread(positions: Tensor) -> float:
    """The largest sd in any direction, found on half of the rows and measured on the rest."""
    first, second = (positions - positions.mean(0)).chunk(2)
    along = (second @ _leading(first, 1).T).square().mean().sqrt()
    return max(float(along), float(positions.std(0).max()))


def _leading(rows: Tensor, count: int) -> Tensor:
    """The directions in which the rows are largest."""
    if len(rows) > rows.shape[1]:
        return _eigh(rows.T @ rows)[1][:, -count:].T
    return torch.nn.functional.normalize(_eigh(rows @ rows.T)[1][:, -count:].T @ rows)


def _power(matrix: Tensor, exponent: float) -> Tensor:
    values, vectors = _eigh(matrix)
    return (vectors * values**exponent) @ vectors.T


def _eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Of a positive matrix, whose smallest eigenvalues rounding may have made negative."""
    values, vectors = torch.linalg.eigh(matrix)
    return values.clamp_min(torch.finfo(values.dtype).eps * values[-1]), vectors
