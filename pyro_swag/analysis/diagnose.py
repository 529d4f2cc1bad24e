"""Whether a guide can be trusted, and whether a run's iterates are as SWAG assumes."""

import math
from dataclasses import replace
from typing import Any

from ..core.moments import RunningMoments
from ..guides.auto_swag import AutoSWAG
from ..guides.corrected import CorrectedGuide
from .iterates import advice
from .iterates.coverage import later_coverage, variance_captured
from .iterates.evidence import Evidence
from .iterates.findings import Finding, explain, why_untestable
from .iterates.record import Record, moments_of
from .iterates.report import Diagnosis, MixtureDiagnosis
from .trust import trust_in_chains, trust_in_gaussian, uses_iterates


def diagnose(source: Any) -> Diagnosis | MixtureDiagnosis:
    """Say whether a guide can be trusted, and test the iterates of a guide or a collector.

    The result prints as a short report with advice. For a guide, read ``trusted`` first: it is
    True, False, or None if nothing has checked the error bars. ``verdict`` describes only the
    iterates, and is one of:

    - ``"gaussian"``: no test found a fault. That does not prove the posterior width right.
    - ``"non_gaussian"``: the iterates have two modes, skew or heavy tails.
    - ``"drifting"``: their mean or spread changes over the run, as a neural network's does.
    - ``"collapsed"``: they do not move, or have stopped.
    - ``"too_few"``: there are too few, or they are too correlated, to tell.

    A mixture is diagnosed member by member, and gets its worst member's verdict. The result is
    deterministic, and neither `source` nor any random state is changed.
    """
    if hasattr(source, "members"):
        return MixtureDiagnosis(tuple(map(_diagnose_one, source.members)))
    return _diagnose_one(source)


def _diagnose_one(source: Any) -> Diagnosis:
    if isinstance(source, CorrectedGuide):
        trust = trust_in_chains(source.report)
        return Diagnosis(
            "too_few",
            "A corrected guide holds draws from Markov chains, and no iterates.",
            trust.advice,
            num_snapshots=0,
            trusted=trust.trusted,
            trust=trust.reason,
            iterates_used=False,
        )
    moments = moments_of(source)
    if isinstance(source, AutoSWAG):
        return _diagnose_guide(source, moments)
    finding, diagnosis = _test_iterates(moments, is_network=True)
    cures = advice.for_collector(finding)
    if moments and diagnosis.verdict in ("gaussian", "non_gaussian"):
        assert diagnosis._evidence is not None
        measures = diagnosis._evidence.lag_one, diagnosis.coverage, diagnosis.variance_captured
        cures += advice.refinements(moments.count, *measures, moments.rank)
    return replace(diagnosis, advice=tuple(cures))


def _diagnose_guide(guide: AutoSWAG, moments: RunningMoments | None) -> Diagnosis:
    report = guide.report
    is_network = report is not None and report.recipe == "network"
    finding, diagnosis = _test_iterates(moments, is_network)
    trust, is_used = trust_in_gaussian(report, guide.num_snapshots), uses_iterates(guide)
    cures = list(trust.advice)
    if report is not None and not report.interrupted and is_used:
        if is_network:
            cures += advice.for_network_guide(finding)
        elif report.recipe == "statistical":
            cures += advice.for_statistical_guide(finding, guide.options)
    return replace(
        diagnosis,
        advice=tuple(cures),
        trusted=trust.trusted,
        trust=trust.reason,
        iterates_used=is_used,
    )


def _test_iterates(moments: RunningMoments | None, is_network: bool) -> tuple[Finding, Diagnosis]:
    """The main fault, and a diagnosis that has no advice yet."""
    if finding := why_untestable(moments):
        count = 0 if moments is None else moments.count
        return finding, Diagnosis(finding.verdict, finding.text, (), count)
    assert moments is not None
    record = Record.of(moments)
    moving = record.moving()
    evidence = Evidence.of(moving)
    coverages = later_coverage(moving, evidence.directions.weights, moments.rank)
    finding = explain(evidence, is_network)
    is_drifting = finding.fault == "drift"
    return finding, Diagnosis(
        finding.verdict,
        finding.text,
        (),
        moments.count,
        p_values={
            "drift": evidence.drift.p_value,
            "modes": evidence.modes.p_value,
            "normality": evidence.normality.p_value,
        },
        coverage=float(coverages[: len(moving.coordinates)].mean()),
        variance_captured=variance_captured(moving, moments),
        num_frozen=len(record.labels) - len(moving.labels),
        settled_from=finding.settled_from if is_drifting else None,
        drift_share=evidence.drift.variance_share if is_drifting else math.nan,
        _evidence=evidence,
        _coverages=coverages,
    )
