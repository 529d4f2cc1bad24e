"""The recorded iterates, one direction at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy import stats

from ...core.errors import NotFittedError, SWAGError
from ..iterates.coverage import spectrum
from ..iterates.directions import Directions, standardise
from ..iterates.record import Record, collected_moments
from ..trust import uses_iterates
from .canvas import axes_grid, single_axes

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
            "These iterates were not used for the width.\nThe guide took it from gradients.",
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
