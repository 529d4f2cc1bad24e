"""All the tests of one run, and the verdict that they support."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..arviz_versions import bulk_ess
from .directions import Directions, decorrelated, lag_one, standardise
from .drift import Drift, find_drift, opening_transient
from .modes import Modes, find_modes
from .normality import Normality, check_normality
from .record import Record

#: The false-alarm rate allowed to each of the three tests: drift, modes and shape.
LEVEL = 0.002
#: SciPy's kurtosis test is not valid for fewer snapshots.
MIN_SNAPSHOTS = 20
#: Snapshots that are worth fewer independent ones show nothing about their shape.
MIN_ESS = 8
#: A leading direction counts as slow if its effective sample size is this many times below the
#: typical one. The slowest of many directions is several times slower by chance.
SLOW_DIRECTION_RATIO = 10
#: The p-value that the end of a run must reach to count as settled. A shorter run hides more
#: drift, so it has to pass by a wide margin.
SETTLED_LEVEL = 0.05


@dataclass(frozen=True)
class Evidence:
    """Test results for a record with no frozen column and at least `MIN_SNAPSHOTS` rows.

    Attributes:
        lag_one: The median lag-one autocorrelation of the columns, corrected for bias.
        leading_ess: The least effective sample size of the first principal directions.
    """

    record: Record
    directions: Directions
    drift: Drift
    modes: Modes
    normality: Normality
    lag_one: float
    leading_ess: float

    @classmethod
    def of(cls, record: Record) -> "Evidence":
        directions = Directions.of(record)
        series, white = directions.series, decorrelated(record)
        is_traced = np.arange(series.shape[1]) < len(record.labels)
        normality = check_normality(series, is_traced, white)
        modes = find_modes(directions, white)
        # A few switches look like a trend, so only movement within the clusters counts.
        clusters = modes.upper if modes.p_value < LEVEL else None
        drift = find_drift(series[:, is_traced], white, clusters)
        if normality.p_value < LEVEL <= drift.p_value and _only_start_is_outlying(record):
            # Ranks hide a transient of a few snapshots, which then passes for a heavy tail.
            drift = opening_transient(series[:, is_traced], normality.p_value)
        correlation = float(np.median(lag_one(series[:, is_traced])))
        correlation = float(np.clip(correlation + (1 + 3 * correlation) / len(series), -0.99, 0.99))
        leading = series[:, directions.leading]
        # Either estimate alone comes out far too low now and then.
        both = np.maximum(bulk_ess(leading), _autoregressive_ess(len(series), lag_one(leading)) / 2)
        leading_ess = float(both.min(initial=len(series)))
        return cls(record, directions, drift, modes, normality, correlation, leading_ess)

    @property
    def ess(self) -> float:
        """A typical effective sample size. On short runs this is steadier than ArviZ's."""
        return float(_autoregressive_ess(len(self.record.values), self.lag_one))

    @property
    def has_slow_direction(self) -> bool:
        """Whether a leading direction is barely explored, and far slower than chance makes it."""
        return self.leading_ess < min(MIN_ESS, self.ess / SLOW_DIRECTION_RATIO)

    @cached_property
    def settled_from(self) -> int | None:
        """A snapshot number after which a drifting run shows no drift, if there is one."""
        values = self.record.values
        for start in (len(values) // 10, len(values) // 4, len(values) // 2):
            rest = replace(self.record, values=values[start:]).moving()
            if len(rest.values) < 2 * MIN_SNAPSHOTS or not rest.labels:
                break
            drift = find_drift(standardise(rest.values), decorrelated(rest))
            if drift.p_value > SETTLED_LEVEL:
                return start * self.record.stride
        return None

    @property
    def verdict(self) -> str:
        """Drift comes first, since it also distorts the shape."""
        if self.drift.p_value < LEVEL:
            return "drifting"
        if self.modes.p_value < LEVEL:
            return "non_gaussian"
        if self.ess < MIN_ESS:
            return "too_few"
        if self.normality.p_value < LEVEL:
            return "non_gaussian"
        return "too_few" if self.has_slow_direction else "gaussian"


def _autoregressive_ess(count: int, correlation: np.ndarray | float) -> np.ndarray:
    positive = np.maximum(correlation, 0)
    return count * (1 - positive) / (1 + positive)


def _only_start_is_outlying(record: Record) -> bool:
    if np.square(standardise(record.values)).sum(1).argmax():
        return False
    rest = replace(record, values=record.values[len(record.values) // 10 :]).moving()
    if not rest.labels:
        return True
    everything = np.ones(len(rest.labels), bool)
    return check_normality(standardise(rest.values), everything).p_value >= LEVEL
