"""A classifier's calibration and uncertainty."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ...core import metrics
from ...core.errors import SWAGError, check_count
from ...networks.prediction import Prediction
from .canvas import as_array, by_name, single_axes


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
