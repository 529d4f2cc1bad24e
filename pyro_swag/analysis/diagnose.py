"""Whether a run's iterates are stationary and Gaussian, as SWAG assumes."""

from typing import Any

from ..core.moments import RunningMoments
from .iterates import advice
from .iterates.coverage import later_coverage, variance_captured
from .iterates.evidence import MIN_SNAPSHOTS, Evidence
from .iterates.record import Record, moments_of
from .iterates.report import Diagnosis, MixtureDiagnosis


def diagnose(source: Any) -> Diagnosis | MixtureDiagnosis:
    """Test the iterates that an `AutoSWAG` guide or a `SWAG` collector has recorded.

    The result prints as a table with advice. Its ``verdict`` is one of:

    - ``"gaussian"``: no test found a fault. That does not prove the posterior width right.
    - ``"non_gaussian"``: the iterates have two modes, skew or heavy tails.
    - ``"drifting"``: their mean or spread changes over the run.
    - ``"collapsed"``: they do not move, or have stopped.
    - ``"too_few"``: there are too few, or they are too correlated, to tell.

    A mixture is diagnosed member by member, and gets its worst member's verdict. The result is
    deterministic, and neither `source` nor any random state is changed.
    """
    if hasattr(source, "members"):
        return MixtureDiagnosis(tuple(_diagnose(moments_of(member)) for member in source.members))
    return _diagnose(moments_of(source))


def _diagnose(moments: RunningMoments | None) -> Diagnosis:
    count = 0 if moments is None else moments.count
    too_few = Diagnosis("too_few", "There is too little to test.", (advice.COLLECT_LONGER,), count)
    if moments is None or count < 2:
        return too_few
    record = Record.of(moments)
    moving = record.moving()
    if record.is_still() or not len(moving.coordinates):
        if not moments.trace.is_whole and _any_weight_moves(moments, record.eps):
            finding = "Some weights move, but too few of those in the trace."
            return Diagnosis("too_few", finding, (advice.UNTRACED,), count)
        finding = "The snapshots are identical up to rounding, so they have no spread."
        return Diagnosis("collapsed", finding, (advice.COLLAPSED,), count)
    if count < MIN_SNAPSHOTS:
        return too_few
    if record.is_still(3 * len(record.values) // 4):
        finding = "The iterates have stopped moving. Their spread is only the path to that point."
        return Diagnosis("collapsed", finding, (advice.COLLAPSED,), count)

    evidence = Evidence.of(moving)
    coverages = later_coverage(moving, evidence.directions.weights, moments.rank)
    coverage = float(coverages[: len(moving.coordinates)].mean())
    captured = variance_captured(moving, moments)
    finding, cures = advice.explain(evidence)
    if evidence.verdict in ("gaussian", "non_gaussian"):
        cures += advice.refinements(evidence, coverage, captured, moments.rank)
    return Diagnosis(
        evidence.verdict,
        finding,
        tuple(cures),
        count,
        p_values={
            "drift": evidence.drift.p_value,
            "modes": evidence.modes.p_value,
            "normality": evidence.normality.p_value,
        },
        coverage=coverage,
        variance_captured=captured,
        num_frozen=len(record.labels) - len(moving.labels),
        settled_from=evidence.settled_from if evidence.verdict == "drifting" else None,
        _evidence=evidence,
        _coverages=coverages,
    )


def _any_weight_moves(moments: RunningMoments, eps: float) -> bool:
    size = moments.mean.abs()
    return bool((moments.variance.sqrt() > 4 * eps * size.clamp_min(size.median())).any())
