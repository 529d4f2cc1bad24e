"""Plots of iterates, posteriors and predictions.

Each draws on the `ax` that you give it, or on your `axes` with one for each panel, or else on a new
figure. It returns those axes, and changes no global matplotlib setting.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, islice, zip_longest
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from scipy import stats
from torch import Tensor

from . import metrics
from .analysis.methods import check_fitted, has_chains, samples_of
from .analysis.scores import LEVELS, observed_coverage, rank_quantiles
from .analysis.trajectory import Directions, Record, standardise, uses_iterates
from .core.errors import NotFittedError, SWAGError, check_count, check_probability
from .core.estimators import estimate
from .core.gaussian import LowRankGaussian
from .core.linalg import column_blocks, precise_gram
from .core.moments import RunningMoments
from .core.tables import match_shape
from .guides.auto_swag import AutoSWAG
from .guides.fast_predictive import draw_latents
from .networks.draws import Draw
from .networks.evaluation import DrawRunner
from .networks.prediction import Prediction
from .networks.variants import Variant

_PANELS, _BINS, _ELLIPSES = 6, 40, {0.5: "-", 0.95: "--"}
_GUIDELINE: dict[str, Any] = {"color": "gray", "linestyle": "--", "linewidth": 1}


def _single(ax: Axes | None, size: tuple[float, float] = (5.0, 3.6)) -> Axes:
    return plt.subplots(figsize=size, layout="constrained")[1] if ax is None else ax


def _grid(axes: Any, count: int) -> np.ndarray:
    """A flat array of `count` axes: the first of the user's, or a new grid."""
    if axes is None:
        rows, columns = math.ceil(count / 3), min(count, 3)
        figure = plt.figure(figsize=(3.2 * columns, 2.5 * rows), layout="constrained")
        return np.array([figure.add_subplot(rows, columns, i + 1) for i in range(count)])
    if len(given := np.ravel(axes)) < count:
        raise SWAGError(f"This plot has {count} panels, but only {len(given)} axes were given.")
    return given[:count]


def _array(values: Any) -> np.ndarray:
    return np.asarray(values.detach().cpu().double() if torch.is_tensor(values) else values, float)


def _each(read: Callable[[str, Any], Any], by_label: Any) -> dict[str, Any]:
    if not isinstance(by_label, Mapping) or not by_label:
        raise SWAGError("Pass a dict from legend labels to values, with one at least.")
    return {name: read(name, value) for name, value in by_label.items()}


def plot_traces(
    source: Any, directions: Sequence[str] | None = None, *, axes: Any = None
) -> np.ndarray:
    """The iterates against time, with their running mean. A healthy trace is a level band.

    Trajectories that ran side by side are shown one after the other.

    Args:
        source: An `AutoSWAG` guide or a `SWAG` collector.
        directions: Labels from ``diagnose(source).directions``, such as ``"weight[2, 0]"``, or
            names of tensors. By default, two principal directions and four traced weights.
    """
    record = Record.of(source)
    chosen = _series(record, directions)
    units = "Unconstrained value" if hasattr(source, "get_posterior") else "Value"
    axes = _grid(axes, len(chosen))
    for ax, (label, series) in zip(axes, chosen.items(), strict=True):
        running = series.cumsum() / np.arange(1, len(series) + 1)
        ax.plot(record.snapshot_numbers, series, linewidth=0.7, label="iterate")
        ax.plot(record.snapshot_numbers, running, linewidth=1.6, label="running mean")
        ax.set_title(label, fontsize="medium")
        ax.set(xlabel="Snapshot", ylabel=units)
    axes[0].legend(fontsize="small", loc="upper right")
    _note_if_unused(source, axes[0])
    return axes


def plot_qq(
    source: Any, directions: Sequence[str] | None = None, *, axes: Any = None
) -> np.ndarray:
    """Quantiles of the standardised iterates against a Gaussian's. Arguments as `plot_traces`.

    Heavy tails bend away from the line at both ends, and two modes make a step.
    """
    chosen = _series(Record.of(source), directions)
    axes = _grid(axes, len(chosen))
    for ax, (label, series) in zip(axes, chosen.items(), strict=True):
        expected, observed = stats.probplot(standardise(series - series[0]), fit=False)
        ax.plot(expected, observed, ".", markersize=4)
        ax.axline((0, 0), slope=1, **_GUIDELINE)
        ax.set_title(label, fontsize="medium")
        ax.set(xlabel="Gaussian quantile", ylabel="Iterate quantile")
    _note_if_unused(source, axes[0])
    return axes


