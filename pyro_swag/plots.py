"""Plots of iterates, posteriors and predictions.

Each draws on the axes you give it, or on a new figure, and returns them. None changes a global
matplotlib setting.
"""

from .analysis.iterate_plots import plot_plane, plot_qq, plot_spectrum, plot_traces
from .analysis.result_plots import (
    plot_correction,
    plot_coverage,
    plot_entropy,
    plot_marginals,
    plot_regression,
    plot_reliability,
)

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
