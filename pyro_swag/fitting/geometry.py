"""Coordinates in which chains move freely, fitted to their draws and gradients.

Three maps lie between the model and the chains: a partial non-centring, which is read from the
model's priors; a taper, for widths that follow a scale in any other way; and a linear metric.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..core.gaussian import Axes
from ..models.noncentring import Elements
from .curvature import DENSE_LIMIT, Loss, minimise

#: Beyond `DENSE_LIMIT` the metric has this many wide directions, and as many narrow ones.
METRIC_RANK = 16
#: Added to both scatter matrices, which stuck chains can leave singular. It is nutpie's value.
METRIC_RIDGE = 1e-5
#: A smaller change in an element's cost may be noise.
TAPER_GAIN = 0.05
#: A taper is fitted where the draws are, and must not build a wall just beyond them, which would
#: hide a tail. So no width changes faster than its scale, and a bend of ten sds must gain about
#: `TAPER_GAIN`. A funnel's pivot has to be exact, so its ridge is weaker.
STEEPEST, BEND_RIDGE, PIVOT_RIDGE = 1.0, TAPER_GAIN / 100, TAPER_GAIN / 1000


def best_centring(
    elements: Elements, centring: Tensor, gradients: Tensor, is_scale: Tensor
) -> Tensor:
    """For each element, the c that minimises the cost log(var(z) var(∂U/∂z)).

    The cost is 0 for an independent Gaussian, and grows as the element's width comes to depend on
    other latents. The `gradients` were taken with the present `centring`. Where c = 0 and a taper
    do nearly as well they are preferred, since they also suit a neck that no draw has yet reached.
    """
    slopes = gradients * (centring * elements.log_scale).exp()
    grid = torch.linspace(1, 0, 11, device=slopes.device, dtype=slopes.dtype)
    costs = [_cost(elements.centred(c), slopes / (c * elements.log_scale).exp()) for c in grid]
    least, best = torch.stack(costs).min(0)
    tapered = fitted_taper(elements.noise, slopes, is_scale)[1]
    return grid[best].where(tapered > least + TAPER_GAIN, 0.0)


def _cost(points: Tensor, gradients: Tensor) -> Tensor:
    """The covariance of z and ∂U/∂z is 1. Dividing by its estimate cancels most of the noise."""
    points, gradients = points - points.mean(0), gradients - gradients.mean(0)
    product = points.square().mean(0) * gradients.square().mean(0)
    covariance = (points * gradients).mean(0).clamp(0.5, 2)
    return (product / covariance.square()).log().nan_to_num(torch.inf)


class Taper(NamedTuple):
    """The map x = pivot + bend w² + w (z − pivot), where w follows the coordinates s of scales.

    With t = s · slopes + offset, w = (1 + exp(−2t))^(−1/2). That is the form of the mean and sd
    of a latent with a normal prior and likelihood, if either's width is a product of powers of
    scales. So it also undoes a non-centring that is written into a model whose data are strong.
    """

    scales: Tensor
    slopes: Tensor
    offset: Tensor
    pivot: Tensor
    bend: Tensor

    def __call__(self, points: Tensor) -> Tensor:
        """x at each row z."""
        widths = self._log_widths(points).exp()
        return self.pivot + widths * (self.bend * widths + points - self.pivot)

    def inverse(self, values: Tensor) -> Tensor:
        widths = self._log_widths(values).exp()
        return self.pivot + (values - self.pivot) / widths - self.bend * widths

    def pulled_back(self, loss: Loss) -> Loss:
        """The loss of z, with the Jacobian, from that of x."""

        def of_z(points: Tensor) -> tuple[Tensor, Tensor]:
            log_widths = self._log_widths(points)
            widths = log_widths.exp()
            bent = self.bend * widths
            gaps = bent + (points - self.pivot)
            losses, gradients = loss(torch.addcmul(self.pivot, widths, gaps))
            gradients = gradients * widths
            through = ((gradients * (gaps + bent) - 1) * (1 - widths.square())) @ self.slopes.T
            return losses - log_widths.sum(1), gradients.index_add_(1, self.scales, through)

        return of_z

    def _log_widths(self, points: Tensor) -> Tensor:
        return logsigmoid(2 * torch.addmm(self.offset, points[:, self.scales], self.slopes)) / 2


def fitted_taper(
    points: Tensor, gradients: Tensor, is_scale: Tensor
) -> tuple[Taper | None, Tensor]:
    """The taper of least cost for each element, or None if none gains by it, and those costs.

    A gradient's size goes as one over the width, so its regression on the scales shows which of
    them matter to an element, and gives L-BFGS its start.
    """
    scales, costs = is_scale.nonzero()[:, 0], _cost(points, gradients)
    if not 0 < len(scales) <= len(points) // 4:
        return None, costs
    centre, sizes = points[:, scales].mean(0), gradients.abs().clamp_min(1e-30).log()
    design, sizes = points[:, scales] - centre, sizes - sizes.mean(0)
    inverse = _power(design.T @ design, -1)
    slopes = -inverse @ (design.T @ sizes)
    errors = inverse.diagonal().sqrt()[:, None] * (sizes + design @ slopes).std(0)
    matters = (slopes.abs() > 4 * errors) & ~is_scale
    if not len(chosen := matters.any(0).nonzero()[:, 0]):
        return None, costs
    mean, sd, mask = points[:, chosen].mean(0), points[:, chosen].std(0), matters[:, chosen].T
    standard, pulls = (points[:, chosen] - mean) / sd, gradients[:, chosen] * sd

    def powers(rows: Tensor) -> Tensor:
        return rows[:, :-1].clamp(-STEEPEST, STEEPEST) * mask

    def shaped(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From rows of slopes and an offset: the costs, at the best pivots and bends, and those."""
        widths = (2 * torch.addmm(rows[:, -1], design, powers(rows).T)).sigmoid().sqrt()
        with torch.no_grad():
            # The z that is most correlated with its gradient comes from a linear regression.
            terms = torch.stack([standard / widths, 1 / widths, widths]).permute(2, 0, 1)
            terms = terms - terms.mean(2, keepdim=True)
            gram = terms @ terms.mT
            scatter = len(points) / (pulls * widths).var(0)  # About that of the best z.
            ridges = gram.new_tensor([PIVOT_RIDGE, PIVOT_RIDGE, BEND_RIDGE])
            gram.diagonal(dim1=1, dim2=2).add_(ridges * scatter[:, None])
            weights = torch.linalg.solve_ex(gram, terms @ (pulls * widths).T[..., None])[0]
            pivot, bend = -(weights[:, 1:, 0] / weights[:, 0]).T
        return _cost((standard - pivot) / widths - bend * widths, pulls * widths), pivot, bend

    @torch.enable_grad()
    def cost(rows: Tensor) -> tuple[Tensor, Tensor]:
        each = shaped(rows := rows.detach().requires_grad_())[0]
        return each.detach(), torch.autograd.grad(each.sum(), rows)[0]

    first = torch.cat([slopes[:, chosen].T, torch.full_like(sd, -0.5)[:, None]], 1)
    rows = minimise(cost, first.clamp(-STEEPEST, STEEPEST), 15, 1e-4)[0]
    lowered, pivot, bend = shaped(rows)
    if not (gains := lowered < costs[chosen] - TAPER_GAIN).any():
        return None, costs
    # An offset this large makes w exactly one.
    zeros, kept = torch.zeros_like(costs), chosen[gains]
    taper = Taper(scales, torch.zeros_like(slopes), zeros + 30, zeros.clone(), zeros)
    taper.slopes[:, kept] = powers(rows)[gains].T
    taper.offset[kept] = rows[gains, -1] - centre @ taper.slopes[:, kept]
    taper.pivot[kept], taper.bend[kept] = (mean + sd * pivot)[gains], (sd * bend)[gains]
    costs[kept] = lowered[gains]
    return taper, costs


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
    if len(scale) > DENSE_LIMIT:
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
