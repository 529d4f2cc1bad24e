"""Predictive bands over one input."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ...core.errors import SWAGError, check_probability
from ...networks.prediction import Prediction
from .canvas import as_array, single_axes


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
