"""D'Agostino's tests of skew and kurtosis, for autocorrelated series.

For a Gaussian process with autocorrelation ρ, the variance of the sample skew grows by the sum
of ρ³ over all lags, and that of the kurtosis by the sum of ρ⁴ (Lobato and Velasco, 2004).
"""

from dataclasses import dataclass

import numpy as np

from ..arviz_versions import autocorrelation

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
