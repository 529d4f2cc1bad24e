"""What the tests found in the iterates, in plain words."""

from dataclasses import dataclass

import numpy as np

from ...core.moments import RunningMoments
from .evidence import LEVEL, MIN_SNAPSHOTS, Evidence
from .record import Record

#: The share of a random walk's variance that a straight line explains, on average: 1/15 of 1/6.
_RANDOM_WALK_SHARE = 0.4
_VERDICTS = {
    "none": "gaussian",
    "few": "too_few",
    "untraced": "too_few",
    "correlated": "too_few",
    "collapsed": "collapsed",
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
    if moments.count < MIN_SNAPSHOTS:
        return too_few
    if record.is_still(3 * len(record.values) // 4):
        text = "The iterates have stopped moving. Their spread is only the path to that point."
        return Finding("collapsed", text)
    return None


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
