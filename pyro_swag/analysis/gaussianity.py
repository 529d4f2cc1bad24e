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

import math
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from scipy import fft, ndimage, signal, special, stats

from .trajectory import Directions, Record, lag_one, principal_axes, standardise

#: The false-alarm rate allowed to each of the three tests.
LEVEL = 0.002


@dataclass(frozen=True)
class Finding:
    """A fault of a run, if `p_value` is below `LEVEL`.

    Attributes:
        fault: Its name, by which the verdict and advice are looked up.
        p_value: Adjusted for all the directions that were tried.
        share: For a drift, the share of a column's variance that it explains, on average.
    """

    fault: str
    text: str
    p_value: float = 0.0
    share: float = math.nan


#: A linear or cosine decay to zero ends with far shorter steps than this share of the median one.
DECAYED_STEP = 1 / 3
#: The false-alarm rate for a trend in the steps' lengths. Five steps in order have p = 1/120.
DECAY_LEVEL = 0.01


def find_decay(record: Record) -> Finding | None:
    """Whether the steps between snapshots have been shrinking to nothing."""
    squares = np.square(np.diff(record.values, axis=0))
    lengths = np.sqrt((squares / squares.mean(0)).mean(1))
    last, usual = lengths[-math.ceil(len(lengths) / 10) :].mean(), np.median(lengths)
    if not last < DECAYED_STEP * usual:
        return None
    if not stats.kendalltau(range(len(lengths)), lengths, alternative="less").pvalue < DECAY_LEVEL:
        return None
    return Finding(
        "decayed",
        f"The steps between snapshots have shrunk to {last / usual:.1%} of their usual length. The "
        "learning rate has decayed to nothing, or the gradients have. The spread is then only the "
        "path to the last point, and says little about which other weights would fit.",
    )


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


def find_drift(record: Record, clusters: np.ndarray | None = None, shape_p: float = 1.0) -> Finding:
    """The strongest evidence against stationarity, in the record's own basis or a whitened one.

    Args:
        clusters: Marks some rows. A difference in mean between them and the others is not drift.
        shape_p: The p-value of the test of normality.
    """
    series, count = standardise(record.values), len(record.values)
    time = np.linspace(0, 1, count)
    shapes = [time, *(np.exp(-time / decay) for decay in TRANSIENTS)]
    given = [np.ones(count)] if clusters is None else [np.ones(count), clusters.astype(float)]
    bases = [_normal_scores(each) for each in (series, record.decorrelated()) if each is not None]

    def described(p_value: float, shape: np.ndarray, column: np.intp | int) -> Finding:
        share = float(np.square(standardise(shape) @ series / count).mean())
        what = "keep moving one way" if shape is time else "were still settling at the start"
        text = (
            f"The iterates {what}, most clearly in {record.labels[column]}. That explains "
            f"{share:.0%} of the variance of an average traced weight."
        )
        return Finding("drift", text, min(1.0, float(p_value)), share)

    found, tried = [], 2 * len(shapes) * len(bases) + 1
    for shape in shapes:
        tests = [_regress(scores, [*given, shape]) for scores in bases]
        p_value = min(min(each.min() * len(each), pooled) for each, pooled in tests)
        found.append(described(p_value * tried, shape, tests[0][0].argmin()))
    first, second = (half.std(0) for half in np.array_split(series, 2))
    ratio = np.median(second / np.maximum(first, 1e-12))
    if not 1 / SMALLEST_SPREAD_CHANGE < ratio < SMALLEST_SPREAD_CHANGE:
        radius = _normal_scores(np.square(bases[0]).mean(1, keepdims=True))
        text = (
            f"The spread changes: in the second half of the run it is {ratio:.2g} times that in "
            "the first. A changing learning rate or batch size has this effect."
        )
        p_value = _regress(radius, [*given, time])[0][0] * tried
        found.append(replace(described(p_value, time, 0), text=text))
    strongest = min(found, key=lambda finding: finding.p_value)
    # Ranks hide a transient of a few snapshots, which then passes for a heavy tail.
    is_hidden = shape_p < LEVEL <= strongest.p_value and clusters is None
    if is_hidden and not np.square(series).sum(1).argmax():
        return described(shape_p, series @ series[0], np.abs(series[0]).argmax())
    return strongest


def _normal_scores(series: np.ndarray) -> np.ndarray:
    return special.ndtri((stats.rankdata(series, axis=0) - 0.375) / (len(series) + 0.25))


def _regress(series: np.ndarray, regressors: list[np.ndarray]) -> tuple[np.ndarray, float]:
    """P-values for the last of `regressors` in each column, and in all columns together."""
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
    return fft.dct(_filtered(series, correlation), norm="ortho", axis=0)[:FREQUENCIES]


#: Snapshots in the moving average that brings out clusters with rare switches between them.
SMOOTHING = 5
#: Fewer snapshots than this share, after a jump, are outliers and not a mode.
SMALLEST_MODE_SHARE = 0.05
#: The slowest directions that are tried for clusters, and the steps of the search for others.
NUM_SLOW, SEARCH_STEPS = 2, 20


