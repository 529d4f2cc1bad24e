"""A test for two separate clusters, however seldom the run passes between them.

Moment tests lose their power when switches are rare, since the run then has few effective
snapshots. This one looks for a valley: a density with one mode, a steady trend's included, is at
least as high midway between two points as at the lower of them. A slow Gaussian path can leave a
valley by chance, so it counts only if it is too empty for that, or is crossed by jumps too long.
"""

from dataclasses import dataclass
from itertools import compress

import numpy as np

from .directions import Directions, principal_axes, standardise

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
