"""Marginal posteriors of several methods, overlaid."""

from collections.abc import Mapping, Sequence
from itertools import chain, islice, zip_longest
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from pyro.infer import MCMC
from scipy import stats

from ...core.errors import SWAGError, check_count
from ...guides.fast_predictive import draw_latents
from .canvas import as_array, axes_grid, by_name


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
        name: _draws(guide, num_samples, args, kwargs)
        for name, guide in by_name("guides", guides).items()
    }
    panels = _panels(draws, sites, check_count("max_panels", max_panels))
    axes = axes_grid(axes, len(panels))
    for ax, (site, index) in zip(axes, panels, strict=True):
        for number, (name, by_site) in enumerate(draws.items()):
            values = as_array(by_site[site][(slice(None), *index)])
            if not np.isfinite(values).all():
                raise SWAGError(f"The draws of '{site}' from '{name}' hold NaN or infinite values.")
            plot_density(ax, values, color=f"C{number}", label=name)
        ax.set(xlabel=element_label(site, index), ylabel="Density", ylim=(0, None))
        ax.locator_params(nbins=5)
    axes[0].legend(fontsize="small")
    return axes


def _draws(guide: Any, count: int, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Draws by site, without the dimensions of length one that Pyro pads some of them with."""
    if isinstance(guide, MCMC):
        guide = guide.get_samples()
    elif not isinstance(guide, Mapping):
        if not callable(guide):
            raise SWAGError(
                f"Expected a Pyro guide, an MCMC run or draws by site, not {type(guide).__name__}."
            )
        guide = draw_latents(guide, count, *args, **kwargs)
    return {
        site: values.reshape(len(values), *(n for n in values.shape[1:] if n != 1))
        for site, values in guide.items()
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
