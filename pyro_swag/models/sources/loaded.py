"""Data that come from a loader."""

import copy
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from ...core.errors import ModelError, SWAGError
from ..batch_scales import BatchScales, Record, record_of
from ..calls import Arguments, Call
from ..fingerprints import Digest, summarised
from ..probing import Probe
from ..row_sites import Changes, RowSites, shapes_of
from .readers import Reader, repeatable
from .source import Reread, Source, Split, check_finite, fits_in_cache
from .withholding import withhold


class Loaded(Source):
    """Reads the loader once to learn what its batches mean, and keeps only a few of them."""

    def __init__(self, probe: Probe, arguments: Arguments, calls: Iterator[Call]) -> None:
        self.probe, self.call = probe, next(calls)
        changes, self._nbytes = Changes(self.call), 0
        records: Counter[Record] = Counter()
        failure: Exception | None = None
        for call in itertools.chain([self.call], calls):
            changes.note(call)
            self._nbytes += call.nbytes
            try:
                if failure is None:
                    run = probe.run(call, at_rest=False, check=True)
                    check_finite(run)
                    records[record_of(call, run)] += 1
            except ModelError as error:  # A local latent, found below, is the better explanation.
                failure = error
        self._rows = RowSites(probe, changes, arguments)
        if failure is not None:
            raise failure
        _check_same_sites(records)
        self._scales = BatchScales(self._rows, records)
        self._cut = self._rows.cut if self._rows.is_separable and self._scales.is_portable else None
        self._read = Reader(arguments, arguments.loader)
        self._batch_size = max(map(self._rows.length, changes.shapes))
        self.num_rows, self.num_batches = self._scales.total, records.total()
        self.share_seen = self._scales.share_seen

    def exact(self) -> Sequence[Call]:
        if not fits_in_cache(self._nbytes):
            return Reread(self._weighted_pass)
        calls = list(self._merged_pass())
        total = sum(map(self._length, calls))
        return [self._weighted(call, total) for call in calls]

    def stream(self, random: np.random.Generator) -> Iterator[Call]:
        while True:
            yield from (self._scaled(call, self.num_rows) for call in self._read(random))

    def example(self) -> Call:
        return self.call

    def fingerprint(self) -> list[float]:
        """Whatever differs between two passes under one seed is augmented, and is left out."""
        axes = self._rows.cut.axes if self._rows.cut else {}
        first, second = (Digest(repeatable(self._read()), axes).content for _ in range(2))
        return [summarised([item for item in first.items() if item in second.items()])]

    def hold_out(self, count: int, random: np.random.Generator) -> Split | None:
        found = withhold(self._read, self._rows, self._cut, self.num_rows, count, random)
        if found is None:
            return None
        training = copy.copy(self)
        training._read, held = found
        training.num_rows, training.num_batches = training._read.size
        if self._cut is not None:
            held = list(self._cut.regroup(held, max(self._cut.most_rows, self._batch_size)))
        held = [replace(call, indices=self._rows.indices) for call in held]
        return training, [self._scoring_only(c, self._rows.run, self._rows.axes) for c in held]

    @cached_property
    def _merged_size(self) -> int | None:
        """How many rows each call of an exact pass takes, or None to keep the loader's batches."""
        cut = self._cut
        is_worthwhile = cut is not None and cut.most_rows >= 2 * self._batch_size
        return cut.most_rows if cut and is_worthwhile and self.probe.is_at_rest(self.call) else None

    def _merged_pass(self) -> Iterator[Call]:
        calls, size = repeatable(self._read()), self._merged_size
        return self._cut.regroup(calls, size) if self._cut and size else calls

    def _weighted_pass(self) -> Iterator[Call]:
        total = 0
        for call in self._merged_pass():
            total += self._length(call)
            yield self._weighted(call, self.num_rows)
        if total != self.num_rows:
            raise SWAGError(
                f"The loader gave {self.num_rows:,} rows in one pass and {total:,} in another. It "
                "is too large to keep in memory, so it must give the same rows every time."
            )

    def _length(self, call: Call) -> int:
        return self._rows.length(shapes_of(call))

    def _scaled(self, call: Call, total: int) -> Call:
        return Call(call.args, call.kwargs, self._rows.indices, scales=self._scales.of(call, total))

    def _weighted(self, call: Call, total: int) -> Call:
        return replace(self._scaled(call, total), weight=self._length(call) / total)


def _check_same_sites(records: Counter[Record]) -> None:
    first, *others = ({name for name, *_ in factors} for _, factors in records)
    for name in sorted({name for names in others for name in first ^ names}):
        raise ModelError(
            f"'{name}' appears in only some of the loader's batches, so its share of all the data "
            "is unknown. Sample it in every batch, in a vectorised plate, and hide it with "
            "poutine.mask where it does not apply."
        )
