"""Whether a guide can be trusted, and whether a run's iterates are as SWAG assumes."""

import html
import math
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ..core.moments import RunningMoments
from ..guides.auto_swag import AutoSWAG
from ..guides.corrected import CorrectedGuide
from .arviz_versions import autocorrelation, bulk_ess, split_rhat
from .findings import Evidence, Finding, explain, why_untestable, for_collector, for_network_guide, for_statistical_guide, refinements
from .trajectory import Record, later_coverage, moments_of, variance_captured
from .trust import trust_in_chains, trust_in_gaussian, uses_iterates

if TYPE_CHECKING:
    import pandas

#: A part of a printed report: "heading", "text", "list" or "table", and its content.
Block = tuple[str, Any]

_COLUMNS = ["kind", "r_hat", "ess", "lag_one", "skew", "kurtosis", "normality_p", "coverage"]
_WORST_FIRST = ("collapsed", "drifting", "non_gaussian", "too_few", "gaussian")
_WIDTH = 88
_QUESTION = "Can this guide be trusted?"
_CAVEAT = (
    "Gaussian iterates do not prove a correct posterior width, because the learning rate and the "
    "batch size set their spread. Only held-out data can check it, as tune() does."
)
_UNUSED = (
    "The guide's width does not come from SGD's iterates, so their shape and drift say nothing "
    "about its error bars."
)


@dataclass(frozen=True, repr=False, eq=False)
class Diagnosis:
    """What `diagnose` found. Print it, or leave it last in a notebook cell.

    Attributes:
        trusted: Whether a guide's error bars can be trusted. It is None if nothing has checked
            them, and so for every network.
        trust: That answer in words, with its grounds. It is empty for a collector.
        iterates_used: False if the width came from gradients or from Markov chains. Then
            `verdict` and the statistics below have no bearing on the guide.
        verdict: What the iterates are: ``"gaussian"``, ``"non_gaussian"``, ``"drifting"``,
            ``"collapsed"`` or ``"too_few"``.
        finding: The reason for the verdict.
        advice: What to try next.
        p_values: Of the ``"drift"``, ``"modes"`` and ``"normality"`` tests, each adjusted for
            the number of directions. Empty where nothing could be tested.
        coverage: The share of the second half's traced weights inside the 95% intervals of SWAG
            fitted to the first half, or NaN.
        variance_captured: The share of the traced weights' variance that lies in the span of the
            stored deviations, or NaN.
        num_frozen: How many traced columns never moved, and were left out.
        settled_from: For a drifting run, a snapshot number from which on no drift is found, if
            there is one.
        drift_share: For a drifting run, the share of an average traced weight's variance that
            the drift explains; otherwise NaN.
    """

    verdict: str
    finding: str
    advice: tuple[str, ...]
    num_snapshots: int
    p_values: dict[str, float] = field(default_factory=dict)
    coverage: float = math.nan
    variance_captured: float = math.nan
    num_frozen: int = 0
    settled_from: int | None = None
    drift_share: float = math.nan
    trusted: bool | None = None
    trust: str = ""
    iterates_used: bool = True
    _evidence: Evidence | None = None
    _coverages: np.ndarray | None = None

    @cached_property
    def directions(self) -> "pandas.DataFrame":
        """A row for each direction tested. Kurtosis is the excess over a Gaussian's."""
        import pandas

        if self._evidence is None:
            return pandas.DataFrame(columns=_COLUMNS)
        directions, normality = self._evidence.directions, self._evidence.normality
        columns = [
            directions.kinds,
            split_rhat(directions.series),
            bulk_ess(directions.series),
            autocorrelation(directions.series)[1],
            normality.skew,
            normality.kurtosis,
            normality.p_values,
            self._coverages,
        ]
        return pandas.DataFrame(dict(zip(_COLUMNS, columns, strict=True)), directions.labels)

    @property
    def table(self) -> "pandas.DataFrame":
        """`directions` in short: for each kind, the worst of each statistic and mean coverage."""
        table = self.directions.groupby("kind", sort=False).agg(
            tested=("r_hat", "size"),
            r_hat=("r_hat", "max"),
            ess=("ess", "min"),
            lag_one=("lag_one", _largest),
            skew=("skew", _largest),
            kurtosis=("kurtosis", _largest),
            normality_p=("normality_p", "min"),
            coverage=("coverage", "mean"),
        )
        return table.rename_axis(None)

    def __repr__(self) -> str:
        return _as_text([*self._blocks(), *self._caveat()])

    def _repr_html_(self) -> str:
        return _as_html([*self._blocks(), *self._caveat()])

    def _blocks(self) -> list[Block]:
        """The report, in the order in which a reader needs it."""
        blocks: list[Block] = [("heading", _QUESTION), ("text", self.trust)] if self.trust else []
        advice: list[Block] = [("list", self.advice)] if self.advice else []
        if not self.iterates_used:
            return [*blocks, *advice, ("text", _UNUSED)]
        count, name = self.num_snapshots, "Iterates" if self.trust else "Verdict"
        heading = f"{name}: {self.verdict} ({count:,} snapshot{'s' * (count != 1)})"
        blocks += [("heading", heading), ("text", self.finding), *advice]
        if self._evidence is not None:
            blocks += [("table", self._rounded()), ("text", " ".join(self._notes()))]
        return blocks

    def _caveat(self) -> list[Block]:
        return [] if self.trust else [("text", _CAVEAT)]

    def _rounded(self) -> "pandas.DataFrame":
        formats = {"tested": "d", "ess": ".0f", "normality_p": ".2g", "coverage": ".0%"}
        table = self.table
        for name in table:
            table[name] = [format(value, formats.get(name, ".2f")) for value in table[name]]
        return table

    def _notes(self) -> list[str]:
        p_values = ", ".join(f"{name} {p:.2g}" for name, p in self.p_values.items())
        notes = [
            "Each row shows its worst direction, except for coverage, which is a mean.",
            f"The adjusted p-values are: {p_values}.",
            f"The 95% intervals of the first half cover {self.coverage:.0%} of the second.",
            f"The stored deviations span {self.variance_captured:.0%} of the traced variance.",
        ]
        if self.num_frozen:
            notes.append(f"{self.num_frozen} of the traced values never moved, and were left out.")
        return notes


