"""Data that come from a loader, which means what its rows would mean if passed all at once."""

import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ..core.errors import ModelError
from ..core.hashes import checksum, digest, mixed, row_hashes, summarised
from ..core.loaders import is_collated, shuffles, split_keys, without_workers
from ..core.randomness import seeded
from .calls import Arguments, Call, is_same
from .observations import declared_plates, full_shape, plate_axes
from .rows import ROUNDING, Cut, Probe, Rows, Run, entries, largest_axes, read_rows
from .sites import is_data, is_derived, scored_shape
from .sources import Data, Parts, Split, check_finite, kept_if_small

#: A loader that does not shuffle is shuffled by whole batches, within a buffer of at most this
#: size and this many. In a fixed order SGD settles into a cycle, which snapshots can hit in step.
SHUFFLE_BYTES, SHUFFLE_BATCHES = 8 << 20, 256

#: One pass, with each batch's place in the loader's own order.
Numbered = Iterator[tuple[int, Call]]
#: From a batch and its place, a number for each row, or one for them all, that every pass repeats.
Identify = Callable[[int, Call], np.ndarray]

_CURE = "Put the likelihood in pyro.plate('data', N, subsample_size=len(batch))."


class _Survey:
    """What differs between a loader's batches, noted in constant memory as they go by.

    Attributes:
        arrays: The places in `Call.arrays()` whose values are not always the same.
        has_others: Whether any other argument differs.
        shapes: How many batches have each combination of shapes.
        varying: The sites that differ between batches.
        shares: For each subsampled plate, the share of its rows that all the batches hold.
        factors: For each site, the largest single number by which it is scaled.
        totals, sizes: For each site, the sum of all its scores, and of their absolute values.
    """

    def __init__(
        self, probe: Probe, first: Call, run: Run, calls: Iterable[Call], check: bool
    ) -> None:
        self.arrays: set[int] = set()
        self.has_others, self.nbytes, self.last = False, 0, first
        self.shapes: Counter[tuple] = Counter()
        self.varying: set[str] = set()
        self.shares: dict[str, float] = defaultdict(float)
        self.factors: dict[str, float] = defaultdict(float)
        self.totals: dict[str, float] = defaultdict(float)
        self.sizes: dict[str, float] = defaultdict(float)
        noisy = probe.noisy_sites(first, run)
        for call in itertools.chain([first], calls):
            if self._note_arguments(first, call) or check:
                other = probe.run(replace(call, indices=first.indices), check=check)
                self.varying |= run.changed_in(other, noisy)
                if check:
                    self._note_sites(run, other)

    def _note_arguments(self, first: Call, call: Call) -> bool:
        """Whether the batch differs from the first in a new way."""
        before = len(self.arrays), self.has_others, min(len(self.shapes), 2)
        self.last, self.nbytes, arrays = call, self.nbytes + call.nbytes, call.arrays()
        self.shapes[tuple(tuple(array.shape) for array in arrays)] += 1
        pairs = enumerate(zip(first.arrays(), arrays, strict=False))
        self.arrays |= {n for n, pair in pairs if n not in self.arrays and not is_same(*pair)}
        leaves = itertools.zip_longest(first.leaves(), call.leaves(), fillvalue=object())
        self.has_others |= not all(hasattr(a, "shape") or is_same(a, b) for a, b in leaves)
        return before != (len(self.arrays), self.has_others, min(len(self.shapes), 2))

    def _note_sites(self, first: Run, run: Run) -> None:
        check_finite(run)
        for name in first.sites.keys() ^ run.sites.keys():
            raise ModelError(
                f"'{name}' appears in only some of the loader's batches, so its share of all the "
                "data is unknown. Sample it in every batch, in a vectorised plate, and hide it "
                "with poutine.mask where it does not apply."
            )
        plates: dict[str, float] = {}
        for name, scale in run.scales.items():
            plates |= declared_plates(run.sites[name])
            self.totals[name] += float((scores := entries(run.scores[name])).sum())
            self.sizes[name] += float(scores.abs().sum())
            if not getattr(scale, "ndim", 0):
                self.factors[name] = max(self.factors[name], float(scale))
        for plate, share in plates.items():
            self.shares[plate] += share

    def lengths(self, cut: Cut) -> Counter[int]:
        """How many batches have each number of rows."""
        lengths: Counter[int] = Counter()
        for shapes, count in self.shapes.items():
            lengths[next((shapes[n][axis] for n, axis in cut.axes.items()), 1)] += count
        return lengths