def find_modes(directions: Directions, white: np.ndarray | None) -> tuple[Finding, np.ndarray]:
    """The clearest split of the snapshots in two, and which of them lie on its upper side.

    It looks along `directions`, and searches the decorrelated iterates `white` for better ones.
    """
    series, labels = directions.series, directions.labels
    likely = np.array([label.endswith("principal direction 1") for label in labels])
    if white is not None:
        # Where steps are white, the widest directions are the slowest: rare switches lie there.
        slow = white @ principal_axes(white)[:, :NUM_SLOW]
        series, labels = np.hstack([series, slow]), [*labels, *["a slow direction"] * len(slow.T)]
        likely = np.r_[likely, [True] * len(slow.T)]
    # Folded about the median, three clusters become two.
    folded = np.abs(series - np.median(series, axis=0))[:, likely]
    labels = [*labels, *compress(labels, likely)]
    series, likely = np.hstack([series, folded]), np.r_[likely, likely[likely]]
    # Between rare switches, a moving average removes noise and keeps the gap.
    series = np.hstack([series, ndimage.uniform_filter1d(series, SMOOTHING, axis=0)])
    p_values, cuts = _valleys(series)
    # The likeliest directions, all the others and the search share the false alarms equally.
    p_values *= 3 * 2 * np.tile(np.where(likely, likely.sum(), len(likely)), 2)
    best = int(p_values.argmin())
    found = [(p_values[best], labels[best % len(labels)], series[:, best] > cuts[best])]
    if white is not None and "principal" in directions.kinds:
        found.append(_searched(white, directions.series[:, directions.kinds == "principal"]))
    p_value, label, upper = min(found, key=lambda split: split[0])
    text = (
        f"The iterates form separate clusters along {label}, one with "
        f"{min(upper.mean(), 1 - upper.mean()):.0%} of the snapshots. One Gaussian puts its mean "
        "between them."
    )
    return Finding("modes", text, min(1.0, float(p_value))), upper


def _searched(centred: np.ndarray, starts: np.ndarray) -> tuple[float, str, np.ndarray]:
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
    return 3 * p_value, "a combination of weights", series[:, 0] > cut


def _valleys(series: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split each column by two-means. Returns the p-values of the gaps, and their midpoints."""
    count, size = series.shape
    mean = series.mean(0)
    below = np.arange(1, count)[:, None]
    sums = np.sort(series - mean, axis=0).cumsum(0)[:-1]
    cut = (sums**2 / (below * (count - below))).argmax(0)
    total = sums[cut, np.arange(size)]
    low, high = mean + total / (cut + 1), mean - total / (count - cut - 1)
    middle = (low + high) / 2
    reach = (high - low) / 5
    at_low, between, at_high = ((np.abs(series - at) < reach).sum(0) for at in (low, middle, high))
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


def check_shape(directions: Directions, size: int) -> tuple[Finding, dict[str, np.ndarray]]:
    """The test of normality, and each direction's figures. The first `size` are also pooled."""
    series = directions.series
    skew, kurtosis = stats.skew(series), stats.kurtosis(series)
    skew_z, kurtosis_z = stats.skewtest(series).statistic, stats.kurtosistest(series).statistic
    # The transform has a pole near a sine wave's kurtosis, which no correction could shrink.
    bounded = np.abs(np.fmin(np.abs(kurtosis_z), -3 * kurtosis * np.sqrt(len(series) / 24)))
    is_light = (kurtosis < -1) | (kurtosis_z < 0)
    kurtosis_z = np.where(is_light, -bounded / LIGHT_TAIL_SLACK, kurtosis_z / HEAVY_TAIL_SLACK)
    correlation = signal.fftconvolve(series, series[::-1], axes=0)[len(series) :] / len(series)
    squared = correlation**2
    skew_z /= np.sqrt(np.maximum(1 + 2 * (squared * correlation).sum(0), 1))
    kurtosis_z /= np.sqrt(1 + 2 * (squared**2).sum(0))
    largest = np.fmax(np.abs(skew_z), np.abs(kurtosis_z))
    p_values = np.minimum(2 * stats.norm.sf(largest) * 2 * len(largest), 1)
    worst = int(p_values.argmin())
    text = (
        f"The iterates are not Gaussian along {directions.labels[worst]}, where their skew is "
        f"{skew[worst]:.2f} and their excess kurtosis {kurtosis[worst]:.2f}."
    )
    # The joint test, for heavy tails too slight to show in one column, gets a fifth of the alarms.
    found = [(p_values[worst] / 0.8, text)]
    if kurtosis[:size].mean() > SMALLEST_POOLED_KURTOSIS:
        # The kurtoses of two Gaussian columns with correlation r have correlation r⁴.
        between = series[:, :size].T @ series[:, :size] / len(series)
        together = stats.norm.sf(kurtosis_z[:size].sum() / np.sqrt((between**4).sum()))
        found.append((together / 0.2, "Together, the weights have heavier tails than a Gaussian."))
    p_value, text = min(found)
    finding = Finding("shape", text, min(1.0, float(p_value)))
    return finding, {"skew": skew, "kurtosis": kurtosis, "normality_p": p_values}
