"""Plots of marginal posteriors, and of predictions and their calibration."""

from collections.abc import Mapping, Sequence
from itertools import chain, islice, zip_longest
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from scipy import stats

from ..core import metrics
from ..core.errors import SWAGError, check_count, check_probability
from ..core.tables import match_shape
from ..guides.auto_swag import AutoSWAG
from ..guides.fast_predictive import draw_latents
from ..networks.prediction import Prediction
from .canvas import as_array, axes_grid, by_name, single_axes
from .methods import check_fitted, has_chains, samples_of
from .scores import LEVELS, observed_coverage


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
        axes: One for each value; by default, a new figure.
    """
    check_count("num_samples", num_samples, 2)
    draws = {
        name: _draws(name, guide, num_samples, args, kwargs)
        for name, guide in by_name("guides", guides).items()
    }
    panels = _panels(draws, sites, check_count("max_panels", max_panels))
    axes = axes_grid(axes, len(panels))
    for ax, (site, index) in zip(axes, panels, strict=True):
        for number, (name, by_site) in enumerate(draws.items()):
            values = as_array(by_site[site][(slice(None), *index)])
            if not np.isfinite(values).all():
                raise SWAGError(f"The draws of '{site}' from '{name}' hold NaN or infinite values.")
            plot_density(ax, values, color=f"C{number}", label=_marked(name, guides[name]))
        ax.set(xlabel=element_label(site, index), ylabel="Density", ylim=(0, None))
        ax.locator_params(nbins=5)
    axes[0].legend(fontsize="small")
    return axes


def _marked(name: str, guide: Any) -> str:
    """A legend label, with what our own guide's report says against its error bars."""
    if getattr(guide, "report", None) is None or guide.report.trusted:
        return name
    return f"{name} ({guide.report.verdict})"


