"""The verdict that the tests of a run support, in plain words and with advice."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..core.moments import RunningMoments
from ..fitting.options import FitOptions
from .arviz_versions import bulk_ess
from .gaussianity import (
    Drift,
    Modes,
    Normality,
    check_normality,
    find_drift,
    find_modes,
    opening_transient,
)
from .trajectory import Directions, Record, decorrelated, lag_one, standardise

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


#: The share of a random walk's variance that a straight line explains, on average: 1/15 of 1/6.
_RANDOM_WALK_SHARE = 0.4
#: A linear or cosine decay to zero ends with far shorter steps than this share of the median one.
DECAYED_STEP = 1 / 3
#: The false-alarm rate for a trend in the steps' lengths. Five steps in order have p = 1/120.
DECAY_LEVEL = 0.01
_VERDICTS = {
    "none": "gaussian",
    "few": "too_few",
    "untraced": "too_few",
    "correlated": "too_few",
    "collapsed": "collapsed",
    "decayed": "collapsed",
    "drift": "drifting",
    "modes": "non_gaussian",
    "tails": "non_gaussian",
    "shape": "non_gaussian",
}


@dataclass(frozen=True)
class Finding:
    """The main fault of a run.

    Attributes:
        fault: Its name, by which advice is looked up.
        settled_from: A snapshot number from which on the fault is absent, if there is one.
    """

    fault: str
    text: str
    settled_from: int | None = None

    @property
    def verdict(self) -> str:
        return _VERDICTS[self.fault]


def why_untestable(moments: RunningMoments | None) -> Finding | None:
    """Why the tests cannot run on these snapshots, if they cannot."""
    too_few = Finding("few", "There are too few snapshots to test.")
    if moments is None or moments.count < 2:
        return too_few
    record = Record.of(moments)
    if record.is_still() or not len(record.moving().coordinates):
        if not moments.trace.is_whole and _any_weight_moves(moments, record.eps):
            return Finding("untraced", "Some weights move, but too few of those in the trace.")
        text = "The snapshots are identical up to rounding, so they have no spread."
        return Finding("collapsed", text)
    if (share := _decay(record.moving())) is not None:
        return Finding(
            "decayed",
            f"The steps between snapshots have shrunk to {share:.1%} of their usual length. The "
            "learning rate has decayed to nothing, or the gradients have. The spread is then only "
            "the path to the last point, and says little about which other weights would fit.",
        )
    if moments.count < MIN_SNAPSHOTS:
        return too_few
    if record.is_still(3 * len(record.values) // 4):
        text = "The iterates have stopped moving. Their spread is only the path to that point."
        return Finding("collapsed", text)
    return None


def _decay(record: Record) -> float | None:
    """The length of the last steps over the median one, if they have been shrinking to nothing."""
    from scipy import stats

    squares = np.square(np.diff(record.values, axis=0))
    lengths = np.sqrt((squares / squares.mean(0)).mean(1))
    last, usual = lengths[-math.ceil(len(lengths) / 10) :].mean(), np.median(lengths)
    if not last < DECAYED_STEP * usual:
        return None
    trend = stats.kendalltau(np.arange(len(lengths)), lengths, alternative="less")
    return float(last / usual) if trend.pvalue < DECAY_LEVEL else None


def explain(evidence: Evidence, is_network: bool) -> Finding:
    """The finding behind the tests' verdict."""
    verdict = evidence.verdict
    if verdict == "drifting":
        return _explain_drift(evidence, is_network)
    if verdict == "non_gaussian":
        has_modes = evidence.modes.p_value < LEVEL
        return _explain_modes(evidence) if has_modes else _explain_shape(evidence)
    if verdict == "too_few":
        slow = evidence.has_slow_direction
        return Finding(
            "correlated",
            f"The snapshots are so correlated{' along their leading direction' * slow} that they "
            f"are worth about {max(1, int(evidence.leading_ess if slow else evidence.ess))} "
            "independent ones, which is too few to judge.",
        )
    return Finding("none", "No drift, second mode, skew or heavy tail stands out from chance.")


def _explain_drift(evidence: Evidence, is_network: bool) -> Finding:
    drift, start = evidence.drift, evidence.settled_from
    if drift.kind == "spread":
        text = (
            f"The spread changes: in the second half of the run it is {drift.spread_ratio:.2g} "
            "times that in the first. A changing learning rate or batch size has this effect."
        )
        return Finding("drift", text, start)
    what = "keep moving one way" if drift.kind == "trend" else "were still settling at the start"
    text = (
        f"The iterates {what}, most clearly in {evidence.record.labels[drift.column]}. That "
        f"explains {drift.variance_share:.0%} of the variance of an average traced weight"
    )
    remainder = 1 - drift.variance_share
    if round(remainder, 2):
        text += f", and makes the Gaussian about {remainder**-0.5:.1f} times as wide"
    text += "."
    if is_network and start is None:
        text += (
            f" An aimless random walk would give {_RANDOM_WALK_SHARE:.0%}. Drift is normal for a "
            "neural network, and its size does not show whether the predictions suffer. It means "
            "that the Gaussian describes this stretch of training, so only held-out rows can "
            "justify its width."
        )
    return Finding("drift", text, start)


def _explain_modes(evidence: Evidence) -> Finding:
    modes = evidence.modes
    smaller = min(modes.upper.mean(), 1 - modes.upper.mean())
    text = (
        f"The iterates form separate clusters along {modes.direction}, one with "
        f"{smaller:.0%} of the snapshots. One Gaussian puts its mean between them."
    )
    jumps = modes.switches * evidence.record.stride
    return Finding("modes", text, int(jumps[0]) if len(jumps) == 1 else None)


