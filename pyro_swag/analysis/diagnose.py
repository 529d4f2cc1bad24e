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
from ..fitting.report import FitReport
from ..guides.flat_guide import FixedGuide, FlatGuide
from .arviz_versions import autocorrelation, bulk_ess, split_rhat
from .findings import (
    Evidence,
    Finding,
    explain,
    for_collector,
    for_guide,
    refinements,
    why_untestable,
)
from .trajectory import Record, later_coverage, moments_of, uses_iterates, variance_captured

if TYPE_CHECKING:
    import pandas

#: A part of a printed report: "heading", "text", "list" or "table", and its content.
Block = tuple[str, Any]

_COLUMNS = ["kind", "r_hat", "ess", "lag_one", "skew", "kurtosis", "normality_p", "coverage"]
_WORST_FIRST = ("collapsed", "drifting", "non_gaussian", "too_few", "gaussian")
_WIDTH = 88
_QUESTION = "Can this guide be trusted?"
_ANSWERS = {True: "Yes.", False: "No.", None: "That is not known."}
_SOURCES = {
    "gaussian": "Its draws come from one Gaussian.",
    "mixture": "Its draws come from a mixture.",
    "chains": "Its draws come from Markov chains.",
}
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

    trusted = None

    def __repr__(self) -> str:
        return _as_text(self._blocks())

    def _repr_html_(self) -> str:
        return _as_html(self._blocks())

    def _blocks(self) -> list[Block]:
        count = len(self.members)
        blocks: list[Block] = [
            ("heading", f"Verdict: {self.verdict} (the worst of {count} members)")
        ]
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
    - ``"collapsed"``: they do not move, or have stopped, as when the rate has decayed.
    - ``"too_few"``: there are too few, or they are too correlated, to tell.

    A `MultiSWAG` is diagnosed member by member, and gets its worst member's verdict. The result is
    deterministic, and neither `source` nor any random state is changed.
    """
    if isinstance(source, FlatGuide) and not isinstance(source, FixedGuide):
        return _diagnose_guide(source)
    if hasattr(source, "members"):
        return MixtureDiagnosis(tuple(map(_diagnose_collector, source.members)))
    return _diagnose_collector(source)


def _diagnose_collector(source: Any) -> Diagnosis:
    moments = moments_of(source)
    finding, diagnosis = _test_iterates(moments, is_network=True)
    cures = for_collector(finding, has_restarts=bool(getattr(source, "num_restarts", 0)))
    if moments and diagnosis.verdict in ("gaussian", "non_gaussian"):
        assert diagnosis._evidence is not None
        measures = diagnosis._evidence.lag_one, diagnosis.coverage, diagnosis.variance_captured
        cures += refinements(moments.count, *measures, moments.rank)
    return replace(diagnosis, advice=tuple(cures))


def _diagnose_guide(guide: Any) -> Diagnosis:
    report, moments = guide.report, getattr(guide, "moments", None)
    recipe = getattr(report, "recipe", None)
    finding, diagnosis = _test_iterates(moments, recipe == "network")
    if report is None and not diagnosis.num_snapshots:
        advice = ("Call fit() with your data.",)
        return replace(diagnosis, trusted=False, trust="No. It has not been fitted.", advice=advice)
    report = report or FitReport(converged=False)  # It holds the iterates of the user's own loop.
    advice, is_used = report.advice, uses_iterates(guide)
    if is_used and not report.interrupted and recipe in ("network", "statistical"):
        advice += for_guide(finding, guide.options, recipe == "network")
    trust = f"{_ANSWERS[report.trusted]} {_SOURCES[report.source]} {report.explanation}"
    return replace(
        diagnosis, advice=advice, trusted=report.trusted, trust=trust, iterates_used=is_used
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
