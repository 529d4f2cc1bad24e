"""Plots of the recorded iterates: along one direction, and in their top principal plane."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy import stats
from torch import Tensor

from ..core.errors import NotFittedError, SWAGError, check_count
from ..core.estimators import estimate
from ..core.gaussian import LowRankGaussian
from ..core.linalg import column_blocks, precise_gram
from ..core.moments import RunningMoments
from ..networks.evaluation import DrawRunner
from ..networks.posterior import Draw
from ..networks.variants import Variant
from .canvas import as_array, axes_grid, single_axes
from .trajectory import Directions, Record, collected_moments, spectrum, standardise, uses_iterates

_PANELS = 6


def plot_traces(
    source: Any, directions: Sequence[str] | None = None, *, axes: Any = None
) -> np.ndarray:
    """The iterates against time, with their running mean. A healthy trace is a level band.

    Args:
        source: An `AutoSWAG` guide or a `SWAG` collector.
        directions: Labels from ``diagnose(source).directions``, such as ``"weight[2, 0]"``, or
            names of tensors. By default, two principal directions and four traced weights.
        axes: One for each direction; by default, a new figure.
    """
    record = Record.of(collected_moments(source))
    chosen = _series(record, directions)
    units = "Unconstrained value" if hasattr(source, "get_posterior") else "Value"
    axes = axes_grid(axes, len(chosen))
    for ax, (label, series) in zip(axes, chosen.items(), strict=True):
        running = series.cumsum() / np.arange(1, len(series) + 1)
        ax.plot(record.snapshot_numbers, series, linewidth=0.7, label="iterate")
        ax.plot(record.snapshot_numbers, running, linewidth=1.6, label="running mean")
        ax.set_title(label, fontsize="medium")
        ax.set(xlabel="Snapshot", ylabel=units)
    axes[0].legend(fontsize="small", loc="upper right")
    note_if_unused(source, axes[0])
    return axes


def plot_qq(
    source: Any, directions: Sequence[str] | None = None, *, axes: Any = None
) -> np.ndarray:
    """Quantiles of the standardised iterates against a Gaussian's. Arguments as `plot_traces`.

    Heavy tails bend away from the line at both ends, and two modes make a step.
    """
    chosen = _series(Record.of(collected_moments(source)), directions)
    axes = axes_grid(axes, len(chosen))
    for ax, (label, series) in zip(axes, chosen.items(), strict=True):
        expected, observed = stats.probplot(standardise(series - series[0]), fit=False)
        ax.plot(expected, observed, ".", markersize=4)
        ax.axline((0, 0), slope=1, color="gray", linestyle="--", linewidth=1)
        ax.set_title(label, fontsize="medium")
        ax.set(xlabel="Gaussian quantile", ylabel="Iterate quantile")
    note_if_unused(source, axes[0])
    return axes


def plot_spectrum(source: Any, *, ax: Axes | None = None) -> Axes:
    """The share of the traced weights' variance in each principal direction, and the rank.

    The cumulative line is the most that any choice of that many directions could span.
    """
    moments = collected_moments(source)
    record = Record.of(moments).moving()
    if not len(record.coordinates):
        raise NotFittedError("The traced weights never moved, so they have no spectrum.")
    shares = spectrum(record)
    shares = shares[shares > 1e-12]
    numbers = np.arange(1, len(shares) + 1)
    ax = single_axes(ax)
    ax.plot(numbers, shares, ".-", label="each direction")
    ax.plot(numbers, shares.cumsum(), label="cumulative")
    if moments.rank <= len(shares):
        label = f"rank {moments.rank}: at most {shares[: moments.rank].sum():.0%}"
        ax.axvline(moments.rank, color="gray", linestyle="--", linewidth=1, label=label)
    ax.set(xlabel="Principal direction", ylabel="Share of variance", yscale="log")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend(fontsize="small")
    note_if_unused(source, ax)
    return ax


def note_if_unused(source: Any, ax: Axes) -> None:
    """Warn in the plot itself, which may be shown without the code that made it."""
    if not uses_iterates(source):
        ax.text(
            0.5,
            0.03,
            "These iterates were not used for the width.\nIt comes from gradients or chains.",
            transform=ax.transAxes,
            horizontalalignment="center",
            verticalalignment="bottom",
            fontsize="x-small",
            bbox={"facecolor": "lightyellow", "edgecolor": "0.6", "alpha": 0.9},
        )


def _series(record: Record, wanted: Sequence[str] | None) -> dict[str, np.ndarray]:
    """The iterates along each wanted direction. Traced weights keep their own units."""
    known = dict(zip(record.labels, record.values.T, strict=True))
    moving = record.moving()
    if moving.labels:
        directions = Directions.of(moving)
        along = (moving.values - moving.values.mean(0)) @ directions.weights
        known = {**dict(zip(directions.labels, along.T, strict=True)), **known}
    if wanted is None:
        weights = moving.labels[: len(moving.coordinates)] or record.labels
        principal = [f"principal direction {number}" for number in (1, 2)]
        labels = [label for label in principal if label in known and len(weights) > 1]
        count = min(_PANELS - len(labels), len(weights))
        labels += [weights[i] for i in np.linspace(0, len(weights) - 1, count).astype(int)]
        return {label: known[label] for label in labels}

    labels = []
    for name in [wanted] if isinstance(wanted, str) else wanted:
        matches = [label for label in known if label == name or label.startswith(f"{name}[")]
        if not matches:
            raise SWAGError(
                f"'{name}' is not in the trace. Use a label such as '{record.labels[0]}'; "
                "diagnose(...).directions lists them all."
            )
        labels += matches[:_PANELS]
    if not labels:
        raise SWAGError("directions is empty. Name one at least, or leave it out.")
    return {label: known[label] for label in labels}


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