def _explain_shape(evidence: Evidence) -> Finding:
    normality = evidence.normality
    worst = int(np.argmin(normality.p_values))
    skew, kurtosis = normality.skew[worst], normality.kurtosis[worst]
    where = (
        f" along {evidence.directions.labels[worst]} "
        f"(skew {skew:.2f}, excess kurtosis {kurtosis:.2f})"
    )
    if normality.p_values[worst] >= LEVEL:
        return Finding("tails", "Taken together, the weights have heavier tails than a Gaussian.")
    if kurtosis > max(2 * skew**2, 0) or kurtosis > 10:
        return Finding("tails", f"The iterates have heavy tails{where}.")
    if kurtosis < -abs(skew):
        return Finding("shape", f"The iterates are flat-topped or have two modes{where}.")
    return Finding("shape", f"The iterates are skewed{where}.")


def _any_weight_moves(moments: RunningMoments, eps: float) -> bool:
    size = moments.mean.abs()
    return bool((moments.variance.sqrt() > 4 * eps * size.clamp_min(size.median())).any())


#: A run with fewer snapshots is told that the tests find only gross faults.
SHORT_RUN = 100
#: Above this correlation of neighbours, the snapshots are worth under a third of their number.
HIGH_CORRELATION = 0.5
#: 95% intervals that hold less of the later iterates miss three times as often as they should.
LOW_COVERAGE = 0.85
#: Below this share, most of the variance lies outside the span of the stored deviations.
LOW_CAPTURE = 0.5

_COLLECT_LONGER = (
    f"Collect for longer. The tests need {MIN_SNAPSHOTS} snapshots, and find much more "
    f"with {SHORT_RUN}."
)
#: For a collector, whose user wrote the training loop.
_FOR_COLLECTORS = {
    "few": (_COLLECT_LONGER,),
    "untraced": (
        "Collect only the tensors that train, with params=[...], so that the trace falls on them.",
    ),
    "collapsed": (
        "Use minibatches, and hold the learning rate at a higher constant value while collecting. "
        "Check that the optimiser takes steps between snapshots.",
    ),
    "correlated": (
        "Collect for longer and less often, or raise the learning rate to move faster.",
    ),
    "decayed": (
        "In your next run, hold the learning rate constant while collecting, with swa_schedule().",
    ),
    "drift": (
        "Call tune() on validation rows, which matters most if the network overfits.",
        "Collect later only if the validation loss was still falling while you collected.",
    ),
    "modes": ("Lower the learning rate to stay in one mode, and cover several with MultiSWAG.",),
    "tails": ("Lower the learning rate, enlarge the batches or clip the gradients.",),
    "shape": ("Lower the learning rate. If the run visits several modes, use MultiSWAG.",),
}


def for_collector(finding: Finding, has_restarts: bool) -> list[str]:
    advice = list(_FOR_COLLECTORS.get(finding.fault, ()))
    if finding.fault in ("decayed", "drift") and not has_restarts:
        advice.append("Call explore(), whose restarts add the spread that one run cannot have.")
    start = finding.settled_from
    if start is not None and finding.fault == "drift":
        return [f"Collect later: from snapshot {start} on, no drift is found."]
    if start is not None:
        return [f"The run changed cluster once, at snapshot {start}. Collect later.", *advice]
    return advice


def for_guide(finding: Finding, options: FitOptions, is_network: bool) -> tuple[str, ...]:
    """A guide chooses its own rate unless it is given one, so only then is the rate blamed."""
    cures: dict[str, tuple[str, ...]] = {
        "collapsed": ("Give the data in minibatches, whose noise keeps the iterates moving.",)
    }
    if options.schedule is not None or options.optim is not None:
        cures["decayed"] = ("Hold the learning rate constant after the warm-up.",)
    if is_network:  # Its iterates are never Gaussian for long, so their shape calls for no action.
        cures["drift"] = ("Raise epochs only if that improves the score on held-out rows.",)
        return cures.get(finding.fault, ())
    longer = ("Raise num_snapshots or every, so that the snapshots cover a longer run.",)
    cures |= {"few": longer, "correlated": longer}
    cures["drift"] = ("Raise warmup_steps, so that the run settles before its first snapshot.",)
    if options.lr is not None or options.optim is not None:
        cures |= dict.fromkeys(("modes", "shape", "tails"), ("Lower the learning rate you set.",))
    return cures.get(finding.fault, ())


def refinements(
    count: int, lag_one: float, coverage: float, captured: float, rank: int
) -> list[str]:
    """Ways to improve a collector's run that has settled."""
    advice = []
    if count < SHORT_RUN:
        advice.append(f"Under {SHORT_RUN} snapshots show only gross faults. Collect more.")
    if lag_one > HIGH_CORRELATION:
        advice.append(
            f"Neighbouring snapshots have correlation {lag_one:.2f}, so the stored deviations "
            "repeat each other. Collect less often."
        )
    if coverage < LOW_COVERAGE:
        advice.append("Later iterates often leave the fitted intervals. Collect for longer.")
    if captured < LOW_CAPTURE:
        advice.append(
            f"Most of the variance lies outside the span of rank {rank}, where only the diagonal "
            "describes it. Raise the rank if correlations matter and memory allows."
        )
    return advice
