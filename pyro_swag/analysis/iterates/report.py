"""The result of `diagnose`, and how it prints."""

import html
import math
import textwrap
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ..arviz_versions import autocorrelation, bulk_ess, split_rhat
from .advice import CAVEAT
from .evidence import Evidence

if TYPE_CHECKING:
    import pandas

_COLUMNS = ["kind", "r_hat", "ess", "lag_one", "skew", "kurtosis", "normality_p", "coverage"]
_WORST_FIRST = ("collapsed", "drifting", "non_gaussian", "too_few", "gaussian")
_WIDTH = 88


@dataclass(frozen=True, repr=False, eq=False)
class Diagnosis:
    """What one run's iterates show. Print it, or leave it last in a notebook cell.

    Attributes:
        verdict: ``"gaussian"``, ``"non_gaussian"``, ``"drifting"``, ``"collapsed"`` or
            ``"too_few"``.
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
        return self._text() + "\n\n" + textwrap.fill(CAVEAT, _WIDTH)

    def _repr_html_(self) -> str:
        return f"{self._html()}<p><em>{html.escape(CAVEAT)}</em></p>"

    def _text(self) -> str:
        parts = [f"{self._heading()}\n{textwrap.fill(self.finding, _WIDTH)}"]
        if self._evidence is not None:
            parts += [self._rounded().to_string(), "\n".join(self._notes())]
        bullets = [
            textwrap.fill(line, _WIDTH, initial_indent="- ", subsequent_indent="  ")
            for line in self.advice
        ]
        return "\n\n".join(filter(None, [*parts, "\n".join(bullets)]))

    def _html(self) -> str:
        parts = [f"<h4>{self._heading()}</h4><p>{html.escape(self.finding)}</p>"]
        if self._evidence is not None:
            notes = "<br>".join(map(html.escape, self._notes()))
            parts += [self._rounded().to_html(), f"<p>{notes}</p>"]
        bullets = "".join(f"<li>{html.escape(line)}</li>" for line in self.advice)
        return f"{''.join(parts)}<ul>{bullets}</ul>"

    def _heading(self) -> str:
        count = self.num_snapshots
        return f"Verdict: {self.verdict} ({count:,} snapshot{'s' * (count != 1)})"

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
            f"Adjusted p-values: {p_values}.",
            f"95% intervals fitted to the first half cover {self.coverage:.0%} of the second.",
            f"The stored deviations span {self.variance_captured:.0%} of the traced variance.",
        ]
        if self.num_frozen:
            notes.append(f"Traced values that never moved, and were left out: {self.num_frozen}.")
        return notes


@dataclass(frozen=True, repr=False)
class MixtureDiagnosis:
    """A `Diagnosis` for each member. No statistic compares one member with another."""

    members: tuple[Diagnosis, ...]

    @property
    def verdict(self) -> str:
        """The worst member's verdict."""
        return min((member.verdict for member in self.members), key=_WORST_FIRST.index)

    def __repr__(self) -> str:
        members = [f"Member {i}. {member._text()}" for i, member in enumerate(self.members)]
        return "\n\n".join([self._heading(), *members, textwrap.fill(CAVEAT, _WIDTH)])

    def _repr_html_(self) -> str:
        members = "".join(
            f"<details><summary>Member {i}: {member.verdict}</summary>{member._html()}</details>"
            for i, member in enumerate(self.members)
        )
        return f"<h4>{self._heading()}</h4>{members}<p><em>{html.escape(CAVEAT)}</em></p>"

    def _heading(self) -> str:
        return f"Verdict: {self.verdict} (the worst of {len(self.members)} members)"


def _largest(values: "pandas.Series") -> float:
    return max(values, key=abs, default=math.nan)