def plot_spectrum(source: Any, *, ax: Axes | None = None) -> Axes:
    """The share of the traced weights' variance in each principal direction, and the rank.

    The cumulative line is the most that any choice of that many directions could span.
    """
    record = Record.of(source).moving()
    if not len(record.coordinates):
        raise NotFittedError("The traced weights never moved, so they have no spectrum.")
    variances = np.linalg.svd(record.centred_coordinates(), compute_uv=False) ** 2
    shares = variances[variances > 1e-12 * variances.sum()] / variances.sum()
    numbers = np.arange(1, len(shares) + 1)
    ax = _single(ax)
    ax.plot(numbers, shares, ".-", label="each direction")
    ax.plot(numbers, shares.cumsum(), label="cumulative")
    if (rank := record.moments.rank) <= len(shares):
        label = f"rank {rank}: at most {shares[:rank].sum():.0%}"
        ax.axvline(rank, label=label, **_GUIDELINE)
    ax.set(xlabel="Principal direction", ylabel="Share of variance", yscale="log")
    ax.locator_params("x", integer=True)
    ax.legend(fontsize="small")
    _note_if_unused(source, ax)
    return ax


def _note_if_unused(source: Any, ax: Axes) -> None:
    """Warn in the plot itself, which may be shown without the code that made it."""
    if not uses_iterates(source):
        note = "These iterates were not used for the width.\nIt comes from gradients or chains."
        box = {"facecolor": "lightyellow", "edgecolor": "0.6", "alpha": 0.9}
        ax.text(0.5, 0.05, note, transform=ax.transAxes, ha="center", fontsize="x-small", bbox=box)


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
        wanted = labels + [weights[i] for i in np.linspace(0, len(weights) - 1, count, dtype=int)]
    labels = []
    for name in [wanted] if isinstance(wanted, str) else wanted or [""]:
        matches = [label for label in known if label == name or label.startswith(f"{name}[")]
        if not matches:
            raise SWAGError(
                f"'{name}' is not in the trace. Use a label such as '{record.labels[0]}'; "
                "diagnose(...).directions lists them all."
            )
        labels += matches[:_PANELS]
    return {label: known[label] for label in labels}


