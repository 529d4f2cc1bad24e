"""A regression's calibration."""

from collections.abc import Mapping
from typing import Any

import torch
from matplotlib.axes import Axes

from ...core.targets import match_shape
from ...networks.prediction import Prediction
from ..intervals import LEVELS, observed_coverage
from .canvas import by_name, single_axes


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
