"""Data that come from a loader, which means what its rows would mean if passed all at once."""

import copy
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from ..core.errors import ModelError, SWAGError
from ..core.hashes import checksum, row_hashes, unordered
from ..core.loaders import WithoutKeys, is_collated, shuffles, with_batches
from .calls import Arguments, Call
from .contexts import seeded
from .log_joint import declared_scale
from .observations import full_shape, plate_axes
from .rows import ROUNDING, Cut, Probe, Rows, Run, is_same, read_rows
from .sites import is_data, is_derived
from .sources import Parts, Reread, Source, Split, fits_in_cache

#: A loader that does not shuffle is shuffled by whole batches, within a buffer of at most this
#: size and this many. In a fixed order SGD settles into a cycle, which snapshots can hit in step.
SHUFFLE_BYTES, SHUFFLE_BATCHES = 8 << 20, 256

#: One pass, with each batch's place in the loader's own order; shuffled if given a generator.
Numbered = Iterator[tuple[int, Call]]
Reader = Callable[[np.random.Generator | None], Iterator[Call]]

_CURE = "Put the likelihood in pyro.plate('data', N, subsample_size=len(batch))."


class _Survey:
    """What differs between a loader's batches, noted in constant memory as they go by.

    Attributes:
        arrays: The places in `Call.arrays()` whose values are not always the same.
        has_others: Whether any other argument differs.
        shapes: How many batches have each combination of shapes.
        varying, irregular: The sites that differ between batches, and those that some lack.
        shares: For each site, the share that the batches hold of the rows that its plates declare.
        factors: For each site, the least and the largest single number by which it is scaled.
    """

    def __init__(
        self, probe: Probe, first: Call, run: Run, calls: Iterable[Call], check: bool
    ) -> None:
        self.arrays: set[int] = set()
        self.has_others, self.nbytes, self.last = False, 0, first
        self.shapes: Counter[tuple] = Counter()
        self.varying: set[str] = set()
        self.irregular: set[str] = set()
        self.shares: dict[str, float] = defaultdict(float)
        self.factors: dict[str, tuple[float, float]] = {}
        self.failure: ModelError | None = None
        noisy = probe.noisy_sites(first, run)
        for call in itertools.chain([first], calls):
            is_new = self._note_arguments(first, call)
            if (check or is_new) and self.failure is None:
                try:
                    self._note_sites(run, probe.run(call, check=check), noisy, check)
                except ModelError as error:  # A local latent, found later, explains it better.
                    self.failure = error

    def _note_arguments(self, first: Call, call: Call) -> bool:
        before = len(self.arrays), self.has_others, min(len(self.shapes), 2)
        self.last, self.nbytes = call, self.nbytes + call.nbytes
        self.shapes[tuple(tuple(array.shape) for array in call.arrays())] += 1
        pairs = enumerate(zip(first.arrays(), call.arrays(), strict=False))
        self.arrays |= {n for n, pair in pairs if n not in self.arrays and not is_same(*pair)}
        leaves = itertools.zip_longest(first.leaves(), call.leaves(), fillvalue=object())
        self.has_others |= not all(hasattr(a, "shape") or is_same(a, b) for a, b in leaves)
        self.has_others |= len(first.arrays()) != len(call.arrays())
        return before != (len(self.arrays), self.has_others, min(len(self.shapes), 2))

    def _note_sites(self, first: Run, run: Run, noisy: set[str], check: bool) -> None:
        if check:
            run.check_finite()
        self.varying |= first.changed_in(run, noisy)
        self.irregular |= first.sites.keys() ^ run.sites.keys()
        for name, scale in run.scales.items():
            self.shares[name] += 1 / declared_scale(run.sites[name])
            factor = 1.0 if getattr(scale, "ndim", 0) else float(scale)
            least, most = self.factors.get(name, (factor, factor))
            self.factors[name] = min(least, factor), max(most, factor)

    def cut(self, run: Run, loader: Any) -> Cut | None:
        """Where the rows lie in the arguments that change, as the loader or else a plate says.

        Failing that, they lie along the axis that most arguments share, or whose length varies.
        """
        if len({tuple(map(len, shapes)) for shapes in self.shapes}) > 1:
            return None
        # For each array and axis, its length in every kind of batch.
        sizes = {
            n: [*zip(*(kind[n] for kind in self.shapes), strict=True)] for n in sorted(self.arrays)
        }
        frames = [f for name in self.varying for f in run.sites[name]["cond_indep_stack"]]

        def rank(anchor: tuple[int, tuple[int, ...]]) -> tuple:
            axis, lengths = anchor
            plates = [frame for frame in frames if frame.size == lengths[0]]
            return (
                axis > 0 and is_collated(loader),
                max(lengths) != getattr(loader, "batch_size", None),
                not any(frame.full_size > frame.size for frame in plates),
                not plates,
                -sum(lengths in each for each in sizes.values()),
                len({*lengths}) == 1,
                axis,
            )

        anchors = [anchor for each in sizes.values() for anchor in enumerate(each)]
        if not anchors:
            return None
        axis, lengths = min(anchors, key=rank)
        return Cut.along(sizes, lengths, axis)


