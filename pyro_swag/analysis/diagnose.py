"""Whether a guide can be trusted, and whether a run's iterates are as SWAG assumes."""

import math
import textwrap
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.linalg import orth

from ..core.errors import import_arviz
from ..core.estimators import PUBLISHED_SCALES
from ..fitting.report import FitReport
from ..guides.flat_guide import FixedGuide, FlatGuide
from .gaussianity import LEVEL, Finding, check_shape, find_decay, find_drift, find_modes
from .methods import describe
from .trajectory import Directions, Record, lag_one, moments_of, uses_iterates

if TYPE_CHECKING:
    import pandas

#: SciPy's kurtosis test is not valid for fewer snapshots.
MIN_SNAPSHOTS = 20
#: Snapshots that are worth fewer independent ones show nothing about their shape.
MIN_ESS = 8
#: The p-value that the end of a run must reach to count as settled. A shorter run hides more
#: drift, so it has to pass by a wide margin.
SETTLED_LEVEL = 0.05

#: Each fault's verdict, worst first, and its cure for a user who wrote the training loop.
_FAULTS = {
    "frozen": ("collapsed", "Use minibatches, and a higher constant rate while collecting."),
    "decayed": ("collapsed", "In your next run, hold the rate constant while collecting."),
    "drift": (
        "drifting",
        "Call tune() on validation rows. Drift is normal for a neural network, so collect later "
        "only if the validation loss was still falling.",
    ),
    "modes": ("non_gaussian", "Lower the learning rate, and cover several modes with MultiSWAG."),
    "shape": ("non_gaussian", "Lower the learning rate, enlarge the batches or clip gradients."),
    "few": ("too_few", "Collect for longer, with more steps between snapshots."),
    "untraced": ("too_few", "Collect only the tensors that train, with params=[...]."),
    "none": ("gaussian", ""),
}
_ANSWERS = {True: "Yes.", False: "No.", None: "That is not known."}
_SOURCES = {"gaussian": "one Gaussian", "mixture": "a mixture", "chains": "Markov chains"}
_COLUMNS = ["kind", "r_hat", "ess", "lag_one", "skew", "kurtosis", "normality_p", "coverage"]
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
        members: For a mixture of separate runs, the diagnosis of each.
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
    members: tuple["Diagnosis", ...] = ()
    _tested: tuple[Directions, dict[str, np.ndarray]] | None = None

    @cached_property
    def directions(self) -> "pandas.DataFrame":
        """A row for each direction tested. Kurtosis is the excess over a Gaussian's."""
        import pandas
        import xarray

        if self._tested is None:
            return pandas.DataFrame(columns=_COLUMNS)
        (directions, columns), arviz = self._tested, import_arviz()
        series, half = directions.series, len(directions.series) // 2
        # ArviZ's R-hat refuses a single chain, so the halves go in as two.
        whole, halves = (
            xarray.Dataset({"x": (("chain", "draw", "column"), np.stack(chains))})
            for chains in ([series], [series[:half], series[-half:]])
        )
        with np.errstate(divide="ignore", invalid="ignore"):  # A column can be constant in a part.
            mixing = {"r_hat": arviz.rhat(halves)["x"].values, "ess": arviz.ess(whole)["x"].values}
        columns = {"kind": directions.kinds, "lag_one": lag_one(series), **mixing, **columns}
        return pandas.DataFrame(columns, directions.labels, _COLUMNS)

    @property
    def table(self) -> "pandas.DataFrame":
        """`directions` in short: for each kind, the worst of each statistic and mean coverage."""
        worst = dict.fromkeys(_COLUMNS[1:], lambda values: max(values, key=abs, default=math.nan))
        others = {"ess": "min", "normality_p": "min", "coverage": "mean"}
        return self.directions.groupby("kind", sort=False).agg(worst | others).rename_axis(None)

    def __repr__(self) -> str:
        parts = [f"Can this guide be trusted?\n{_wrapped(self.trust)}"] if self.trust else []
        if self.iterates_used:
            count, name = self.num_snapshots, "Iterates" if self.trust else "Verdict"
            heading = f"{name}: {self.verdict} ({count:,} snapshot{'s' * (count != 1)})"
            parts.append(f"{heading}\n{_wrapped(self.finding)}")
        parts.append("\n".join(_wrapped(f"- {line}", "  ") for line in self.advice))
        if self.iterates_used and self._tested is not None:
            table = self.table.round({"ess": 0}).to_string(float_format="{:.3g}".format)
            parts.append(f"The worst direction of each kind, and the mean coverage:\n{table}")
        last = _UNUSED if not self.iterates_used else "" if self.trust else _CAVEAT
        return "\n\n".join(filter(None, [*parts, _wrapped(last)]))


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(text, 88, subsequent_indent=indent)


