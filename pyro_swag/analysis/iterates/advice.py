"""What the tests found and what to do about it, in plain words."""

import numpy as np

from .evidence import LEVEL, MIN_SNAPSHOTS, Evidence

CAVEAT = (
    "Gaussian iterates do not prove a correct posterior width: their spread is set by the "
    "learning rate and batch size. Check the width on held-out data, with tune() for a network, "
    "or keep AutoSWAG's calibration on."
)
COLLECT_LONGER = (
    f"Collect for longer. The tests need {MIN_SNAPSHOTS} snapshots, and find much more with 100."
)
COLLAPSED = (
    "Use minibatches, and hold the learning rate at a higher constant value while collecting. "
    "Check that the optimiser takes steps between snapshots. A calibrated AutoSWAG guide takes "
    "its width from gradients, and can be sound all the same."
)
UNTRACED = (
    "Collect only the tensors that train, with params=[...], so that the trace falls on them."
)

_SHORT_RUN = 100
_HIGH_CORRELATION = 0.5
_LOW_COVERAGE = 0.85
_LOW_CAPTURE = 0.5


def explain(evidence: Evidence) -> tuple[str, list[str]]:
    """The finding behind the verdict, and its cures."""
    verdict = evidence.verdict
    if verdict == "drifting":
        return _explain_drift(evidence)
    if verdict == "non_gaussian":
        has_modes = evidence.modes.p_value < LEVEL
        return _explain_modes(evidence) if has_modes else _explain_shape(evidence)
    if verdict == "too_few":
        slow = evidence.has_slow_direction
        return (
            f"The snapshots are so correlated{' along their leading direction' * slow} that they "
            f"are worth about {max(1, int(evidence.leading_ess if slow else evidence.ess))} "
            "independent ones, which is too few to judge.",
            ["Collect for longer and less often, or raise the learning rate to move faster."],
        )
    finding = "No drift, second mode, skew or heavy tail stands out from chance."
    if len(evidence.record.values) < _SHORT_RUN:
        return finding, [f"Under {_SHORT_RUN} snapshots show only gross faults. Collect more."]
    return finding, []


def refinements(evidence: Evidence, coverage: float, captured: float, rank: int) -> list[str]:
    """Ways to improve a run that has settled."""
    advice = []
    if evidence.lag_one > _HIGH_CORRELATION:
        advice.append(
            f"Neighbouring snapshots have correlation {evidence.lag_one:.2f}, so the stored "
            "deviations repeat each other. Collect less often."
        )
    if coverage < _LOW_COVERAGE:
        advice.append("Later iterates often leave the fitted intervals. Collect for longer.")
    if captured < _LOW_CAPTURE:
        advice.append(
            f"Most of the variance lies outside the span of rank {rank}, where only the diagonal "
            "describes it. Raise the rank if correlations matter and memory allows."
        )
    return advice


def _explain_drift(evidence: Evidence) -> tuple[str, list[str]]:
    drift = evidence.drift
    if drift.kind == "spread":
        return (
            f"The spread changes: in the second half it is {drift.spread_ratio:.2g} times that in "
            "the first.",
            ["Hold the learning rate and batch size constant while collecting, or collect later."],
        )
    what = "keep moving one way" if drift.kind == "trend" else "were still settling at the start"
    finding = (
        f"The iterates {what}, most clearly in {evidence.record.labels[drift.column]}. That "
        f"explains {drift.variance_share:.0%} of the variance of an average traced weight."
    )
    start = evidence.settled_from
    if start is not None:
        return finding, [f"Collect later: from snapshot {start} on, no drift is found."]
    return finding, [
        "Collect later, once the weights have settled, or for longer and less often. A higher "
        "learning rate or weight decay makes them settle sooner.",
        "A deep network may never settle. Its Gaussian then describes this stretch of the path: "
        "choose the scale with tune(), and use MultiSWAG to cover more.",
    ]


def _explain_modes(evidence: Evidence) -> tuple[str, list[str]]:
    modes = evidence.modes
    smaller = min(modes.upper.mean(), 1 - modes.upper.mean())
    finding = (
        f"The iterates form separate clusters along {modes.direction}, one with "
        f"{smaller:.0%} of the snapshots. One Gaussian puts its mean between them."
    )
    advice = ["Lower the learning rate to stay in one mode, and cover several with MultiSWAG."]
    if len(modes.switches) == 1:
        jump = modes.switches[0] * evidence.record.stride
        advice.insert(0, f"The run changed cluster once, at snapshot {jump}. Collect later.")
    return finding, advice


def _explain_shape(evidence: Evidence) -> tuple[str, list[str]]:
    normality = evidence.normality
    worst = int(np.argmin(normality.p_values))
    skew, kurtosis = normality.skew[worst], normality.kurtosis[worst]
    where = (
        f" along {evidence.directions.labels[worst]} "
        f"(skew {skew:.2f}, excess kurtosis {kurtosis:.2f})"
    )
    tails = "Lower the learning rate, enlarge the batches or clip the gradients."
    modes = "Lower the learning rate. If the run visits several modes, use MultiSWAG."
    if normality.p_values[worst] >= LEVEL:
        return "Taken together, the weights have heavier tails than a Gaussian.", [tails]
    if kurtosis > max(2 * skew**2, 0) or kurtosis > 10:
        return f"The iterates have heavy tails{where}.", [tails]
    if kurtosis < -abs(skew):
        return f"The iterates are flat-topped, oscillating or in two modes{where}.", [modes]
    return f"The iterates are skewed{where}.", [modes]