@dataclass(frozen=True, repr=False)
class MixtureDiagnosis:
    """A `Diagnosis` for each member. No statistic compares one member with another."""

    members: tuple[Diagnosis, ...]

    @property
    def verdict(self) -> str:
        """The worst member's verdict."""
        return min((member.verdict for member in self.members), key=_WORST_FIRST.index)

    @property
    def trusted(self) -> bool | None:
        """False if any member is not trusted, and True only if all are."""
        answers = {member.trusted for member in self.members}
        return False if False in answers else None if None in answers else True

    def __repr__(self) -> str:
        return _as_text(self._blocks())

    def _repr_html_(self) -> str:
        return _as_html(self._blocks())

    def _blocks(self) -> list[Block]:
        count = len(self.members)
        blocks: list[Block] = [
            ("heading", f"Verdict: {self.verdict} (the worst of {count} members)")
        ]
        if self.members[0].trust:
            answers = [member.trusted for member in self.members]
            summary = (
                f"Of its {count} members, {answers.count(True)} can be trusted and "
                f"{answers.count(False)} cannot. All have the same weight, so a mode's weight is "
                "the share of runs that found it, and not its posterior mass."
            )
            blocks = [("heading", _QUESTION), ("text", summary)]
        for number, member in enumerate(self.members):
            (_, heading), *rest = member._blocks()
            blocks += [("heading", f"Member {number}. {heading}"), *rest]
        return [*blocks, *self.members[0]._caveat()]


def _as_text(blocks: list[Block]) -> str:
    def bullet(line: str) -> str:
        return textwrap.fill(line, _WIDTH, initial_indent="- ", subsequent_indent="  ")

    styles: dict[str, Callable[[Any], str]] = {
        "heading": str,
        "text": lambda text: textwrap.fill(text, _WIDTH) + "\n",
        "list": lambda lines: "\n".join(map(bullet, lines)) + "\n",
        "table": lambda table: table.to_string() + "\n",
    }
    return "\n".join(styles[kind](content) for kind, content in blocks).rstrip()


def _as_html(blocks: list[Block]) -> str:
    def tagged(tag: str, text: str) -> str:
        return f"<{tag}>{html.escape(text)}</{tag}>"

    styles: dict[str, Callable[[Any], str]] = {
        "heading": lambda text: tagged("h4", text),
        "text": lambda text: tagged("p", text),
        "list": lambda lines: f"<ul>{''.join(tagged('li', line) for line in lines)}</ul>",
        "table": lambda table: table.to_html(),
    }
    return "".join(styles[kind](content) for kind, content in blocks)


def _largest(values: "pandas.Series") -> float:
    return max(values, key=abs, default=math.nan)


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
    cures = for_collector(finding)
    if moments and diagnosis.verdict in ("gaussian", "non_gaussian"):
        assert diagnosis._evidence is not None
        measures = diagnosis._evidence.lag_one, diagnosis.coverage, diagnosis.variance_captured
        cures += refinements(moments.count, *measures, moments.rank)
    return replace(diagnosis, advice=tuple(cures))


def _diagnose_guide(guide: AutoSWAG, moments: RunningMoments | None) -> Diagnosis:
    report = guide.report
    is_network = report is not None and report.recipe == "network"
    finding, diagnosis = _test_iterates(moments, is_network)
    trust, is_used = trust_in_gaussian(report, guide.num_snapshots), uses_iterates(guide)
    cures = list(trust.advice)
    if report is not None and not report.interrupted and is_used:
        if is_network:
            cures += for_network_guide(finding)
        elif report.recipe == "statistical":
            cures += for_statistical_guide(finding, guide.options)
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
