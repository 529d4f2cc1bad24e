"""Three tests of whether a run is stationary and Gaussian, all allowing for autocorrelation.

Drift. Each column is rank-normalised, so outliers do not count, and filtered by its own AR(1) fit.
Its slowest cosine coefficients are then nearly independent and equally variable if it is stationary
(Müller and Watson's low-frequency method). A drift of known shape is a regression on those
coefficients, with a t test for each column and an F test for all together.

Modes. Moment tests lose their power when switches are rare, so this one looks for a valley: a
density with one mode, a steady trend's included, is at least as high midway between two points as
at the lower of them. A slow Gaussian path can leave a valley by chance, so it counts only if it is
too empty for that, or is crossed by jumps too long.

Normality. D'Agostino's tests of skew and kurtosis. For a Gaussian process with autocorrelation ρ,
the variance of the sample skew grows by the sum of ρ³ over all lags, and that of the kurtosis by
the sum of ρ⁴ (Lobato and Velasco, 2004).
"""

from dataclasses import dataclass
from itertools import compress

import numpy as np

from .arviz_versions import autocorrelation
from .trajectory import Directions, lag_one, principal_axes, standardise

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


#: Snapshots in the moving average that brings out clusters with rare switches between them.
SMOOTHING = 5
#: Fewer snapshots than this share, after a jump, are outliers and not a mode.
SMALLEST_MODE_SHARE = 0.05
#: The slowest directions that are tried for clusters, and the steps of the search for others.
NUM_SLOW, SEARCH_STEPS = 2, 20


@dataclass(frozen=True)
class Modes:
    """The clearest split of the snapshots in two.

    Attributes:
        p_value: Adjusted for the number of directions.
        direction: The label of the direction that shows it.
        upper: Which snapshots lie in the upper cluster.
    """

    p_value: float
    direction: str
    upper: np.ndarray

    @property
    def switches(self) -> np.ndarray:
        """The rows at which the run enters the other cluster."""
        return np.flatnonzero(np.diff(self.upper)) + 1


def find_modes(directions: Directions, decorrelated: np.ndarray | None = None) -> Modes:
    """Look along `directions`, and search the `decorrelated` iterates for better ones."""
    from scipy.ndimage import uniform_filter1d

    series, labels, likely = directions.series, directions.labels, directions.leading
    if decorrelated is not None:
        # Where steps are white, the widest directions are the slowest: rare switches lie there.
        axes = principal_axes(decorrelated, np.zeros(decorrelated.shape[1]))[:, :NUM_SLOW]
        series = np.hstack([series, decorrelated @ axes])
        labels = [*labels, *["a slow direction"] * axes.shape[1]]
        likely = np.r_[likely, [True] * axes.shape[1]]
    # Folded about the median, three clusters become two.
    folded = np.abs(series - np.median(series, axis=0))[:, likely]
    labels = [*labels, *compress(labels, likely)]
    series, likely = np.hstack([series, folded]), np.r_[likely, likely[likely]]
    # Between rare switches, a moving average removes noise and keeps the gap.
    series = np.hstack([series, uniform_filter1d(series, SMOOTHING, axis=0)])
    p_values, cuts = _valleys(series)
    # The likeliest directions, all the others and the search share the false alarms equally.
    p_values *= 3 * 2 * np.tile(np.where(likely, likely.sum(), len(likely)), 2)
    best = int(p_values.argmin())
    upper = series[:, best] > cuts[best]
    found = [Modes(min(1.0, float(p_values[best])), labels[best % len(labels)], upper)]
    if decorrelated is not None and "principal" in directions.kinds:
        found.append(_searched(decorrelated, directions.series[:, directions.kinds == "principal"]))
    return min(found, key=lambda modes: modes.p_value)


def _searched(centred: np.ndarray, starts: np.ndarray) -> Modes:
    """Refine splits by linear discriminants, and test the best on snapshots that it never saw."""
    seen = 3 * len(centred) // 4
    basis, triangle = np.linalg.qr(centred[:seen] - centred[:seen].mean(0))
    scores = starts[:seen]
    for _ in range(SEARCH_STEPS):
        sides = np.tanh(2 * standardise(scores))
        fit = basis.T @ sides
        # Leaving out each snapshot's own vote keeps a wrong side from confirming itself.
        scores = basis @ fit - np.square(basis).sum(1, keepdims=True) * sides
    best = np.abs(standardise(scores)).mean(0).argmax()
    series = centred @ np.linalg.lstsq(triangle, fit[:, [best]], rcond=None)[0]
    (p_value,), (cut,) = _valleys(series[seen:])
    return Modes(min(1.0, 3 * float(p_value)), "a combination of weights", series[:, 0] > cut)


