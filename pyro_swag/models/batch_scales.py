"""The factors that make one batch of a loader stand for all of them.

The rule is that a loader means what its rows would mean if they were passed all at once.
"""

import math
from collections import Counter
from collections.abc import Sequence

from ..core.errors import ModelError, warn
from .calls import Call
from .cuts import try_cut
from .log_joint import declared_scale
from .probing import REPEAT_TOLERANCE, Run
from .row_sites import RowSites, Shapes, shapes_of

_CURE = "Put the likelihood in pyro.plate('data', N, subsample_size=len(batch))."
_EITHER_CURE = f"{_CURE} Or, if it is a weight, give it as a tensor with one entry a row."

#: A batch's shapes, and for each site the number that scales it and its plates' part in that.
Record = tuple[Shapes, tuple[tuple[str, float, float], ...]]


def record_of(call: Call, run: Run) -> Record:
    factors = ((name, t.factor, declared_scale(t.site)) for name, t in run.terms.items())
    return shapes_of(call), tuple(factors)


class BatchScales:
    """Decides, for each site that holds rows, whether the model already scales it.

    Attributes:
        total: The loader's rows.
        share_seen: Their share of the rows that the model's plates declare.
        is_portable: Whether the factors hold for regrouped batches too.
    """

    def __init__(self, rows: RowSites, records: Counter[Record]) -> None:
        self._rows = rows
        self.total = sum(rows.length(shapes) * count for (shapes, _), count in records.items())
        self.share_seen, self.is_portable = 1.0, True
        #: Sites that the model leaves to us, with a factor that undoes any fixed N/B of its own.
        self._plain: dict[str, float] = {}
        #: Sites that it scales by N/B; and those whose B is not the batch's length, with their N.
        self._self_scaled: list[str] = []
        self._uneven: dict[str, float] = {}
        names = [name for name in rows.run.terms if name in rows.axes or name in rows.unexplained]
        if not names:
            raise ModelError(
                "None of the model's sites changes from batch to batch, so it is unknown which "
                f"ones hold the loader's rows. {_CURE}"
            )
        for name in names:
            batches = [
                (rows.length(shapes), factor, declared, count)
                for (shapes, factors), count in records.items()
                for site, factor, declared in factors
                if site == name
            ]
            self._classify(name, batches)
        self._warn_of_coupled_rows()

    def of(self, call: Call, total: int) -> dict[str, float]:
        """The factors that make `call` stand for `total` of the loader's rows."""
        ratio, kept = total / self._rows.length(shapes_of(call)), total / self.total
        scales = {name: factor * ratio for name, factor in self._plain.items()}
        scales.update(dict.fromkeys(self._self_scaled if kept != 1 else (), kept))
        if self._uneven:
            terms = self._rows.probe.run(call).terms
            scales.update({n: ratio * w / terms[n].factor for n, w in self._uneven.items()})
        return scales

    def _classify(self, name: str, batches: list[tuple[int, float, float, int]]) -> None:
        rows, cut = self._rows, self._rows.cut
        lengths, factors, declared, counts = zip(*batches, strict=True)
        if cut is not None and name in cut.oddly_scaled:
            raise ModelError(
                f"The scale of '{name}' depends on the batch, but not as N/B does, so its share "
                "of all the data is unknown. Normalise any row weights over all the rows, before "
                "they go in the loader."
            )
        is_fixed = _is_constant(factors)
        is_inverse = _is_constant([n * f for n, f in zip(lengths, factors, strict=True)])
        covered = sum(count / factor for count, factor in zip(counts, factors, strict=True))
        was_seen_to_scale = cut is not None and name in cut.self_scaled
        is_declared = max(declared) > 1 and rows.is_subsampled(name)
        if is_declared:
            share = sum(count / scale for count, scale in zip(counts, declared, strict=True))
            self.share_seen = min(self.share_seen, share)
        if was_seen_to_scale and (is_inverse or is_fixed):
            self._self_scaled.append(name)
        elif was_seen_to_scale or is_declared or (not is_fixed and _is_constant([covered, 1])):
            # Each batch says what share it is, though not through the length of its tensors.
            self.is_portable = False
            if is_inverse:
                self._self_scaled.append(name)
            else:
                self._uneven[name] = 1 / covered
        elif is_fixed and self._is_batch_scale(name, factors[0] / declared[0], lengths, counts):
            self._plain[name] = declared[0] / factors[0]
        elif name in rows.unexplained:
            raise ModelError(
                f"'{name}' depends on the batch but does not have one entry a row, so its share "
                f"of all the data is unknown. {_CURE}"
            )
        elif not is_fixed and (cut is None or is_inverse):
            raise ModelError(
                f"The scale of '{name}' changes with the batch, and could be a weight, or N/B for "
                f"other rows than the loader's. {_EITHER_CURE}"
            )
        else:
            self._plain[name] = 1.0

    def _is_batch_scale(
        self, name: str, factor: float, lengths: Sequence[int], counts: Sequence[int]
    ) -> bool:
        """Whether a fixed factor is N/B. One that is smaller can only be a weight."""
        if factor <= 1 or factor < self.total // max(lengths):
            return False
        if factor > sum(counts):
            raise ModelError(
                f"The model scales '{name}' by a fixed {factor:g}, which could be a weight, or "
                f"N/B for more batches than the loader's {sum(counts):,}. {_EITHER_CURE}"
            )
        warn(
            f"The model scales '{name}' by a fixed {factor:g}, which is taken to be the batch "
            f"scale N/B and not a weight, because the loader has that many batches. {_EITHER_CURE}"
        )
        return True

    def _warn_of_coupled_rows(self) -> None:
        rows, cut = self._rows, self._rows.cut
        if cut is None or not cut.coupled:
            return
        # Rows that depend only on earlier ones are a series, and each batch is then one series.
        leading = try_cut(rows.probe, rows.changes.first, rows.run, cut.axes, lead=True)
        for name in sorted(leading.coupled if leading else ()):
            # A joint distribution over a batch's rows says openly that they belong together.
            if cut.sites[name] < rows.run.terms[name].log_prob.dim():
                warn(
                    f"The score of a row of '{name}' depends on the other rows in its batch, so "
                    "the result differs from that for all the rows at once. Compute any means or "
                    "other statistics over all the rows, before they go in the loader."
                )


def _is_constant(values: Sequence[float]) -> bool:
    return math.isclose(min(values), max(values), rel_tol=REPEAT_TOLERANCE)