def _draws(
    name: str, guide: Any, count: int, args: tuple, kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Draws by site, without the dimensions of length one that Pyro pads some of them with."""
    check_fitted(guide, f"'{name}'")
    if (samples := samples_of(guide)) is None:
        if not callable(guide):
            raise SWAGError(
                f"Expected a Pyro guide, an MCMC run or draws by site, not {type(guide).__name__}."
            )
        samples = draw_latents(guide, count, *args, **kwargs)
    return {
        site: values.reshape(len(values), *(n for n in values.shape[1:] if n != 1))
        for site, values in samples.items()
    }


def _panels(
    draws: Mapping[str, Mapping[str, Any]], sites: Sequence[str] | None, limit: int
) -> list[tuple[str, tuple[int, ...]]]:
    first = next(iter(draws.values()))
    shared = [site for site in first if all(site in by_site for by_site in draws.values())]
    chosen = shared if sites is None else [sites] if isinstance(sites, str) else list(sites)
    if not chosen or not set(chosen) <= set(shared):
        raise SWAGError(f"Cannot plot the sites {chosen}. Those in every method are {shared}.")
    for site in chosen:
        shapes = {name: tuple(by_site[site].shape[1:]) for name, by_site in draws.items()}
        if len(set(shapes.values())) > 1:
            raise SWAGError(f"'{site}' has different shapes in the methods: {shapes}.")
    each = [
        [(site, index) for index in islice(np.ndindex(*first[site].shape[1:]), limit)]
        for site in chosen
    ]
    panels = [panel for panel in chain(*zip_longest(*each)) if panel][:limit]
    return sorted(panels, key=lambda panel: chosen.index(panel[0]))


def element_label(site: str, index: tuple[int, ...]) -> str:
    return f"{site}[{', '.join(map(str, index))}]" if index else site


def plot_density(ax: Axes, values: np.ndarray, **style: Any) -> None:
    # Staying inside the draws keeps the curve within the site's support.
    low, high = np.quantile(values, [0.001, 0.999])
    if low == high:
        ax.axvline(low, **style)
        return
    grid = np.linspace(low, high, 200)
    ax.plot(grid, stats.gaussian_kde(values)(grid), **style)


_BINS = 40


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
        axes: One for each value; by default, a new figure.
    """
    corrected = guide if corrected is None else corrected
    if not (isinstance(guide, AutoSWAG) and has_chains(corrected)):
        raise SWAGError(
            "Pass a fitted AutoSWAG guide first, and then, unless its fit ran the chains, what its "
            "correct() returned. To overlay other methods, use plot_marginals."
        )
    ours = _arrays(guide.variant("gaussian").sample(check_count("num_samples", num_samples, 2)))
    chains = _arrays(samples_of(corrected) or {})
    chosen = list(chains) if sites is None else [sites] if isinstance(sites, str) else list(sites)
    shared = [s for s in chains if s in ours and ours[s].shape[1:] == chains[s].shape[1:]]
    if not chosen or not set(chosen) <= set(shared):
        raise SWAGError(f"Cannot plot the sites {chosen}. Those in both guides are {shared}.")
    errors = {site: _errors(ours[site], chains[site]) for site in chosen}
    panels = _worst_first(errors)[: check_count("max_panels", max_panels)]
    axes = axes_grid(axes, len(panels))
    for ax, (site, index) in zip(axes, panels, strict=True):
        gaussian, draws = (np.moveaxis(source[site], 0, -1)[index] for source in (ours, chains))
        # The far tails of a skewed site would squeeze everything else into a few bins.
        limits = np.quantile([*map(_central, (gaussian, draws))], [0, 1])
        counts, edges = np.histogram(draws, _BINS, tuple(limits))
        density = counts / len(draws) / np.diff(edges)
        ax.stairs(density, edges, fill=True, color="0.75", label=_marked("chains", corrected))
        plot_density(ax, gaussian, color="C3", label="Gaussian")
        shift, ratio = (part[index] for part in errors[site])
        ax.set_title(f"mean {shift:+.2f} sd, width × {ratio:.2f}", fontsize="medium")
        ax.set(xlabel=element_label(site, index), ylabel="Density", xlim=edges[[0, -1]])
        ax.locator_params(nbins=5)
    axes[0].legend(fontsize="small")
    return axes


def _arrays(draws: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return {site: as_array(values) for site, values in draws.items()}


def _central(values: np.ndarray) -> np.ndarray:
    return np.quantile(values, [0.005, 0.995])


def _errors(ours: np.ndarray, chains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shift of each mean and the ratio of widths. Both are NaN for a constant."""
    scale = np.where(np.ptp(chains, axis=0) > 0, chains.std(0), np.nan)
    return (ours.mean(0) - chains.mean(0)) / scale, ours.std(0) / scale


def _worst_first(
    errors: Mapping[str, tuple[np.ndarray, np.ndarray]],
) -> list[tuple[str, tuple[int, ...]]]:
    each = []
    for site, (shift, ratio) in errors.items():
        distance = np.hypot(shift, np.log(ratio))
        elements = [(size, site, index) for index, size in np.ndenumerate(distance) if size >= 0]
        each.append(sorted(elements, reverse=True))
    rounds = (sorted(filter(None, turn), reverse=True) for turn in zip_longest(*each))
    return [(site, index) for _, site, index in chain(*rounds)]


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
        ax: Where to draw; by default, a new figure.
    """
    x = _column("x", x)
    levels = sorted((check_probability("level", level) for level in levels), reverse=True)
    bands: list[Any]
    if isinstance(prediction, Prediction):
        bands = [prediction.interval(level) for level in levels]
        mean = _column("The prediction", prediction.mean, len(x))
    else:
        draws = as_array(prediction)
        if draws.ndim < 2 or [n for n in draws.shape[1:] if n != 1] not in ([len(x)], []):
            raise SWAGError(
                f"Expected draws of shape (draws, {len(x)}), one column for each x, not "
                f"{draws.shape}. Choose one output, with the draws first."
            )
        bands = [np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0) for level in levels]
        mean = _column("The prediction", draws.mean(0), len(x))

    order, prefix = x.argsort(), f"{label}: " if label else ""
    ax = single_axes(ax)
    (line,) = ax.plot(x[order], mean[order], label=f"{prefix}mean")
    for number, (level, band) in enumerate(zip(levels, bands, strict=True)):
        low, high = (as_array(edge).ravel()[order] for edge in band)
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
    array = as_array(values)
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
        targets: The observed values.
        ax: Where to draw; by default, a new figure.
    """
    curves = {
        name: observed_coverage(_quantiles(prediction, targets))
        for name, prediction in by_name("predictions", predictions).items()
    }
    ax = single_axes(ax, (4.8, 4.5))
    chance = 1.96 * (LEVELS * (1 - LEVELS) / torch.as_tensor(targets).numel()).sqrt()
    ax.fill_between(LEVELS, LEVELS - chance, LEVELS + chance, color="0.9", label="chance")
    ax.plot([0, 1], [0, 1], "--", color="gray", linewidth=1)
    for name, observed in curves.items():
        ax.plot(LEVELS, observed, marker=".", linewidth=1.3, label=name)
    ax.set(xlabel="Nominal coverage", ylabel="Observed coverage", xlim=(0, 1), ylim=(0, 1))
    ax.legend(loc="upper left", fontsize="small", frameon=False)
    return ax


def _quantiles(prediction: Any, targets: Any) -> torch.Tensor:
    if isinstance(prediction, Prediction):
        return prediction.cdf(match_shape(targets, prediction.mean.shape).to(prediction.mean))
    draws = torch.as_tensor(prediction).detach().cpu()
    targets = match_shape(targets, draws.shape[1:]).cpu()
    return ((draws < targets).double() + 0.5 * (draws == targets)).mean(0)


def plot_reliability(
    predictions: Mapping[str, Any], *, bins: int = 15, ax: Axes | None = None
) -> Axes:
    """Accuracy against confidence. Points below the diagonal are overconfident.

    Marker areas grow with the share of rows in each bin, and the legend gives the ECE.

    Args:
        predictions: By legend label, a `Prediction` with targets, or (probabilities, labels).
        bins: The number of equal-width confidence bins.
        ax: Where to draw; by default, a new figure.
    """
    tables = {
        name: _scored_rows(name, value)
        for name, value in by_name("predictions", predictions).items()
    }
    curves = {name: metrics.reliability(*table, bins) for name, table in tables.items()}
    ax = single_axes(ax, (4.4, 4.2))
    for name, (confidence, accuracy, counts) in curves.items():
        label = f"{name} (ECE {metrics.ece(*tables[name], bins):.3f})"
        (line,) = ax.plot(confidence, accuracy, linewidth=1.3, label=label)
        areas = 6 + 120 * as_array(counts / counts.sum())
        ax.scatter(confidence, accuracy, areas, color=line.get_color(), alpha=0.7, linewidths=0)
    ax.plot([0, 1], [0, 1], "--", color="gray", linewidth=1, zorder=0)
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
        ax: Where to draw; by default, a new figure.
    """
    values = {
        name: _entropies(name, value) for name, value in by_name("entropies", entropies).items()
    }
    edges = np.histogram_bin_edges(np.concatenate([*values.values()]), check_count("bins", bins))
    ax = single_axes(ax)
    for name, entropy in values.items():
        shares = np.histogram(entropy, edges)[0] / len(entropy)
        (line,) = ax.step(edges, [*shares, shares[-1]], where="post", linewidth=1.3, label=name)
        ax.stairs(shares, edges, fill=True, color=line.get_color(), alpha=0.2)
    ax.set(xlabel="Predictive entropy (nats)", ylabel="Share of inputs")
    if log:
        ax.set_yscale("log")
    ax.legend(fontsize="small", frameon=False)
    return ax


def _scored_rows(name: str, value: Any) -> tuple[Any, Any]:
    if isinstance(value, tuple | list) and len(value) == 2:
        first, labels = value
        return first.probabilities if isinstance(first, Prediction) else first, labels
    if not isinstance(value, Prediction) or value.targets is None:
        raise SWAGError(
            f"'{name}' has no labels to score against. Pass (probabilities, labels), or a "
            "Prediction made with targets."
        )
    if value.scored is None:
        return value.probabilities, value.targets
    return value.probabilities[value.scored], value.targets[value.scored]


def _entropies(name: str, value: Any) -> np.ndarray:
    if isinstance(value, Prediction):
        entropy = as_array(value.entropy if value.scored is None else value.entropy[value.scored])
        entropy = entropy[~np.isnan(entropy)]  # Batches of unequal length are padded with NaN.
    else:
        entropy = as_array(value).ravel()
    if not entropy.size or not np.isfinite(entropy).all():
        raise SWAGError(f"The entropies of '{name}' are empty, NaN or infinite.")
    return entropy
