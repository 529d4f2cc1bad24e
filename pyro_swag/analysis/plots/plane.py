"""The iterates, the fitted Gaussian and the loss, in the top principal plane."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from ...core.errors import NotFittedError, SWAGError, check_count
from ...core.estimators import estimate
from ...core.gaussian import LowRankGaussian
from ...core.linalg import column_blocks, precise_gram
from ...core.moments import RunningMoments
from ...networks.evaluation import DrawRunner
from ...networks.posterior import Draw
from ...networks.variants import Variant
from ..iterates.record import collected_moments
from .canvas import as_array, single_axes
from .iterates import note_if_unused

_ELLIPSES = {0.5: "-", 0.95: "--"}


def plot_plane(
    source: Any,
    loss: Callable[[Any], Any] | None = None,
    *,
    resolution: int = 21,
    bn_data: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """The iterates in their top principal plane, with the posterior's ellipses, over the loss.

    The plane passes through the posterior mean. The ellipses hold 50% and 95% of the posterior's
    projection, as tuned or calibrated. For a model of over 512 weights the plane comes from the
    stored deviations, and the points are the last `rank` snapshots; a sketch keeps none.

    Args:
        source: An `AutoSWAG` guide or a `SWAG` collector.
        loss: For a collector, a function from the network, in eval mode with a grid point's
            weights, to its loss. For a guide, a function of the flat unconstrained latents, such
            as ``guide.potential(*args)``. Without it, no surface is drawn.
        resolution: Grid points along each side. `loss` is called its square times.
        bn_data: Batches from which to refresh a network's BatchNorm statistics at each point.
        ax: Where to draw; by default, a new figure.
    """
    moments = collected_moments(source)
    check_count("resolution", resolution, 2)
    posterior = _posterior(source, moments)
    centre = posterior.loc.detach()
    basis, points = _plane(moments, centre)
    spread = _covariance_root(posterior, basis)
    angles = np.linspace(0, 2 * np.pi, 200)
    circle = np.stack([np.cos(angles), np.sin(angles)])
    rings = {level: np.sqrt(-2 * np.log1p(-level)) * spread @ circle for level in _ELLIPSES}
    everything = np.hstack([points.T, *rings.values()])
    extent = np.ptp(everything, axis=1)
    # The wider margin at the top is for the legend.
    low, high = everything.min(1) - 0.1 * extent, everything.max(1) + extent * [0.1, 0.35]
    grid = np.linspace(low, high, resolution).T
    surface = None if loss is None else _surface(source, loss, bn_data, centre, basis, grid)

    ax = single_axes(ax, (5.6, 4.2))
    if surface is not None:
        filled = ax.contourf(*grid, surface, levels=14, cmap="Blues", alpha=0.8)
        ax.figure.colorbar(filled, ax=ax, label="Loss")
    if len(points):
        ax.plot(*points.T, color="black", linewidth=0.3, alpha=0.25)
        ax.plot(*points.T, ".", color="black", markersize=3, label="iterates")
        ax.plot(*points[-1], "o", color="gold", markeredgecolor="black", label="last iterate")
    for level, ring in rings.items():
        ax.plot(*ring, _ELLIPSES[level], color="tab:red", label=f"{level:.0%} ellipse")
    ax.plot(0, 0, "+", color="tab:red", markersize=10, markeredgewidth=2, label="mean")
    ax.set(xlabel="Principal direction 1", ylabel="Principal direction 2")
    ax.set(xlim=grid[0, [0, -1]], ylim=grid[1, [0, -1]])
    ax.locator_params(nbins=5)
    ax.legend(fontsize="x-small", loc="upper center", ncols=3, columnspacing=1)
    note_if_unused(source, ax)
    return ax


def _posterior(source: Any, moments: RunningMoments) -> Any:
    """The source's own Gaussian; for SWA and empirical SGD, which have none, SWAG's."""
    posterior = source.posterior() if isinstance(source, Variant) else source.get_posterior()
    return posterior if hasattr(posterior, "cov_diag") else estimate(moments, "swag")


def _plane(moments: RunningMoments, centre: Tensor) -> tuple[Tensor, np.ndarray]:
    """Two orthonormal rows, and the snapshots' offsets from `centre` along them."""
    whole = moments.trace.values().double() if moments.trace.is_whole else None
    rows = moments.rows if whole is None else whole - whole.mean(0)
    squares, vectors = torch.linalg.eigh(precise_gram(rows))
    if len(squares) < 2 or not squares[-2] > 1e-12 * squares[-1]:
        raise NotFittedError(
            "The snapshots do not span a plane. That takes two moving weights, three snapshots "
            "and a rank of two. plot_traces() shows what there is."
        )
    mixing = (vectors[:, [-1, -2]] / squares[[-1, -2]].sqrt()).T
    blocks = [(mixing @ rows[:, block].to(mixing)).to(centre) for block in column_blocks(rows)]
    basis = torch.cat(blocks, dim=1)
    snapshots = whole if whole is not None else () if moments.sketch else moments.snapshots()
    points = np.array([as_array(basis @ (row.to(centre) - centre)) for row in snapshots])
    return basis, points if whole is not None else points.reshape(-1, 2)[::-1]


def _covariance_root(posterior: Any, basis: Tensor) -> np.ndarray:
    """A square root of the posterior's covariance in the plane."""
    if isinstance(posterior, LowRankGaussian):
        # The rows may be in half precision, and too large to convert at once.
        rows = posterior.rows
        parts = (basis[:, block] @ rows[:, block].to(basis).T for block in column_blocks(rows))
        factor = as_array(sum(parts)) * posterior.row_scale
    else:
        factor = as_array(basis @ posterior.cov_factor)
    covariance = factor @ factor.T + as_array(basis * posterior.cov_diag @ basis.T)
    variances, vectors = np.linalg.eigh(covariance)
    return vectors * np.sqrt(variances.clip(0))


def _surface(
    source: Any, loss: Callable, bn_data: Any, centre: Tensor, basis: Tensor, grid: np.ndarray
) -> np.ndarray:
    runner = DrawRunner(source.weights.network, bn_data) if isinstance(source, Variant) else None

    @torch.no_grad()
    def at(x: float, y: float) -> float:
        flat = centre + basis.new_tensor([x, y]) @ basis
        if runner is None:
            value = loss(flat)
        else:
            with runner.network(Draw(source.weights, flat, 1.0, source.tuning)) as network:
                value = loss(network)
        if value is None or as_array(value).size != 1:
            raise SWAGError("loss must return one number. Take the mean over the rows.")
        return as_array(value).item()

    surface = np.ma.masked_invalid([[at(x, y) for x in grid[0]] for y in grid[1]])
    if not surface.count():
        raise SWAGError("loss is NaN or infinite at every point of the plane.")
    return surface
