"""Tests for a trend, an early transient or a changing spread.

Each column is rank-normalised, so outliers do not count, and filtered by its own AR(1) fit. Its
slowest cosine coefficients are then nearly independent and equally variable if it is stationary
(Müller and Watson's low-frequency method). A drift of known shape is a regression on those
coefficients, with a t test for each column and an F test for all together.
"""

from dataclasses import dataclass

import numpy as np

from .directions import lag_one, standardise

#: The drift test reads this many of the slowest frequencies, where an AR(1) filter fits best.
FREQUENCIES = 24
#: Decay times of the early transients, as shares of the run.
TRANSIENTS = (1 / 6, 1 / 30)
#: Memory longer than this share of the run counts as drift; a random walk would otherwise pass.
LONGEST_MEMORY = 1 / 8
#: Hundreds of pooled columns would detect any small error in the AR(1) filter.
POOLED_TOLERANCE = 1.2
#: A spread that changes by a smaller factor between the halves of a run does not matter.
SMALLEST_SPREAD_CHANGE = 1.1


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


def find_drift(
    series: np.ndarray, decorrelated: np.ndarray | None = None, clusters: np.ndarray | None = None
) -> Drift:
    """Test the columns of `series`, and those of the same iterates in another basis.

    A difference in mean between the rows that `clusters` marks and the others is not drift.
    """
    count = len(series)
    time = np.linspace(0, 1, count)
    shapes = [
        ("trend", time),
        *(("transient", np.exp(-time / decay)) for decay in TRANSIENTS),
    ]
    given = [np.ones(count)] if clusters is None else [np.ones(count), clusters.astype(float)]
    bases = [_normal_scores(basis) for basis in (series, decorrelated) if basis is not None]
    first, second = (half.std(0) for half in np.array_split(series, 2))
    spread_ratio = float(np.median(second / np.maximum(first, 1e-12 * series.std(0) + 1e-300)))

    results = []
    for kind, shape in shapes:
        tests = [_regress(scores, [*given, shape]) for scores in bases]
        p_value = min(min(each.min() * len(each), pooled) for each, pooled in tests)
        results.append((p_value, kind, int(tests[0][0].argmin()), shape))
    if not 1 / SMALLEST_SPREAD_CHANGE < spread_ratio < SMALLEST_SPREAD_CHANGE:
        radius = _normal_scores(np.square(bases[0]).mean(1, keepdims=True))
        results.append((_regress(radius, [*given, time])[0][0], "spread", 0, time))

    p_value, kind, column, shape = min(results, key=lambda result: result[0])
    share = np.square(standardise(shape) @ standardise(series) / count).mean()
    tried = 2 * len(shapes) * len(bases) + 1
    return Drift(min(1.0, float(p_value) * tried), kind, column, float(share), spread_ratio)


def opening_transient(series: np.ndarray, p_value: float) -> Drift:
    """Describe standardised `series` that another test found outlying at their start alone."""
    share = 1 - series[len(series) // 10 :].var(0).mean()
    return Drift(p_value, "transient", int(np.abs(series[0]).argmax()), max(float(share), 0), 1.0)


def _normal_scores(series: np.ndarray) -> np.ndarray:
    from scipy import special, stats

    return special.ndtri((stats.rankdata(series, axis=0) - 0.375) / (len(series) + 0.25))


def _regress(series: np.ndarray, regressors: list[np.ndarray]) -> tuple[np.ndarray, float]:
    """P-values for the last of `regressors` in each column, and in all columns together."""
    from scipy import stats

    design = [regressor[:, None] for regressor in regressors]
    unexplained = _last_effect(series, design)[1]
    correlation = _cautious_correlation(unexplained)
    effect, residual = _last_effect(
        _slow_coefficients(series, correlation),
        [_slow_coefficients(regressor, correlation) for regressor in design],
    )
    freedom = len(residual) - len(design)
    noise = np.sqrt(np.square(residual).sum(0) / freedom) + 1e-9
    each = 2 * stats.t.sf(np.abs(effect) / noise, freedom)
    scale = np.sqrt(np.square(_filtered(unexplained, correlation)).mean(0)) + 1e-9
    return each, _pooled_p_value(effect / scale, residual / scale, freedom)


def _last_effect(values: np.ndarray, design: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Least squares by Gram–Schmidt, since each column can have its own regressors.

    Returns the coefficient of the last regressor, made orthonormal, and the residual.
    """
    basis: list[np.ndarray] = []
    for regressor in design:
        for unit in basis:
            regressor = regressor - unit * (unit * regressor).sum(0)
        basis.append(regressor / np.linalg.norm(regressor, axis=0))
        effect = (values * basis[-1]).sum(0)
        values = values - basis[-1] * effect
    return effect, values


def _pooled_p_value(effects: np.ndarray, residual: np.ndarray, freedom: int) -> float:
    from scipy import stats

    gram = residual @ residual.T
    total = np.trace(gram) + 1e-18
    # Correlated columns count as fewer: tr(Σ)² / tr(Σ²), less what chance adds to the latter.
    overlap = (np.square(gram).sum() / total**2 * freedom - 1) / (freedom - 1)
    columns = 1 / np.clip(overlap, 1 / len(effects), 1)
    ratio = np.square(effects).sum() / (total / freedom)
    return float(stats.f.sf(ratio / POOLED_TOLERANCE, columns, columns * freedom))


def _cautious_correlation(residual: np.ndarray) -> np.ndarray:
    """Lag-one correlation, raised by its small-sample bias and one standard error."""
    count = len(residual)
    estimate = lag_one(residual)
    error = np.sqrt((1 - estimate**2) / count)
    # A column that falls short of the others by chance would be filtered too little.
    estimate = np.clip(np.median(estimate), estimate, estimate + 2 * error)
    raised = estimate + (2 + 5 * estimate) / count + error
    return np.clip(raised, -0.9, max(1 - 1 / (LONGEST_MEMORY * count), 0.8))


def _filtered(series: np.ndarray, correlation: np.ndarray) -> np.ndarray:
    """The Prais–Winsten transform, which turns a stationary AR(1) series into white noise."""
    first = series[:1] * np.sqrt(1 - correlation**2)
    return np.vstack([first, series[1:] - correlation * series[:-1]])


def _slow_coefficients(series: np.ndarray, correlation: np.ndarray) -> np.ndarray:
    from scipy import fft

    return fft.dct(_filtered(series, correlation), norm="ortho", axis=0)[:FREQUENCIES]
