"""Keeping the same rows of a loader out of every pass, however it shuffles or augments them."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from ..calls import Call
from ..contexts import seeded
from ..cuts import Cut
from ..fingerprints import Digest, row_keys
from ..row_sites import RowSites, shapes_of
from .readers import Numbered, Reader, repeatable

#: The reader of the training rows, and the rows that were held out.
Withheld = tuple[Reader, list[Call]]


def withhold(
    read: Reader,
    rows: RowSites,
    cut: Cut | None,
    total: int,
    count: int,
    random: np.random.Generator,
) -> Withheld | None:
    """Rows are known by their keys in a data set, else by their places, else by their values.

    Args:
        cut: None if rows cannot leave their batch. Whole batches are then held out.
    """
    if hasattr(read, "size"):
        return None
    loader = read.loader
    is_indexed = type(loader) is DataLoader and not isinstance(loader.dataset, IterableDataset)
    if is_indexed and loader.batch_sampler is not None:
        return _by_key(read, rows, count / total, random)
    is_ordered = True
    if not read.is_list:
        axes = rows.cut.axes if rows.cut else {}
        first, second = (Digest(repeatable(read(), seed), axes) for seed in (0, total))
        is_same = first.content == second.content
        # Augmentation changes some tensors, and the others then show whether the order is fixed.
        kept = [first.order[n] == second.order[n] for n in rows.changes.tensors]
        is_ordered = all(kept) if is_same else any(kept)
        if not is_ordered and not (is_same and cut):
            return None
    if cut is None:
        return _whole_batches(read, rows, count / total, random)
    return _by_row(read, cut, total, count, is_ordered, random)


class _Filtered(Reader):
    def __init__(
        self, read: Reader, keep: Callable[[Numbered], Iterator[Call]], size: tuple[int, int]
    ) -> None:
        super().__init__(read.arguments, read.loader)
        self._keep, self.size = keep, size

    def __call__(self, random: np.random.Generator | None = None) -> Iterator[Call]:
        return self._keep(self.numbered(random))


class _WithoutKeys:
    """A loader's batches of keys without some keys, refilled if the batches have a fixed size."""

    def __init__(self, loader: DataLoader, held: set) -> None:
        self._batcher: Any = loader.batch_sampler
        self._held = held

    def __iter__(self) -> Iterator[list]:
        if type(self._batcher) is not BatchSampler:
            return filter(None, map(self._kept, self._batcher))
        keys, size = self._kept(self._batcher.sampler), self._batcher.batch_size
        # One row is never left alone, because BatchNorm refuses it.
        ends = [0, *range(size, len(keys) - (size > 1), size), len(keys)]
        return (keys[start:stop] for start, stop in itertools.pairwise(ends))

    def _kept(self, keys: Iterable) -> list:
        plain = (key.item() if isinstance(key, torch.Tensor) else key for key in keys)
        return [key for key in plain if key not in self._held]


def _by_key(
    read: Reader, rows: RowSites, share: float, random: np.random.Generator
) -> Withheld | None:
    loader = read.loader
    with seeded(0, torch.get_default_device()):
        keys = sorted({key for batch in _WithoutKeys(loader, set()) for key in batch})
        count = max(round(share * len(keys)), 1)
        held = [keys[n] for n in random.choice(len(keys), count, replace=False)]
        batcher = _WithoutKeys(loader, set(held))
        batches = [len(batch) for batch in batcher]
    size = max(batches, default=1)
    parts = [held[start : start + size] for start in range(0, count, size)]
    calls = list(repeatable(read.arguments.read(_with_batches(loader, parts))))
    training = Reader(read.arguments, _with_batches(loader, batcher))
    training.shuffles, training.size = read.shuffles, (sum(batches), len(batches))
    if sum(rows.length(shapes_of(call)) for call in calls) != count:
        # The collate function makes several rows of each key, so they have to be counted.
        lengths = (rows.length(shapes_of(call)) for call in repeatable(training()))
        training.size = sum(lengths), len(batches)
    return (training, calls) if batches else None


def _with_batches(loader: DataLoader, batches: Iterable[list]) -> DataLoader:
    shared = (
        "num_workers collate_fn pin_memory timeout worker_init_fn multiprocessing_context "
        "generator prefetch_factor persistent_workers"
    )
    options = {name: getattr(loader, name) for name in shared.split()}
    return DataLoader(loader.dataset, batch_sampler=batches, **options)


def _whole_batches(
    read: Reader, rows: RowSites, share: float, random: np.random.Generator
) -> Withheld | None:
    batches = rows.changes.shapes.total()
    chosen = set(random.choice(batches, max(round(share * batches), 1), replace=False).tolist())
    held, total = [], 0
    for number, call in enumerate(repeatable(read())):
        if number in chosen:
            held.append(call)
        else:
            total += rows.length(shapes_of(call))

    def keep(calls: Numbered) -> Iterator[Call]:
        return (call for number, call in calls if number not in chosen)

    return (_Filtered(read, keep, (total, batches - len(chosen))), held) if total else None


def _by_row(
    read: Reader, cut: Cut, total: int, count: int, is_ordered: bool, random: np.random.Generator
) -> Withheld:
    chosen = np.sort(random.choice(total, count, replace=False))
    places: dict[int, np.ndarray] = {}
    held, start, size = [], 0, 0
    for number, call in enumerate(repeatable(read())):
        length = cut.length(call)
        own = chosen[slice(*np.searchsorted(chosen, [start, start + length]))] - start
        start, size = start + length, max(size, length)
        if len(own):
            places[number] = own
            held.append(cut.take(call, torch.from_numpy(own)))
    values = Counter(key for call in held for key in row_keys(call, cut.axes))

    def remaining(calls: Numbered) -> Iterator[Call]:
        # Of equal rows, as many are left out as were held out. It does not matter which.
        unseen = values.copy()
        for number, call in calls:
            gone = list(places.get(number, ())) if is_ordered else []
            for place, key in enumerate(() if is_ordered else row_keys(call, cut.axes)):
                if unseen.get(key):
                    unseen[key] -= 1
                    gone.append(place)
            kept = np.delete(np.arange(cut.length(call)), np.array(gone, int))
            if len(kept):
                yield cut.take(call, torch.from_numpy(kept)) if gone else call

    def keep(calls: Numbered) -> Iterator[Call]:
        return cut.regroup(remaining(calls), size)

    batches = max(math.ceil((total - count - 1) / size), 1)
    return _Filtered(read, keep, (total - count, batches)), held
