"""Scores for predictions. Class probabilities have shape (..., classes)."""

from .core.metrics import (
    accuracy,
    accuracy_by_entropy,
    auroc,
    brier,
    coverage,
    ece,
    entropy,
    nll,
    reliability,
    rmse,
)

__all__ = [
    "accuracy",
    "accuracy_by_entropy",
    "auroc",
    "brier",
    "coverage",
    "ece",
    "entropy",
    "nll",
    "reliability",
    "rmse",
]
