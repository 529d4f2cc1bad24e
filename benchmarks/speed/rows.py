"""One measurement beside its baseline, and the table that they are printed in."""

from collections.abc import Iterable
from dataclasses import dataclass

from pyro_swag.core.memory import format_bytes

from ..markdown import markdown

COLUMNS = ("Work", "Measured", "Baseline", "Ratio", "Target", "Met")


@dataclass(frozen=True)
class Row:
    """The ratio is ``measured / baseline``, or its inverse for a speed-up.

    Attributes:
        work: What was measured.
        measured: Its cost, in `unit`. None if it could not be run, and `note` then says why.
        baseline: The baseline's cost in the same run.
        against: What the baseline is.
        at_most: The target for ``measured / baseline``.
        speedup: The target for ``baseline / measured``.
        unit: ``"s"``, ``"bytes"`` or ``"nats"``.
        note: Shown after the measurement.
    """

    work: str
    measured: float | None = None
    baseline: float | None = None
    against: str = ""
    at_most: float | None = None
    speedup: float | None = None
    unit: str = "s"
    note: str = ""

    @property
    def ratio(self) -> float | None:
        if self.measured is None or self.baseline is None:
            return None
        return self.baseline / self.measured if self.speedup else self.measured / self.baseline

    @property
    def met(self) -> bool | None:
        """None for a row that has no target, or was not run."""
        if self.ratio is None:
            return None
        if self.speedup is not None:
            return self.ratio >= self.speedup
        return None if self.at_most is None else self.ratio <= self.at_most

    def cells(self) -> tuple[str, ...]:
        suffix = "× faster" if self.speedup else "×"
        target = ""
        if self.speedup is not None:
            target = f"≥ {self.speedup:g}{suffix}"
        elif self.at_most is not None:
            target = f"≤ {self.at_most:g}{suffix}"
        return (
            self.work,
            ", ".join(filter(None, [self._quantity(self.measured), self.note])),
            ", ".join(filter(None, [self._quantity(self.baseline), self.against])),
            "" if self.ratio is None else f"{self.ratio:.{_decimals(self.ratio)}f}{suffix}",
            target,
            {True: "yes", False: "**no**", None: ""}[self.met],
        )

    def _quantity(self, value: float | None) -> str:
        if value is None:
            return ""
        if self.unit == "bytes":
            return format_bytes(value)
        if self.unit != "s":
            return f"{value:.4f} {self.unit}"
        unit, size = ("s", 1.0) if value >= 1 else ("ms", 1e-3) if value >= 1e-3 else ("µs", 1e-6)
        return f"{value / size:.{_decimals(value / size)}f} {unit}"


def _decimals(value: float) -> int:
    return 0 if value >= 100 else 1 if value >= 10 else 2 if value >= 2 else 3


def table(rows: Iterable[Row]) -> str:
    """The rows as a Markdown table."""
    return markdown(dict(zip(COLUMNS, row.cells(), strict=True)) for row in rows)