class Loaded(Source):
    """Reads the loader once to learn what its batches mean, and keeps only a few of them.

    Args:
        calls: The batches after `call`.
        check: Validate every batch, and insist on knowing what share of all the data it is.
    """

    def __init__(
        self,
        probe: Probe,
        arguments: Arguments,
        call: Call,
        run: Run,
        calls: Iterable[Call],
        check: bool,
    ) -> None:
        self.probe, self.call, self.run, self._arguments = probe, call, run, arguments
        self._survey = survey = _Survey(probe, call, run, calls, check)
        # A collated tensor was stacked from rows, even if they are all alike.
        if is_collated(arguments.loader) or not (survey.arrays or survey.has_others):
            survey.arrays = set(arguments.batch_arrays(call))
        self._cut = cut = survey.cut(run, arguments.loader)
        self._rows = rows = self._read_rows()
        drawn, unread = probe.drawn_plates(call, run)
        self._indices = unread.indices
        self._check_plates(drawn)
        if survey.failure is not None:
            raise survey.failure

        lengths = {shapes: self._length_of(shapes) for shapes in survey.shapes}
        self._total = sum(lengths[shapes] * count for shapes, count in survey.shapes.items())
        self.num_rows, self.num_batches = self._total, survey.shapes.total()
        self._batch_size = max(lengths.values())
        self._weights = rows.plate_weights(run, survey.shares)
        shares = [1 / weight for weight in self._weights.values()]
        self.share_seen = min(shares, default=1.0)
        is_overfull = max(shares, default=1.0) > 1 + ROUNDING
        is_whole = cut and survey.arrays <= cut.axes.keys() and cut.can_join(call)
        #: How many rows one call can take, if rows can move from one batch to another.
        self._most_rows = (
            rows.most_rows if is_whole and not (survey.has_others or is_overfull) else None
        )
        self._read: Reader = partial(self._filtered, arguments.loader, _unnumbered)
        self._is_split = False
        self.misstatement = rows.misstatement
        if check:
            self._check_scales()
            if is_overfull:
                self.misstatement = self.misstatement or (
                    f"The loader gives {max(shares):.3g} times as many rows as the model's plate "
                    "declares. Give the plate the number of rows in the loader as its size."
                )

    def _read_rows(self) -> Rows:
        probe, call, run, cut = self.probe, self.call, self.run, self._cut
        if cut is None:  # No argument has rows, so each batch counts as one.
            return read_rows(probe, call, run, lambda _: call, 1, self._survey.varying, False)
        if cut.length(call) == 1 and cut.can_join(call):  # One row cannot show a batch statistic.
            pair = next(cut.regroup([call, self._survey.last], 2))
            if (joined := probe.attempt(pair)) and joined.sites.keys() == run.sites.keys():
                call, run = pair, joined
        return read_rows(
            probe, call, run, partial(cut.take, call), cut.length(call), self._survey.varying
        )

    def _check_plates(self, drawn: Iterable[str]) -> None:
        sites = {name: self.run.sites[name] for name in self._rows.axes}
        observed = [
            (site, self._rows.axes[name]) for name, site in sites.items() if site["is_observed"]
        ]
        plates = {
            p for site, axis in observed for p, along in plate_axes(site).items() if along == axis
        }
        for name, site in sites.items():
            if self.probe.is_latent(site) and plates & plate_axes(site).keys():
                raise ModelError(
                    f"'{name}' is a local latent, one for each row of a batch, so all batches "
                    "would share it. Pass all the rows at once, or sample it in a plate of its "
                    "own and index it with row numbers from the loader."
                )
            for plate in {frame.name for frame in site["cond_indep_stack"]}.intersection(drawn):
                raise ModelError(
                    f"The plate '{plate}' subsamples within the loader's batches, so their share "
                    "of the data is unknown. Pass all the rows at once, or remove its "
                    "subsample_size."
                )

    def _check_scales(self) -> None:
        """Refuse a model that does not say what share of all the data a batch is."""
        rows = self._rows
        for name in sorted(self._survey.irregular):
            raise ModelError(
                f"'{name}' appears in only some of the loader's batches, so its share of all the "
                "data is unknown. Sample it in every batch, in a vectorised plate, and hide it "
                "with poutine.mask where it does not apply."
            )
        if not rows.axes:
            raise ModelError(
                "None of the model's sites changes from batch to batch, so it is unknown which "
                f"ones hold the loader's rows. {_CURE}"
            )
        for name in rows.axes:
            site, (least, most) = self.run.sites[name], self._survey.factors[name]
            if self.probe.is_latent(site):
                raise ModelError(
                    f"The prior of '{name}' depends on the batch. Compute it from all the rows "
                    "beforehand."
                )
            if name in rows.self_scaled or name in self._weights or is_derived(site):
                continue
            if not (
                plate_axes(site)
                or (is_data(site) and full_shape(site))
                or rows.axes[name] is not None
            ):
                raise ModelError(
                    f"'{name}' depends on the batch but does not have one entry a row, so its "
                    f"share of all the data is unknown. {_CURE}"
                )
            could_be_share = most > 1 + ROUNDING and most >= self._total // self._batch_size
            if could_be_share or (most > least * (1 + ROUNDING) and rows.most_rows is None):
                raise ModelError(
                    f"The model scales '{name}' by {most:g}, which could be a weight, or the "
                    "factor N/B of a batch. If it is N/B, remove it, and it will be applied for "
                    "you. If it is a weight, give it as a tensor with one entry a row."
                )

    def exact(self) -> Sequence[Call]:
        if not fits_in_cache(self._survey.nbytes):
            return Reread(self._weighted_pass)
        calls = list(self._merged(_repeatable(self._read(None)), self._rows.is_steady))
        total = sum(map(self._length, calls))
        return [self._weighted(call, total) for call in calls]

    def parts(self, cuts_whole: bool) -> Parts:
        calls = self._merged(self._read(None), self._scores_each_row(self._rows))
        return [replace(call, indices=self._indices) for call in calls], self._rows.axes

    def stream(self, random: np.random.Generator) -> Iterator[Call]:
        while True:
            yield from (self._scaled(call, self.num_rows) for call in self._read(random))

    def fingerprint(self) -> int:
        """Whatever differs between two passes under one seed is augmented, and is left out."""
        first, second = (self._hashes(0)[0] for _ in range(2))
        return checksum(total for key, total in first.items() if second[key] == total)

    def _merged(self, calls: Iterator[Call], may_merge: bool) -> Iterator[Call]:
        if self._cut and may_merge and self._most_rows and self._most_rows >= 2 * self._batch_size:
            return self._cut.regroup(calls, self._most_rows)
        return calls

    def _weighted_pass(self) -> Iterator[Call]:
        total = 0
        for call in self._merged(_repeatable(self._read(None)), self._rows.is_steady):
            total += self._length(call)
            yield self._weighted(call, self.num_rows)
        if total != self.num_rows:
            raise SWAGError(
                f"The loader gave {self.num_rows:,} rows in one pass and {total:,} in another. It "
                "is too large to keep in memory, so it must give the same rows every time."
            )

    def _length_of(self, shapes: Sequence[Sequence[int]]) -> int:
        return next((shapes[n][axis] for n, axis in self._cut.axes.items()), 1) if self._cut else 1

    def _length(self, call: Call) -> int:
        return self._cut.length(call) if self._cut else 1

    def _scaled(self, call: Call, total: int) -> Call:
        call, kept = replace(call, indices=self._indices), total / self._total
        return self._rows.scaled(call, self._length(call), total, kept, self._weights)

    def _weighted(self, call: Call, total: int) -> Call:
        return replace(self._scaled(call, total), weight=self._length(call) / total)

    def _filtered(
        self,
        loader: Any,
        keep: Callable[[Numbered], Iterator[Call]],
        random: np.random.Generator | None,
    ) -> Iterator[Call]:
        read = self._arguments.read
        if random is not None and isinstance(loader, list | tuple):
            order = random.permutation(len(loader)).tolist()
            return keep(zip(order, read([loader[n] for n in order]), strict=True))
        calls = enumerate(read(loader))
        return keep(
            calls
            if random is None or shuffles(self._arguments.loader)
            else _shuffled(calls, random)
        )

    def _row_hashes(self, call: Call, places: Iterable[int]) -> np.ndarray:
        assert self._cut is not None
        arrays = call.arrays()
        return row_hashes((arrays[n], self._cut.axes[n]) for n in places)

    def _hashes(self, seed: int) -> tuple[Counter[Any], dict[int, int]]:
        """Hashes of a pass that ignore the order of its rows, and each array's that does not."""
        content: Counter[Any] = Counter()
        order: dict[int, int] = defaultdict(int)
        cut = [*self._cut.axes] if self._cut and self._cut.can_join(self.call) else []
        for call in _repeatable(self._read(None), seed):
            for n, array in enumerate(call.arrays()):
                own = checksum([array])
                order[n] = checksum([order[n], own])
                content[n] += unordered(self._row_hashes(call, [n])) if n in cut else own
            content["rows"] += unordered(self._row_hashes(call, cut)) if cut else 0
            content["others"] += sum(
                checksum([x]) for x in call.leaves() if not hasattr(x, "shape")
            )
        return content, order

    def hold_out(self, count: int, random: np.random.Generator) -> Split | None:
        """Rows are known by their keys in a data set, else by place, else by value."""
        loader, training = self._arguments.loader, copy.copy(self)
        training._is_split = True
        is_indexed = type(loader) is DataLoader and not isinstance(loader.dataset, IterableDataset)
        if self._is_split:
            return None
        if is_indexed and loader.batch_sampler is not None:
            held = training._without_keys(count / self.num_rows, random)
        else:
            is_ordered = is_repeated = isinstance(loader, list | tuple)
            if not is_ordered:
                (content, order), (again, new_order) = self._hashes(0), self._hashes(self.num_rows)
                # Augmentation changes some arrays, and the others then show if the order is fixed.
                kept, is_repeated = (
                    [order[n] == new_order[n] for n in self._survey.arrays],
                    content == again,
                )
                is_ordered = all(kept) if is_repeated else any(kept)
            if self._most_rows and (is_ordered or is_repeated):
                held = training._without_rows(count, is_ordered, random)
            elif is_ordered:
                held = training._without_batches(count / self.num_rows, random)
            else:
                return None
        if self._cut and self._most_rows:
            held = list(self._cut.regroup(held, max(self._most_rows, self._batch_size)))
        held = [replace(call, indices=self._indices) for call in held]
        scored = [self._scoring_only(call, self.run, self._rows.axes) for call in held]
        return (training, scored) if training.num_rows else None

    def _without_keys(self, share: float, random: np.random.Generator) -> list[Call]:
        """Leave some of a `DataLoader`'s keys out from now on, and return their rows."""
        loader = self._arguments.loader
        with seeded(0, torch.get_default_device()):
            keys = sorted({key for batch in WithoutKeys(loader, set()) for key in batch})
            count = max(round(share * len(keys)), 1)
            held = [keys[n] for n in random.choice(len(keys), count, replace=False)]
            batcher = WithoutKeys(loader, set(held))
            batches = [len(batch) for batch in batcher]
        size = max(batches, default=1)
        parts = [held[start : start + size] for start in range(0, count, size)]
        calls = list(_repeatable(self._arguments.read(with_batches(loader, parts))))
        self._read = partial(self._filtered, with_batches(loader, batcher), _unnumbered)
        self.num_rows, self.num_batches = sum(batches), len(batches)
        if batches and sum(map(self._length, calls)) != count:
            # The collate function makes several rows of each key, so they have to be counted.
            self.num_rows = sum(map(self._length, _repeatable(self._read(None))))
        return calls

    def _without_batches(self, share: float, random: np.random.Generator) -> list[Call]:
        """The same for whole batches, where rows cannot leave theirs."""
        count = max(round(share * self.num_batches), 1)
        chosen = set(random.choice(self.num_batches, count, replace=False).tolist())
        held = [call for n, call in enumerate(_repeatable(self._read(None))) if n in chosen]

        def keep(calls: Numbered) -> Iterator[Call]:
            return (call for number, call in calls if number not in chosen)

        self._read = partial(self._filtered, self._arguments.loader, keep)
        self.num_rows -= sum(map(self._length, held))
        self.num_batches -= count
        return held

    def _without_rows(
        self, count: int, is_ordered: bool, random: np.random.Generator
    ) -> list[Call]:
        """The same for single rows, which are known by their places or else by their values."""
        cut = self._cut
        assert cut is not None
        chosen = np.sort(random.choice(self.num_rows, count, replace=False))
        places, held, start = {}, [], 0
        for number, call in enumerate(_repeatable(self._read(None))):
            end = start + cut.length(call)
            places[number], start = (
                chosen[slice(*np.searchsorted(chosen, [start, end]))] - start,
                end,
            )
            held += (
                [cut.take(call, torch.from_numpy(places[number]))] if len(places[number]) else []
            )
        values = Counter(key for call in held for key in self._row_hashes(call, cut.axes).tolist())

        def remaining(calls: Numbered) -> Iterator[Call]:
            # Of equal rows, as many are left out as were held out. It does not matter which.
            unseen = values.copy()
            for number, call in calls:
                gone = list(places.get(number, ())) if is_ordered else []
                for place, key in enumerate(
                    () if is_ordered else self._row_hashes(call, cut.axes).tolist()
                ):
                    if unseen.get(key):
                        unseen[key] -= 1
                        gone.append(place)
                kept = np.delete(np.arange(cut.length(call)), np.array(gone, int))
                if len(kept):
                    yield cut.take(call, torch.from_numpy(kept)) if gone else call

        def keep(calls: Numbered) -> Iterator[Call]:
            return cut.regroup(remaining(calls), self._batch_size)

        self._read = partial(self._filtered, self._arguments.loader, keep)
        self.num_rows -= count
        self.num_batches = max(math.ceil((self.num_rows - 1) / self._batch_size), 1)
        return held


def _unnumbered(calls: Numbered) -> Iterator[Call]:
    return (call for _, call in calls)


def _repeatable(calls: Iterator[Call], seed: int = 0) -> Iterator[Call]:
    """A pass whose shuffling and augmentation are fixed, if they use the global generators."""
    for number in itertools.count(seed):
        with seeded(number, torch.get_default_device()):
            call = next(calls, None)
        if call is None:
            return
        yield call


def _shuffled(calls: Numbered, random: np.random.Generator) -> Numbered:
    buffer, nbytes = [], 0
    for item in calls:
        buffer.append(item)
        nbytes += item[1].nbytes
        while nbytes > SHUFFLE_BYTES or len(buffer) > SHUFFLE_BATCHES:
            item = buffer.pop(random.integers(len(buffer)))
            nbytes -= item[1].nbytes
            yield item
    yield from (buffer[number] for number in random.permutation(len(buffer)))
