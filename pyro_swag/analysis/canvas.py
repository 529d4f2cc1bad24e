"""Axes to draw on, and values in the form that matplotlib takes."""

import math
from collections.abc import Mapping
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from torch import Tensor

from ..core.errors import SWAGError


def single_axes(ax: Axes | None, size: tuple[float, float] = (5.0, 3.6)) -> Axes:
    return plt.subplots(figsize=size, layout="constrained")[1] if ax is None else ax


def axes_grid(
    axes: Any, count: int, columns: int = 3, panel: tuple[float, float] = (3.2, 2.5)
) -> np.ndarray:
    """A flat array of `count` axes: the first of the user's, or a new grid."""
    if axes is not None:
        given = np.ravel(axes)
        if len(given) < count:
            raise SWAGError(f"This plot has {count} panels, but only {len(given)} axes were given.")
        return given[:count]
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = plt.figure(figsize=(panel[0] * columns, panel[1] * rows), layout="constrained")
    return np.array([figure.add_subplot(rows, columns, i + 1) for i in range(count)])


def as_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        return values.detach().cpu().double().numpy()
    return np.asarray(values, dtype=float)


def by_name(name: str, values: Any) -> Mapping[str, Any]:
    if not isinstance(values, Mapping) or not values:
        raise SWAGError(f"{name} must be a dict from legend labels to values, with one at least.")
    return values
