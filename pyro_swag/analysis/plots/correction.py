"""A guide's Gaussian against the corrected marginals."""

from collections.abc import Mapping, Sequence
from itertools import chain, zip_longest
from typing import Any

import numpy as np

from ...core.errors import SWAGError, check_count
from ...guides.auto_swag import AutoSWAG
from ...guides.corrected import CorrectedGuide
from .canvas import as_array, axes_grid
from .marginals import element_label, plot_density

_BINS = 40


def plot_correction(
    guide: AutoSWAG,
    corrected: CorrectedGuide,
    *,
    sites: Sequence[str] | None = None,
    num_samples: int = 4000,
    max_panels: int = 6,
    axes: Any = None,
) -> np.ndarray:
    """The guide's density over a histogram of the corrected draws, where they differ most.

    Each title gives the guide's error in the mean, in corrected standard deviations, and the
    ratio of its standard deviation to the corrected one. Values are in the model's own units.

    Args:
        guide: A fitted `AutoSWAG`.
        corrected: What ``guide.correct(...)`` returned.
        sites: The sites to choose from; by default, all.
        num_samples: How many draws to take from `guide`.
        max_panels: The most values to show. Each site's worst comes before any site's second.
        axes: One for each value; by default, a new figure.
    """
    if not (isinstance(guide, AutoSWAG) and isinstance(corrected, CorrectedGuide)):
        raise SWAGError(
            "Pass a fitted AutoSWAG guide first, and then what its correct() returned. To overlay "
            "other methods, use plot_marginals."
        )
    ours = _arrays(guide.sample(check_count("num_samples", num_samples, 2)))
    exact = _arrays(corrected.get_samples())
    chosen = list(exact) if sites is None else [sites] if isinstance(sites, str) else list(sites)
    shared = [s for s in exact if s in ours and ours[s].shape[1:] == exact[s].shape[1:]]
    if not chosen or not set(chosen) <= set(shared):
        raise SWAGError(f"Cannot plot the sites {chosen}. Those in both guides are {shared}.")
    errors = {site: _errors(ours[site], exact[site]) for site in chosen}
    panels = _worst_first(errors)[: check_count("max_panels", max_panels)]
    axes = axes_grid(axes, len(panels))
    for ax, (site, index) in zip(axes, panels, strict=True):
        gaussian, draws = (np.moveaxis(source[site], 0, -1)[index] for source in (ours, exact))
        # The far tails of a skewed site would squeeze everything else into a few bins.
        limits = np.quantile([*map(_central, (gaussian, draws))], [0, 1])
        counts, edges = np.histogram(draws, _BINS, tuple(limits))
        density = counts / len(draws) / np.diff(edges)
        ax.stairs(density, edges, fill=True, color="0.75", label="corrected")
        plot_density(ax, gaussian, color="C3", label="Gaussian guide")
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


def _errors(ours: np.ndarray, exact: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shift of each mean and the ratio of widths. Both are NaN for a constant."""
    scale = np.where(np.ptp(exact, axis=0) > 0, exact.std(0), np.nan)
    return (ours.mean(0) - exact.mean(0)) / scale, ours.std(0) / scale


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
