"""Plots of iterates, posteriors and predictions.

Each draws on the axes you give it, or on a new figure, and returns them. None changes a global
matplotlib setting.
"""

from .analysis.plots.classification import plot_entropy, plot_reliability

__all__ = ["plot_entropy", "plot_reliability"]