class Loaded(Data):
    """Reads the loader once to learn what its batches mean, and keeps only a few of them.

    Args:
        calls: The batches after `call`.
        drawn: The plates that draw a subsample of their own.
        check: Validate every batch, and insist on knowing what share of all the data it is.
    """

    def __init__(
        self,
        probe: Probe,
        arguments: Arguments,
        call: Call,
        run: Run,
        calls: Iterable[Call],
        drawn: Container[str],
        check: bool,
    ) -> None:
        super().__init__(probe, arguments, call, run)
        self._survey = survey = _Survey(probe, call, run, calls, check)
        # A collated tensor was stacked from rows, even if they are all alike.
        if is_collated(arguments.loader) or not (survey.arrays or survey.has_others):
            survey.arrays = set(arguments.batch_arrays(call))
        self._cut, self._rows = cut, rows = self._reading()
        lengths, arrays = survey.lengths(cut), call.arrays()
        self.num_rows = self._total = sum(length * count for length, count in lengths.items())
        self.num_batches, self._batch_size = lengths.total(), max(lengths)
        self.coupled = rows.coupled
        can_join = survey.arrays <= {n for n in cut.axes if isinstance(arrays[n], Tensor)}
        #: How many rows one call can take, if rows can move from one batch to another.
        self._most_rows = rows.most_rows if can_join and not survey.has_others else 0
        self._loader, self._keep = arguments.loader, _unnumbered
        self._check_plates(drawn)
        if check:
            self._check_scales()

    def _reading(self) -> tuple[Cut, Rows]:
        """The rows lie along the first axis of a collated batch, and else along a likely axis.

        Of several, the one whose length is the loader's `batch_size`, or varies, comes first.
        Arguments that never change are shared by all rows, unless the model needs them cut too.
        """
        call, survey, loader = self.call, self._survey, self.arguments.loader
        shapes = [array.shape for array in call.arrays()]
        is_regular = len({tuple(map(len, kind)) for kind in survey.shapes}) == 1
        places = [n for n in sorted(survey.arrays) if shapes[n] and is_regular]
        sites = (site for name, site in self.run.sites.items() if name in survey.varying)
        likely = [] if is_collated(loader) else largest_axes(sites).items()
        first = 0, shapes[places[0]][0] if places else -1
        pairs = [pair for pair in likely if Cut.along(call, places, *pair).axes] or [first]
        size, lengths = getattr(loader, "batch_size", None), survey.lengths
        pairs.sort(key=lambda p: (p[1] != size, len(lengths(Cut.along(call, places, *p))) == 1))
        every = [*places, *self.arguments.batch_arrays(call)] if places else []
        cuts = [Cut.along(call, chosen, *pair) for chosen in (places, every) for pair in pairs]
        for cut in cuts:
            if (rows := self._read_along(cut)).most_rows or rows.coupled:
                return cut, rows
        return cuts[0], self._read_along(cuts[0])

    def _read_along(self, cut: Cut) -> Rows:
        call, run, varying = self.call, self.run, self._survey.varying
        length = cut.length(call)
        if length == 1 and cut.axes and all(isinstance(a, Tensor) for a in call.arrays()):
            pair = next(cut.regroup([call, self._survey.last], 2))  # One row shows no statistic.
            if (joined := self.probe.attempt(pair)) and joined.sites.keys() == run.sites.keys():
                call, run, length = pair, joined, cut.length(pair)
        take = partial(cut.take, call)
        return read_rows(self.probe, call, run, take, length, varying, bool(cut.axes))

    def _check_plates(self, drawn: Container[str]) -> None:
        axes = self._rows.axes
        sites = {name: self.run.sites[name] for name in axes}
        observed = [site for site in sites.values() if site["is_observed"]]
        plates = {
            p for s in observed for p, axis in plate_axes(s).items() if axis == axes[s["name"]]
        }
        for name, site in sites.items():
            if self.probe.is_latent(site) and plates & plate_axes(site).keys():
                raise ModelError(
                    f"'{name}' is a local latent, one for each row of a batch, so all batches "
                    "would share it. Pass all the rows at once, or sample it in a plate of its "
                    "own and index it with row numbers from the loader."
                )
            for plate in filter(drawn.__contains__, declared_plates(site)):
                raise ModelError(
                    f"The plate '{plate}' subsamples within the loader's batches, so their share "
                    "of the data is unknown. Pass all the rows at once, or remove its "
                    "subsample_size."
                )

    def _check_scales(self) -> None:
        """Refuse a model that does not say what share of all the data a batch is."""
        if not self._rows.axes:
            raise ModelError(
                "None of the model's sites changes from batch to batch, so it is unknown which "
                f"ones hold the loader's rows. {_CURE}"
            )
        for name, axis in self._rows.axes.items():
            site, factor = self.run.sites[name], self._survey.factors[name]
            if self.probe.is_latent(site):
                raise ModelError(
                    f"The prior of '{name}' depends on the batch. Compute it from all the rows "
                    "beforehand."
                )
            if name in self._rows.self_scaled or declared_plates(site) or is_derived(site):
                continue
            if axis is None and not (plate_axes(site) or (is_data(site) and full_shape(site))):
                raise ModelError(
                    f"'{name}' depends on the batch but does not have one entry a row, so its "
                    f"share of all the data is unknown. {_CURE}"
                )
            if factor > 1 + ROUNDING and factor >= self._total // self._batch_size:
                raise ModelError(
                    f"The model scales '{name}' by {factor:g}, which could be a weight, or the "
                    "factor N/B of a batch. If it is N/B, remove it, and it will be applied for "
                    "you. If it is a weight, give it as a tensor with one entry a row."
                )

    def _shares(self) -> dict[str, float]:
        return {p: share for p, share in self._survey.shares.items() if p in self._rows.declared}

    def _check_pass(self, calls: Iterable[Call]) -> None:
        """No sampler shows what a user's own iterable drops or repeats, but a second pass does."""
        if (alone := without_workers(self._loader)) is not None:
            rows = sum(map(self._cut.length, self.arguments.read(alone)))
            if rows * self._loader.num_workers == self._total:
                raise ModelError(
                    "Each of the loader's workers gives all the rows of its IterableDataset, so "
                    "every row is repeated. Set num_workers=0, or share the rows out with "
                    "torch.utils.data.get_worker_info."
                )
        super()._check_pass(calls)
        if self.is_random or self.num_rows < self._total:
            return
        scaled = {name for name in self._rows.self_scaled if not is_data(self.run.sites[name])}
        gaps = {name: self._survey.totals[name] for name in self._rows.axes.keys() - scaled}
        for run in map(self.probe.run, calls):
            gaps = {n: gap - float(entries(run.scores[n]).sum()) for n, gap in gaps.items()}
        for name, gap in gaps.items():
            if abs(gap) > ROUNDING * self._survey.sizes[name]:
                raise ModelError(
                    f"Two passes over the loader give '{name}' different totals, so there is no "
                    "one posterior. The loader must give every row once and unchanged, without "
                    "drop_last, resampling or random augmentation, and the model must use no "
                    "statistic of a batch."
                )

    def covering(self) -> Iterable[Call]:
        def make() -> Iterator[Call]:
            for call in self._merged(_repeatable(self._pass()), self._rows.is_steady):
                yield replace(self._scaled(call), weight=self._cut.length(call) / self.num_rows)

        return kept_if_small(make, self._survey.nbytes)

    def parts(self) -> Parts:
        """Batches stay apart if `to_event` gives each of them one score."""
        sites = ((self.run.sites[name], axis) for name, axis in self._rows.axes.items())
        is_scored = all((axis or 0) < len(scored_shape(s)) for s, axis in sites if is_data(s))
        calls = self._merged(self._pass(), is_scored and self._rows.is_steady)
        return [replace(call, indices=self.call.indices) for call in calls], self._rows.axes

    def fingerprint(self) -> list[float]:
        """Whatever differs between two passes under one seed is augmented, and is left out."""
        first, second = (self._content(0).items() for _ in range(2))
        return [float(summarised([item for item in first if item in second]))]

    def _stream(self, random: np.random.Generator) -> Iterator[Call]:
        while True:
            yield from map(self._scaled, self._pass(random))

    def _pass(self, random: np.random.Generator | None = None) -> Iterator[Call]:
        """The rows in use, shuffled if there is a generator."""
        loader, read = self._loader, self.arguments.read
        if random is None or shuffles(self.arguments.loader):
            return self._keep(enumerate(read(loader)))
        if not isinstance(loader, list | tuple):
            return self._keep(_shuffled(enumerate(read(loader)), random))
        order = random.permutation(len(loader)).tolist()
        return self._keep(zip(order, read([loader[n] for n in order]), strict=True))

    def _merged(self, calls: Iterator[Call], may_merge: bool) -> Iterator[Call]:
        is_worthwhile = may_merge and self._most_rows >= 2 * self._batch_size
        return self._cut.regroup(calls, self._most_rows) if is_worthwhile else calls

    def _scaled(self, call: Call) -> Call:
        call, kept = replace(call, indices=self.call.indices), self.num_rows / self._total
        return self._rows.scaled(call, self._cut.length(call), self.num_rows, kept)

    def _row_hashes(self, _: int, call: Call) -> np.ndarray:
        arrays, keys = call.arrays(), np.zeros(1, np.uint64)
        for place, axis in self._cut.axes.items():
            keys = mixed(keys + row_hashes(arrays[place], axis))
        return keys

    def _content(self, seed: int) -> Counter[Any]:
        return digest(map(Call.leaves, _repeatable(self._pass(), seed)), self._cut.axes)

    def _orders(self, seed: int) -> Iterator[tuple[int, ...]]:
        """For each array that varies, a hash of every batch in turn."""
        places, calls = sorted(self._survey.arrays), _repeatable(self._pass(), seed)
        return zip(*([checksum([c.arrays()[n]]) for n in places] for c in calls), strict=True)

    def _hold_out(self, count: int, random: np.random.Generator) -> Split | None:
        """Rows are known by their keys in a data set, else by place, else by value."""
        loader, share = self._loader, count / self.num_rows
        is_indexed = type(loader) is DataLoader and not isinstance(loader.dataset, IterableDataset)
        if is_indexed and loader.batch_sampler is not None:
            is_rigid = not self._most_rows and len(self._survey.shapes) == 1
            with seeded(0, torch.get_default_device()):
                rest, others = split_keys(loader, share, is_rigid, random)
            training, held = self._changed(_loader=rest), self._changed(_loader=others)
        elif identify := self._identity():
            batches = enumerate(_repeatable(self._pass()))
            keys = np.unique(np.concatenate([identify(*each) for each in batches]))
            chosen = random.choice(keys, max(round(share * len(keys)), 1), replace=False)
            only = partial(self._only, identify, chosen)
            training, held = (self._changed(_keep=partial(only, flag)) for flag in (False, True))
        else:
            return None
        calls = list(self._merged(_repeatable(held._pass()), True))
        training.num_rows -= sum(map(self._cut.length, calls))
        training.num_batches = max(round(self.num_batches * training.num_rows / self.num_rows), 1)
        calls = [replace(call, indices=self.call.indices) for call in calls]
        scored = [self._scoring_only(call, self.run, self._rows.axes) for call in calls]
        return (training, scored) if training.num_rows > 0 else None

    def _identity(self) -> Identify | None:
        is_ordered = is_repeated = isinstance(self._loader, list | tuple)
        if not is_ordered:
            # Augmentation changes some arrays, and the others then show if the order is fixed.
            kept = [*map(operator.eq, self._orders(0), self._orders(self.num_rows))]
            is_repeated = self._content(0) == self._content(self.num_rows)
            is_ordered = all(kept) if is_repeated else any(kept)
        if not self._most_rows:  # Rows cannot leave their batches.
            return (lambda number, _: np.array([number])) if is_ordered else None
        if is_ordered:
            return lambda number, call: (number << 32) + np.arange(self._cut.length(call))
        return self._row_hashes if is_repeated else None

    def _only(
        self, identify: Identify, chosen: np.ndarray, is_held: bool, calls: Numbered
    ) -> Iterator[Call]:
        def parts() -> Iterator[Call]:
            for number, call in calls:
                if (is_wanted := np.isin(identify(number, call), chosen) == is_held).any():
                    places = torch.from_numpy(np.flatnonzero(is_wanted))
                    yield call if is_wanted.all() else self._cut.take(call, places)

        return self._cut.regroup(parts(), self._batch_size) if self._most_rows else parts()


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