def diagnose(source: Any) -> Diagnosis:
    """Say whether a guide can be trusted, and test the iterates of a guide or a collector.

    The result prints as a short report with advice. For a guide, read ``trusted`` first. The
    ``verdict`` describes only the iterates, and ``"gaussian"`` does not prove the width right.

    A `MultiSWAG` is diagnosed member by member, and gets its worst member's verdict. The result is
    deterministic, and neither `source` nor any random state is changed.
    """
    members = tuple(map(_diagnose_one, getattr(source, "members", ())))
    if not members or getattr(source, "moments", None) is not None:
        return replace(_diagnose_one(source), members=members)
    order = [verdict for verdict, _ in _FAULTS.values()]
    worst = min(members, key=lambda member: order.index(member.verdict))
    text = f"Member {members.index(worst)} is the worst of {len(members)}. {worst.finding}"
    diagnosis = replace(worst, finding=text, members=members)
    return _for_guide(diagnosis, source) if isinstance(source, FlatGuide) else diagnosis


def _diagnose_one(source: Any) -> Diagnosis:
    is_guide = isinstance(source, FlatGuide) and not isinstance(source, FixedGuide)
    moments = getattr(source, "moments", None) if is_guide else moments_of(source)
    fault, diagnosis = _test(Record.of(source) if moments and moments.count else None)
    return _for_guide(diagnosis, source) if is_guide else _for_collector(diagnosis, fault, source)


def _for_guide(diagnosis: Diagnosis, guide: Any) -> Diagnosis:
    if guide.report is None and not diagnosis.num_snapshots:
        advice = ("Call fit() with your data.",)
        return replace(diagnosis, trusted=False, trust="No. It has not been fitted.", advice=advice)
    report = guide.report or FitReport(converged=False)  # It holds the iterates of a user's loop.
    source = f"Its draws come from {_SOURCES[report.source]}."
    trust = f"{_ANSWERS[report.trusted]} {source} {report.explanation}"
    diagnosis = replace(diagnosis, trusted=report.trusted, trust=trust, advice=report.advice)
    return replace(diagnosis, iterates_used=uses_iterates(guide))


def _for_collector(diagnosis: Diagnosis, fault: str, collector: Any) -> Diagnosis:
    advice, text = [_FAULTS[fault][1]], diagnosis.finding
    if diagnosis.settled_from is not None:
        advice = [f"Collect later: from snapshot {diagnosis.settled_from} on, no drift is found."]
    if describe(collector)["source"] == "mixture":
        text += " That concerns the main run alone. The restarts have a spread of their own."
    elif fault in ("decayed", "drift") and diagnosis.settled_from is None:
        advice.append("Call explore(), whose restarts add the spread that one run cannot have.")
    return replace(diagnosis, finding=text, advice=tuple(filter(None, advice)))


