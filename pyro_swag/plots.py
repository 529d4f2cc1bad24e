"""Plots of iterates, posteriors and predictions.

Each draws on the axes you give it, or on a new figure, and returns them. None changes a global
matplotlib setting.
"""

from .analysis.plots.classification import plot_entropy, plot_reliability
from .analysis.plots.correction import plot_correction
from .analysis.plots.coverage import plot_coverage
from .analysis.plots.iterates import plot_qq, plot_spectrum, plot_traces
from .analysis.plots.marginals import plot_marginals
from .analysis.plots.plane import plot_plane
from .analysis.plots.regression import plot_regression

__all__ = [
    "plot_correction",
    "plot_coverage",
    "plot_entropy",
    "plot_marginals",
    "plot_plane",
    "plot_qq",
    "plot_regression",
    "plot_reliability",
    "plot_spectrum",
    "plot_traces",
]