def plot_plane(
    source: Any,
    loss: Callable[[Any], Any] | None = None,
    *,
    resolution: int = 21,
    bn_data: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """The iterates in their top principal plane, with the Gaussian's ellipses, over the loss.

    The plane passes through the mean of the main Gaussian, as tuned or calibrated, and the ellipses
    hold 50% and 95% of that. Other modes, restarts and chains are not shown. For a model of over
    512 weights the plane comes from the stored deviations, and the points are the last `rank`
    snapshots; a sketch keeps none.

    Args:
        source: An `AutoSWAG` guide or a `SWAG` collector.
        loss: For a collector, a function from the network, in eval mode with a grid point's
            weights, to its loss. For a guide, a function of the flat unconstrained latents, such
            as ``guide.potential(*args)``. Without it, no surface is drawn.
        resolution: Grid points along each side. `loss` is called its square times.
        bn_data: Batches from which to refresh a network's BatchNorm statistics at each point.
    """
    moments = Record.of(source).moments
    posterior: Any = source.posterior() if isinstance(source, Variant) else source.get_posterior()
    if not isinstance(posterior, LowRankGaussian):  # SWA and empirical SGD have none of their own.
        posterior = estimate(moments, "swag")
    centre = posterior.loc.detach()
    basis, points = _plane(moments, centre)
    rows = posterior.rows  # They may be in half precision, and too large to convert at once.
    parts = (basis[:, block] @ rows[:, block].to(basis).T for block in column_blocks(rows))
    factor = _array(sum(parts)) * posterior.row_scale
    covariance = factor @ factor.T + _array(basis * posterior.cov_diag @ basis.T)
    variances, vectors = np.linalg.eigh(covariance)
    spread = vectors * np.sqrt(variances.clip(0))
    angles = np.linspace(0, 2 * np.pi, 200)
    circle = np.stack([np.cos(angles), np.sin(angles)])
    rings = {level: np.sqrt(-2 * np.log1p(-level)) * spread @ circle for level in _ELLIPSES}
    everything = np.hstack([points.T, *rings.values()])
    extent = np.ptp(everything, axis=1)
    # The wider margin at the top is for the legend.
    low, high = everything.min(1) - 0.1 * extent, everything.max(1) + extent * [0.1, 0.35]
    grid = np.linspace(low, high, check_count("resolution", resolution, 2)).T
    surface = None if loss is None else _surface(source, loss, bn_data, centre, basis, grid)

    ax = _single(ax, (5.6, 4.2))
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
    _note_if_unused(source, ax)
    return ax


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
    points = np.array([_array(basis @ (row.to(centre) - centre)) for row in snapshots])
    return basis, points if whole is not None else points.reshape(-1, 2)[::-1]


def _surface(
    source: Any, loss: Callable, bn_data: Any, centre: Tensor, basis: Tensor, grid: np.ndarray
) -> np.ndarray:
    runner = DrawRunner(bn_data) if isinstance(source, Variant) else None

    @torch.no_grad()
    def at(x: float, y: float) -> float:
        flat = centre + basis.new_tensor([x, y]) @ basis
        if runner is None:
            value = loss(flat)
        else:
            with runner.network(Draw(source.weights, flat, 1.0, source.tuning)) as network:
                value = loss(network)
        if value is None or _array(value).size != 1:
            raise SWAGError("loss must return one number. Take the mean over the rows.")
        return _array(value).item()

    surface = np.ma.masked_invalid([[at(x, y) for x in grid[0]] for y in grid[1]])
    if not surface.count():
        raise SWAGError("loss is NaN or infinite at every point of the plane.")
    return surface


def plot_marginals(
    guides: Mapping[str, Any],
    *args: Any,
    sites: Sequence[str] | None = None,
    num_samples: int = 1000,
    max_panels: int = 9,
    axes: Any = None,
    **kwargs: Any,
) -> np.ndarray:
    """Each method's density for each latent value, in the model's own constrained space.

    Args:
        guides: By legend label: any Pyro guide, a finished `MCMC` run, or draws by site.
        *args: The model's arguments, as are `kwargs`.
        sites: The sites to show; by default, those that all the methods share.
        num_samples: How many draws to take from each guide.
        max_panels: The most values to show. Each site gets its first before any gets a second.
    """

    def draw(name: str, guide: Any) -> Mapping[str, Any]:
        check_fitted(guide, f"'{name}'")
        if not (callable(guide) or has_chains(guide) or isinstance(guide, Mapping)):
            raise SWAGError(f"'{name}' is not a Pyro guide, an MCMC run or a dict of draws.")
        count = check_count("num_samples", num_samples, 2)
        return samples_of(guide) or draw_latents(guide, count, *args, **kwargs)

    draws = _shared_sites(_each(draw, guides), sites)
    first, limit = next(iter(draws.values())), check_count("max_panels", max_panels)
    each = [[(s, i) for i in islice(np.ndindex(*first[s].shape[:-1]), limit)] for s in first]
    panels = [panel for panel in chain(*zip_longest(*each)) if panel][:limit]
    panels.sort(key=lambda panel: list(first).index(panel[0]))
    axes = _grid(axes, len(panels))
    for ax, (site, index) in zip(axes, panels, strict=True):
        for number, (name, by_site) in enumerate(draws.items()):
            label = _marked(name, guides[name])
            _density(ax, _array(by_site[site][index]), color=f"C{number}", label=label)
        ax.set(xlabel=_element(site, index), ylabel="Density", ylim=(0, None))
        ax.locator_params(nbins=5)
    axes[0].legend(fontsize="small")
    return axes


def _marked(name: str, guide: Any) -> str:
    """A legend label, with what our own guide's report says against its error bars."""
    report = getattr(guide, "report", None)
    return name if report is None or report.trusted else f"{name} ({report.verdict})"


def _shared_sites(draws: Mapping[str, Any], sites: Sequence[str] | None) -> dict[str, dict]:
    """Each method's chosen sites, with the draws last and without Pyro's padding dimensions."""
    shared = [s for s in next(iter(draws.values())) if all(s in each for each in draws.values())]
    chosen = shared if sites is None else [sites] if isinstance(sites, str) else list(sites)
    if not chosen or not set(chosen) <= set(shared):
        raise SWAGError(f"Cannot plot the sites {chosen}. Those in every method are {shared}.")
    found: dict[str, dict] = {name: {} for name in draws}
    for site in chosen:
        for name, by_site in draws.items():
            values = torch.as_tensor(by_site[site]).movedim(0, -1)
            found[name][site] = values.reshape(*(n for n in values.shape[:-1] if n != 1), -1)
            if not values.isfinite().all():
                raise SWAGError(f"The draws of '{site}' from '{name}' hold NaN or infinite values.")
        shapes = {name: tuple(by_site[site].shape[:-1]) for name, by_site in found.items()}
        if len(set(shapes.values())) > 1:
            raise SWAGError(f"'{site}' has different shapes in the methods: {shapes}.")
    return found


def _element(site: str, index: tuple[int, ...]) -> str:
    return f"{site}[{', '.join(map(str, index))}]" if index else site


def _density(ax: Axes, values: np.ndarray, **style: Any) -> None:
    # Staying inside the draws keeps the curve within the site's support.
    marks = np.quantile(values, np.linspace(0.001, 0.999, 101))
    if marks[0] == marks[-1]:
        ax.axvline(marks[0], **style)
        return
    # The overall sd would blur narrow modes. A normal's densest fifth is half an sd wide.
    share = min(2 * (marks[20:] - marks[:-20]).min() / values.std(), 1) or 1
    grid = np.union1d(marks, np.linspace(marks[0], marks[-1], 200))
    ax.plot(grid, stats.gaussian_kde(values, share * len(values) ** -0.2)(grid), **style)


def plot_correction(
    guide: AutoSWAG,
    corrected: Any = None,
    *,
    sites: Sequence[str] | None = None,
    num_samples: int = 4000,
    max_panels: int = 6,
    axes: Any = None,
) -> np.ndarray:
    """The guide's Gaussian over a histogram of the chains' draws, where they differ most.

    Each title gives the guide's error in the mean, in corrected standard deviations, and the
    ratio of its standard deviation to the corrected one. Values are in the model's own units.

    Args:
        guide: A fitted `AutoSWAG`.
        corrected: What ``guide.correct(...)`` returned; by default, the guide's own chains.
        sites: The sites to choose from; by default, all.
        num_samples: How many draws to take from `guide`.
        max_panels: The most values to show. Each site's worst comes before any site's second.
    """
    corrected = guide if corrected is None else corrected
    if not (isinstance(guide, AutoSWAG) and has_chains(corrected)):
        raise SWAGError(
            "Pass a fitted AutoSWAG guide first, and then, unless its fit ran the chains, what its "
            "correct() returned. To overlay other methods, use plot_marginals."
        )
    gaussian = guide.variant("gaussian").sample(check_count("num_samples", num_samples, 2))
    found = _shared_sites({"guide": gaussian, "chains": samples_of(corrected)}, sites)
    ours, chains = ({site: _array(v) for site, v in each.items()} for each in found.values())
    each = []
    for site, draws in chains.items():
        sd = np.where(np.ptp(draws, axis=-1) > 0, draws.std(-1), np.nan)
        shifts, ratios = (ours[site].mean(-1) - draws.mean(-1)) / sd, ours[site].std(-1) / sd
        errors = np.ndenumerate(np.hypot(shifts, np.log(ratios)))
        each.append(sorted((-e, site, i, shifts[i], ratios[i]) for i, e in errors if e >= 0))
    rounds = (sorted(filter(None, turn)) for turn in zip_longest(*each))
    panels = list(islice(chain.from_iterable(rounds), check_count("max_panels", max_panels)))
    axes = _grid(axes, len(panels))
    for ax, (_, site, index, shift, ratio) in zip(axes, panels, strict=True):
        both = ours[site][index], chains[site][index]
        # The far tails of a skewed site would squeeze everything else into a few bins.
        ends = np.array([np.quantile(values, [0.005, 0.995]) for values in both])
        counts, edges = np.histogram(both[1], _BINS, (ends.min(), ends.max()))
        density = counts / len(both[1]) / np.diff(edges)
        ax.stairs(density, edges, fill=True, color="0.75", label=_marked("chains", corrected))
        _density(ax, both[0], color="C3", label="Gaussian")
        ax.set_title(f"mean {shift:+.2f} sd, width × {ratio:.2f}", fontsize="medium")
        ax.set(xlabel=_element(site, index), ylabel="Density", xlim=edges[[0, -1]])
        ax.locator_params(nbins=5)
    axes[0].legend(fontsize="small")
    return axes


def plot_regression(
    x: Any,
    prediction: Any,
    *,
    data: tuple[Any, Any] | None = None,
    levels: Sequence[float] = (0.5, 0.95),
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The predictive mean and central intervals against one input.

    Args:
        x: One value for each predicted row, in any order.
        prediction: A `Prediction` with one output, or draws of shape (draws, rows), such as a
            site from `Predictive`.
        data: Observed (x, y) to show as points.
        levels: The probability inside each band.
        label: Names this prediction in the legend, for overlaying several on one axes.
    """
    x = _column("x", x)
    levels = sorted((check_probability("level", level) for level in levels), reverse=True)
    bands: Any
    if isinstance(prediction, Prediction):
        mean, bands = _array(prediction.mean), [prediction.interval(level) for level in levels]
    else:
        draws, tails = _array(prediction), [[(1 - level) / 2, (1 + level) / 2] for level in levels]
        mean, bands = draws.mean(0), np.quantile(draws, tails, axis=0)
    mean = _column("The prediction's mean, with any draws first,", mean, len(x))
    order, prefix = x.argsort(), f"{label}: " if label else ""
    ax = _single(ax)
    (line,) = ax.plot(x[order], mean[order], label=f"{prefix}mean")
    for number, (level, band) in enumerate(zip(levels, bands, strict=True)):
        low, high = (_array(edge).ravel()[order] for edge in band)
        style: dict[str, Any] = {"color": line.get_color(), "alpha": 0.18 * 1.6 ** min(number, 2)}
        ax.fill_between(x[order], low, high, linewidth=0, label=f"{prefix}{level:.0%}", **style)
    if data is not None:
        seen = _column("The observed x", data[0])
        observed = _column("The observed y", data[1], len(seen))
        ax.plot(seen, observed, ".", color="black", markersize=3, label="data")
    ax.set(xlabel="x", ylabel="y")
    ax.legend(fontsize="small")
    return ax


def _column(name: str, values: Any, length: int | None = None) -> np.ndarray:
    array = _array(values)
    if array.squeeze().ndim > 1 or length not in (None, array.size):
        raise SWAGError(
            f"{name} has shape {array.shape}, but the plot needs one value for each of "
            f"{length or 'the'} rows. Choose one column."
        )
    return array.ravel()


def plot_coverage(predictions: Mapping[str, Any], targets: Any, *, ax: Axes | None = None) -> Axes:
    """How often central predictive intervals hold the targets, against how often they should.

    Curves below the diagonal are overconfident. The grey band holds 95% of the curves of a
    calibrated model on this many targets, level by level.

    Args:
        predictions: By legend label, a `Prediction`, or predictive draws with the draws first.
        targets: The observed values. Any that are NaN are left out.
    """
    quantiles = _each(lambda _, prediction: _quantiles(prediction, targets), predictions)
    ax = _single(ax, (4.8, 4.5))
    chance = 1.96 * (LEVELS * (1 - LEVELS) / min(map(len, quantiles.values()))).sqrt()
    ax.fill_between(LEVELS, LEVELS - chance, LEVELS + chance, color="0.9", label="chance")
    ax.plot([0, 1], [0, 1], **_GUIDELINE)
    for name, places in quantiles.items():
        ax.plot(LEVELS, observed_coverage(places), marker=".", linewidth=1.3, label=name)
    ax.set(xlabel="Nominal coverage", ylabel="Observed coverage", xlim=(0, 1), ylim=(0, 1))
    ax.legend(loc="upper left", fontsize="small", frameon=False)
    return ax


def _quantiles(prediction: Any, targets: Any) -> Tensor:
    if isinstance(prediction, Prediction):
        targets = match_shape(targets, prediction.mean.shape).to(prediction.mean)
        return prediction.cdf(targets.nan_to_num())[~targets.isnan()]
    draws = torch.as_tensor(prediction).detach().cpu()
    targets = match_shape(targets, draws.shape[1:]).cpu()
    below, ties = (is_so.sum(0).double() for is_so in (draws < targets, draws == targets))
    return rank_quantiles(below, ties, len(draws))[~targets.isnan()]


def plot_reliability(
    predictions: Mapping[str, Any], *, bins: int = 15, ax: Axes | None = None
) -> Axes:
    """Accuracy against confidence. Points below the diagonal are overconfident.

    Marker areas grow with the share of rows in each bin, and the legend gives the ECE.

    Args:
        predictions: By legend label, a `Prediction` with targets, or (probabilities, labels).
        bins: The number of equal-width confidence bins.
    """
    tables = _each(_scored_rows, predictions)
    ax = _single(ax, (4.4, 4.2))
    for name, (probabilities, labels) in tables.items():
        confidence, accuracy, counts = metrics.reliability(probabilities, labels, bins)
        label = f"{name} (ECE {metrics.ece(probabilities, labels, bins):.3f})"
        (line,) = ax.plot(confidence, accuracy, linewidth=1.3, label=label)
        areas = 6 + 120 * _array(counts / counts.sum())
        ax.scatter(confidence, accuracy, areas, color=line.get_color(), alpha=0.7, linewidths=0)
    ax.plot([0, 1], [0, 1], zorder=0, **_GUIDELINE)
    ax.set(xlabel="Confidence", ylabel="Accuracy", xlim=(0, 1.03), ylim=(0, 1.03))
    ax.legend(loc="upper left", fontsize="small", frameon=False)
    return ax


def plot_entropy(
    entropies: Mapping[str, Any], *, bins: int = 30, log: bool = False, ax: Axes | None = None
) -> Axes:
    """Histograms of predictive entropy on shared bins, say for seen and unseen classes.

    Args:
        entropies: By legend label, a `Prediction` or the entropies themselves.
        bins: The number of equal-width bins.
        log: Use a logarithmic vertical axis.
    """
    values = _each(_entropies, entropies)
    edges = np.histogram_bin_edges(np.concatenate([*values.values()]), check_count("bins", bins))
    ax = _single(ax)
    for name, entropy in values.items():
        shares = np.histogram(entropy, edges)[0] / len(entropy)
        (line,) = ax.step(edges, [*shares, shares[-1]], where="post", linewidth=1.3, label=name)
        ax.stairs(shares, edges, fill=True, color=line.get_color(), alpha=0.2)
    ax.set(xlabel="Predictive entropy (nats)", ylabel="Share of inputs")
    ax.set_yscale("log" if log else "linear")
    ax.legend(fontsize="small", frameon=False)
    return ax


def _scored_rows(name: str, value: Any) -> tuple[Any, Any]:
    if isinstance(value, tuple | list) and len(value) == 2:
        first, labels = value
        return first.probabilities if isinstance(first, Prediction) else first, labels
    if not isinstance(value, Prediction) or value.targets is None or value.scored is None:
        raise SWAGError(
            f"'{name}' has no labels to score against. Pass (probabilities, labels), or a "
            "Prediction made with targets."
        )
    return value.probabilities[value.scored], value.targets[value.scored]


def _entropies(name: str, value: Any) -> np.ndarray:
    if isinstance(value, Prediction):
        # Batches of unequal length are padded with NaN.
        value = value.entropy[~value.entropy.isnan() if value.scored is None else value.scored]
    entropy = _array(value).ravel()
    if not entropy.size or not np.isfinite(entropy).all():
        raise SWAGError(f"The entropies of '{name}' are empty, NaN or infinite.")
    return entropy