def _test(record: Record | None) -> tuple[str, Diagnosis]:
    """The main fault, and a diagnosis that has no advice yet."""
    count = record.moments.count if record else 0
    if finding := _why_untestable(record):
        return finding.fault, Diagnosis(_FAULTS[finding.fault][0], finding.text, (), count)
    assert record is not None
    traced, record = len(record.labels), record.moving()
    directions, size = Directions.of(record), len(record.labels)
    shape, columns = check_shape(directions, size)
    modes, clusters = find_modes(directions, record.decorrelated())
    # A few switches look like a trend, so only movement within the clusters counts.
    drift = find_drift(record, clusters if modes.p_value < LEVEL else None, shape.p_value)
    # On short runs, this effective sample size is steadier than ArviZ's. It allows for bias.
    correlation = np.median(lag_one(directions.series[:, :size]))
    correlation = np.clip(correlation + (1 + 3 * correlation) / len(record.values), 0, 0.99)
    worth = len(record.values) * (1 - correlation) / (1 + correlation)
    text = f"The snapshots are so correlated that they are worth about {max(worth, 1):.0f}."
    slow = Finding("few", text, float(worth >= MIN_ESS))
    none = Finding("none", "No drift, second mode, skew or heavy tail stands out from chance.")
    # Drift comes first, since it also distorts the shape.
    finding = next(each for each in (drift, modes, slow, shape, none) if each.p_value < LEVEL)
    columns["coverage"] = _later_coverage(record, directions.weights)
    return finding.fault, Diagnosis(
        _FAULTS[finding.fault][0],
        finding.text,
        (),
        count,
        p_values={"drift": drift.p_value, "modes": modes.p_value, "normality": shape.p_value},
        coverage=float(columns["coverage"][: len(record.coordinates)].mean()),
        variance_captured=_variance_captured(record),
        num_frozen=traced - size,
        settled_from=_settled_from(record) if finding is drift else None,
        drift_share=finding.share,
        _tested=(directions, columns),
    )


def _why_untestable(record: Record | None) -> Finding | None:
    too_few = Finding("few", f"The tests need at least {MIN_SNAPSHOTS} snapshots.")
    if record is None or len(record.values) < 2:
        return too_few
    if record.is_still() or not len(record.moving().coordinates):
        # The trace would have shown any weight that moves this much, had it been there.
        if record.moments.variance.max().sqrt() > 2 * record.rounding.max():
            return Finding("untraced", "Some weights move, but too few of those in the trace.")
        return Finding("frozen", "The snapshots are identical up to rounding.")
    if finding := find_decay(record.moving()):
        return finding
    if len(record.values) < MIN_SNAPSHOTS:
        return too_few
    if record.is_still(3 * len(record.values) // 4):
        return Finding("frozen", "The iterates have stopped. Their spread is only the path there.")
    return None


def _settled_from(record: Record) -> int | None:
    for start in (len(record.values) // share for share in (10, 4, 2)):
        rest = record.moving(start)
        is_testable = len(rest.values) >= 2 * MIN_SNAPSHOTS and rest.labels
        if is_testable and find_drift(rest).p_value > SETTLED_LEVEL:
            return int(record.snapshot_numbers[start])
    return None


def _later_coverage(record: Record, weights: np.ndarray) -> np.ndarray:
    """Fit SWAG to the first half; along each direction, its 95% interval's share of the rest."""
    early, late = np.array_split(record.values, 2)
    means = early.cumsum(0) / np.arange(1, len(early) + 1)[:, None]
    deviations = (early - means)[-record.moments.rank :]
    low_rank = np.square(deviations @ weights).sum(0) / max(len(deviations) - 1, 1)
    variance = np.dot(PUBLISHED_SCALES["swag"], [early.var(0) @ np.square(weights), low_rank])
    return (np.abs((late - means[-1]) @ weights) <= 1.959964 * np.sqrt(variance)).mean(0)


def _variance_captured(record: Record) -> float:
    centred = record.centred_coordinates()
    rows = record.moments.rows[:, record.coordinates.tolist()].cpu().double().numpy()
    return float(np.square(centred @ orth(rows.T)).sum() / np.square(centred).sum())
