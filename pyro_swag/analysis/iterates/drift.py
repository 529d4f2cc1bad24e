"""Tests for a trend, an early transient or a changing spread.

Each column is rank-normalised, so outliers do not count, and filtered by its own AR(1) fit. Its
slowest cosine coefficients are then nearly independent and equally variable if it is stationary
(Müller and Watson's low-frequency method). A drift of known shape is a regression on those
coefficients, with a t test for each column and an F test for all together.
"""

from dataclasses import dataclass

import numpy as np

from .directions import lag_one, standardise

_FREQUENCIES = 24
#: Decay times of the early transients, as shares of the run.
_TRANSIENTS = (1 / 6, 1 / 30)
#: Memory longer than this share of the run counts as drift; a random walk would otherwise pass.
_LONGEST_MEMORY = 1 / 8
#: Hundreds of pooled columns would detect any small error in the AR(1) filter.
_POOLED_TOLERANCE = 1.2
_SMALLEST_SPREAD_CHANGE = 1.1


@dataclass(frozen=True)
class Drift:
    """The strongest evidence against stationarity.

    Attributes:
        p_value: Adjusted for all the shapes and columns tried.
        kind: ``"trend"``, ``"transient"`` or ``"spread"``.
        column: The column that drifts most clearly.
        variance_share: The share of a column's variance that the drift explains, on average.
        spread_ratio: The typical standard deviation of the second half over that of the first.
    """

    p_value: float
    kind: str
    column: int
    variance_share: float
    spread_ratio: float


def find_drift(series: np.ndarray, decorrelated: np.ndarray | None = None) -> Drift:
    """Test the columns of `series`, and those of the same iterates in another basis."""
    count = len(series)
    time = np.linspace(0, 1, count)
    shapes = [("trend", time), *(("transient", np.exp(-time / decay)) for decay in _TRANSIENTS)]
    bases = [_normal_scores(basis) for basis in (series, decorrelated) if basis is not None]
    first, second = (half.std(0) for half in np.array_split(series, 2))
    spread_ratio = float(np.median(second / np.maximum(first, 1e-12 * series.std(0) + 1e-300)))

    results = []
    for kind, shape in shapes:
        tests = [_regress(scores, shape) for scores in bases]
        p_value = min(min(each.min() * len(each), pooled) for each, pooled in tests)
        results.append((p_value, kind, int(tests[0][0].argmin()), shape))
    if not 1 / _SMALLEST_SPREAD_CHANGE < spread_ratio < _SMALLEST_SPREAD_CHANGE:
        radius = _normal_scores(np.square(bases[0]).mean(1, keepdims=True))
        results.append((_regress(radius, time)[0][0], "spread", 0, time))

    p_value, kind, column, shape = min(results, key=lambda result: result[0])
    share = np.square(standardise(shape) @ standardise(series) / count).mean()
    tried = 2 * len(shapes) * len(bases) + 1
    return Drift(min(1.0, float(p_value) * tried), kind, column, float(share), spread_ratio)


def _normal_scores(series: np.ndarray) -> np.ndarray:
    from scipy import special, stats

    return special.ndtri((stats.rankdata(series, axis=0) - 0.375) / (len(series) + 0.25))


def _regress(series: np.ndarray, shape: np.ndarray) -> tuple[np.ndarray, float]:
    """P-values for `shape` in each column, and in all of them together."""
    from scipy import stats

    shape = standardise(shape)[:, None]
    correlation = _cautious_correlation(_without(series - series.mean(0), shape))
    constant, drift, values = (
        _slow_coefficients(part, correlation) for part in (np.ones_like(shape), shape, series)
    )
    drift, values = _without(drift, constant), _without(values, constant)
    residual = _without(values, drift)
    freedom = len(values) - 2
    noise = np.sqrt(np.square(residual).sum(0) / freedom) + 1e-9
    effect = (values * drift).sum(0) / np.linalg.norm(drift, axis=0)
    each = 2 * stats.t.sf(np.abs(effect) / noise, freedom)
    innovations = _filtered(_without(series, shape), correlation)
    scale = np.sqrt(np.square(innovations).mean(0)) + 1e-9
    return each, _pooled_p_value(effect / scale, residual / scale, freedom)


def _pooled_p_value(effects: np.ndarray, residual: np.ndarray, freedom: int) -> float:
    from scipy import stats

    gram = residual @ residual.T
    total = np.trace(gram) + 1e-18
    # Correlated columns count as fewer: tr(Σ)² / tr(Σ²), less what chance adds to the latter.
    overlap = (np.square(gram).sum() / total**2 * freedom - 1) / (freedom - 1)
    columns = 1 / np.clip(overlap, 1 / len(effects), 1)
    ratio = np.square(effects).sum() / (total / freedom)
    return float(stats.f.sf(ratio / _POOLED_TOLERANCE, columns, columns * freedom))


def _cautious_correlation(residual: np.ndarray) -> np.ndarray:
    """Lag-one correlation, raised by its small-sample bias and one standard error."""
    count = len(residual)
    estimate = lag_one(residual)
    error = np.sqrt((1 - estimate**2) / count)
    # A column that falls short of the others by chance would be filtered too little.
    estimate = np.clip(np.median(estimate), estimate, estimate + 2 * error)
    raised = estimate + (2 + 5 * estimate) / count + error
    return np.clip(raised, -0.9, max(1 - 1 / (_LONGEST_MEMORY * count), 0.8))


def _filtered(series: np.ndarray, correlation: np.ndarray) -> np.ndarray:
    """The Prais–Winsten transform, which turns a stationary AR(1) series into white noise."""
    first = series[:1] * np.sqrt(1 - correlation**2)
    return np.vstack([first, series[1:] - correlation * series[:-1]])


def _slow_coefficients(series: np.ndarray, correlation: np.ndarray) -> np.ndarray:
    from scipy import fft

    return fft.dct(_filtered(series, correlation), norm="ortho", axis=0)[:_FREQUENCIES]


def _without(values: np.ndarray, regressor: np.ndarray) -> np.ndarray:
    """Each column of `values` less its projection on the matching column of `regressor`."""
    return values - regressor * (values * regressor).sum(0) / np.square(regressor).sum(0)
