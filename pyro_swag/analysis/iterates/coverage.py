"""How well SWAG's Gaussian describes the iterates."""

import numpy as np

from ...core.estimators import PUBLISHED_SCALES
from ...core.moments import RunningMoments
from .record import Record

_NORMAL_95 = 1.959964


def later_coverage(record: Record, weights: np.ndarray, rank: int) -> np.ndarray:
    """Fit SWAG to the first half; along each direction, its 95% interval's share of the rest."""
    early, late = np.array_split(record.values, 2)
    means = early.cumsum(0) / np.arange(1, len(early) + 1)[:, None]
    deviations = (early - means)[-rank:]
    diagonal_scale, low_rank_scale = PUBLISHED_SCALES["swag"]
    diagonal = early.var(0) @ np.square(weights)
    low_rank = np.square(deviations @ weights).sum(0) / max(len(deviations) - 1, 1)
    width = _NORMAL_95 * np.sqrt(diagonal_scale * diagonal + low_rank_scale * low_rank)
    return (np.abs((late - means[-1]) @ weights) <= width).mean(0)


def spectrum(record: Record) -> np.ndarray:
    """The share of the traced coordinates' variance along each of their principal directions."""
    variances = np.linalg.svd(_centred_coordinates(record), compute_uv=False) ** 2
    return variances[: len(record.values) - 1] / variances.sum()


def variance_captured(record: Record, moments: RunningMoments) -> float:
    """The share of the traced coordinates' variance in the span of the stored deviations."""
    from scipy.linalg import orth

    centred = _centred_coordinates(record)
    rows = moments.rows[:, record.coordinates.tolist()].cpu().double().numpy()
    return float(np.square(centred @ orth(rows.T)).sum() / np.square(centred).sum())


def _centred_coordinates(record: Record) -> np.ndarray:
    values = record.values[:, : len(record.coordinates)]
    return values - values.mean(0)