def _valleys(series: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split each column by two-means. Returns the p-values of the gaps, and their midpoints."""
    from scipy import special

    count, size = series.shape
    mean = series.mean(0)
    below = np.arange(1, count)[:, None]
    sums = np.sort(series - mean, axis=0).cumsum(0)[:-1]
    cut = (sums**2 / (below * (count - below))).argmax(0)
    total = sums[cut, np.arange(size)]
    low, high = mean + total / (cut + 1), mean - total / (count - cut - 1)
    middle = (low + high) / 2
    at_low, between, at_high = (
        (np.abs(series - centre) < (high - low) / 5).sum(0) for centre in (low, middle, high)
    )
    peak = np.minimum(at_low, at_high)
    upper = series > middle
    squared_steps = np.diff(series, axis=0) ** 2
    crosses = upper[1:] != upper[:-1]
    crossings = crosses.sum(0)
    tiny = np.finfo(float).tiny

    # Steps across the cut are left out: the residual jumps there, however smooth the path is.
    staying = (squared_steps * ~crosses).sum(0) / np.maximum(count - 1 - crossings, 1)
    variance = (series - np.where(upper, high, low)).var(0)
    correlation = 1 - staying / np.maximum(2 * variance, tiny)
    # Counts in a window follow the squared residual, whose correlation is the square of its own.
    memory = np.where(staying > 0, correlation.clip(0) ** 2, 0)
    worth = (1 - memory) / (1 + memory)
    by_counts = special.betainc(peak * worth + 1e-9, between * worth + 1, 0.5)

    # A Gaussian path's step across a level is Rayleigh at most, with twice the usual mean square.
    jumps = (squared_steps * crosses).sum(0) / np.maximum(2 * squared_steps.mean(0), tiny)
    by_jumps = special.gammaincc(np.maximum(crossings, 1), jumps)
    by_jumps[peak < max(5, SMALLEST_MODE_SHARE * count)] = 1
    return np.where(between < peak / 2, 2 * np.minimum(by_counts, by_jumps), 1.0), middle


#: Hundreds of pooled columns would detect an excess kurtosis too small to matter.
SMALLEST_POOLED_KURTOSIS = 0.2
#: On Gaussian samples of 100 to 400, the far tails of the kurtosis test are this much too long.
LIGHT_TAIL_SLACK, HEAVY_TAIL_SLACK = 1.15, 1.04


@dataclass(frozen=True)
class Normality:
    """The shape of each column, and the evidence that any is not Gaussian.

    Attributes:
        kurtosis: Excess kurtosis, which is zero for a Gaussian.
        p_values: For each column, adjusted for the number of columns.
        p_value: For all of them, and for heavy tails too slight to show in any one.
    """

    skew: np.ndarray
    kurtosis: np.ndarray
    p_values: np.ndarray
    p_value: float


def check_normality(
    series: np.ndarray, pooled: np.ndarray, decorrelated: np.ndarray | None = None
) -> Normality:
    """Test standardised `series`. The mask `pooled` picks columns to also test together."""
    from scipy import stats

    kurtosis = stats.kurtosis(series, axis=0)
    skew_z, kurtosis_z = stats.skewtest(series).statistic, stats.kurtosistest(series).statistic
    # The transform has a pole near a sine wave's kurtosis, which no correction could shrink.
    bounded = np.fmin(np.abs(kurtosis_z), -3 * kurtosis * np.sqrt(len(series) / 24))
    is_light = (kurtosis < -1) | (kurtosis_z < 0)
    kurtosis_z = np.where(
        is_light,
        -np.abs(bounded) / LIGHT_TAIL_SLACK,
        kurtosis_z / HEAVY_TAIL_SLACK,
    )
    correlation = autocorrelation(series)[1:]
    squared = correlation**2
    skew_z /= np.sqrt(np.maximum(1 + 2 * (squared * correlation).sum(0), 1))
    kurtosis_z /= np.sqrt(1 + 2 * (squared**2).sum(0))
    tests = 2 * series.shape[1]
    largest = np.fmax(np.abs(skew_z), np.abs(kurtosis_z))
    p_values = np.minimum(2 * stats.norm.sf(largest) * tests, 1)

    together = 1.0
    if kurtosis[pooled].mean() > SMALLEST_POOLED_KURTOSIS:
        # The kurtoses of two Gaussian columns with correlation r have correlation r⁴.
        between = series[:, pooled].T @ series[:, pooled] / len(series)
        together = stats.norm.sf(kurtosis_z[pooled].sum() / np.sqrt((between**4).sum()))
    outlying = 1.0 if decorrelated is None else _outlier_p_value(decorrelated)
    # The two joint tests get a tenth of the false alarms each.
    p_value = min(p_values.min() / 0.8, together / 0.1, outlying / 0.1, 1.0)
    return Normality(stats.skew(series, axis=0), kurtosis, p_values, float(p_value))


def _outlier_p_value(centred: np.ndarray) -> float:
    """Wilks's test of the largest Mahalanobis distance, for tails along no tested direction."""
    from scipy import stats

    count, size = centred.shape
    leverage = np.square(np.linalg.qr(centred).Q).sum(1).max() * count / (count - 1)
    return float(count * stats.beta.sf(leverage, size / 2, (count - size - 1) / 2))
